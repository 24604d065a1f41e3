"""The kernel in plain XLA: gather rows of x, sum them in groups, and scatter the sums."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgcl import devices
from jaxgcl.ops.sparse_matmul.pattern import GROUP_SIZE, Pattern


def add_product(platform: str, pattern: Pattern, values: Array, x: Array, total: Array) -> Array:
    """Return `total + matrix @ x`, computed one block of entries at a time."""
    block_size = devices.tuning().block * GROUP_SIZE
    if platform == "tpu":
        # A TPU pays for each gathered row or scalar, so it skips the layout and its empty slots.
        rows, columns, values = jax.lax.sort((pattern.rows, pattern.columns, values), num_keys=1)
        return _add_entries(rows, columns, values, x, total, block_size, is_sorted=True)
    if pattern.plan is None:
        return _add_entries(pattern.rows, pattern.columns, values, x, total, block_size)
    groups, used_count = pattern.plan.forward
    block_size = min(block_size // GROUP_SIZE, len(groups))

    def add_block(index: Array | int, total: Array) -> Array:
        entries = _take(groups, index * block_size + jnp.arange(block_size), len(values))
        # Empty groups are dropped. On a GPU, adding their zeros to one row would serialize them.
        rows = _take(pattern.rows, entries[:, 0], len(total))
        block = _take(pattern.columns, entries, 0), _take(values, entries, 0)
        # The barrier keeps these look-ups out of the loop over the width.
        block_columns, block_values = jax.lax.optimization_barrier(block)
        return _add_groups(rows, block_columns, block_values, x, total)

    if block_size == len(groups):
        return add_block(0, total)
    # A GPU waits for the host in each iteration of a loop whose length is not static.
    group_count = used_count if platform == "cpu" else len(groups)
    return jax.lax.fori_loop(0, -(-group_count // block_size), add_block, total)


def _add_entries(
    rows: Array,
    columns: Array,
    values: Array,
    x: Array,
    total: Array,
    max_block_size: int,
    is_sorted: bool = False,
) -> Array:
    """Add the product in groups of one entry, which need no layout."""
    block_count = -(-len(values) // max_block_size)

    def split_blocks(array: Array, fill: int) -> Array:
        padded = jnp.pad(array, (0, -len(array) % block_count), constant_values=fill)
        return padded.reshape(block_count, -1)

    def add_block(total: Array, block: tuple[Array, Array, Array]) -> tuple[Array, None]:
        rows, columns, values = block
        return _add_groups(rows, columns[:, None], values[:, None], x, total, is_sorted), None

    blocks = split_blocks(rows, len(total)), split_blocks(columns, 0), split_blocks(values, 0)
    return jax.lax.scan(add_block, total, blocks)[0]


def _add_groups(
    rows: Array, columns: Array, values: Array, x: Array, total: Array, is_sorted: bool = False
) -> Array:
    sums = sum(
        values[:, k, None] * x.at[columns[:, k]].get(mode="promise_in_bounds")
        for k in range(columns.shape[1])
    )
    return total.at[rows].add(sums, mode="drop", indices_are_sorted=is_sorted)


def _take(array: Array, indices: Array, fill: int) -> Array:
    return array.at[indices].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
