"""Row-wise pieces that the losses share."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

Rows = Float[Array, "nodes width"]
Mask = Bool[Array, " nodes"] | None
Scalar = Float[Array, ""]


def masked_mean(x: Float[Array, "nodes ..."], mask: Mask) -> Float[Array, "..."]:
    """Average over the unmasked rows; 0 if there are none."""
    if mask is None:
        return x.mean(0)
    return jnp.sum(x, 0, where=mask.reshape(-1, *(1,) * (x.ndim - 1))) / jnp.maximum(mask.sum(), 1)


def reduce_losses(
    losses: Float[Array, " nodes"], mask: Bool[Array, " nodes"], per_node: bool
) -> Array:
    """Return the mean of the unmasked losses or, with `per_node`, all, with 0 where masked."""
    losses = jnp.where(mask, losses, 0)
    return losses if per_node else masked_mean(losses, mask)


def check_temperature(temperature: ArrayLike) -> None:
    """Refuse a temperature that is known not to be positive."""
    if isinstance(temperature, int | float) and not temperature > 0:
        raise ValueError(f"`temperature` is {temperature}, but must be positive.")


def validate_views(
    mask: Mask, *views: Rows
) -> tuple[Bool[Array, " nodes"], Float[Array, "views n d"]]:
    """Check shapes, and return the mask and the stacked views, with masked rows set to 0."""
    shapes = [view.shape for view in views]
    if len(set(shapes)) > 1 or len(shapes[0]) != 2:
        raise ValueError(f"The views must be matrices of one shape, but have shapes {shapes}.")
    mask = jnp.ones(shapes[0][0], bool) if mask is None else mask.astype(bool)
    if mask.shape != shapes[0][:1]:
        raise ValueError(f"`mask` has shape {mask.shape}, but the views have {shapes[0][0]} rows.")
    z = jnp.stack(views)
    return mask, jnp.where(
        mask[None, :, None], z.astype(jnp.promote_types(z.dtype, jnp.float32)), 0
    )
