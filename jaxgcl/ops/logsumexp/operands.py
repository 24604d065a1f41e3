"""What the log-sum-exp kernels read: centered rows, and biases that undo the centering.

Rounding nearly equal rows to 16 bits erases their differences. With means m and n, and the centered
rows `d_i = u_i - m` and `e_j = v_j - n`,

    u_i · v_j = d_i · e_j + m · e_j + u_i · n.

Only the first term is a matrix product, and its rounding error is relative to the differences.
The second is a bias for each column, and the third is constant along a row. Both stay in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

LOG_ZERO = -1e30  # The logarithm of an empty sum. Being finite keeps gradients free of NaN.
# While |logit| stays below this, neither exp nor a sum of exps leaves float32's range.
_MAX_LOGIT = 35.0
# The typical rounding error of a logit, in units of the dtype's epsilon times ‖d‖₄ ‖e‖₄.
_ROUNDING_COEFFICIENT = 0.3
_MAX_LOGIT_ERROR = 4e-3

type Pairs = tuple[tuple[int, int], ...]
# One entry for the anchors and one for the candidates, or a single entry that serves as both.
type Sides = tuple[Array, ...]


class Config(NamedTuple):
    """The static description of one call."""

    pairs: Pairs  # (anchor view, candidate view). With one side, each also gives its reverse.
    exclude_diagonal: bool
    operand_dtype: DTypeLike | None  # None multiplies the rows in their own dtype.


class Operands(NamedTuple):
    """For each side, the rows and their biases against each view of the opposite side."""

    rows: tuple[Float[Array, "_views _rows width"], ...]
    biases: tuple[Float[Array, "_views _opposite_views _rows"], ...]  # `LOG_ZERO` where masked.


class Cotangents(NamedTuple):
    """The log-sums and their cotangents. An empty sum has `-LOG_ZERO` and the cotangent 0."""

    log_sums: Float[Array, "anchor_views candidate_views anchors"]
    values: Float[Array, "anchor_views candidate_views anchors"]


class Gradient(NamedTuple):
    """One side's sums over W, the gradient in the logits, with x the opposite side's rows."""

    products: Float[Array, "views rows width"]  # W x.
    sums: Float[Array, "views opposite_views rows"]  # W 1.


def compute_means(rows: Float[Array, "views rows width"], mask: Array) -> Array:
    """Return each view's mean row. It has no gradient, since no result depends on its value."""
    total = jnp.sum(rows, 1, where=mask[..., None])
    return jax.lax.stop_gradient(total / jnp.maximum(mask.sum(1, keepdims=True), 1))


def project_rows(rows: Array, means: Array) -> Float[Array, "views opposite_views rows"]:
    """Return `rows[a, i] · means[b]`, in full precision and without a matrix product."""
    return jnp.stack([jnp.sum(rows * mean[None, None], 2) for mean in means], 1)


def build_operands(rows: Sides, masks: Sides, offsets: Array | None, means: Sides) -> Operands:
    """Center `rows` on `means`, unless that is empty. `offsets` add to the candidates' biases."""
    centered, biases = [], []
    for side, (x, mask) in enumerate(zip(rows, masks, strict=True)):
        x = jnp.where(mask[..., None], x - means[side][:, None] if means else x, 0)
        bias = jnp.zeros_like(x, shape=(len(x), len(rows[-1 - side]), x.shape[1]))
        if means:
            bias += project_rows(x, means[-1 - side])
        if side and offsets is not None:
            bias += offsets[:, None]
        centered.append(x)
        biases.append(jnp.where(mask[:, None], bias, LOG_ZERO))
    return Operands(tuple(centered), tuple(biases))


def is_single_pass_accurate(config: Config, operands: Operands) -> Bool[Array, ""]:
    """Return whether exp needs no running maximum, and one rounding of the rows suffices."""
    rows, biases = jax.lax.stop_gradient(operands)
    max_product = jnp.stack([jnp.sum(x * x, 2).max(initial=0) for x in rows]).max()
    max_bias = jnp.abs(biases[-1]).max(initial=0, where=biases[-1] > LOG_ZERO / 2)
    is_accurate = max_product + max_bias <= _MAX_LOGIT
    if config.operand_dtype is not None:
        fourth_powers = jnp.stack([jnp.sum(x**4, 2).max(initial=0) for x in rows]).max()
        epsilon = float(jnp.finfo(config.operand_dtype).eps)
        is_accurate &= _ROUNDING_COEFFICIENT * epsilon * fourth_powers**0.5 <= _MAX_LOGIT_ERROR
    return _unbatch_condition(is_accurate)


@jax.custom_batching.custom_vmap
def _unbatch_condition(condition: Array) -> Array:
    """Under `vmap`, reduce `condition` over the batch, so that `cond` runs only one branch."""
    return condition


@_unbatch_condition.def_vmap
def _reduce_batch(axis_size: int, is_batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return _unbatch_condition(condition.all()), False


def compute_logarithm(sums: Array) -> Array:
    """Return `log(sums)`, with `LOG_ZERO` and a zero gradient for an empty sum."""
    return jnp.where(sums > 0, jnp.log(jnp.where(sums > 0, sums, 1)), LOG_ZERO)


def pad_axis(x: Array, axis: int, multiple: int, fill: float = 0) -> Array:
    """Pad an axis of `x` with `fill` to a positive multiple of `multiple`."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, max(-(-x.shape[axis] // multiple), 1) * multiple - x.shape[axis]
    return jnp.pad(x, padding, constant_values=fill)
