"""The predictor's parts, its estimate, similar nodes and clusters, against plain formulas."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import jaxgcl as gcl
from jaxgcl.evaluate.metrics import compute_metrics
from jaxgcl.graph.host_graph import to_host_graph
from jaxgcl.tasks.prediction import ridge
from jaxgcl.tasks.prediction.features import FeatureExtractor, PredictorFeatures
from jaxgcl.tasks.prediction.folds import list_folds
from jaxgcl.tasks.prediction.forest import Forest
from jaxgcl.tasks.similarity import find_nearest_rows


@pytest.mark.parametrize(("rows", "columns"), [(40, 6), (12, 30), (450, 6)])
def test_ridge_leaves_rows_and_folds_out_as_refitting_would(rows, columns, monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", np.array([0.3]))
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(rows, k)).astype(np.float32) for k in (columns, 2))
    penalty = 0.3 * x.var(0).sum()

    def refitted(seen, row):
        centred = x[seen] - x[seen].mean(0)
        weights = np.linalg.solve(
            centred.T @ centred + penalty * np.eye(columns), centred.T @ y[seen]
        )
        return (x[row] - x[seen].mean(0)) @ weights + y[seen].mean(0)

    folds = list_folds(np.arange(rows) % 3)
    model, fold_models, left_out = ridge.Ridge.fit(x, y, folds)
    assert_allclose(left_out, [refitted(np.arange(rows) != i, i) for i in range(rows)], atol=1e-4)
    for fold, fold_model in zip(folds, fold_models, strict=True):
        assert_allclose(fold_model.apply(x[fold.validation]), refitted(*fold), atol=1e-4)
    assert_allclose(model.apply(x), refitted(slice(None), slice(None)), atol=1e-4)


def test_curved_ridge_is_kernel_ridge(monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", np.array([0.5]))
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(30, k)).astype(np.float32) for k in (9, 1))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    centring = np.eye(30) - 1 / 30
    kernel = centring @ np.exp(2 * (x @ x.T - 1)) @ centring
    expected = kernel @ np.linalg.solve(kernel + 0.5 * kernel.trace() / 30 * np.eye(30), y)
    assert_allclose(
        ridge.Ridge.fit(x, y, list_folds(np.arange(30) % 3), 2)[0].apply(x),
        expected + y.mean(),
        atol=2e-3,
    )


def test_the_forest_finds_a_step_and_does_not_recall_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 3)).astype(np.float32)
    y = np.c_[x[:, 1] > 0.5, rng.normal(size=600)].astype(np.float32)
    forest, unseen = Forest.fit(x[:300], y[:300], rng)
    assert np.mean((forest.apply(x[300:])[:, 0] > 0.5) == y[300:, 0]) > 0.95
    recalled, honest = (
        np.corrcoef(p[:, 1], y[:300, 1])[0, 1] for p in (forest.apply(x[:300]), unseen)
    )
    assert honest < 0.15 and recalled > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_measures_equal_scikit_learns_on_a_resample(seed):
    rng = np.random.default_rng(seed)
    rows, p = rng.integers(200, size=200), rng.random(200).round(1)  # With ties.
    truth, weights = (rng.random(200) < p / 3).astype(int), np.bincount(rows, minlength=200)[None]
    x, tags = rng.normal(size=200), rng.random((200, 4))
    flags = tags + rng.normal(size=tags.shape) / 4 > 0.5
    found = compute_metrics(truth, np.c_[1 - p, p], weights) | compute_metrics(x + p, x, weights)
    expected = {
        "pr_auc": metrics.average_precision_score(truth[rows], p[rows]),
        "roc_auc": metrics.roc_auc_score(truth[rows], p[rows]),
        "accuracy": metrics.accuracy_score(truth[rows], p[rows] > 0.5),
        "macro_f1": metrics.f1_score(truth[rows], p[rows] > 0.5, average="macro"),
        "r2": metrics.r2_score((x + p)[rows], x[rows]),
        "mae": p[rows].mean() / 100,
    }
    assert_allclose([found[name][0] / 100 for name in expected], list(expected.values()), 1e-5)
    assert next(iter(found)) == "pr_auc"
    micro = metrics.f1_score(flags[rows], tags[rows] > 0.5, average="micro")
    assert_allclose(compute_metrics(flags, tags, weights)["micro_f1"], 100 * micro, 1e-5)
    ranks = compute_metrics(x + p, x, np.ones((1, 200)))["rank_correlation"]
    assert_allclose(ranks, 100 * scipy.stats.spearmanr(x + p, x).statistic)


def test_a_nodes_own_label_never_reaches_its_evidence(planted):
    graph, z = to_host_graph(planted.graph), planted.graph.host_features()
    evidence, rows = (
        PredictorFeatures(FeatureExtractor.fit(graph, z, {}, np.arange(9)), graph, z),
        np.arange(len(z)),
    )
    y = np.eye(3, dtype=np.float32)[planted.labels]
    before = evidence.compute_label_features(rows, evidence.propagate_labels(rows, y), y.mean(0))
    changed = np.r_[y[:1, [1, 2, 0]], y[1:]]
    after = evidence.compute_label_features(
        rows, evidence.propagate_labels(rows, changed), y.mean(0)
    )
    assert_allclose(after[0], before[0], atol=1e-6)
    assert np.abs(after[1:] - before[1:]).max() > 0.05


@pytest.fixture(scope="module")
def noisy():
    graph, labels, _ = gcl.datasets.planted(3000, classes=3, columns=12, noise=6, degree=3)
    return graph, dict(gcl.evaluate.baselines(graph))["two hops"], labels


def test_probabilities_are_calibrated_and_the_estimate_holds(noisy):
    graph, z, labels = noisy
    predictor, estimate = gcl.tasks.Predictor.fit(graph, z, np.r_[labels[:900], [-1] * 2100])
    found = predictor.predict(graph, z)[900:]
    right = found.predicted == labels[900:]
    low, high = estimate.intervals["accuracy"]
    assert 50 < low < 100 * right.mean() < high < 95
    thirds = pd.qcut(found.confidence, 3)
    gaps = (found.confidence - right).groupby(thirds, observed=True).mean()
    assert gaps.abs().max() < 0.06


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_are_estimated_at_chance(noisy, seed):
    graph, z, _ = noisy
    labels = np.r_[np.random.default_rng(seed).random(500) < 0.1, [-1] * 2500]
    estimate = gcl.tasks.Predictor.fit(graph, z, labels)[1]
    assert abs(estimate.scores["roc_auc"] - 50) < 3 * estimate.spreads["roc_auc"]
    assert (
        estimate.scores["pr_auc"] < 16
        and estimate.scores["accuracy"] < 100 - 100 * labels[:500].mean() + 0.5
    )


@given(st.integers(0, 99), st.integers(1, 30))
def test_nearest_rows_are_those_of_a_full_sort(seed, top):
    rng = np.random.default_rng(seed)
    z, row = rng.normal(size=(20, 4)).astype(np.float32), rng.integers(20)
    cosines = metrics.pairwise.cosine_similarity(z)[row]
    rows, found = find_nearest_rows(z, row, top)
    assert_array_equal(rows, np.argsort(-cosines)[1 : top + 1])
    assert_allclose(found, cosines[rows], atol=1e-6)


@pytest.mark.parametrize("count", [2, 5, 12])
def test_the_number_of_clusters_is_found(count):
    truth = np.arange(600) % count
    z = np.eye(16)[truth] + np.random.default_rng(0).normal(size=(600, 16)) / 12
    assert metrics.adjusted_rand_score(truth, gcl.evaluate.cluster(z)) == 1


def test_equal_rows_are_one_cluster():
    assert_array_equal(gcl.evaluate.cluster(np.ones((9, 3)), 4), 0)


def test_rounding_does_not_choose_the_ridge_penalty():
    """With as many landmarks as rows, small penalties interpolate and score nearly alike."""
    rng = np.random.default_rng(0)
    y = np.eye(3)[np.arange(200) % 3]
    x = y @ rng.normal(size=(3, 64)) + 3 * rng.normal(size=(200, 64))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    weights = [
        ridge.Ridge.fit(x + 1e-7 * rng.normal(size=x.shape), y, list_folds(np.arange(200) % 10), 2)[
            0
        ].weights
        for _ in range(12)
    ]
    assert np.ptp(weights, 0).max() < 1e-3
