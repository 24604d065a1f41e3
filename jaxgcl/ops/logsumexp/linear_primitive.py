"""A linear map with a custom transpose. Unlike a custom VJP, it also allows `jvp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

type _Map = Callable[..., Any]
_PRIMITIVE = Primitive("linear_map")


def apply_linear_map[Residuals, Input](
    forward: Callable[[Residuals, Input], Array],
    backward: Callable[[Residuals, Array], Input],
    template: Array,
    residuals: Residuals,
    x: Input,
) -> Array:
    """Compute `forward(residuals, x)`, which is linear in x and has the type of `template`.

    Reverse mode calls its transpose `backward(residuals, cotangent)`, and never traces `forward`.
    """
    leaves, structure = jax.tree.flatten(residuals)
    x_leaves, x_structure = jax.tree.flatten(x)
    to_residuals = functools.partial(jax.tree.unflatten, structure)
    return _PRIMITIVE.bind(
        template,
        *leaves,
        *x_leaves,
        forward=lambda leaves, x: forward(to_residuals(leaves), jax.tree.unflatten(x_structure, x)),
        backward=lambda leaves, g: jax.tree.leaves(backward(to_residuals(leaves), g)),
        residual_count=len(leaves),
    )


def _apply(
    template: Array, *operands: Array, forward: _Map, backward: _Map, residual_count: int
) -> Array:
    return forward(operands[:residual_count], operands[residual_count:])


def _compute_jvp(
    operands: Sequence[Array], tangents: Sequence[Array], **params: Any
) -> tuple[Array, Array]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_apply, **params), tuple(operands), tangents)


def _transpose(
    cotangent: Array,
    template: Array,
    *operands: Array,
    forward: _Map,
    backward: _Map,
    residual_count: int,
) -> Sequence[Array | None]:
    gradients = backward(operands[:residual_count], ad.instantiate_zeros(cotangent))
    return [None] * (1 + residual_count) + [
        gradient if ad.is_undefined_primal(x) else None
        for x, gradient in zip(operands[residual_count:], gradients, strict=True)
    ]


def _batch(
    axis_data: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    forward: _Map,
    backward: _Map,
    residual_count: int,
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        params = {"forward": forward, "backward": backward, "residual_count": residual_count}
        return _PRIMITIVE.bind(*operands, **params), None
    size = axis_data.size

    def move_batch_axis(x: Array, axis: int | None) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)

    # Residuals keep their axes, so that an unbatched condition still selects a single branch.
    end = 1 + residual_count
    in_axes = tuple(axes[1:end]), 0
    result = _PRIMITIVE.bind(
        move_batch_axis(operands[0], axes[0]),
        *operands[1:end],
        *map(move_batch_axis, operands[end:], axes[end:], strict=True),
        forward=jax.vmap(forward, in_axes),
        backward=jax.vmap(backward, in_axes),
        residual_count=residual_count,
    )
    return result, 0


_PRIMITIVE.def_impl(_apply)
_PRIMITIVE.def_abstract_eval(lambda template, *operands, **params: template)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_PRIMITIVE] = _compute_jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.fancy_primitive_batchers[_PRIMITIVE] = _batch
