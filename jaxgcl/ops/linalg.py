"""Normalization, whitening and the truncated SVD, of dense or sparse matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgcl.ops.sparse_matmul import Features, SparseMatrix

_OVERSAMPLING = 10
_MAX_GRAM_WIDTH = 256


def scale_rows(x: Features, factors: Float[Array, "*rows"]) -> Any:
    """Multiply each row of `x` by its factor."""
    return x.scale(factors) if isinstance(x, SparseMatrix) else x * factors[..., None]


def scale_columns(x: Features, factors: Float[Array, " columns"]) -> Any:
    """Multiply each column of `x` by its factor."""
    return x.scale(None, factors) if isinstance(x, SparseMatrix) else x * factors[None]


def sum_row_powers(x: Features, power: int) -> Float[Array, "*rows"]:
    """Compute `Σ_j |x_ij|^power` for each row."""
    values = x.values if isinstance(x, SparseMatrix) else x
    terms = values * values if power == 2 else jnp.abs(values) ** power
    return x.with_values(terms).sum_rows() if isinstance(x, SparseMatrix) else terms.sum(-1)


def compute_reciprocal(x: Array) -> Array:
    """Return `1 / x` where `x` is positive. Elsewhere the value and the gradient are 0."""
    return jnp.where(x > 0, 1 / jnp.where(x > 0, x, 1), 0)


def l2_normalize(x: Features, epsilon: float = 0) -> Any:
    """Divide each row by `√(‖row‖² + epsilon)`. A zero row stays zero and has a zero gradient."""
    squares = sum_row_powers(x, 2) + epsilon
    is_zero = squares < 1e-24
    return scale_rows(x, jnp.where(is_zero, 0, jax.lax.rsqrt(jnp.where(is_zero, 1, squares))))


def normalize_rows(x: Features, order: int = 2) -> Any:
    """Scale each row to an L1 or L2 norm of 1, also where its squares would leave float32."""
    if isinstance(x, SparseMatrix):
        maxima = jax.ops.segment_max(jnp.abs(x.values), x.rows, x.shape[0])
    else:
        maxima = jnp.abs(x).max(1, initial=0)
    x = scale_rows(x, 1 / jnp.clip(jax.lax.stop_gradient(maxima), 1e-37, 1e37))
    return (
        l2_normalize(x) if order == 2 else scale_rows(x, compute_reciprocal(sum_row_powers(x, 1)))
    )


def compute_moments(x: Features) -> tuple[Float[Array, " columns"], Float[Array, " columns"]]:
    """Return the mean and the variance of each column."""
    if not isinstance(x, SparseMatrix):
        return x.mean(0), x.var(0)
    row_count, is_stored = x.shape[0], x.values != 0
    mean = x.T.sum_rows() / row_count
    squares = x.with_values(is_stored * (x.values - mean[x.columns]) ** 2).T.sum_rows()
    zero_counts = row_count - x.with_values(is_stored).T.sum_rows()
    return mean, (squares + zero_counts * mean**2) / row_count


def whiten(x: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
    """Map centered rows to uncorrelated columns of equal variance. Null directions stay small."""
    variances, axes = jnp.linalg.eigh(x.T @ x / len(x))
    return x @ (axes * jax.lax.rsqrt(variances.clip(0) + 1e-4 * variances[-1] + 1e-12)[None])


def draw_test_matrix(shape: tuple[int, ...], rank: int) -> np.ndarray:
    """Return the fixed Gaussian matrix with which `compute_randomized_svd` starts."""
    generator = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    return generator.normal(size=(min(shape), rank + _OVERSAMPLING))[:, : min(shape)].astype("f")


def compute_randomized_svd(
    x: Features, test_matrix: Array, rank: int, iteration_count: int = 2
) -> tuple[Float[Array, "rows rank"], Float[Array, "columns rank"]]:
    """Return `U diag(s)` and V of the truncated SVD of `x` (Halko et al. 2011).

    The entry of largest magnitude in each column of U is positive.

    Args:
        x: The matrix.
        test_matrix: From `draw_test_matrix`.
        rank: At most the shorter side of `x`. Static.
        iteration_count: Of the power iteration. Static.
    """
    if isinstance(x, SparseMatrix) or x.shape[1] > _MAX_GRAM_WIDTH:
        scores, directions = _iterate_subspace(x, test_matrix, rank, iteration_count)
    else:  # This is exact, and compiles faster.
        directions = jnp.linalg.eigh(x.T @ x, symmetrize_input=False)[1][:, : -rank - 1 : -1]
        scores = x @ directions
    signs = jnp.where(scores.max(0) >= -scores.min(0), 1, -1).astype(scores.dtype)
    return scale_columns(scores, signs), scale_columns(directions, signs)


def _iterate_subspace(
    x: Features, test_matrix: Array, rank: int, iteration_count: int
) -> tuple[Array, Array]:
    is_wide = x.shape[0] < x.shape[1]
    matrix = x.T if is_wide else x
    if test_matrix.shape[1] == matrix.shape[1]:  # It spans the whole space, in which U is exact.
        test_matrix = jnp.eye(len(test_matrix), dtype=test_matrix.dtype)
        iteration_count = 0

    def orthonormalize_if(condition: Array, columns: Array) -> Array:
        return jax.lax.cond(condition, lambda: jnp.linalg.qr(columns)[0], lambda: columns)

    def run_iteration(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # The long side's QR is slow, and only the last iteration needs it.
        is_last = index == iteration_count
        basis = orthonormalize_if(is_last, matrix @ carry[1])
        return basis, orthonormalize_if(~is_last, matrix.T @ basis)

    initial = jnp.zeros((matrix.shape[0], test_matrix.shape[1]), test_matrix.dtype), test_matrix
    basis, projection = jax.lax.fori_loop(0, iteration_count + 1, run_iteration, initial)
    short_vectors, values, rotation = jnp.linalg.svd(projection, full_matrices=False)
    left, right = basis @ rotation[:rank].T, short_vectors[:, :rank]
    left, right = (right, left) if is_wide else (left, right)
    return scale_columns(left, values[:rank]), right
