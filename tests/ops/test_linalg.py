"""Row normalization, the randomized SVD and top-k, against NumPy."""

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl.ops import linalg
from jaxgcl.ops.top_k import select_top_k

FORMATS = [jax.numpy.asarray, lambda x: gcl.SparseMatrix.from_scipy(sp.csr_array(x))]


@pytest.mark.parametrize("convert", FORMATS, ids=["dense", "sparse"])
@pytest.mark.parametrize("order", [1, 2])
def test_row_normalization_holds_at_any_magnitude(convert, order):
    x = np.array([3, -4, 0]) * np.array([[1e-30], [1], [1e30], [0]])
    expected = x / np.linalg.norm(x, order, 1, keepdims=True).clip(1e-300)
    assert_allclose(gcl.dense(linalg.normalize_rows(convert(x), order)), expected, atol=1e-6)


@pytest.mark.parametrize("convert", FORMATS, ids=["dense", "sparse"])
@pytest.mark.parametrize("shape", [(300, 260), (40, 300), (50, 7)])
def test_randomized_svd_matches_exact_svd(convert, shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    left, values = left[:, : min(shape)], 0.6 ** np.arange(min(shape))
    x, signs = left * values @ right, np.sign(left[abs(left).argmax(0), range(min(shape))])
    decompose = jax.jit(linalg.compute_randomized_svd, static_argnums=2)
    scores, directions = decompose(convert(x), linalg.draw_test_matrix(shape, 5), 5)
    assert_allclose(scores, (left * values * signs)[:, :5], atol=1e-5)
    assert_allclose(directions, (right.T * signs)[:, :5], atol=1e-5)


def test_whitened_columns_are_uncorrelated():
    x = np.random.default_rng(0).normal(size=(200, 3)) @ [[2, 1, 0], [0, 1, 0], [0, 1, 1]]
    y = np.asarray(linalg.whiten(x - x.mean(0)))
    assert_allclose(y.T @ y / 200, np.eye(3), atol=2e-3)


@pytest.mark.parametrize(("column_count", "k"), [(5, 5), (40, 3), (1001, 1), (3000, 20)])
def test_top_k_matches_stable_sort(column_count, k):
    rng = np.random.default_rng(k)
    scores = (rng.integers(-40, 3, (30, column_count)) * rng.choice([-1.0, 1], (30, 1))).astype("f")
    is_excluded = rng.random(scores.shape) < np.linspace(0, 1, 30)[:, None]
    masked = np.where(is_excluded, -np.inf, scores)
    expected = np.argsort(-masked, 1, stable=True)[:, :k]
    values, indices = select_top_k(masked, k)
    assert_array_equal(indices, expected)
    assert_array_equal(values, np.take_along_axis(masked, expected, 1))
