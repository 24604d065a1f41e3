"""Unions of separate graphs: batches, pooling, baselines, and fine-tuning."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl import augment
from jaxgcl.evaluate import graph_classification as scoring
from tests import formulas

KEY = jax.random.key(0)


def parts(count=9, columns=3):
    rng = np.random.default_rng(0)
    return [
        gcl.Graph.from_edges(
            *rng.integers(n, size=(2, 2 * n)),
            sp.csr_array(
                (rng.uniform(1, 2, n), (range(n), rng.integers(columns, size=n))), (n, columns)
            ),
            rng.uniform(1, 2, 2 * n),
            directed=True,
            edge_features=rng.normal(size=(2 * n, 2)),
        )
        for n in range(1, count + 1)
    ]


def summary(graph, count=None):
    """A row for each graph that depends on its features, edges, weights and edge features."""
    messages = (
        graph.weights[:, None] * graph.edge_features * gcl.degrees(graph)[graph.senders, None]
    )
    edges = jax.ops.segment_sum(messages, graph.receivers, len(graph.node_mask))
    return gcl.nn.pool(jnp.hstack([gcl.propagate(graph), edges]), graph, count=count)


@pytest.mark.parametrize("columns", [3, 400])
def test_unions_selections_and_batches_keep_each_graph(columns):
    graphs = parts(columns=columns)
    one = jax.jit(summary)
    expected, union = np.vstack([one(graph) for graph in graphs]), gcl.union(graphs)
    several = jax.jit(summary, static_argnums=1)
    assert_allclose(several(union, 9), expected, atol=1e-4)
    assert_allclose(several(gcl.select(union, [7, 2, 4]), 9)[:3], expected[[7, 2, 4]], atol=1e-4)
    batches = gcl.sampling.Batches.of(union, 5)
    assert isinstance(batches.graph.features, gcl.SparseMatrix) == (columns == 400)
    assert_allclose(batches.map(lambda batch: summary(batch.graph, 5)), expected, atol=1e-4)
    batch = batches.draw(KEY)
    rows = several(batch.graph, 5)
    assert_allclose(rows, expected[batch.numbers] * batch.mask[:, None], atol=1e-4)


def test_padding_and_dropped_nodes_belong_to_no_graph():
    union = gcl.union(parts(3))
    assert jax.ops.segment_sum(jnp.ones(64), union.membership, 3).tolist() == [1, 2, 3]
    h, fewer = -jnp.arange(1.0, 65)[:, None], augment.subgraph(union, np.arange(64) % 3 > 0)
    for how, expected in [("sum", [0, -5, -11]), ("mean", [0, -2.5, -5.5]), ("max", [0, -2, -5])]:
        assert gcl.nn.pool(h, fewer, how)[:, 0].tolist() == expected


def test_unlike_graphs_and_a_lone_graph_are_refused(graph):
    with pytest.raises(ValueError, match="same feature columns"):
        gcl.union([graph, *parts(1)])
    with pytest.raises(ValueError, match=r"gcl\.union"):
        gcl.fit(KEY, graph, gcl.infograph())


def test_a_lone_unseen_graph_gets_the_row_that_it_has_in_a_union():
    graphs = parts()[::-1]
    model = gcl.fit(KEY, gcl.union(graphs[1:]), gcl.infograph(layers=1), steps=0)
    assert_allclose(model.embed(graphs[0]), model.embed(gcl.union(graphs))[:1], rtol=1e-4)


def test_a_subgraphs_rate_is_the_share_dropped_and_no_graph_is_emptied():
    sizes = np.array([1, 2, 8, 9, 20])
    paths = [
        gcl.Graph.from_edges(np.arange(n - 1), np.arange(1, n), np.ones((n, 1))) for n in sizes
    ]
    union, walk = gcl.union(paths), jax.jit(augment.walk_subgraph)
    for seed, rate in enumerate([0, 0.1, 0.4, 0.7, 1]):
        view = walk(jax.random.key(seed), union, rate)
        kept = gcl.nn.pool(view.features, view)[:, 0]
        assert_array_equal(kept, np.maximum(np.round((1 - rate) * sizes), 1))
        edges = gcl.nn.pool(gcl.degrees(view)[:, None], view)[:, 0] / 2
        assert_array_equal(edges[:4], kept[:4] - 1)  # Within reach of one spread, it is connected.
    view = augment.drop_nodes(KEY, union, 1.0)
    assert gcl.nn.pool(view.features, view)[:, 0].tolist() == [1] * 5


def test_added_edges_stay_inside_their_graph():
    union = gcl.union(parts())
    view = jax.device_get(augment.add_edges(KEY, union, 1.0))
    real = view.weights > 0
    assert real.sum() > 1.9 * union.num_edges
    assert_array_equal(view.membership[view.senders[real]], view.membership[view.receivers[real]])


def test_weisfeiler_lehman_counts_match_refinement_by_hand():
    graphs = [g.with_features(g.host_features()[:, :1] > 0) for g in parts()]

    def counts(graph):
        a, colours = (
            formulas.incoming(graph),
            list(gcl.dense(graph.features)[: graph.num_nodes, 0].tolist()),
        )
        total = collections.Counter(map(str, colours))
        for _ in range(2):
            around = (sorted(str(colours[j]) for j in np.flatnonzero(row)) for row in a)
            colours = list(zip(colours, around, strict=True))
            total.update(map(str, colours))
        return total

    each, ours = list(map(counts, graphs)), scoring.weisfeiler_lehman(gcl.union(graphs), 2)
    kernel = [[sum(a[colour] * b[colour] for colour in a) for b in each] for a in each]
    assert_array_equal((ours @ ours.T).toarray(), kernel)


def test_the_svm_learns_a_rule_and_nothing_from_noise():
    z = np.random.default_rng(0).normal(size=(300, 30))
    assert scoring.svm_probe(z[:, :2], z[:, 0] * z[:, 1] > 0).accuracy.mean() > 90
    assert scoring.svm_probe(sp.csr_array(z), z[:, 0] > 0).accuracy.mean() > 90
    assert scoring.svm_probe(z, np.arange(300) % 2).accuracy.mean() < 58


def test_fine_tuning_on_graphs_predicts_numbers_for_unseen_ones():
    rng = np.random.default_rng(0)
    sizes = rng.integers(3, 20, 60)
    union = gcl.union(
        gcl.Graph.from_edges(*rng.integers(n, size=(2, n)), rng.normal(1, 0.1, (n, 2)))
        for n in sizes
    )
    seen, unseen, y = gcl.select(union, range(45)), gcl.select(union, range(45, 60)), 1e3 * sizes
    model = gcl.fit(KEY, seen, gcl.infograph(encoder=gcl.nn.MLP((8,)), batch_size=16), steps=0)
    tuned = gcl.fine_tune(KEY, model, seen, y[:45], optimizer=gcl.Adam(learning_rate=0.01))
    assert np.abs(tuned.predict(unseen) - y[45:]).mean() < 0.1 * y.std()


@pytest.mark.parametrize(
    "method",
    [gcl.dgi(width=16, training="minibatch", batch_size=16), gcl.asp(width=16, long_hops=2)],
    ids=["in minibatches", "through embed"],
)
def test_fine_tuning_trains_the_encoder_on_the_given_rows_only(planted, method):
    graph, labels, train = planted.graph, np.array(list("abc"))[planted.labels], np.arange(120) < 60
    model = gcl.fit(KEY, graph, method, steps=0)
    before, options = model.embed(graph), {"steps": 40, "optimizer": gcl.Adam(learning_rate=0.01)}
    tuned = gcl.fine_tune(KEY, model, graph, labels, train, **options)
    assert np.mean(tuned.predict(graph)[60:] == labels[60:]) > 0.7
    assert not np.allclose(tuned.model.embed(graph), before, atol=0.05)
    assert_array_equal(model.embed(graph), before)
    hidden = gcl.fine_tune(KEY, model, graph, np.where(train, labels, ""), **options)
    assert_array_equal(hidden.probabilities(graph), tuned.probabilities(graph))
