"""The losses of Hop and of the link methods, with their gradients, against dense float64 formulas.

Only the random draws come from the library.
"""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import jaxgcl as gcl
from tests import formulas
from tests.formulas import unit
from tests.test_equations import elu, softplus

KEY = jax.random.key(3)
USER_COUNT, NODE_COUNT = 12, 21


def assert_loss_matches(method, graph, build_formula):
    data = method.prepare(method.calibrate(graph), graph)
    params, state = method.init(KEY, data)
    point, unravel = ravel_pytree(params)
    point += 0.02 * jax.random.normal(KEY, point.shape)
    compute_loss = jax.jit(
        jax.value_and_grad(lambda x: method.loss(unravel(x), state, KEY, data)[0])
    )
    actual, gradient = compute_loss(point)
    formula, (leaves, structure) = build_formula(data), jax.tree.flatten(params)

    def compute_expected(x):
        parts = np.split(x, np.cumsum([leaf.size for leaf in leaves])[:-1])
        shaped = (part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True))
        return formula(structure.unflatten(shaped))

    assert_allclose(actual, compute_expected(np.asarray(point, float)), rtol=1e-5)
    formulas.assert_gradient(compute_expected, point, np.asarray(gradient))


@pytest.fixture(scope="module")
def purchases():
    rng = np.random.default_rng(0)
    users, items = np.arange(60) % USER_COUNT, rng.permutation(60) % (NODE_COUNT - USER_COUNT)
    edges = gcl.Edges(users, USER_COUNT + items, rng.uniform(1, 5, 60))
    return gcl.HostGraph.of(edges, {"user": USER_COUNT, "item": rng.normal(size=(9, 3))})


def compress_weights(graph):
    a = graph.adjacency().toarray().astype(float)
    return np.log2(1 + a / np.median(a[a > 0]))


def normalize_symmetric(a, degrees):
    return a / np.sqrt(np.outer(degrees, degrees))


def test_hop_loss_matches_formula(graph):
    method = gcl.hop(width=16, batch_size=20, positions=False)
    a = formulas.incoming(graph)
    a = np.maximum(a, a.T)
    s = formulas.normalised(a / np.median(a[a > 0]))

    def build_formula(data):
        batch_key, dropout_key, key = jax.random.split(KEY, 3)
        anchors = data.sampler.nodes(batch_key, 20).anchors
        neighbors = np.asarray(data.sampler.neighbours(key, anchors))
        assert np.where(a.sum(1)[anchors], a[anchors, neighbors], anchors == neighbors).all()
        z = np.asarray(data.components, float)[:30]
        factors = np.asarray(gcl.augment.dropout(dropout_key, np.ones((20, 2, 6)), 0.25))
        views = z[anchors] * factors[:, 0], (s @ z)[neighbors] * factors[:, 1]
        return lambda p: formulas.gca_loss(*(elu(x @ p["kernel"] + p["bias"]) for x in views), 0.4)

    assert_loss_matches(method, graph, build_formula)


def test_links_loss_matches_formula(purchases):
    """With every source and target in the sample, the softmax is exact."""
    method, a = gcl.links(width=4, components=3), compress_weights(purchases)
    degrees, users, items = a.sum(1), slice(USER_COUNT), slice(USER_COUNT, None)

    def build_formula(data):
        mask = method._sample_visible_edges(jax.random.split(KEY, 3)[0], data)
        visible = a * np.asarray(data.adjacency.with_values(1.0 * mask).todense() > 0)[:21, :21]
        assert (visible == visible.T).all() and 0 < visible.sum() < a.sum()
        s = normalize_symmetric(visible, visible.sum(1) + 1)
        weights = ((a - visible) * (1 + degrees[:, None]) ** -0.25)[users, items]

        def compute_loss(params):
            x = np.asarray(data.features)[:21] @ (2 * np.eye(3, 4) + 9 * params["kernel"])
            z = unit(
                x + (s + s @ s) @ (x + 30 * params["vectors"][:21] * np.sqrt(degrees / 64)[:, None])
            )
            logits = z[users] @ z[items].T / 0.12
            log_sums = logsumexp(logits, 1, np.sqrt(degrees[items]) * (visible[users, items] == 0))
            return np.sum(weights * (log_sums[:, None] - logits)) / weights.sum()

        return compute_loss

    assert_loss_matches(method, purchases, build_formula)


@pytest.mark.parametrize("name", ["lightgcn", "simgcl"])
def test_bpr_losses_match_formula(purchases, name):
    method, a = (
        getattr(gcl, name)(width=4, hops=2, batch_size=32, l2=0.1),
        compress_weights(purchases),
    )
    s = normalize_symmetric(a, a.sum(1))
    batch_key, *view_keys = jax.random.split(KEY, 3) if name == "simgcl" else [KEY]

    def encode_view(x, key):
        layers = []
        for hop in range(2):
            noise = unit(jax.random.uniform(jax.random.fold_in(key, hop), (64, 4)))[:21]
            layers.append(x := s @ x + 0.1 * np.sign(s @ x) * noise)
        return np.mean(layers, 0)

    def build_formula(data):
        u, i, j, is_real = map(np.asarray, method.triples(batch_key, data))
        assert a[u, i].all() and (is_real == (a[u, j] == 0)).all()

        def compute_loss(params):
            x = params["vectors"][:21]
            z = (x + s @ x + s @ s @ x) / 3 if name == "lightgcn" else (s @ x + s @ s @ x) / 2
            squares = np.sum((x if name == "lightgcn" else z) ** 2, 1)
            terms = softplus(np.sum(z[u] * (z[j] - z[i]), 1)) + 0.05 * squares[[u, i, j]].sum(0)
            loss = terms[is_real].mean()
            for rows in map(np.unique, (u, i)) if name == "simgcl" else ():
                first, second = (unit(encode_view(x, key)[rows]) for key in view_keys)
                logits = first @ second.T / 0.2
                loss += 0.2 * np.mean(logsumexp(logits, 1) - np.diag(logits))
            return loss

        return compute_loss

    assert_loss_matches(method, purchases, build_formula)
