import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import matrix_power
from numpy.testing import assert_allclose

import jaxgcl as gcl
from tests import formulas

X = np.random.default_rng(1).normal(size=(30, 5)).astype(np.float32)


@pytest.mark.parametrize("hops", [0, 1, 2, 5])
@pytest.mark.parametrize("planned", [True, False])
def test_matches_the_dense_formula(graph, hops, planned):
    actual = gcl.propagate(graph if planned else graph.replace(plan=None), X, hops)
    assert_allclose(actual, matrix_power(formulas.operator(graph), hops) @ X, atol=1e-5)


def test_gradients_reach_x_and_the_weights(graph):
    def fast(x, weights):
        return jnp.sin(gcl.propagate(graph.replace(weights=weights), x, 2)).sum()

    def dense(x, weights):
        a = formulas.incoming(graph.replace(weights=weights * (np.asarray(graph.weights) > 0)))
        return np.sin(matrix_power(formulas.normalised(a), 2) @ x).sum()

    w = np.asarray(graph.weights, float)
    by_x, by_weights = jax.jit(jax.grad(fast, (0, 1)))(X, graph.weights)
    formulas.assert_gradient(lambda x: dense(x, w), X, by_x)
    formulas.assert_gradient(lambda weights: dense(X, weights), w, by_weights)

    directions = np.cos(X), jnp.sin(graph.weights)
    slope = jax.jvp(fast, (X, graph.weights), directions)[1]
    assert_allclose(slope, np.sum(by_x * directions[0]) + by_weights @ directions[1], rtol=1e-4)


def test_one_gradient_through_fixed_and_learned_weights(graph):
    def fast(x, scale):
        learned = graph.replace(weights=graph.weights * scale)
        return jnp.sum(gcl.propagate(graph, x) * gcl.propagate(learned, x))

    def dense(x, scale):
        a = formulas.incoming(graph)
        return np.sum((formulas.normalised(a) @ x) * (formulas.normalised(scale * a) @ x))

    for gradient in (jax.grad(fast, (0, 1)), jax.jit(jax.grad(fast, (0, 1)))):
        by_x, by_scale = gradient(X, 2.0)
        formulas.assert_gradient(lambda x: dense(x, 2), X, by_x)
        formulas.assert_gradient(lambda scale: dense(X, scale), 2.0, by_scale)
    curvature = np.diff([dense(X, 2 + d) for d in (-1e-3, 0, 1e-3)], 2)[0] / 1e-6
    assert_allclose(jax.jit(jax.hessian(fast, 1))(X, 2.0), curvature, rtol=1e-3)


def test_a_gradient_of_a_map_over_rows_or_weights(graph):
    def fast(x, c):
        return jnp.sin(gcl.propagate(graph.replace(weights=c * graph.weights), x)).sum()

    xs, cs, s = np.stack([X, X**2], 2), jnp.array([1.0, 1.0]), formulas.operator(graph)
    expected = np.stack([s.T @ np.cos(s @ x) for x in (X, X**2)], 2)
    for axis, c in ((None, 1.0), (0, cs)):
        total = lambda xs, axis=axis, c=c: jax.vmap(fast, (2, axis))(xs, c).sum()  # noqa: E731
        assert_allclose(jax.jit(jax.grad(total))(xs), expected, atol=1e-5)


@pytest.mark.parametrize("width", [64, 77])
def test_a_large_matrix_goes_in_blocks_of_columns(graph, monkeypatch, width):
    tuning = gcl.devices.tuning()._replace(working_bytes=0, alignment=8)
    monkeypatch.setattr(gcl.devices, "tuning", lambda: tuning)
    x, s = np.random.default_rng(2).normal(size=(30, width)), formulas.operator(graph)
    y, backward = jax.vjp(lambda x: gcl.propagate(graph, x, 2), x)
    assert_allclose(y, s @ s @ x, atol=1e-5)
    assert_allclose(backward(y)[0], s.T @ s.T @ y, atol=1e-5)
    assert_allclose(gcl.diffuse(graph, x, 0.3, 1), 0.7 * s @ x + 0.3 * x, atol=1e-5)


def test_many_hops_need_less_working_memory_than_their_result(graph, monkeypatch):
    monkeypatch.setattr(gcl.devices, "tuning", lambda: gcl.devices.TUNINGS["cpu"])
    x = jax.ShapeDtypeStruct((2**20, 512), np.float32)
    large = graph.replace(plan=None, node_mask=np.ones(2**20, bool))
    usage = jax.jit(gcl.diffuse).lower(large, x).compile().memory_analysis()
    assert usage.temp_size_in_bytes < usage.output_size_in_bytes / 2


def test_a_hessian(graph):
    s = formulas.operator(graph)
    hessian = jax.hessian(lambda x: (gcl.propagate(graph, x) ** 2).sum())(X[:, 0])
    assert_allclose(hessian, 2 * s.T @ s, atol=1e-5)


def test_maps_over_weights(graph):
    actual = jax.vmap(lambda c: gcl.propagate(graph.replace(weights=c * graph.weights), X))(
        jnp.array([0.0, 3.0])
    )
    assert_allclose(actual[0], X, atol=1e-6)
    assert_allclose(actual[1], formulas.normalised(3 * formulas.incoming(graph)) @ X, atol=1e-5)


@given(st.integers(0, 1000), st.floats(0, 1))
def test_sparse_product_matches_scipy_both_ways(seed, density):
    matrix = sp.random_array((20, 30), density=0.8 * density, rng=seed, dtype=np.float32)
    ours = gcl.SparseMatrix.from_scipy(matrix)
    assert_allclose(ours @ X, matrix @ X, atol=1e-5)
    assert_allclose(ours.T @ X[:20], matrix.T @ X[:20], atol=1e-5)


def test_a_hub_costs_no_more_memory_than_a_ring():
    n = 100_001
    star = gcl.Graph.from_edges(np.zeros(n - 1, int), np.arange(1, n), np.ones((n, 64)))
    ring = gcl.Graph.from_edges(np.arange(n), np.arange(1, n + 1) % n, np.ones((n, 64)))
    assert star.plan.forward.entries.shape == ring.plan.forward.entries.shape
    assert_allclose(gcl.propagate(star)[0], (n - 1) / np.sqrt(2 * n) + 1 / n, rtol=1e-3)


def test_no_array_of_edges_by_width():
    graph = gcl.datasets.planted(2000, degree=200, skew=0).graph
    gradient = jax.jit(jax.grad(lambda x, g: (gcl.propagate(g, x) ** 2).sum()))
    used = gradient.lower(graph.features, graph).compile().memory_analysis().temp_size_in_bytes
    assert used < len(graph.weights) * 128 * 4 / 10


def test_without_edges_each_node_keeps_its_row():
    assert_allclose(gcl.propagate(gcl.Graph.from_edges([], [], X), X, 3), X)


def test_a_wrong_number_of_rows_is_refused(graph):
    with pytest.raises(ValueError, match="29 rows"):
        gcl.propagate(graph, X[:29])


def test_diffusion_matches_the_inverse(graph):
    expected = 0.3 * np.linalg.solve(np.eye(30) - 0.7 * formulas.operator(graph), X)
    assert_allclose(gcl.diffuse(graph, X, 0.3, 50), expected, atol=1e-5)
    tangent = jax.jvp(lambda x: gcl.diffuse(graph, x, 0.3, 50), (X**2,), (X,))[1]
    assert_allclose(tangent, expected, atol=1e-5)


@pytest.mark.parametrize("coefficients", [[2], [0, 1], [0.1, -0.5, 0, 0.3, 0.2]])
def test_any_polynomial_diffuses_and_its_coefficients_have_a_gradient(graph, coefficients):
    s, x = formulas.operator(graph), graph.host_features()
    powers = np.stack([matrix_power(s, k) @ x for k in range(len(coefficients))])
    view = gcl.augment.diffuse_features(None, graph, coefficients=coefficients)
    assert_allclose(view.features[:30], np.tensordot(coefficients, powers, 1), atol=1e-5)
    slopes = jax.grad(lambda c: gcl.diffuse(graph, x, coefficients=c).sum())
    assert_allclose(slopes(np.float32(coefficients)), powers.sum((1, 2)), rtol=1e-4)
    with pytest.raises(ValueError, match="`coefficients`"):
        gcl.diffuse(graph, coefficients=[])
