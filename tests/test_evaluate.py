import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import jaxgcl as gcl
from jaxgcl import evaluate
from tests import formulas

RNG = np.random.default_rng(0)
LABELS = np.arange(300) % 3
Z = np.eye(3)[LABELS] + RNG.normal(0, 0.6, (300, 3))
SPLITS = evaluate.random_splits(LABELS, 2, 0.2, 0.2)


def test_test_labels_change_no_choice():
    wrong = LABELS.copy()
    wrong[SPLITS[0].test] = (wrong[SPLITS[0].test] + 1) % 3
    a, b = (evaluate.linear_probe(Z, y, SPLITS[0]) for y in (LABELS, wrong))
    assert (a.strength, a.validation) == (b.strength, b.validation)
    assert a.accuracy > 70 > 30 > b.accuracy


def test_masks_with_a_column_per_split_give_a_score_each():
    masks = [np.stack([np.isin(np.arange(300), s[i]) for s in SPLITS], 1) for i in range(3)]
    by_mask, by_index = (evaluate.linear_probe(Z, LABELS, s).accuracy for s in (masks, SPLITS))
    assert len(by_mask) == 2
    assert_allclose(by_mask, by_index)


@pytest.mark.parametrize("missing", [-1, np.nan, None, ""])
def test_unlabelled_nodes_and_a_class_of_one(missing):
    numeric = isinstance(missing, int | float)
    labels = np.array([missing] * 100 + [(c if numeric else str(c)) for c in [7, *LABELS[101:]]])
    z = np.eye(3)[LABELS]
    assert (evaluate.linear_probe(z, labels).accuracy == 100).all()
    predicted = evaluate.predict(z, labels)
    assert_array_equal(predicted.classes.astype(float), LABELS)
    assert (predicted.confidence > 0.9).all()


def test_imbalance_shows_in_f1_and_auc():
    labels = np.arange(2000) % 20 == 0
    scores = evaluate.linear_probe(RNG.normal(size=(2000, 4)), labels).summary()
    assert scores["accuracy"] > 94
    assert scores["macro_f1"] < 55 and scores["roc_auc"] < 60


def test_overlapping_splits_are_refused():
    with pytest.raises(ValueError, match="overlap"):
        evaluate.linear_probe(Z, LABELS, [(SPLITS[0].train, SPLITS[0].train, SPLITS[0].test)])


def test_splits_per_class_hold_their_shares():
    (split,) = evaluate.random_splits(LABELS, 1, 0.6, 0.2, per_class=True)
    assert [np.bincount(LABELS[part]).tolist() for part in split] == [[60] * 3, [20] * 3, [20] * 3]


def test_the_two_hop_baseline_is_two_hops(planted):
    z, s = dict(evaluate.baselines(planted.graph)), formulas.operator(planted.graph)
    x = s @ s @ formulas.unit(planted.graph.host_features())
    assert_allclose(z["two hops"] @ z["two hops"].T, x @ x.T, atol=1e-5)


def test_scaled_baselines_ignore_the_units_of_columns(planted):
    graphs = (
        planted.graph.with_features(planted.graph.host_features() * units)
        for units in (1, 10.0 ** np.arange(12))
    )
    a, b = (dict(evaluate.baselines(graph, "robust"))["both"] for graph in graphs)
    assert_allclose(a @ a.T, b @ b.T, atol=1e-4)


def test_held_out_edges_leave_in_both_directions(graph):
    split = evaluate.hold_out_edges(graph, 0.3)
    before, after = (g.adjacency().toarray() for g in (graph, split.graph))
    held = np.zeros((30, 30), bool)
    held[tuple(split.positive.T)] = True
    assert_array_equal(after, before * ~(held | held.T))
    assert (before + before.T)[held].all()
    assert not (before + before.T + np.eye(30))[tuple(split.negative.T)].any()
    assert len(np.unique(split.negative, axis=0)) == held.sum()


def test_links_clusters_and_similar_nodes_follow_the_classes():
    data = gcl.datasets.planted(300, homophily=1, noise=0.1)
    z = data.graph.host_features()
    assert evaluate.link_prediction(z, evaluate.hold_out_edges(data.graph))["roc_auc"] > 85
    assert evaluate.clustering_scores(z, data.labels) == pytest.approx({"nmi": 100, "ari": 100})
    near = evaluate.most_similar(z, 5, 20).indices
    assert 5 not in near
    assert data.labels[near].tolist() == [data.labels[5]] * 20
    assert evaluate.svm_accuracy(z, data.labels, folds=2).tolist() == [100, 100]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_probe_probabilities_match_scikit_learn(class_count, convert, monkeypatch):
    monkeypatch.setattr("jaxgcl.evaluate.logistic_probe._STRENGTHS", np.array([3.0]))
    labels = LABELS % class_count
    classifier = LogisticRegression(C=3, tol=1e-8).fit(formulas.unit(Z), labels)
    expected = classifier.predict_proba(formulas.unit(Z)).max(1)
    assert_allclose(evaluate.predict(convert(Z), labels).confidence, expected, atol=2e-3)
