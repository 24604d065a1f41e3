"""The dense formula, in memory quadratic in the rows."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxgcl.ops.sparse_matmul.pattern import Pattern


def multiply_sparse(
    pattern: Pattern, values: Array, x: Array, diagonal: Array | None = None
) -> Array:
    """Compute `api.multiply_sparse` from the dense matrix."""
    matrix = jnp.zeros(pattern.shape, values.dtype).at[pattern.rows, pattern.columns].add(values)
    if diagonal is not None:
        matrix += jnp.diag(diagonal)
    return jnp.matmul(matrix, x, precision="highest")
