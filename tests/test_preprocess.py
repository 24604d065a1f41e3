import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import jaxgcl as gcl
from jaxgcl import preprocess
from jaxgcl.augment import adaptive_rates
from jaxgcl.preprocess import knn_graph

KINDS = ["degree", "eigenvector", "pagerank"]
KARATE = nx.karate_club_graph()
DIVISORS = ((np.arange(34)[:, None] + 1) % np.arange(2, 8) == 0) * 1.0


def convert(network, features=None):
    return gcl.interop.from_networkx(network, features, weight=None)


def edge_rates(graph, kind="degree"):
    rates = adaptive_rates(preprocess.edge_scores(graph, preprocess.centrality(graph, kind)), 0.3)
    edges = zip(*(x.tolist() for x in (graph.senders, graph.receivers, rates)), strict=True)
    return {(s, r): rate for s, r, rate in edges if s != r}


def column_rates(x, rate=0.3):
    graph = convert(KARATE, x)
    return adaptive_rates(preprocess.column_scores(graph, preprocess.centrality(graph)), rate)


@pytest.mark.parametrize(
    ("network", "expected"),
    [  # The first is from the authors' code, and the second from the paper's formula.
        (KARATE.to_directed(), {(1, 0): 0.017417, (0, 1): 0.182718, (0, 11): 0.7, (32, 33): 0}),
        (KARATE, {(0, 1): 0.063680, (0, 11): 0.229151, (5, 16): 0.675994}),
    ],
)
def test_edge_rates_on_the_karate_club(network, expected):
    rates = edge_rates(convert(network))
    assert_allclose([rates[edge] for edge in expected], list(expected.values()), atol=1e-6)


def test_column_rates_ignore_an_empty_column():
    expected = [0, 0.1385, 0.2713, 0.4455, 0.4630, 0.4818]  # From the authors' code.
    assert_allclose(column_rates(DIVISORS), expected, atol=1e-4)
    padded = sp.csr_array(np.c_[DIVISORS, np.zeros((34, 9))])
    assert_allclose(column_rates(padded)[:6], expected, atol=1e-4)
    assert not column_rates(padded, 0.0).any()


@pytest.mark.parametrize("kind", KINDS)
def test_equal_centralities_give_the_base_rate(kind):
    for network in (nx.cycle_graph(12), nx.grid_2d_graph(4, 5, periodic=True)):
        assert_allclose(list(edge_rates(convert(network), kind).values()), 0.3, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_every_component_gets_useful_rates(kind):
    parts = [KARATE, nx.path_graph(2), nx.star_graph(5), nx.empty_graph(2)]
    rates = edge_rates(convert(nx.disjoint_union_all(parts)), kind)
    assert np.isfinite(list(rates.values())).all()
    assert rates[5, 16] - rates[0, 1] > 0.2
    chain = edge_rates(convert(nx.path_graph(6, nx.DiGraph)), kind)
    assert np.isfinite(list(chain.values())).all()
    assert edge_rates(convert(nx.empty_graph(3)), kind) == {}


def test_centralities_match_networkx():
    directed = nx.gnp_random_graph(30, 0.08, 0, directed=True)
    for network in (KARATE, directed):
        ours = preprocess.centrality(gcl.interop.from_networkx(network), "pagerank")
        assert_allclose(ours, list(nx.pagerank(network, tol=1e-12, max_iter=999).values()), 1e-6)
    ours = preprocess.centrality(convert(KARATE), "eigenvector")
    theirs = list(nx.eigenvector_centrality_numpy(KARATE).values())
    assert_allclose(ours / np.linalg.norm(ours), theirs, atol=1e-6)


@pytest.mark.parametrize("distance", ["cosine", "jaccard"])
@pytest.mark.parametrize("density", [0.08, 0.5])
def test_neighbours_match_brute_force(distance, density, monkeypatch):
    monkeypatch.setattr(knn_graph, "_TILE_ENTRIES", 1)
    x = sp.random_array((150, 60), density=density, rng=0).toarray()
    x[:, 0] += ~x.any(1)
    expected = cdist(*[x > 0 if distance == "jaccard" else x] * 2, distance) + 9 * np.eye(150)
    found = preprocess.nearest_neighbours(sp.csr_array(x), 7, distance)
    assert_allclose(found.distances, np.sort(expected)[:, :7], atol=1e-6)
    assert_allclose(np.take_along_axis(expected, found.indices, 1), found.distances, atol=1e-6)


def test_ties_go_to_the_lower_index_and_never_to_the_node():
    found = preprocess.nearest_neighbours(np.r_[np.ones((3, 2)), np.zeros((1, 2))], 99)
    assert found.indices.tolist() == [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]]
    assert preprocess.nearest_neighbours(np.ones((1, 2)), 3).indices.shape == (1, 0)


def test_jaccard_on_dense_features_is_refused(graph):
    with pytest.raises(ValueError, match="cosine"):
        preprocess.nearest_neighbours(graph, 3, "jaccard")


@pytest.mark.filterwarnings("ignore:Cannot cache compiled function")  # As it is unoptimised.
def test_approximate_neighbours_have_high_recall():
    x = gcl.datasets.planted(1500, columns=16, noise=1).graph.host_features()
    exact, rough = (preprocess.nearest_neighbours(x, 10, exact=e).indices for e in (True, False))
    assert (exact[:, :, None] == rough[:, None]).any(2).mean() > 0.95
    assert (rough != np.arange(1500)[:, None]).all()


def robust(x):
    return preprocess.scale(x, "robust", preprocess.fit_scaling(x, "robust"))


@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.6, 1]))
def test_robust_scaling_matches_its_formula_in_any_units_and_storage(seed, density):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(31, 8)) * (rng.random((31, 8)) < density)
    x[:, 0] += 3 * (density > 0.5)
    y = x - np.median(x, 0) * ((x != 0).mean(0) > 0.95)
    y = np.arcsinh(y / [np.median(abs(c[c != 0])) if c.any() else 1 for c in y.T])
    expected = y / np.sqrt(1 + (y * y).sum(1, keepdims=True))
    rescaled = (x * 10.0 ** rng.integers(-9, 9, 8)).astype(np.float32)
    assert_allclose(robust(rescaled), expected, atol=1e-4)
    assert_allclose(robust(sp.csr_array(rescaled)).toarray(), expected, atol=1e-4)


def test_row_scaling_keeps_signs_and_zero_rows():
    x = np.array([[3, -1], [0, 0]], np.float32)
    assert_array_equal(preprocess.scale(x, "sum", {}), [[0.75, -0.25], [0, 0]])


def test_structural_features_do_not_depend_on_numbering():
    order = np.random.default_rng(0).permutation(34)
    a = convert(KARATE).adjacency()
    original, moved = (
        preprocess.structural_features(gcl.interop.from_scipy(m)) for m in (a, a[order][:, order])
    )
    assert_allclose(moved, original[order], atol=2e-4)


@pytest.mark.parametrize("noise", [1, 4])
@pytest.mark.parametrize("share", [0.9, 0.6, 0.1])
def test_measured_homophily_is_the_planted_one_whatever_the_noise(share, noise):
    graph = gcl.datasets.planted(4000, homophily=share, noise=noise, columns=64).graph
    above_chance = max((6 * share - 1) / 5, 0)  # There are six classes.
    assert preprocess.edge_agreement(graph).homophily == pytest.approx(above_chance, abs=0.12)


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_centring_matches_its_formula_and_leaves_constants_unscaled(store):
    x = sp.random_array((40, 9), density=0.3, rng=0).toarray().astype(np.float32)
    found = preprocess.Centring.fit(store(x))
    assert_allclose(found.mean, x.mean(0), rtol=1e-5)
    assert_allclose(found.deviation, (x - x.mean(0)).std(), rtol=1e-5)
    assert preprocess.Centring.fit(store(np.full((7, 3), 0.1, np.float32))).deviation == 1
