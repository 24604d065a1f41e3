"""The kernel in plain XLA, which computes one tile of the logits at a time.

With one side, a tile serves both its rows and its columns, so the symmetric half is skipped. The
backward pass recomputes the tiles, unless all of them fit in `Tuning.working_bytes`.

`is_single_pass` takes exp of the logits as they are. Otherwise each sum subtracts its maximum, and
16-bit operands are split into a high and a low part, which takes three products.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgcl import devices
from jaxgcl.ops.logsumexp.operands import (
    LOG_ZERO,
    Config,
    Cotangents,
    Gradient,
    Operands,
    Sides,
    compute_logarithm,
    pad_axis,
)

type _Parts = tuple[Array, ...]  # An operand, as the sum of one or two arrays.


class _Tiling(NamedTuple):
    """The operands with their row axis split into blocks. A tile is `(a, i, b, j)`: block i of
    anchor view a against block j of candidate view b."""

    config: Config
    is_single_pass: bool
    rows: tuple[_Parts, ...]  # For each side, [views, blocks, rows, width].
    transposed_rows: tuple[_Parts, ...]
    biases: Sides  # For each side, [views, opposite views, blocks, rows].

    @classmethod
    def from_operands(cls, config: Config, operands: Operands, is_single_pass: bool) -> _Tiling:
        rows = [_split_blocks(x, 1) for x in operands.rows]
        if config.operand_dtype is not None:
            rows = [pad_axis(x, 3, devices.tuning().alignment) for x in rows]
        cast = functools.partial(_cast_operand, config, is_single_pass)
        return cls(
            config,
            is_single_pass,
            tuple(cast(x) for x in rows),
            tuple(cast(x.mT) for x in rows),
            tuple(_split_blocks(bias, 2, LOG_ZERO) for bias in operands.biases),
        )

    @property
    def is_symmetric(self) -> bool:
        return len(self.rows) == 1

    def list_tiles(self) -> Array:
        block_counts = self.biases[0].shape[2], self.biases[-1].shape[2]
        grid = np.indices(block_counts, np.int32).reshape(2, -1)
        triangle = grid[:, grid[0] <= grid[1]] if self.is_symmetric else grid
        grids = [(a, b, *(triangle if a == b else grid)) for a, b in self.config.pairs]
        tiles = [np.stack(np.broadcast_arrays(a, i, b, j), 1) for a, b, i, j in grids]
        return jnp.asarray(np.concatenate(tiles), jnp.int32)

    def compute_tile(self, tile: Array) -> Array:
        """Return a tile's inner products or, in a single pass, their exponentials."""
        a, i, b, j = tile
        logits = _multiply(
            [x[a, i] for x in self.rows[0]], [x[b, j] for x in self.transposed_rows[-1]]
        )
        if self.config.exclude_diagonal:
            height, width = logits.shape
            offset = jax.lax.optimization_barrier(j * width - i * height)
            is_diagonal = jnp.arange(height)[:, None] == (jnp.arange(width) + offset)[None]
            logits = jnp.where(is_diagonal, LOG_ZERO, logits)
        return jnp.exp(logits) if self.is_single_pass else logits


def compute_log_sums(
    config: Config, operands: Operands, *, is_single_pass: bool, cache_tiles: bool
) -> tuple[Array, Array | None]:
    """Return the log-sums and, with `cache_tiles` and if they fit, the tiles."""
    tiling = _Tiling.from_operands(config, operands, is_single_pass)
    tiles, biases = tiling.list_tiles(), tiling.biases
    byte_count = 4 * len(tiles) * biases[0].shape[3] * biases[-1].shape[3]
    cache_tiles &= byte_count <= devices.tuning().working_bytes
    add, zero = (jnp.add, 0) if is_single_pass else (jnp.logaddexp, LOG_ZERO)
    weights = [jnp.exp(bias) for bias in biases] if is_single_pass else biases

    def reduce_axis(values: Array, weights: Array, axis: int) -> Array:
        weights = jnp.expand_dims(weights, 1 - axis)
        if is_single_pass:
            return jnp.sum(values * weights, axis)
        return jax.nn.logsumexp(values + weights, axis)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def reduce_tile(tile: Array) -> tuple[Array, Array, Array]:
        a, i, b, j = tile
        values = tiling.compute_tile(tile)
        row_sums = reduce_axis(values, weights[-1][b, a, j], 1)
        return row_sums, reduce_axis(values, weights[0][a, b, i], 0), values

    def add_tile(sums: Array, tile: Array) -> tuple[Array, Array | None]:
        a, i, b, j = tile
        row_sums, column_sums, values = reduce_tile(tile)
        sums = sums.at[a, b, i].set(add(sums[a, b, i], row_sums))
        if tiling.is_symmetric:
            column_sums = jnp.where((a == b) & (i == j), zero, column_sums)
            sums = sums.at[b, a, j].set(add(sums[b, a, j], column_sums))
        return sums, values if cache_tiles else None

    sums, cached_tiles = jax.lax.scan(add_tile, jnp.full_like(biases[0], zero), tiles)
    sums = _merge_blocks(sums, 2, operands.rows[0].shape[1])
    return compute_logarithm(sums) if is_single_pass else sums, cached_tiles


def compute_gradients(
    config: Config,
    operands: Operands,
    cotangents: Cotangents,
    cached_tiles: Array | None,
    *,
    is_single_pass: bool,
) -> tuple[Gradient, ...]:
    """Return each side's `Gradient`."""
    tiling = _Tiling.from_operands(config, operands, is_single_pass)
    log_sums = _split_blocks(cotangents.log_sums, 2, -LOG_ZERO)
    scales, biases = _split_blocks(cotangents.values, 2), tiling.biases
    if is_single_pass:
        scales = scales * jnp.exp(-log_sums)
        biases = tuple(jnp.exp(bias) for bias in biases)

    def compute_logit_gradient(tile: Array, values: Array) -> Array:
        a, i, b, j = tile
        # The rows' softmax and, with one side, the columns'.
        terms = [(scales[a, b, i, :, None], log_sums[a, b, i, :, None], biases[-1][b, a, j, None])]
        if tiling.is_symmetric:
            terms += [(scales[b, a, j, None], log_sums[b, a, j, None], biases[0][a, b, i, :, None])]
        # The barrier keeps these look-ups out of the loop over the tile's entries.
        terms = jax.lax.optimization_barrier(terms)
        if is_single_pass:
            return values * sum(scale * weight for scale, _, weight in terms)
        return sum(scale * jnp.exp(values + bias - log_sum) for scale, log_sum, bias in terms)  # type: ignore[return-value]

    def add_tile(totals: Sides, item: tuple[Array, Array | None]) -> tuple[Sides, None]:
        (a, i, b, j), values = item
        values = tiling.compute_tile(item[0]) if values is None else values
        parts = _cast_operand(config, is_single_pass, compute_logit_gradient(item[0], values))
        # Summing the rounded values makes the error parallel to the rows, not to the mean.
        rounded = sum(part.astype(values.dtype) for part in parts)

        def multiply_columns() -> Array:
            products = _multiply([x[a, i] for x in tiling.transposed_rows[0]], parts)
            return products.astype(totals[2].dtype)

        # A tile on the diagonal is symmetric, and its rows' side is the whole gradient.
        is_diagonal = tiling.is_symmetric & (a == b) & (i == j)
        zeros = jnp.zeros_like(totals[2][0, 0])
        column_products = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(is_diagonal, lambda: zeros, multiply_columns),
            default=lambda: jnp.where(is_diagonal, 0, multiply_columns()),  # No wait for the host.
        )
        return (
            totals[0].at[a, i].add(_multiply(parts, [x[b, j] for x in tiling.rows[-1]])),
            totals[1].at[a, b, i].add(jnp.sum(rounded, 1)),
            totals[2].at[b, j].add(column_products),
            totals[3].at[b, a, j].add(jnp.where(is_diagonal, 0, jnp.sum(rounded, 0))),
        ), None

    # The columns' products are accumulated transposed, so that no tile is ever transposed.
    templates = tiling.rows[0][0], biases[0], tiling.transposed_rows[-1][0], biases[-1]
    initial = tuple(jnp.zeros_like(x, log_sums.dtype) for x in templates)
    totals, _ = jax.lax.scan(add_tile, initial, (tiling.list_tiles(), cached_tiles))
    sides = [(totals[0], totals[1]), (totals[2].mT, totals[3])]
    if tiling.is_symmetric:
        sides = [jax.tree.map(jnp.add, *sides)]
    return tuple(
        Gradient(
            _merge_blocks(products, 1, x.shape[1])[..., : x.shape[2]],
            _merge_blocks(sums, 2, x.shape[1]),
        )
        for (products, sums), x in zip(sides, operands.rows, strict=True)
    )


def _split_blocks(x: Array, axis: int, fill: float = 0) -> Array:
    row_count, tuning = x.shape[axis], devices.tuning()
    # A diagonal tile is half wasted, so a few half-size tiles beat one or two large ones.
    block_count = max(-(-row_count // tuning.tile), min(4, row_count // (tuning.tile * 5 // 8)), 1)
    x = pad_axis(x, axis, block_count * tuning.alignment, fill)
    block_size = x.shape[axis] // block_count
    return x.reshape(*x.shape[:axis], block_count, block_size, *x.shape[axis + 1 :])


def _merge_blocks(x: Array, axis: int, row_count: int) -> Array:
    return jax.lax.slice_in_dim(jax.lax.collapse(x, axis, axis + 2), 0, row_count, axis=axis)


def _cast_operand(config: Config, is_single_pass: bool, x: Array) -> _Parts:
    parts: _Parts = (x,)
    if config.operand_dtype is not None and is_single_pass:
        parts = (x.astype(config.operand_dtype),)
    elif config.operand_dtype is not None:
        high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        parts = high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)
    # XLA's fastest CPU products, and its only bfloat16 ones, need operands that are not
    # transposed. The barrier keeps it from folding a transpose back into the product.
    return jax.lax.optimization_barrier(parts)


def _multiply(left: _Parts | list[Array], right: _Parts | list[Array]) -> Array:
    """Multiply two operands. The product of their low parts is negligible."""
    dtype = jnp.promote_types(left[0].dtype, jnp.float32)
    precision = "highest" if dtype == left[0].dtype else "default"
    products = [
        jnp.matmul(a, b, precision=precision, preferred_element_type=dtype)
        for index, a in enumerate(left)
        for b in right[: len(right) - index]
    ]
    return functools.reduce(jnp.add, products)
