"""The log-sum-exp on one device: its derivatives, and the choice of a kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgcl import devices
from jaxgcl.ops.logsumexp import hopper, reference, tiled
from jaxgcl.ops.logsumexp.linear_primitive import apply_linear_map
from jaxgcl.ops.logsumexp.operands import (
    LOG_ZERO,
    Config,
    Cotangents,
    Gradient,
    Operands,
    Pairs,
    Sides,
    build_operands,
    compute_means,
    is_single_pass_accurate,
    project_rows,
)

# Cotangents are scaled to this maximum, which puts the logits' gradient in float16's range.
_MAX_COTANGENT = 2.0**13

type _Inputs = tuple[Sides, Array | None]  # The rows and the offsets.


class _Residuals(NamedTuple):
    inputs: _Inputs
    masks: Sides
    means: Sides
    operands: Operands
    is_single_pass: Bool[Array, ""]
    log_sums: Array  # Of the operands, so without the terms that are constant along a row.
    cached_tiles: Array | None


def compute_log_sums(
    rows: tuple[Float[Array, "_views _rows width"], ...],
    masks: tuple[Bool[Array, "_views _rows"], ...],
    pairs: Pairs,
    *,
    offsets: Float[Array, "_views _rows"] | None = None,
    exclude_diagonal: bool = True,
) -> Float[Array, "_views _views anchors"]:
    """Compute `out[a, b, i] = log Σ_j exp(rows[0][a, i] · rows[-1][b, j] + offsets[b, j])`.

    Memory is linear in the rows. Products have the precision of `devices.computing`. Forward-mode
    and higher derivatives use full-precision products.

    Args:
        rows: One stack of views, to compare among themselves, or two: anchors and candidates.
        masks: For each stack, true for the rows that count.
        pairs: The static `(a, b)` to compute. With one stack, each also gives `(b, a)`.
        offsets: Allowed only with two stacks.
        exclude_diagonal: Leave out `j = i`. Static.

    Returns:
        The log-sums, with `LOG_ZERO` for a masked anchor, an empty sum or a pair not in `pairs`.
    """
    if devices.is_symbolic(*rows):  # Tiles need static sizes.
        options: dict[str, Any] = {"offsets": offsets, "exclude_diagonal": exclude_diagonal}
        return reference.compute_log_sums(rows, masks, pairs, **options)
    config = Config(pairs, exclude_diagonal, devices.get_operand_dtype())
    return _compute(config, *devices.unify_varying_axes(((rows, offsets), masks)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute(config: Config, inputs: _Inputs, masks: Sides) -> Array:
    return _run_forward(config, inputs, masks, cache_tiles=False)[0]


@_compute.defjvp
def _compute_jvp(
    config: Config, primals: tuple[_Inputs, Sides], tangents: tuple[_Inputs, Sides]
) -> tuple[Array, Array]:
    out, residuals = _run_forward(config, *primals, cache_tiles=config.operand_dtype is None)
    maps = functools.partial(_compute_tangent, config), functools.partial(_run_backward, config)
    return out, apply_linear_map(*maps, out, residuals, tangents[0])


def _compute_tangent(config: Config, residuals: _Residuals, tangents: _Inputs) -> Array:
    def compute_output(inputs: _Inputs) -> Array:
        return _run_forward(config, inputs, residuals.masks, cache_tiles=False)[0]

    return jax.jvp(compute_output, (residuals.inputs,), (tangents,))[1]


def _run_forward(
    config: Config, inputs: _Inputs, masks: Sides, cache_tiles: bool
) -> tuple[Array, _Residuals]:
    rows, offsets = inputs
    means = tuple(map(compute_means, rows, masks, strict=True)) if config.operand_dtype else ()
    operands = build_operands(rows, masks, offsets, means)
    is_single_pass = is_single_pass_accurate(config, operands)
    log_sums, cached_tiles = _dispatch(
        functools.partial(tiled.compute_log_sums, cache_tiles=cache_tiles),
        hopper.compute_log_sums,
        config,
        is_single_pass,
        operands,
    )
    is_nonempty = masks[0][:, None] & (log_sums > LOG_ZERO / 2)
    out = log_sums + project_rows(rows[0], means[-1]) if means else log_sums
    log_sums = jnp.where(is_nonempty, log_sums, -LOG_ZERO)
    residuals = _Residuals(inputs, masks, means, operands, is_single_pass, log_sums, cached_tiles)
    return jnp.where(is_nonempty, out, LOG_ZERO), residuals


def _run_backward(config: Config, residuals: _Residuals, cotangent: Array) -> _Inputs:
    cotangent = jnp.where(residuals.log_sums < -LOG_ZERO / 2, cotangent, 0)
    scale: Array | int = 1
    if config.operand_dtype is not None:
        max_cotangent = jax.lax.stop_gradient(jnp.abs(cotangent).max(initial=0))
        scale = jnp.where(max_cotangent > 1e-30, max_cotangent / _MAX_COTANGENT, 1)
    gradients: tuple[Gradient, ...] = _dispatch(
        tiled.compute_gradients,
        hopper.compute_gradients,
        config,
        residuals.is_single_pass,
        residuals.operands,
        Cotangents(residuals.log_sums, cotangent / scale),
        residuals.cached_tiles,
    )
    row_gradients = []
    for side, (products, sums) in enumerate(gradients):
        # W x = W (x - mean) + (W 1) mean.
        for view, mean in enumerate(residuals.means[-1 - side] if residuals.means else ()):
            products += sums[:, view, :, None] * mean[None, None]
        row_gradients.append(products * scale)
    has_offsets = residuals.inputs[1] is not None
    return tuple(row_gradients), gradients[-1].sums.sum(1) * scale if has_offsets else None


def _dispatch[Result](
    tiled_kernel: Callable[..., Result],
    hopper_kernel: Callable[..., Result],
    config: Config,
    is_single_pass: Array,
    operands: Operands,
    *arguments: Cotangents | Array | None,
) -> Result:
    """Run one pass by the fastest kernel that is accurate for `operands`."""

    def run(config: Config, is_single_pass: Array, *arguments: Any) -> Result:
        fast = functools.partial(tiled_kernel, config, is_single_pass=True)
        if hopper.is_enabled(config, operands):
            fused = functools.partial(hopper_kernel, config)
            fast = functools.partial(jax.lax.platform_dependent, cuda=fused, default=fast)
        stable = functools.partial(tiled_kernel, config, is_single_pass=False)
        return jax.lax.cond(is_single_pass, fast, stable, *arguments)

    if config.operand_dtype is None:
        return run(config, is_single_pass, operands, *arguments)
    # The fused kernel has no derivative, and tangents would underflow in float16.
    run_rounded = jax.custom_jvp(functools.partial(run, config))
    run_unrounded = functools.partial(run, config._replace(operand_dtype=None))
    run_rounded.defjvp(functools.partial(jax.jvp, run_unrounded))
    return run_rounded(is_single_pass, operands, *arguments)
