"""The fused kernel for NVIDIA's Hopper GPUs, in Mosaic GPU. No tile reaches device memory.

As in FlashAttention, each warpgroup holds 64 rows and iterates over all columns, while one more
warpgroup loads them. Logits are bounded, so there is no running maximum.

It is tested in Pallas' interpreter and has not run on a GPU, so `Tuning.use_fused_loss` is off.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
lazy from jax.experimental import pallas as pl
lazy from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgcl import devices
from jaxgcl.ops.logsumexp.operands import (
    LOG_ZERO,
    Config,
    Cotangents,
    Gradient,
    Operands,
    Pairs,
    compute_logarithm,
    pad_axis,
)

_GROUP_ROWS = 64  # Of one warpgroup's matrix instruction.
_GROUP_COUNT = 2  # While one warpgroup multiplies, the other takes exponentials.
_BLOCK_ROWS = _GROUP_COUNT * _GROUP_ROWS
_MAX_WIDTH = 256  # A warpgroup's accumulator must fit in its registers.
_SCALE = math.log2(math.e) ** 0.5  # Of each operand, since the hardware computes 2^x.

type _Ref = Any  # A Pallas reference to device or shared memory.
type _Carry = tuple[list[Array], list[Array]]  # The running totals, and the rows' vectors.


def is_enabled(config: Config, operands: Operands) -> bool:
    """Return whether the kernel is switched on, on a Hopper GPU, for operands that fit it."""
    return (
        devices.tuning().use_fused_loss
        and config.operand_dtype is not None
        and operands.rows[0].shape[2] <= _MAX_WIDTH
        and operands.rows[0].dtype == jnp.float32
        and devices.get_compute_capability() == 9
    )


def compute_log_sums(config: Config, operands: Operands) -> tuple[Array, None]:
    """Return the log-sums, and no cached tiles."""
    rows, weights = _prepare_operands(config, operands)
    pairs = _list_ordered_pairs(config, operands)
    (sums,) = _run_kernel(pairs, config.exclude_diagonal, rows[0], rows[-1], [], [weights[-1]])
    sums = _arrange_pairs(pairs, sums, operands.biases[0].shape)
    return compute_logarithm(sums), None


def compute_gradients(
    config: Config, operands: Operands, cotangents: Cotangents, cached_tiles: None
) -> tuple[Gradient, ...]:
    """Return each side's `Gradient`."""
    rows, weights = _prepare_operands(config, operands)
    scales = pad_axis(cotangents.values * jnp.exp(-cotangents.log_sums), 2, _BLOCK_ROWS)
    pairs = _list_ordered_pairs(config, operands)
    calls = [(pairs, [scales, weights[0]], [weights[0], scales])]
    if len(rows) == 2:
        reversed_pairs = tuple((b, a) for a, b in pairs)
        calls = [(pairs, [scales], [weights[1]]), (reversed_pairs, [weights[1]], [scales])]
    gradients = []
    for side, (pairs, *vectors) in enumerate(calls):
        sums, products = _run_kernel(
            pairs, config.exclude_diagonal, rows[side], rows[-1 - side], *vectors
        )
        shape = operands.biases[side].shape
        products = _arrange_pairs(pairs, products, (*shape, operands.rows[side].shape[2]))
        gradients.append(Gradient(products.sum(1) / _SCALE, _arrange_pairs(pairs, sums, shape)))
    return tuple(gradients)


def _prepare_operands(config: Config, operands: Operands) -> tuple[list[Array], list[Array]]:
    """Return the padded 16-bit rows, and the exponentials of the biases."""
    rows = [(x * _SCALE).astype(config.operand_dtype) for x in operands.rows]
    return (
        [pad_axis(pad_axis(x, 1, _BLOCK_ROWS), 2, 64) for x in rows],
        [jnp.exp(pad_axis(bias, 2, _BLOCK_ROWS, LOG_ZERO)) for bias in operands.biases],
    )


def _list_ordered_pairs(config: Config, operands: Operands) -> Pairs:
    reverses = [(b, a) for a, b in config.pairs if len(operands.rows) == 1]
    return tuple(sorted({*config.pairs, *reverses}))


def _arrange_pairs(pairs: Pairs, x: Array, shape: tuple[int, ...]) -> Array:
    """Turn `[pairs, padded axes...]` into `shape`, `[views, views, ...]`, with 0 where unlisted."""
    by_pair = dict(zip(pairs, x[:, *map(slice, shape[2:])], strict=True))
    zeros = jnp.zeros_like(x, shape=shape[2:])
    blocks = [by_pair.get((a, b), zeros) for a in range(shape[0]) for b in range(shape[1])]
    return jnp.stack(blocks).reshape(shape)


def _run_kernel(
    pairs: Pairs,
    exclude_diagonal: bool,
    rows: Array,
    columns: Array,
    row_vectors: list[Array],
    column_vectors: list[Array],
) -> list[Array]:
    """For each pair (a, b), let `E = 2^(rows[a] columns[b]ᵀ)`.

    Without `row_vectors`, return `[E column_vectors[0][b, a]]`. With them, return `[W 1,
    W columns[b]]`, where `W = E ∘ Σ_k row_vectors[k][a, b] column_vectors[k][b, a]ᵀ`.
    """
    _, row_count, width = rows.shape
    is_backward = bool(row_vectors)
    column_count = 128 if width <= 128 else 64
    tile_shape, layout = (_GROUP_ROWS, column_count), plgpu.Layout.WGMMA
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]

    def run_block(
        rows_ref: _Ref,
        columns_ref: _Ref,
        row_vector_refs: list[_Ref],
        column_vector_refs: list[_Ref],
        *refs: _Ref,
    ) -> None:
        *output_refs, rows_smem, barrier = refs
        pair, group = jax.lax.axis_index("pair"), jax.lax.axis_index("group")
        a, b = (
            sum(jnp.where(pair == k, view, 0) for k, view in enumerate(views))
            for views in zip(*pairs, strict=True)
        )
        start = (jax.lax.axis_index("block") * _GROUP_COUNT + group) * _GROUP_ROWS
        row_slice = pl.ds(start, _GROUP_ROWS)

        def process_rows(run_pipeline: Callable[[_Carry], _Carry]) -> None:
            plgpu.copy_gmem_to_smem(
                rows_ref.at[a, row_slice], rows_smem.at[group], barrier.at[group]
            )
            plgpu.barrier_wait(barrier.at[group])
            totals = [plgpu.layout_cast(jnp.zeros(_GROUP_ROWS, jnp.float32), layout.reduce(1))]
            if is_backward:
                totals += [plgpu.layout_cast(jnp.zeros((_GROUP_ROWS, width), jnp.float32), layout)]
            row_values = [
                plgpu.load(ref.at[a, b, row_slice], layout=layout.reduce(1), optimized=False)
                for ref in row_vector_refs
            ]
            totals, _ = run_pipeline((totals, row_values))
            for ref, total in zip(output_refs, totals, strict=True):
                plgpu.store(ref.at[pair, row_slice], total, optimized=False)

        def process_tile(indices: tuple[Array], columns_smem: _Ref, *rest: _Ref) -> _Carry:
            *vector_smems, (totals, row_values) = rest
            offset = start - indices[0] * column_count

            def compute_logits(accumulator: _Ref) -> Array:
                plgpu.wgmma(accumulator, rows_smem.at[group], columns_smem.transpose((1, 0)))
                return accumulator[...]

            def mask_diagonal(tile: Array) -> Array:
                i = plgpu.broadcasted_iota(jnp.int32, tile_shape, 0, layout=layout)
                j = plgpu.broadcasted_iota(jnp.int32, tile_shape, 1, layout=layout)
                return jnp.where(i + offset == j, 0.0, tile)

            tile = jnp.exp2(pl.run_scoped(compute_logits, plgpu.ACC(tile_shape, jnp.float32)))
            if exclude_diagonal:
                has_diagonal = (offset >= 0) & (offset < column_count)
                tile = jax.lax.cond(has_diagonal, mask_diagonal, lambda x: x, tile)
            terms = [
                jax.lax.broadcast_in_dim(plgpu.load(ref, layout=layout.reduce(0)), tile_shape, [1])
                for ref in vector_smems
            ]
            for k, row_value in enumerate(row_values):
                terms[k] *= jax.lax.broadcast_in_dim(row_value, tile_shape, [0])
            tile *= sum(terms[1:], terms[0])
            if not is_backward:
                return [totals[0] + tile.sum(1)], row_values
            rounded = tile.astype(columns.dtype)
            total = totals[0] + rounded.astype(jnp.float32).sum(1)
            add_product = pl.run_state(lambda ref: plgpu.wgmma(ref, rounded, columns_smem))
            return [total, add_product(plgpu.ACC.init(totals[1]))], row_values

        specs = [plgpu.BlockSpec((column_count, width), lambda j: (j, 0), transforms=transforms)]
        specs += [plgpu.BlockSpec((column_count,), lambda j: (j,))] * len(column_vectors)
        plgpu.emit_pipeline_warp_specialized(
            process_tile,  # type: ignore[arg-type]
            grid=(columns.shape[1] // column_count,),
            in_specs=specs,
            max_concurrent_steps=2,
            num_compute_wgs=_GROUP_COUNT,
            memory_registers=40,
            wg_axis="group",
            compute_context=process_rows,
        )(columns_ref.at[b], *(ref.at[b, a] for ref in column_vector_refs))

    shapes = [(len(pairs), row_count), (len(pairs), row_count, width)][: 1 + is_backward]
    return plgpu.kernel(
        run_block,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        scratch_types=[
            plgpu.SMEM((_GROUP_COUNT, _GROUP_ROWS, width), rows.dtype, transforms=transforms),
            plgpu.Barrier(num_barriers=_GROUP_COUNT),
        ],
        grid=(len(pairs), row_count // _BLOCK_ROWS),
        grid_names=("pair", "block"),
        num_threads=_GROUP_COUNT + 1,
        thread_name="group",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(rows, columns, row_vectors, column_vectors)
