"""Files that version 0.2.0 wrote. They are never rewritten."""

import dataclasses
import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import scipy.sparse as sp
from numpy.testing import assert_allclose

import jaxgcl as gcl
from jaxgcl.serialization import records, stored_names

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"
INPUTS, EXPECTED = (dict(np.load(FIXTURES / f"{name}.npz")) for name in ("inputs", "expected"))


def build_graph(variant, is_grown):
    """Return the training graph of the fixtures, or the later one that they embedded."""
    edge_count, node_count = (260, 60) if is_grown else (200, 54)
    relations = INPUTS["relations"] if variant == "typed" else None
    edges = gcl.Edges(INPUTS["senders"], INPUTS["receivers"], INPUTS["weights"], None, relations)
    is_listed = np.arange(260) < edge_count
    edges = edges.take(is_listed & (edges.senders < node_count) & (edges.receivers < node_count))
    nodes = {
        "sparse": sp.csr_array(INPUTS["words"][:node_count]),
        "bare": node_count,
        "typed": {"a": INPUTS["x"][:30], "b": INPUTS["words"][30:44], "c": node_count - 44},
    }.get(variant, INPUTS["x"][:node_count])
    if variant == "union":
        edges = edges.take(edges.senders // 10 == edges.receivers // 10)
    return gcl.HostGraph.of(
        edges,
        nodes,
        directed=variant == "directed",
        relations=("u", "v") if variant == "typed" else (),
        membership=np.arange(node_count) // 10 if variant == "union" else None,
    )


def drop_new_fields(header, old):
    """Remove the fields that records have gained since `old` was written."""
    if isinstance(header, list) and isinstance(old, list):
        return [drop_new_fields(*pair) for pair in zip(header, old, strict=True)]
    if not (isinstance(header, dict) and isinstance(old, dict)):
        return header
    if "record" in header:
        header = header | {"fields": {name: header["fields"][name] for name in old["fields"]}}
    return {name: drop_new_fields(value, old.get(name)) for name, value in header.items()}


def read_header(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["header"])


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_model_gives_its_embeddings(path):
    graph = build_graph(path.stem.partition("-")[2], is_grown=True)
    assert_allclose(gcl.load(path).embed(graph), EXPECTED[path.stem], atol=1e-4, rtol=1e-4)


def test_saving_again_writes_the_stored_names(tmp_path):
    for path in [*FIXTURES.glob("*.safetensors"), *FIXTURES.glob("*-run/model.safetensors")]:
        gcl.save(tmp_path / "model", gcl.load(path))
        expected = read_header(path)
        assert drop_new_fields(read_header(tmp_path / "model"), expected) == expected


def test_stored_names_list_every_record():
    paths = stored_names.CLASS_PATHS
    classes = {name: pkgutil.resolve_name(f"jaxgcl.{path}") for name, path in paths.items()}
    assert set(classes.values()) == set(records.Record.__subclasses__())
    for name, fields in stored_names.FIELD_NAMES.items():
        assert set(fields.values()) <= {field.name for field in dataclasses.fields(classes[name])}


@pytest.mark.parametrize(
    ("name", "edges", "nodes", "label"),
    [
        ("typed-run", "purchases.csv", "users.csv", "segment"),
        ("regression-run", "friends.csv", "spending.csv", "spend"),
    ],
)
def test_run_gives_its_predictions_and_clusters(name, edges, nodes, label):
    table = pd.read_csv(FIXTURES / nodes).drop(columns=label)
    table = {"user": table} if name == "typed-run" else table
    expected = gcl.runs.load(FIXTURES / name)
    actual = gcl.runs.embed(FIXTURES / name, edges=FIXTURES / edges, nodes=table)
    assert_allclose(actual.embeddings, expected.embeddings, atol=1e-4)
    columns = expected.nodes.drop(columns="label")
    assert "predicted" in columns
    pd.testing.assert_frame_equal(
        actual.nodes[list(columns)], columns, check_dtype=False, rtol=1e-3, atol=1e-3
    )


def test_recommender_gives_its_recommendations():
    recommender = gcl.Recommender(gcl.load(FIXTURES / "recommendation-run/model.safetensors"))
    expected = pd.read_csv(FIXTURES / "recommendation-run/links.csv")
    pd.testing.assert_frame_equal(recommender.top(k=3), expected, check_dtype=False, atol=1e-4)


def test_checkpoint_of_the_default_method_resumes(tmp_path):
    path, steps = shutil.copy(FIXTURES / "checkpoints/hop.safetensors", tmp_path), []
    graph, options = build_graph("dense", is_grown=False), {"steps": 4, "checkpoint": path}
    with pytest.raises(ValueError, match="another graph"):
        gcl.fit(0, graph.with_features(INPUTS["x"][6:]), gcl.hop(width=16), **options)
    model = gcl.fit(
        0, graph, gcl.hop(width=16), callback=lambda step, _: steps.append(step), **options
    )
    assert steps[0] == 3
    assert_allclose(model.losses, EXPECTED["checkpoint-hop"], rtol=1e-4)
