"""The default method on typed, bare, directed and growing graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import normalize

import jaxgcl as gcl
from jaxgcl import preprocess
from jaxgcl.graph.heterogeneous import TypedGraph, propagate_typed, relation_means
from jaxgcl.preprocess import relations

KEY, N = jax.random.key(0), 600
HOP = gcl.hop(width=128, batch_size=64)
CLASSES = np.arange(N) % 3


def pairs(mixing, count=3000, seed=0, classes=CLASSES):
    """Draw edges between classes in proportion to `mixing[sender's class, receiver's class]`."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(N, size=(2, 12 * count))
    kept = rng.random(len(a)) < np.asarray(mixing)[classes[a], classes[b]]
    return gcl.Edges(a[kept][:count], b[kept][:count])


def noisy(noise, columns=32, classes=CLASSES, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(3, columns))[classes] + noise * rng.normal(size=(N, columns))


def accuracy(z, labels=CLASSES, known=60, trained_on=None):
    before = normalize(z if trained_on is None else trained_on)
    probe = RidgeClassifier().fit(before[:known], labels[:known])
    return probe.score(normalize(z)[known : len(labels)], labels[known:])


def fitted(graph, method=HOP, steps=0):
    model = gcl.fit(KEY, graph, method, steps=steps)
    return model, model.embed(graph), model.method.blocks(model.statistics)


ALIKE, ANY = 0.04 + 0.96 * np.eye(3), np.ones((3, 3))


@pytest.fixture(scope="module")
def shop():
    """Customers use a few cards of their own class, and many shops at random."""
    rng = np.random.default_rng(0)
    users, buyers = np.arange(N).repeat(2), np.arange(N).repeat(12)
    cards = N + 3 * rng.integers(20, size=len(users)) + CLASSES[users]
    shops = N + 60 + rng.integers(40, size=len(buyers))
    codes = np.repeat([0, 1], [len(users), len(buyers)])
    weights = np.where(codes, 1000, 1) * rng.uniform(1, 2, len(codes))
    edges = gcl.Edges(np.r_[users, buyers], np.r_[cards, shops], weights, relations=codes)
    nodes = {"customer": noisy(30, 5), "card": 60, "shop": rng.normal(size=(41, 2))}
    return gcl.HostGraph.of(edges, nodes, relations=("uses", "buys"))


def dense_means(graph, weights):
    """Each relation's matrix of weighted means, `[relation, receiver, sender]`."""
    size, (rows, columns) = graph.edges.shape, (graph.edges.rows, graph.edges.columns)
    a = jnp.zeros((len(graph.names), *size)).at[graph.relations, rows, columns].add(weights)
    total = a.sum(2, keepdims=True)
    return a / jnp.where(total > 0, total, 1)


@pytest.mark.parametrize("directed", [False, True])
def test_typed_propagation_and_its_gradients_match_the_dense_formula(directed):
    rng = np.random.default_rng(1)
    ends, codes = rng.integers(11, size=(2, 60)), rng.integers(2, size=60)
    edges = gcl.Edges(*ends, rng.uniform(1, 5, 60), relations=codes)
    host = gcl.HostGraph.of(edges, {"a": 5, "b": 7}, relations=("x", "y"), directed=directed)
    graph, x = TypedGraph.of(host), rng.normal(size=(12, 3)).astype(np.float32)
    real = np.asarray(graph.edges.values) > 0
    assert len(graph.names) == 4 * (1 + directed)
    means = dense_means(graph, graph.edges.values)[:, :12, :12]
    from_b = host.adjacency("y").toarray().T * (np.arange(12) >= 5)
    assert_allclose(means[graph.names.index("y from b")], normalize(from_b, "l1"), atol=1e-6)
    assert_allclose(relation_means(graph, x), means @ x, atol=1e-5)

    def expected(x, weights, shares):
        walk = jnp.tensordot(shares, dense_means(graph, weights * real), 1)[:12, :12]
        walk /= jnp.where(walk.sum(1) > 0, walk.sum(1), 1)[:, None]
        return jnp.sin(walk @ walk @ x).sum()

    def actual(x, weights, shares):
        return jnp.sin(propagate_typed(graph.with_weights(weights * real), x, 2, shares)).sum()

    at = x, graph.edges.values, rng.uniform(1, 3, len(graph.names)).astype(np.float32)
    found = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*at) for f in (actual, expected))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), *found)


def test_the_host_walks_as_the_device_does(shop):
    x = np.random.default_rng(0).normal(size=(shop.num_nodes, 2)).astype(np.float32)
    walked = propagate_typed(TypedGraph.of(shop), x)
    assert_allclose(walked, preprocess.balanced_walk(shop) @ x, atol=1e-5)
    assert not walked[-1].any()  # The last shop has no edges.
    with pytest.raises(ValueError, match="a row for each node of every type"):
        propagate_typed(TypedGraph.of(shop), x[:N])


def test_a_small_relation_counts_and_every_type_is_embedded(shop, tmp_path):
    model, z, blocks = fitted(shop, steps=5)
    assert list(blocks) == ["learned", "smoothed", "own", "role", "position"]
    assert [part.start for part in blocks.values()] == [0, *(p.stop for p in blocks.values())][:-1]
    assert z.shape == (shop.num_nodes, blocks["position"].stop)
    assert accuracy(z[:N]) > 0.9 > 0.5 > accuracy(shop.nodes["customer"])
    assert accuracy(z[shop.rows["card"]], np.arange(60) % 3, known=15) > 0.95
    gcl.save(tmp_path / "model", model)
    # The same graph, with its types and its relations listed in another order.
    moved = np.r_[101 + np.arange(N), 41 + np.arange(60), np.arange(41)]
    a, b, weights, _, codes = shop.edges[:5]
    edges = gcl.Edges(moved[a], moved[b], weights, relations=1 - codes)
    other = gcl.HostGraph.of(edges, dict(reversed(shop.nodes.items())), relations=("buys", "uses"))
    assert_allclose(gcl.load(tmp_path / "model").embed(other)[moved], z, atol=1e-3)


@pytest.mark.parametrize(
    ("nodes", "names", "message"),
    [
        ({"customer": (N, 5), "key": (60, 0), "shop": (41, 2)}, ("uses", "buys"), "type 'key'"),
        (
            {"customer": (N, 2), "card": (60, 0), "shop": (41, 5)},
            ("uses", "buys"),
            "have 2 feature",
        ),
        ({"customer": (N, 5), "card": (60, 0), "shop": (41, 2)}, ("a", "b"), "the same names"),
    ],
)
def test_a_typed_model_refuses_other_types_columns_and_relations(shop, nodes, names, message):
    statistics = HOP.calibrate(shop)
    other = gcl.HostGraph.of(shop.edges, {k: np.ones(v) for k, v in nodes.items()}, relations=names)
    with pytest.raises(ValueError, match=message):
        HOP.prepare(statistics, other)


@pytest.fixture(scope="module")
def growing():
    """A bare graph before and after a tenth of its nodes came, and the first one's model."""
    edges, old = pairs(ALIKE), 540
    ids, order = np.char.add("n", np.arange(N).astype(str)), np.arange(N)[::-1]
    early = edges.take((edges.senders < old) & (edges.receivers < old))
    before = gcl.HostGraph.of(early, old, ids=ids[:old])
    after = gcl.HostGraph.of(gcl.Edges(order[edges[0]], order[edges[1]]), N, ids=ids[order])
    return after, *fitted(before, steps=5)


def test_known_ids_stay_put_and_new_nodes_join_their_neighbours(growing, tmp_path):
    after, model, z, blocks = growing
    gcl.save(tmp_path / "model", model)
    grown = gcl.load(tmp_path / "model").embed(after)[::-1]
    assert list(blocks) == ["learned", "role", "position"]
    assert_allclose(grown[:540, blocks["position"]], z[:, blocks["position"]], atol=1e-5)
    assert np.median(np.sum(normalize(grown[:540]) * normalize(z), 1)) > 0.97
    assert accuracy(grown, known=540, trained_on=z) > 0.95


def test_a_node_that_had_no_edges_is_placed_once_it_has_some():
    edges = pairs(ALIKE)
    early = edges.take((edges.senders >= 30) & (edges.receivers >= 30))
    model, _, blocks = fitted(gcl.HostGraph.of(early, N))
    z = model.embed(gcl.HostGraph.of(edges, N))[::-1, blocks["position"]]
    assert accuracy(z, CLASSES[::-1], known=N - 30) > 0.9


def test_a_refit_from_the_old_model_keeps_the_old_classifier_working(growing):
    after, model, z, _ = growing
    warm = gcl.fit(jax.random.key(1), after, start=model, steps=5)
    assert len(warm.statistics["structure"].positions.scales[0]) == N
    cold = gcl.fit(jax.random.key(1), after, HOP, steps=5)
    kept = [np.sum(normalize(m.embed(after)[::-1][:540]) * normalize(z), 1) for m in (warm, cold)]
    assert np.median(kept[0]) > 0.9 > 0.6 > np.median(kept[1])
    assert accuracy(warm.embed(after)[::-1], known=540, trained_on=z) > 0.95


def test_a_model_with_positions_refuses_an_unrelated_graph(growing):
    after, model, *_ = growing
    with pytest.raises(ValueError, match="knows only 0 of this graph's 600 ids"):
        model.embed(gcl.HostGraph.of(after.edges, N))
    shuffled = np.random.default_rng(0).permutation(after.ids)
    with pytest.raises(ValueError, match="edges do not follow those positions"):
        model.embed(gcl.HostGraph.of(after.edges, N, ids=shuffled))
    later = gcl.HostGraph.of(pairs(ALIKE, seed=1), N, ids=after.ids[::-1])  # Wholly new edges.
    assert accuracy(model.embed(later)) > 0.95


def test_without_positions_a_model_suits_any_graph(growing):
    model, _, blocks = fitted(growing[0], HOP.replace(positions=False))
    assert "position" not in blocks
    assert model.embed(gcl.HostGraph.of(pairs(ANY), N)).shape == (N, 128)


def test_imputation_keeps_observed_rows_and_leaves_unreached_ones_zero():
    a = sp.coo_array(([1, 3, 1, 1], ([0, 1, 2, 4], [2, 2, 3, 5])), (6, 6))
    transition = gcl.SparseMatrix.from_scipy(normalize(a + a.T, "l1"))
    x = np.array([[4.0], [8], [9], [9], [9], [9]])
    actual = relations.impute_from_neighbors(transition, x, np.arange(6) < 2)
    assert_allclose(actual.ravel(), [4, 8, 7, 7, 0, 0], rtol=1e-6)


def test_positions_match_dense_formula(growing):
    walk = preprocess.balanced_walk(growing[0])
    lazy_walk = np.linalg.matrix_power(walk.toarray() + np.eye(N) / 4, 4)
    x = np.random.default_rng(0).standard_normal((N, 8), np.float32) * (walk.sum(1) > 0)[:, None]
    for index in range(16 + 2):
        x = normalize(lazy_walk @ x - (lazy_walk @ x).mean(0))
        variances, axes = np.linalg.eigh(x.T @ x)
        x = normalize(x @ axes / np.sqrt(variances + 1e-4 * variances[-1])) if index < 16 else x
    actual = preprocess.Positions.fit(growing[0], [walk], [8], [8]).scales[0]
    assert_allclose(actual @ actual.T, x @ x.T, atol=1e-2)


def test_roles_tell_hubs_from_others_where_there_are_no_communities():
    activity = np.array([0.15, 0.4, 1])
    assert accuracy(fitted(gcl.HostGraph.of(pairs(np.outer(activity, activity), 9000), N))[1]) > 0.9


@pytest.mark.parametrize("features", [N, noisy(50)], ids=["bare", "noisy"])
def test_classes_that_differ_only_in_direction_are_told_apart(features):
    cycle = pairs(np.roll(np.eye(3), 1, 1) + 0.1, 6000)
    graph = gcl.HostGraph.of(cycle, features, directed=True)
    assert accuracy(fitted(graph)[1]) > 0.95
    assert accuracy(fitted(gcl.HostGraph.of(cycle, features))[1]) < 0.6


def test_relations_between_the_same_nodes_are_kept_apart():
    friends, foes = pairs(np.eye(3), 1500), pairs(1 - np.eye(3), 3000)
    ends = (np.r_[a, b] for a, b in zip(friends[:2], foes[:2], strict=True))
    edges = gcl.Edges(*ends, relations=np.repeat([0, 1], [1500, 3000]))
    graph = gcl.HostGraph.of(edges, noisy(4), relations=("likes", "blocks"))
    _, z, blocks = fitted(graph, HOP.replace(positions=False))
    assert accuracy(z[:, blocks["relations"]]) > accuracy(noisy(4)) + 0.1


OTHER = np.arange(N) // 3 % 3
CASES = {
    "unalike neighbours": (pairs(1 - 0.3 * np.eye(3)), noisy(3), False),
    "noisy features": (pairs(ALIKE), noisy(8), False),
    "a few columns of nearly pure noise": (pairs(ALIKE), noisy(20, 4), True),
    "edges that follow other features": (
        pairs(ALIKE, classes=OTHER),
        np.hstack([noisy(2, 16), noisy(2, 16, OTHER, seed=1)]),
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_embedding_keeps_up_with_the_best_untrained_baseline(case):
    edges, x, placed = CASES[case]
    graph = gcl.HostGraph.of(edges, x)
    _, z, blocks = fitted(graph)
    assert ("position" in blocks) == placed
    a = graph.adjacency().toarray() + np.eye(N)
    s = a / np.sqrt(np.outer(a.sum(1), a.sum(1)))
    baselines = x, s @ s @ x, np.hstack([normalize(x), normalize(s @ s @ x)])
    assert accuracy(z) > max(map(accuracy, baselines)) - 0.01


def test_among_many_types_and_relations_a_node_keeps_its_own_columns():
    rng = np.random.default_rng(0)
    nodes = {"main": noisy(2)} | {f"kind {i}": rng.normal(size=(10, 8)) for i in range(30)}
    ends, codes = rng.integers(N + 300, size=(2, 5000)), rng.integers(200, size=5000)
    edges, names = gcl.Edges(*ends, relations=codes), list(map(str, range(200)))
    _, z, blocks = fitted(gcl.HostGraph.of(edges, nodes, relations=names, directed=True))
    assert accuracy(z[:N, blocks["own"]]) > accuracy(noisy(2)) - 0.01
    assert z[:, blocks["role"]].std(0).min() > 0


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("ends", [([], []), ([0], [1]), ([0, 1, 2, 3], [1, 2, 3, 0])])
@pytest.mark.parametrize("nodes", [4, {"a": np.eye(2, 3), "b": 2}], ids=["bare", "typed"])
def test_tiny_and_regular_graphs_give_bounded_embeddings(nodes, ends, directed):
    graph = gcl.HostGraph.of(gcl.Edges(*ends), nodes, directed=directed)
    _, z, blocks = fitted(graph, gcl.hop(width=8))
    assert z.shape == (4, 8) and np.abs(z).max() < 10
    assert blocks["learned"].stop > 0 and blocks["position"].stop == 8
