"""Whole jobs: what goes in by id comes out by id, today and on tomorrow's tables."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl.runs import directory
from tests import customers
from tests.customers import QUICK, half

EDGES, NODES, SEGMENT = customers.tables()
NAMES = np.array(["retail", "trade", "public"])[SEGMENT]


def fit(labels, nodes=NODES, **options):
    return gcl.runs.fit(edges=EDGES, nodes=nodes.assign(y=labels), label="y", **QUICK | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(half(NAMES), out=tmp_path_factory.mktemp("run"), parquet=True)


def test_the_folder_holds_the_results_by_id(run):
    again, parquet = gcl.runs.load(run.folder), pd.read_parquet(run.folder / "nodes.parquet")
    columns = ["id", "label", "predicted", "confidence", "p_public", "p_retail", "p_trade"]
    assert list(again.nodes) == [*columns, "cluster"]
    pd.testing.assert_frame_equal(again.nodes, run.nodes, check_dtype=False)
    assert_array_equal(np.stack(parquet.embedding), run.embeddings)
    assert_array_equal(again.to_frame().loc["p7"], run.embeddings[7])
    assert_allclose(run.nodes.filter(like="p_").sum(axis=1), 1, rtol=1e-6)
    assert run.nodes.p_trade.nunique() == len(NODES)  # No rounding ties them.


def test_the_estimate_is_of_what_is_delivered(run):
    delivered = 100 * np.mean((run.nodes.predicted == NAMES)[1::2])
    low, high = run.metrics["intervals"]["accuracy"]
    assert delivered > 90 and low - 3 < delivered < high + 3
    assert {"majority", "features", "two hops", "both", "untrained"} <= run.metrics["scores"].keys()


def test_embeddings_never_see_labels(run):
    assert_array_equal(fit(half(NAMES[::-1])).embeddings, run.embeddings)


def test_the_saved_predictor_serves_tomorrows_nodes_without_a_label_column(run):
    new = NODES[:30].assign(id=[f"new{i}" for i in range(30)])
    links = EDGES[EDGES.source.isin(NODES.id[:30])]
    links = links.assign(source=links.source.str.replace("p", "new"))
    nodes = pd.concat([new, NODES]).iloc[:, ::-1]
    later = gcl.runs.embed(run.folder, edges=[EDGES, links], nodes=nodes)
    assert np.mean(later.nodes.predicted[:30] == NAMES[:30]) > 0.85
    assert later.metrics["drift"] == []
    same = run.model.predict(gcl.tables.read(EDGES, NODES))
    pd.testing.assert_frame_equal(same, run.nodes.drop(columns=["label", "cluster"]))


def test_labels_are_not_lent_to_other_nodes_of_the_same_ids():
    run = fit(half(NAMES), method=gcl.hop(width=16, positions=False))
    edges, nodes, _ = customers.tables(seed=1)
    renamed = dict(zip(nodes.id, np.roll(nodes.id, 1), strict=True))
    moved = {"edges": edges.replace(renamed), "nodes": nodes.assign(id=renamed.values())}
    foreign = {"edges": "x" + edges, "nodes": nodes.assign(id="x" + nodes.id)}
    found, expected = (gcl.runs.embed(run.model, **x).nodes.p_trade for x in (moved, foreign))
    assert_allclose(found, expected, atol=1e-4)


def test_drift_is_named_by_column(run):
    nodes = NODES.assign(amount=100 * NODES.amount, plan="gold")
    notes = gcl.runs.embed(run.model, edges=EDGES, nodes=nodes).metrics["drift"]
    assert [note.split("'")[1] for note in notes] == ["amount", "plan"]
    with pytest.warns(UserWarning, match="'amount' has drifted"):
        run.model.embed(gcl.tables.read(EDGES, nodes.assign(plan=NODES.plan)))


def test_drift_of_a_matrix_is_named():
    x = np.random.default_rng(0).normal(size=(len(NODES), 8))
    schema = gcl.tables.read(EDGES, NODES, x).schema
    assert not gcl.tables.read(EDGES, NODES, x[::-1], schema=schema).drift
    assert "drifted" in gcl.tables.read(EDGES, NODES, 100 * x, schema=schema).drift[0]


def test_a_threshold_on_a_column_is_learned_beside_text():
    found = fit(half(NODES.age > 50))
    assert found.metrics["estimate"]["roc_auc"] > 99
    assert any("rely most on 'age'" in section.text for section in found.sections)


def test_that_a_cell_was_empty_is_learned():
    nodes = NODES.assign(age=NODES.age.where(NODES.age > 40).sample(frac=1, random_state=0).values)
    found = fit(half(nodes.age.isna()), nodes)
    assert found.metrics["estimate"]["roc_auc"] > 99


def test_counts_and_tags_get_their_own_kinds_of_answer():
    counts = (NODES.age * 3 + 40 * SEGMENT).round().astype(int)
    found = fit(half(counts))
    assert found.metrics["task"] == "number" and found.metrics["estimate"]["r2"] > 90
    assert np.abs(found.nodes.predicted - counts)[1::2].mean() < counts.std() / 4
    old = NODES.age > 50
    found = fit(half(NAMES + np.where(old, "|old", "")))
    assert found.metrics["task"] == "tags" and found.metrics["estimate"]["micro_f1"] > 90
    assert np.mean([("old" in tags) for tags in found.nodes.predicted] == old) > 0.9


@pytest.mark.parametrize("copy", [NAMES, SEGMENT + 7, np.char.upper(NAMES)])
def test_a_column_that_repeats_the_label_is_refused(copy):
    with pytest.raises(ValueError, match="'group'"):
        fit(half(NAMES), NODES.assign(group=copy))


@pytest.mark.parametrize(
    ("labels", "message", "predicts"),
    [
        (["a", "b"], "too few labels", False),
        (["a"] * 50, "too few labels", False),
        (["a", "b"] * 4, "too few to say", True),
        (["a", "b"] * 20 + ["c"], "only one labelled node", True),
    ],
)
def test_few_labels_are_explained_and_lose_nothing(labels, message, predicts, tmp_path, caplog):
    found = fit(pd.Series(labels), out=tmp_path)
    assert message in caplog.text and ("predicted" in found.nodes) == predicts
    assert np.load(tmp_path / "embeddings.npy").shape == (len(NODES), 16)


def test_integer_ids_and_labels_come_back_as_given(tmp_path):
    number = {id: 10 * i for i, id in enumerate(NODES.id)}
    nodes = NODES.assign(id=number.values(), y=pd.array(half(SEGMENT), "Int64"))
    found = gcl.runs.fit(edges=EDGES.map(number.get), nodes=nodes, label="y", **QUICK, out=tmp_path)
    for frame in (found.nodes, gcl.runs.load(tmp_path).nodes):
        joined = nodes.merge(frame, on="id").dropna(subset="y")
        assert len(joined) == len(NODES) // 2 and np.mean(joined.y == joined.predicted) > 0.9
    assert found.similar(70).id.isin(nodes.id).all()


def test_without_labels_held_out_edges_judge_the_embeddings(tmp_path):
    found = gcl.runs.fit(edges=EDGES, nodes=NODES, **QUICK, out=tmp_path)
    assert found.metrics["links"].keys() == {"trained", "features", "two hops", "both"}
    assert found.metrics["links"]["features"]["roc_auc"] < 60
    assert "ROC-AUC" in (tmp_path / "report.html").read_text()


def test_types_stay_apart_and_only_the_labelled_type_is_predicted(tmp_path):
    shops = 10 * SEGMENT[:, None] + np.random.default_rng(0).integers(10, size=(len(NODES), 4))
    edges = pd.DataFrame({"user_id": np.arange(len(NODES)).repeat(4), "shop_id": shops.ravel()})
    users = NODES.assign(id=range(len(NODES)), y=half(NAMES))
    gcl.runs.fit(edges=edges, nodes={"user": users}, label="y", **QUICK, out=tmp_path)
    found = gcl.runs.load(tmp_path)
    assert found.nodes.type.value_counts().to_dict() == {"user": len(NODES), "shop": 30}
    assert found.nodes.predicted.notna().equals(found.nodes.type == "user")
    assert np.mean(found.nodes.predicted[: len(NODES)] == NAMES) > 0.9
    assert set(found.similar("shop:5").type) == {"shop"}
    with pytest.raises(ValueError, match="'user:5' or 'shop:5'"):
        found.similar(5)


def test_a_model_of_a_tables_graph_reads_other_tables_rightly_or_refuses(run):
    graph = gcl.tables.read(EDGES, NODES).graph
    other = gcl.tables.read(EDGES, NODES.iloc[:, ::-1])
    assert_allclose(gcl.fit(0, graph, **QUICK).embed(other), run.embeddings, atol=1e-5)
    bare = gcl.interop.from_scipy(graph.adjacency(), graph.host_features())
    with pytest.raises(ValueError, match="bare matrix"):
        gcl.fit(0, bare, **QUICK).embed(other)


@pytest.mark.parametrize("method", [gcl.hop(width=16), gcl.dgi(width=8)])
def test_a_separate_heavy_component_moves_no_old_node(method):
    x, ends = np.random.default_rng(0).normal(size=(90, 4)), np.arange(90)
    small = gcl.Graph.from_edges(ends[:29], ends[1:30], x[:30], 1 + ends[:29] % 3)
    kept, weights = ends[:-1] != 29, np.where(ends < 29, 1 + ends % 3, 100)[:-1]
    grown = gcl.Graph.from_edges(ends[:-1][kept], ends[1:][kept], x, weights[kept])
    model = gcl.fit(0, small, method, steps=2)
    assert_allclose(model.embed(grown)[:30], model.embed(small), atol=1e-5)


def test_two_runs_at_once_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lock, request = directory.lock_output_directory, directory.OutputRequest
    with lock(request(True, "x")) as one, lock(request(True, "x")) as two:
        assert one != two
        with pytest.raises(ValueError, match="Another run"):
            fit(half(NAMES), out=one, overwrite=True)
    assert not list(Path("runs").glob("*"))


def test_scikit_learn_may_be_set_to_give_frames(run, tmp_path):
    with sklearn.config_context(transform_output="pandas"):
        assert_array_equal(fit(half(NAMES), out=tmp_path).nodes.p_trade, run.nodes.p_trade)
    estimator = gcl.GraphEmbedding(**QUICK).set_output(transform="pandas")
    frame = estimator.fit_transform(gcl.tables.read(EDGES, NODES))
    assert frame.columns[-1] == "graphembedding15"
    assert_array_equal(frame, run.embeddings)


def test_the_older_functions_take_ids_and_tables(run):
    tables = gcl.tables.read(EDGES, NODES)
    z = run.model.embed(tables)
    by_id, by_row = gcl.evaluate.most_similar(z, "p7", 3), gcl.evaluate.most_similar(z, 7, 3)
    assert by_id.id.tolist() == tables.ids[by_row.indices].tolist()
    with pytest.raises(ValueError, match="no ids"):
        gcl.evaluate.most_similar(z[::-1], "p7")
    held = gcl.evaluate.hold_out_edges(tables)
    assert held.graph.num_edges < tables.num_edges
    assert gcl.evaluate.link_prediction(run.model.embed(held.graph), held)["roc_auc"] > 50


def test_the_record_repeats_the_run(run):
    metrics = json.loads((run.folder / "metrics.json").read_text())
    assert metrics["schema"]["nodes"][""]["columns"]["plan"] == "category, 3 categories"
    assert dataclasses.asdict(run.model.schema.edges[0])["source"] == "source"
    assert (metrics["seed"], metrics["steps"], metrics["settings"]["width"]) == (0, 5, 16)
