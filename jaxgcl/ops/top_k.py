"""The largest entries of each row."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

MAX_GROUP_SIZE = 64  # Rows whose length is a multiple of this need no padding.
_MIN_GROUP_SIZE = 8


@functools.partial(jax.jit, static_argnames="k")
def select_top_k(
    scores: Float[Array, "rows columns"], k: int
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Return each row's `k` largest scores and their columns. Ties go to the lower column."""
    row_count, column_count = scores.shape
    group_size = min(1 << int((column_count / max(k, 1)) ** 0.5).bit_length() >> 1, MAX_GROUP_SIZE)
    if group_size < _MIN_GROUP_SIZE or k == 0:
        return _select_directly(scores, k)
    # The k largest entries lie in the k groups with the largest maxima, which are found faster.
    scores = jnp.pad(scores, ((0, 0), (0, -column_count % group_size)), constant_values=-jnp.inf)
    groups = scores.reshape(row_count, -1, group_size)
    group_indices = jnp.sort(_select_directly(groups.max(2), k)[1], 1)
    candidates = jnp.take_along_axis(groups, group_indices[..., None], 1, mode="promise_in_bounds")
    values, indices = _select_directly(candidates.reshape(row_count, -1), k)
    starts = jnp.take_along_axis(group_indices, indices // group_size, 1) * group_size
    return values, starts + indices % group_size


def _select_directly(scores: Array, k: int) -> tuple[Array, Array]:
    return jax.lax.top_k(jnp.where(scores == 0, 0, scores), k)  # It ranks -0.0 below 0.0.
