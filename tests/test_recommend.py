"""Recommending by id: in Python and from the command line, after fitting and from a saved model."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl.ops import spill
from jaxgcl.preprocess.interaction_graph import get_source_target_masks
from jaxgcl.tasks.recommendation import estimation, trainer, tuning
from jaxgcl.tasks.recommendation.scoring import TERMS
from tests.test_cli import run  # noqa: F401

SMALL = gcl.links(width=16, temperature=0.2)
USERS, ITEMS, TASTES = 90, 60, 3


def taste(name):
    return int(name[1:]) % TASTES


def purchases():
    """A user buys within one taste. User u90 has one item, and u91 has all."""
    rng = np.random.default_rng(0)
    own = np.arange(0, ITEMS, TASTES)
    pairs = [(u, i + u % TASTES) for u in range(USERS) for i in rng.choice(own, 8, replace=False)]
    pairs += [(USERS, 0), *((USERS + 1, i) for i in range(ITEMS))]
    return pd.DataFrame([(f"u{u}", f"i{i}") for u, i in pairs], columns=["user", "item"])


@pytest.fixture(scope="module")
def fitted():
    return gcl.Recommender.fit(0, gcl.tables.read(purchases()), SMALL, steps=30)


@pytest.mark.parametrize(("min_ratio", "is_trained"), [(0, True), (9, False)])
def test_a_large_graph_is_trained_unless_the_filter_is_far_ahead(
    min_ratio, is_trained, monkeypatch
):
    monkeypatch.setattr(tuning, "_LARGE_EDGE_COUNT", 0)
    monkeypatch.setattr(tuning, "_MIN_UNTRAINED_RATIO", min_ratio)
    recommender = gcl.Recommender.fit(0, gcl.tables.read(purchases()), gcl.links(width=16))
    assert (len(recommender.model.losses) >= 100) == is_trained
    assert recommender.model.method.temperature == 0.08
    top = recommender.top(k=3)
    assert np.mean(top["source"].map(taste) == top["target"].map(taste)) > 0.9


def test_top_matches_scores_of_all_pairs_without_known_edges(fitted, monkeypatch):
    monkeypatch.setattr("jaxgcl.tasks.recommendation.recommender._BLOCK_ROWS", 50)
    users, items = (purchases()[name].unique() for name in ("user", "item"))
    scores = fitted.score(np.repeat(users, len(items)), np.tile(items, len(users)))
    scores = pd.DataFrame(scores.reshape(len(users), -1), users, items)
    for user, item in purchases().values:
        scores.loc[user, item] = np.nan
    top = fitted.top(k=5)
    assert len(list(fitted.top_blocks(k=5))) > 5
    assert len(top) == 5 * (USERS + 1)
    for user, own in top.groupby("source"):
        assert own["rank"].tolist() == [1, 2, 3, 4, 5]
        assert_allclose(own["score"], scores.loc[user].nlargest(5), rtol=1e-5)
        assert_allclose(own["score"], scores.loc[user, own["target"]], rtol=1e-5)
    assert_allclose(fitted.score(top["source"], top["target"]), top["score"], rtol=1e-5)
    assert np.mean(top["source"].map(taste) == top["target"].map(taste)) > 0.95


def test_one_edge_every_item_and_a_long_list(fitted):
    assert set(fitted.top("u90", 5)["target"].map(taste)) == {0}
    assert fitted.top("u91").empty and fitted.top([]).empty
    long = fitted.top(["u90", "u91", "u3"], 1000)
    assert long.groupby("source", sort=False).size().to_dict() == {
        "u90": ITEMS - 1,
        "u3": ITEMS - 8,
    }
    assert np.isfinite(long["score"]).all() and not long.duplicated(["source", "target"]).any()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda r: r.top("nobody"), "no user 'nobody'"),
        (lambda r: r.top("i1"), "no user 'i1'"),
        (lambda r: r.score("u1", ["i1", "x", "y"]), "no item 'x', nor 1 more"),
        (lambda r: r.score(["u1", "u2"], ["i1", "i2", "i3"]), "2 sources, but 3 targets"),
        (lambda r: r.with_edges("new", "i999"), "no item 'i999'"),
        (lambda r: r.with_edges("new", "i1", -1), "not negative"),
        (lambda r: r.top(k=0), "1 or more"),
        (lambda r: r.fit(0, gcl.Graph.from_edges([0], [1], num_nodes=2), gcl.gca()), "not score"),
        (lambda r: r.fit(0, gcl.Graph.from_edges([], [], num_nodes=2)), "no edges"),
        (lambda r: r.fit(0, gcl.tables.read(purchases()), steps=-1), "`steps` is -1"),
        (lambda r: r.fit(0, gcl.tables.read(purchases()), gcl.links(source="x")), "no node type"),
    ],
)
def test_a_bad_question_is_refused_by_name(fitted, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(fitted)


def test_a_saved_model_serves_a_new_user(fitted, tmp_path):
    gcl.save(tmp_path / "model", fitted.model)
    loaded = gcl.Recommender(gcl.load(tmp_path / "model"))
    assert_array_equal(loaded.embeddings, fitted.embeddings)
    grown = loaded.with_edges(["ann", "ann", "bob"], ["i1", "i4", "i2"])
    top = grown.top(["ann", "bob"], 5)
    assert top["target"].map(taste).tolist() == [1] * 5 + [2] * 5
    assert not {"i1", "i4", "i2"} & set(top["target"])
    assert len(grown.nodes) == len(loaded.nodes) + 2


def test_the_estimate_is_beside_the_baselines(fitted):
    scores = fitted.estimate.scores
    assert list(scores) == ["model", "popularity", "item to item", "Adamic-Adar"]
    assert scores["model"]["roc_auc"] > 80 > 65 > scores["popularity"]["roc_auc"]


def test_the_newest_edges_are_held_out_and_reach_no_training_before_they_are_scored(monkeypatch):
    frame = purchases().sample(frac=1, random_state=0)
    frame["date"] = pd.date_range("2020-01-01", periods=len(frame))
    tables, seen, scored = gcl.tables.read(frame), [], []
    continue_run, estimate_scores = trainer.LinkTrainer.continue_run, estimation.estimate_scores

    def train(link_trainer, *arguments):
        seen.append(link_trainer.data.adjacency.to_scipy())
        return continue_run(link_trainer, *arguments)

    def spy(z, weights, graph_filter, split):
        held_out = np.transpose((split.test.truth + split.test.new_truth).nonzero())
        scored.append((held_out, [*seen], graph_filter.adjacency))
        return estimate_scores(z, weights, graph_filter, split)

    monkeypatch.setattr(trainer.LinkTrainer, "continue_run", train)
    monkeypatch.setattr("jaxgcl.tasks.recommendation.fitting.estimate_scores", spy)
    estimate = gcl.Recommender.fit(0, tables, SMALL, steps=2).estimate
    (held, trained, history), count = scored[0], len(frame) // 10
    assert estimate.newest and estimate.held_out == count and trained
    assert {*map(tuple, tables.ids[held])} == {*map(tuple, frame.values[-count:, :2])}
    for edges in (*trained, history):
        assert edges.nnz == 2 * (len(frame) - (1 if edges is history else 2) * count)
        assert not edges[np.r_[held[:, 0], held[:, 1]], held[:, ::-1].T.ravel()].any()
    assert seen[-1].nnz == 2 * len(frame)


def test_features_place_an_item_without_edges_and_weights_count():
    names = [f"i{i}" for i in range(ITEMS + TASTES)]
    items = pd.DataFrame({"item": names, "genre": ["abc"[taste(name)] for name in names]})
    tables = gcl.tables.read(purchases().assign(weight=2.0), {"item": items})
    found = gcl.Recommender.fit(0, tables, SMALL, steps=30)
    for user in ("u0", "u1", "u2"):
        assert found.score(user, names[ITEMS:]).argmax() == taste(user)
        assert names[ITEMS + taste(user)] in set(found.top(user, 15)["target"])
    for weights, wanted in (([20, 0.2], 1), ([0.2, 20], 2)):
        top = found.with_edges("new", ["i1", "i2"], weights).top("new", 5)
        assert set(top["target"].map(taste)) == {wanted}


@pytest.mark.parametrize("edges", [[(0, 1)], [(0, 1), (1, 2), (0, 2)]])
def test_a_tiny_graph_gets_answers_and_no_scores(edges):
    graph = gcl.Graph.from_edges(*np.transpose(edges), num_nodes=3)
    found = gcl.Recommender.fit(0, graph, SMALL, steps=2)
    assert found.estimate is None
    missing = {(i, j) for i in range(3) for j in range(3) if i != j} - {*edges}
    assert {*map(tuple, found.top().values[:, :2])} == missing - {e[::-1] for e in edges}


def test_the_command_fits_and_then_serves(run):  # noqa: F811
    purchases().to_csv("bought.csv", index=False)
    Path("new.csv").write_text("user,item\nann,i1\nann,i4\n")
    Path("pairs.csv").write_text("item,user\ni1,u1\ni2,u1\n")
    quick = "--steps 30 --set width=16 --set temperature=0.2"
    status, out, _ = run(f"recommend --edges bought.csv --top 3 --pairs pairs.csv {quick} --out a")
    assert status == 0 and "No training: Adamic-Adar" in out
    assert "No training: item to item" in Path("a/report.html").read_text()
    assert json.loads(Path("a/metrics.json").read_text())["estimate"]["roc_auc"] > 80
    assert run("recommend --model a --edges new.csv --top 3 --out b")[0] == 0
    for file, count in (("a/links", 3 * (USERS + 1)), ("a/pairs", 2), ("b/links", 3)):
        links = pd.read_csv(f"{file}.csv")
        saved = gcl.Recommender(gcl.runs.load(Path(file).parent).model)
        assert len(links) == count
        assert_allclose(saved.score(links["source"], links["target"]), links["score"], rtol=1e-5)
    assert list(links.columns) == ["source", "target", "rank", "score"]
    assert set(links["target"].map(taste)) == {1} and set(links["source"]) == {"ann"}

    status, out, _ = run("recommend --model b --for ann --top 3")
    assert status == 0 and all(f" {item} " in out for item in links["target"])
    for command, message in (
        ("--model a --for ann", "There is no user 'ann'"),
        ("--edges bought.csv --for zoe", "There is no user 'zoe'"),
        ("--edges bought.csv --pairs new.csv", "There is no user 'ann'"),
        ("--edges bought.csv --out a", "already holds a finished run"),
        ("--edges bought.csv --method gca", "does not score pairs"),
        ("--model a --steps 3", "not trained again"),
        ("--model a --candidates stock", "no file or node column"),
        ("--edges bought.csv --resume", "--resume needs"),
    ):
        status, _, errors = run(f"recommend {command}")
        assert status == 1 and message in errors
    assert not Path("runs").exists()


def test_score_without_weights_is_the_inner_product(fitted):
    statistics = {"catalog": fitted.catalog}
    plain = gcl.Recommender(dataclasses.replace(fitted.model, statistics=statistics))
    top, z = plain.top(k=5), pd.DataFrame(fitted.embeddings, fitted.nodes["id"])
    products = np.sum(z.loc[top["source"]].values * z.loc[top["target"]].values, 1)
    assert_allclose(top["score"], products, rtol=1e-5)
    assert np.mean(top["source"].map(taste) == top["target"].map(taste)) > 0.95


def test_candidates_filter_the_full_ranking(fitted, caplog):
    allowed, full = [f"i{i}" for i in range(0, ITEMS, 2)], fitted.top(k=ITEMS)
    expected = full[full["target"].isin(allowed)].groupby("source").head(4)
    actual = fitted.top(k=4, candidates=[*allowed, "i0", "unsold"])
    assert_array_equal(actual[["source", "target"]], expected[["source", "target"]])
    assert "such as 'unsold'" in caplog.text
    with pytest.raises(ValueError, match="No item is among the 1 `candidates`, such as 'u1'"):
        fitted.top(candidates=["u1"])


def test_candidates_come_from_a_file_or_a_column(fitted, tmp_path):
    items = pd.DataFrame({"item": ["i1", "i2", "i3"], "stock": [True, False, True]})
    items.assign(genre=["Jazz", "pop|jazz", "acid jazz"]).to_csv(
        tmp_path / "items.csv", index=False
    )
    (tmp_path / "bare.txt").write_text("i4\ni5\n")
    (tmp_path / "named.csv").write_text("price,item\n3,i6\n")

    def list_targets(candidates, **reading):
        result = gcl.runs.recommend(model=fitted.model, candidates=candidates, **reading)
        return sorted(set(result.links["target"]))

    assert list_targets(tmp_path / "bare.txt") == ["i4", "i5"]
    assert list_targets(str(tmp_path / "named.csv")) == ["i6"]
    assert list_targets("stock", nodes=items) == ["i1", "i3"]
    assert list_targets("genre=jazz", nodes=tmp_path / "items.csv") == ["i1", "i2"]
    for condition, message in (("genre", "line 2: 'Jazz'.*neither"), ("genre=x", "No target")):
        with pytest.raises(ValueError, match=message):
            list_targets(condition, nodes=tmp_path / "items.csv")


@pytest.mark.parametrize(
    ("column", "high", "low"), [("rating", 5, 1), ("sign", 1, -1), ("weight", 1, 0)]
)
def test_pairs_without_positive_feedback_are_known_but_no_evidence(column, high, low):
    liked = purchases()[: 8 * USERS]
    items = [f"i{(int(name[1:]) + 1) % ITEMS}" for name in liked["item"]]
    frame = pd.concat([liked.assign(value=high), liked.assign(item=items, value=low)])
    tables = gcl.tables.read(frame.rename(columns={"value": column}))
    recommender = gcl.Recommender.fit(0, tables, SMALL, steps=5)
    top = recommender.top(k=ITEMS)
    assert len(top) == USERS * (ITEMS - 16)
    assert top.merge(frame, left_on=["source", "target"], right_on=["user", "item"]).empty
    best = top[top["rank"] <= 5]
    assert np.mean(best["source"].map(taste) == best["target"].map(taste)) > 0.95


def test_only_low_ratings_are_refused():
    with pytest.raises(ValueError, match="no likes to learn from"):
        gcl.Recommender.fit(0, gcl.tables.read(purchases().assign(rating=-1)))


def test_recent_edges_count_more_and_new_sources_are_scored_apart(tmp_path):
    """Users are active one after another, and each changes taste after six of 14 purchases."""
    rng, rows = np.random.default_rng(0), []
    for user in range(USERS):
        for shift, count in ((1, 6), (0, 8)):
            items = TASTES * rng.choice(ITEMS // TASTES, count, replace=False)
            rows += [
                (f"u{user}", f"i{i}") for i in items + (user + shift * (1 + user % 2)) % TASTES
            ]
    frame = pd.DataFrame(rows, columns=["user", "item"]).assign(time=range(len(rows)))
    result = gcl.runs.recommend(edges=frame, method=SMALL, steps=5, top=5, out=tmp_path)
    assert np.mean(result.links["source"].map(taste) == result.links["target"].map(taste)) > 0.95
    held_out, new = result.metrics["held_out"], result.metrics["new_sources"]
    assert (held_out["strategy"], held_out["sources"]) == ("newest of each source", 81)
    assert (new["sources"], new["edges"]) == (9, 9 * 14)
    assert "9 sources had no edge" in (tmp_path / "report.html").read_text("utf-8")
    loaded = gcl.Recommender(gcl.load(tmp_path / "model.safetensors"))
    pd.testing.assert_frame_equal(loaded.top(k=5), result.links)


def test_a_baseline_that_is_ahead_is_mixed_into_the_score(monkeypatch):
    for name, term in TERMS.items():  # The fitted score prefers the targets of other tastes.
        weight = 1 if name == "embeddings" else -20 * (name == "second hop")
        weight += 1e-3 * (name == "close targets")
        monkeypatch.setitem(TERMS, name, term._replace(default=weight, lower=weight, upper=weight))
    recommender = gcl.Recommender.fit(0, gcl.tables.read(purchases()), SMALL, steps=0)
    ndcg = {name: row["ndcg@20"] for name, row in recommender.estimate.scores.items()}
    assert ndcg["model"] == max(ndcg.values())
    assert recommender.score_weights[recommender.estimate.fallback] > 0
    top = recommender.top(k=3)
    assert np.mean(top["source"].map(taste) == top["target"].map(taste)) > 0.95


@pytest.mark.parametrize(("is_unipartite", "stop_index"), [(False, 2), (True, 4)])
def test_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, is_unipartite, stop_index):
    edges = purchases()
    if is_unipartite:
        edges = edges.map(lambda name: name[1:]).set_axis(["source", "target"], axis=1)
    options, segments = {"edges": edges, "method": gcl.links(width=16)}, []
    train_segment = trainer.LinkTrainer._train_segment

    def count_segment(*arguments):
        segments.append(None)
        if len(segments) == interrupted_count:
            raise KeyboardInterrupt
        return train_segment(*arguments)

    monkeypatch.setattr(trainer.LinkTrainer, "_train_segment", count_segment)
    monkeypatch.setattr(trainer, "_CHECKPOINT_SECONDS", 0)
    interrupted_count = None
    expected, segment_count = gcl.runs.recommend(**options), len(segments)
    interrupted_count = segment_count + stop_index + 1
    with pytest.raises(KeyboardInterrupt):
        gcl.runs.recommend(**options, out=tmp_path)
    with pytest.raises(ValueError, match="another key"):
        gcl.runs.recommend(**options, out=tmp_path, resume=True, seed=1)
    actual = gcl.runs.recommend(**options, out=tmp_path, resume=True)
    assert len(segments) == 2 * segment_count + 1  # Only the interrupted segment is repeated.
    pd.testing.assert_frame_equal(actual.links, expected.links, check_exact=True)
    assert actual.metrics["scores"] == expected.metrics["scores"]
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_memory_limit_changes_no_result(fitted, monkeypatch):
    monkeypatch.setattr(spill, "get_spill_threshold", lambda: 2000)
    limited = gcl.Recommender.fit(0, gcl.tables.read(purchases()), SMALL, steps=30)
    assert limited.score_weights == pytest.approx(fitted.score_weights, abs=0.01)
    pd.testing.assert_frame_equal(limited.top(k=3), fitted.top(k=3), atol=1e-3)


@pytest.mark.parametrize("has_type_column", [False, True])
def test_nodes_without_edges_join_the_side_that_they_resemble(has_type_column):
    edges = purchases()
    nodes = pd.DataFrame({"id": [*edges["user"].unique(), "u99", *edges["item"].unique(), "i99"]})
    is_user = nodes["id"].str.startswith("u")
    if has_type_column:  # The ids then say nothing.
        names = {name: f"n{index}" for index, name in enumerate(nodes["id"])}
        edges, nodes = edges.map(names.get), nodes.map(names.get).assign(role=is_user)
    tables = gcl.tables.read(edges, nodes)
    sources, targets = get_source_target_masks(tables)
    assert set(tables.ids[sources]) == set(nodes["id"][is_user])
    assert_array_equal(targets, ~sources)
