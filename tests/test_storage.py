"""Model files. Those under fixtures/ were written by version 0.1.0, and are never rewritten."""

import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl.serialization import atomic_write, safetensors_file

KEY = jax.random.key(0)
FIXTURES = Path(__file__).parent / "fixtures"
OLD = FIXTURES / "format-1"
OLD_TABLES = {"edges": OLD / "payments.csv", "nodes": OLD / "people.csv"}


def test_a_model_of_format_1_still_gives_its_embeddings():
    model = gcl.load(FIXTURES / "model-1.safetensors")
    tables = gcl.tables.read(FIXTURES / "edges.csv", FIXTURES / "nodes.csv")
    assert_allclose(model.embed(tables), np.loadtxt(FIXTURES / "model-1.txt"), atol=1e-4)


def test_damaged_foreign_and_newer_files_are_refused(tmp_path, monkeypatch):
    path, content = tmp_path / "model", (FIXTURES / "model-1.safetensors").read_bytes()
    for size in (0, 20, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            gcl.load(path)
    safetensors.numpy.save_file({"x": np.ones(1)}, path)
    with pytest.raises(ValueError, match="not a jaxgcl model"):
        gcl.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(safetensors_file, "FORMAT_VERSION", 3)
        safetensors_file.write_arrays(path, "model", {}, {})
    with pytest.raises(ValueError, match="Upgrade"):
        gcl.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="space"):
        gcl.save(tmp_path / "model", gcl.load(FIXTURES / "model-1.safetensors"))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_own_encoder_loads_with_its_method(graph, tmp_path):
    encoder = gcl.nn.Functions(
        lambda key, graph: [jax.random.normal(key, (6, 3))],
        lambda params, graph: gcl.propagate(graph, graph.features @ params[0]),
    )
    model = gcl.fit(KEY, graph, gcl.bgrl(encoder=encoder, head_width=4), steps=2)
    gcl.save(tmp_path / "model", model)
    with pytest.raises(ValueError, match="method="):
        gcl.load(tmp_path / "model")
    with pytest.raises(ValueError, match="does not fit"):
        gcl.load(tmp_path / "model", gcl.bgrl())
    loaded = gcl.load(tmp_path / "model", gcl.bgrl(encoder=encoder))
    assert_array_equal(loaded.embed(graph), model.embed(graph))


@pytest.mark.parametrize("path", sorted(OLD.glob("*.safetensors")), ids=lambda path: path.stem)
def test_every_method_of_format_1_gives_its_embeddings_also_when_saved_again(path, tmp_path):
    stored = np.load(OLD / "expected.npz")
    x = None if "bare" in path.stem else stored["x"]
    graph = gcl.Graph.from_edges(*stored["edges"].T, x, stored["weights"], num_nodes=24)
    if path.stem == "graphcl":
        graph = graph.replace(membership=np.zeros(len(graph.node_mask), int))
    gcl.save(tmp_path / "again", gcl.load(path))
    assert_allclose(gcl.load(tmp_path / "again").embed(graph), stored[path.stem], atol=1e-4)


def test_a_run_folder_of_format_1_opens_and_reads_its_tables_as_it_did():
    """Its flags named the id, the ends, the weight, the decimal mark and the direction."""
    old = gcl.runs.load(OLD / "run")
    new = gcl.runs.embed(OLD / "run", **OLD_TABLES)
    assert_allclose(new.embeddings, old.embeddings, atol=1e-4)
    assert new.ids.tolist() == old.ids.tolist() == old.nodes.id.tolist()
    assert old.similar("3", 4).id.tolist() == new.similar("3", 4).id.tolist()
    assert {"label", "predicted", "confidence"} <= set(old.nodes) and len(old.model.losses) == 3


def test_a_flipped_bit_anywhere_is_refused(tmp_path):
    gcl.save(path := tmp_path / "model", gcl.load(FIXTURES / "model-1.safetensors"))
    content = path.read_bytes()
    for at in np.random.default_rng(0).integers(len(content), size=300):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(ValueError, match=tmp_path.name):
            gcl.load(path)


def test_zeroed_bytes_and_a_changed_key_are_refused_by_name(tmp_path):
    gcl.save(path := tmp_path / "model", gcl.load(OLD / "run/model.safetensors"))
    content, old = path.read_bytes(), (OLD / "hop.safetensors").read_bytes()
    for damaged in (
        content[:-600] + bytes(512) + content[-88:],
        content.replace(b"settings", b"sextings"),
        content.replace(b'"format_version":"2"', b'"format_version":"1"'),
        old.replace(b"num_columns", b"num_colunns"),
    ):
        assert damaged not in (content, old)
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="model is truncated, damaged"):
            gcl.load(path)


def test_a_parameter_for_each_edge_and_a_key_in_the_state_come_back(graph, tmp_path):
    class Gated(gcl.Method):
        def init(self, key, data):
            return {"gates": data.weights}, {"key": key}

        def loss(self, params, state, key, data):
            return (params["gates"] ** 2).sum(), {"key": key}

        def embed(self, params, state, data):
            noise = jax.random.normal(state["key"], data.features.shape)
            return gcl.propagate(data.replace(weights=params["gates"] ** 2), noise)

    gcl.save(tmp_path / "model", model := gcl.fit(KEY, graph, Gated(), steps=2))
    assert_array_equal(gcl.load(tmp_path / "model", Gated()).embed(graph), model.embed(graph))


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    for name in (f".{'0a' * 16}.model", ".notes.model", f".{'0a' * 16}.other"):
        shutil.copy(FIXTURES / "model-1.txt", tmp_path / name)
    gcl.save(tmp_path / "model", gcl.load(FIXTURES / "model-1.safetensors"))
    assert {x.name for x in tmp_path.iterdir()} == {f".{'0a' * 16}.other", ".notes.model", "model"}


@pytest.mark.skipif(os.name != "posix", reason="Needs a limit on the size of files")
def test_a_write_that_runs_out_of_room_names_the_file_and_the_cause(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match=r"embeddings\.npy: File too large"):
            atomic_write.write_files({tmp_path / "embeddings.npy": np.zeros(2**22)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
