"""The parts of the recommender that need no training: pairs, splits, the filter and ranking."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl import devices
from jaxgcl.evaluate.ranking import PairScorer
from jaxgcl.preprocess.interaction_graph import InteractionGraph
from jaxgcl.preprocess.pairs import PairTable, RatingScale
from jaxgcl.tasks.recommendation import graph_filter
from jaxgcl.tasks.recommendation.splitting import split_pairs

USER_COUNT, ITEM_COUNT = 25, 30


def build_graph(seed, **attributes):
    """Return 200 distinct pairs. Each of `attributes` maps a generator to a column."""
    rng = np.random.default_rng(seed)
    users, items = np.divmod(rng.choice(USER_COUNT * ITEM_COUNT, 200, replace=False), ITEM_COUNT)
    edges = gcl.Edges(users, USER_COUNT + items, **{k: f(rng) for k, f in attributes.items()})
    return gcl.HostGraph.of(edges, {"user": USER_COUNT, "item": ITEM_COUNT})


def draw_ratings(rng):
    return rng.integers(1, 6, 200).astype(float)


def prune(x, k):
    return x * (x > -np.sort(-x)[:, k, None] * 1.00001)


def divide_rows(x, divisors):
    return x / np.maximum(divisors, 1e-30)[:, None]


def compute_neighbors(r, k):
    """The k largest cosines between columns, in which a row counts by its sum to the power -½."""
    gram = r.T @ divide_rows(r, r.sum(1) ** 0.5)
    norms = np.diag(gram) ** 0.5
    return prune(divide_rows(divide_rows(gram, norms).T, norms) * (1 - np.eye(len(gram))), k)


@pytest.mark.parametrize("seed", range(3))
def test_signals_match_dense_formulas(seed, monkeypatch):
    for name, value in {"_NEIGHBOR_COUNT": 8, "_CLOSE_COUNT": 4, "_SIGNAL_SIZE": 6}.items():
        monkeypatch.setattr(graph_filter, name, value)
    columns = {"weights": lambda rng: rng.uniform(1, 3, 200), "times": lambda rng: rng.random(200)}
    graph = build_graph(seed, ratings=draw_ratings, **columns)
    r, ratings, times = np.zeros((3, USER_COUNT, ITEM_COUNT))
    edges, cells = graph.edges, (graph.edges.senders, graph.edges.receivers - USER_COUNT)
    r[cells] = edges.weights * np.maximum(edges.ratings / 2.5 - 1, 0)
    r = np.log2(1 + r / np.median(r[r > 0]))
    ratings[cells], times[cells] = edges.ratings, edges.times
    ages = ((times * (r > 0))[:, None] > times[:, :, None]).sum(2)
    items, users = compute_neighbors(r, 8), compute_neighbors(r.T, 8)
    similar, close = divide_rows(items, items.sum(1) ** 0.5), prune(items, 4) ** 3
    close = divide_rows(close, close.sum(1) ** 0.75)
    links = divide_rows(divide_rows(r, r.sum(1) ** 0.25).T, r.sum(0) ** 0.2).T
    products = {
        "similar targets": r @ similar,
        "close targets": r @ close,
        "second hop": prune(r @ close, 4) @ close,
        "similar sources": users @ links,
        "close sources": prune(users, 4) ** 3 @ links,
        "latest targets": r * 0.5 ** (ages / 3) @ similar,
        "recent targets": r * 0.5 ** (ages / 15) @ similar,
        "dislikes": np.maximum(2.5 - ratings, 0) * (ratings > 0) @ similar,
    }
    # Each call computes only the similarities that the earlier ones did not need.
    instance = graph_filter.GraphFilter(InteractionGraph.fit(graph, "robust", None))
    blocks = [instance.compute_signals(x, products) for x in np.split(np.arange(USER_COUNT), [1])]
    for name, product in products.items():
        kept = prune(product * (ratings == 0), 6)
        roots = np.sqrt(divide_rows(kept, kept.max(1)))
        floors = roots.min(1, initial=1, where=roots > 0) * (roots > 0).sum(1) / 7
        actual = sp.vstack([block[name] for block in blocks]).toarray()
        assert_allclose(actual[:, USER_COUNT:], (roots - floors[:, None]).clip(0), atol=1e-5)


def test_paths_through_a_hub_are_bounded(monkeypatch):
    monkeypatch.setattr(graph_filter, "_MIN_PATH_BUDGET", 0)
    matrix = sp.csr_array(np.r_[np.ones((1, 2000), "f"), np.eye(2000, dtype="f")])
    lengths = np.diff(graph_filter._sample_long_rows(matrix).indptr)
    assert 100 < lengths[0] < 350 and (lengths[1:] == 1).all()  # The budget allows 299.


def test_latest_rating_decides_and_merging_keeps_it():
    nan = np.nan
    rows = [(0, 1, 1, 5), (0, 1, 2, 1), (0, 2, 4, 5), (0, 2, 3, 1), (0, 3, 1, 2), (0, 3, 5, nan)]
    rows += [(1, 2, 1, 1), (2, 1, 2, 5), (1, 3, nan, nan), (2, 3, 1, 3), (3, 3, 1, 5)]
    senders, receivers, times, ratings = np.transpose(rows)
    edges = gcl.Edges(senders.astype(int), receivers.astype(int), times=times, ratings=ratings)
    table = PairTable.from_graph(gcl.HostGraph.of(edges, 4), scale := RatingScale.fit(ratings))
    assert_array_equal(table.pairs, np.transpose(np.triu_indices(4, 1)))
    assert_allclose(table.weights, [0, 1, 0, 0, 1, 0.2])
    assert_array_equal(table.find_likes(scale), [0, 1, 0, 0, 1, 0])
    assert_array_equal(table.times[[0, 2, 4]], [[1, 2], [1, 5], [-np.inf] * 2])
    for merged, original in zip(table.merge(table), table, strict=True):
        assert_array_equal(merged, original)
    added = PairTable(table.pairs[:3], np.array([1, 0, 1]), ratings=np.array([5, 1, nan]))
    assert_allclose(table.merge(added).weights, [1, 0, 0, 0, 1, 0.2])


@given(st.integers(0, 99), st.sampled_from(["random", "newest", "newest of each source"]))
def test_split_holds_out_only_likes_that_its_history_lacks(seed, strategy):
    graph = build_graph(
        seed, ratings=lambda rng: draw_ratings(rng).clip(3) * (rng.random(200) < 0.8)
    )
    times = np.random.default_rng(seed).random(200) + graph.edges.senders * ("each" in strategy)
    if strategy != "random":
        graph = graph.with_edges(graph.edges._replace(times=times))
    split = split_pairs(InteractionGraph.fit(graph, "robust", None), np.random.default_rng(seed))
    assert split.strategy == strategy or strategy == "newest"  # It may have too few sources.
    senders, receivers = graph.edges[:2]
    for history, truth, new_truth in split[:2]:
        is_hit, is_known = (x[senders, receivers] > 0 for x in (truth + new_truth, history.known))
        assert (graph.edges.ratings[is_hit] > 3).all() and not (is_hit & is_known).any()
        assert history.known.sum(1)[truth.nonzero()[0]].all()
        assert not history.known.sum(1)[new_truth.nonzero()[0]].any()
        is_later = (senders[:, None] == senders) & (times[:, None] > times)
        assert strategy == "random" or not is_later[is_known][:, is_hit].any()


def test_public_holdout_takes_no_low_rating_and_baselines_ignore_them():
    graph = build_graph(0, ratings=draw_ratings)
    split = gcl.evaluate.hold_out_edges(graph, 0.5)
    edges = split.graph.edges
    assert np.sum(edges.ratings <= 3) == np.sum(graph.edges.ratings <= 3)
    degrees = gcl.evaluate.link_baselines(split)["popularity"].right[:, 0] - 1
    assert degrees.sum() == 2 * np.sum(edges.ratings > 2.5)


@given(st.integers(1, 200), st.integers(1, 12), st.integers(0, 99))
@settings(max_examples=8)
def test_ranking_matches_dense_sort_for_any_tile_size(target_count, k, seed):
    rng, sources, targets = np.random.default_rng(seed), np.arange(3), 3 + np.arange(target_count)
    z = rng.integers(4, size=(3 + target_count, 3)).astype(np.float32)
    excluded, residual = (sp.csr_array(rng.random((len(z),) * 2) < 0.2, dtype="f") for _ in "ab")
    scorer = PairScorer(z.__getitem__, z, z[:, 0], residual.__getitem__)
    scores = z @ z.T + z[:, 0] + residual.toarray()
    scores = np.where((excluded.toarray() > 0) | (np.arange(len(z)) < 3), -np.inf, scores)
    actual = scorer.rank_targets(sources, targets, excluded, k)
    assert_array_equal(actual.scores, -np.sort(-scores[:3, 3:])[:, :k])
    assert_array_equal(actual.scores, np.take_along_axis(scores[:3], actual.targets.clip(0), 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(devices.TUNINGS, "cpu", devices.TUNINGS["cpu"]._replace(tile=8))
        assert_array_equal(scorer.rank_targets(sources, targets, excluded, k), actual)


def test_ties_favor_no_target():
    scorer, excluded = PairScorer.from_embeddings(np.ones((2050, 3))), sp.csr_array((2050, 2050))
    top = scorer.rank_targets(np.arange(50, 2050), np.arange(50), excluded, 5).targets
    for counts, mean in ((np.bincount(top.ravel()), 200), (np.bincount(top[:, 0]), 40)):
        assert len(counts) == 50 and np.abs(counts - mean).max() < 4 * mean**0.5
