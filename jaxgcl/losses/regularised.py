"""Losses without a partition function. All but one take time linear in the rows too."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgcl import devices
from jaxgcl.devices import allow_explicit_axes, matmul
from jaxgcl.losses.masking import Mask, Rows, Scalar, masked_mean, validate_views
from jaxgcl.ops.linalg import l2_normalize


@allow_explicit_axes
@jax.jit
def jensen_shannon(
    positive: Float[Array, " nodes"], negative: Float[Array, " nodes"], mask: Mask = None
) -> Scalar:
    """Compute the binary cross-entropy of telling true pairs' scores from false pairs' scores.

    `log 2` minus this loss is a lower bound on the Jensen-Shannon divergence between the two
    kinds of pair. It is the loss of DGI (Veličković et al. 2019).
    """
    mask, (true, false) = validate_views(mask, positive[:, None], negative[:, None])
    return masked_mean(jax.nn.softplus(-true) + jax.nn.softplus(false), mask)[0] / 2


@allow_explicit_axes
@jax.jit
def jensen_shannon_pairs(
    u: Float[Array, "anchors width"],
    v: Float[Array, "candidates width"],
    own: Int[Array, " anchors"],
    mask: Mask = None,
    *,
    prior: ArrayLike = 0.0,
    hardness: ArrayLike | None = None,
) -> Scalar:
    """Compute `jensen_shannon` over all inner products of two sets, such as nodes and graphs.

    Args:
        u: The anchors.
        v: The candidates. Each but an anchor's own is a negative, and they count as much as it.
        own: Each anchor's positive, such as `graph.membership`. An anchor with -1 is left out.
        mask: True for the candidates that count.
        prior: The share of false negatives to correct for, as in `debiased_info_nce`.
        hardness: Weigh an anchor's negatives by the softmax of this times their scores.
    """
    (mask, (v,)), (real, (u,)) = validate_views(mask, v), validate_views(own >= 0, u)

    def score_anchor(item: tuple[Array, Array]) -> Array:
        scores, others = matmul(item[0], v.T), mask & (jnp.arange(len(v)) != item[1])
        weights = others / jnp.maximum(others.sum(), 1)
        if hardness is not None:
            weights = others * jax.nn.softmax(jnp.where(others, hardness * scores, -1e30))
        true = matmul(item[0], v[item[1]])
        false = jnp.sum(weights * jax.nn.softplus(scores))
        false = jax.nn.relu(false - prior * jax.nn.softplus(true)) / (1 - prior)
        return (jax.nn.softplus(-true) + false) / 2

    rows = max(devices.tuning().tile ** 2 // len(v), 1)
    terms = jax.lax.map(jax.checkpoint(score_anchor), (u, own), batch_size=min(rows, len(u)))
    return masked_mean(terms, real & mask[own])


@allow_explicit_axes
@jax.jit
def bootstrap(prediction: Rows, target: Rows, mask: Mask = None) -> Scalar:
    """Compute `1 - mean cos(prediction_i, target_i)`, with no gradient for the target."""
    mask, z = validate_views(mask, prediction, jax.lax.stop_gradient(target))
    return 1 - masked_mean(l2_normalize(z).prod(0).sum(1), mask)


@allow_explicit_axes
@jax.jit
def cca(u: Rows, v: Rows, decorrelation: ArrayLike = 1e-3, mask: Mask = None) -> Scalar:
    """Compute CCA-SSG's loss (Zhang et al. 2021) on the standardised views U and V.

    `-tr(UᵀV) / N + decorrelation * (‖UᵀU / N - I‖² + ‖VᵀV / N - I‖²)`
    """
    z = _standardize_columns(u, v, mask)
    excess = matmul(z.mT, z) - jnp.eye(z.shape[2])[None]
    return -z.prod(0).sum() + decorrelation * jnp.sum(excess**2)


@allow_explicit_axes
@jax.jit
def barlow_twins(u: Rows, v: Rows, decorrelation: ArrayLike = 5e-3, mask: Mask = None) -> Scalar:
    """Compute the Barlow Twins loss (Zbontar et al. 2021) of `C = UᵀV / N`, U and V standardised.

    `Σ_i (C_ii - 1)² + decorrelation * Σ_{i≠j} C_ij²`
    """
    a, b = _standardize_columns(u, v, mask)
    identity = jnp.eye(a.shape[1])
    return jnp.sum(jnp.where(identity, 1, decorrelation) * (matmul(a.T, b) - identity) ** 2)


@allow_explicit_axes
@jax.jit
def vicreg(
    u: Rows, v: Rows, weights: tuple[ArrayLike, ...] = (25, 25, 1), mask: Mask = None
) -> Scalar:
    """Compute VICReg's loss (Bardes et al. 2022), a weighted sum of three terms.

    With C a view's covariance matrix of width d, they are `mean (U - V)²`, the mean over both views
    of `max(1 - √(C_ii + 1e-4), 0)`, and the sum over both of `Σ_{i≠j} C_ij² / d`.
    """
    mask, z = validate_views(mask, u, v)
    centered = _center_rows(z, mask)
    c = matmul(centered.mT, centered) / jnp.maximum(mask.sum() - 1, 1)
    width = z.shape[2]
    invariance = masked_mean((z[0] - z[1]) ** 2, mask).mean()
    variance = jax.nn.relu(1 - jnp.sqrt(jnp.diagonal(c, 0, 1, 2) + 1e-4)).mean()
    covariance = jnp.sum((c * (1 - jnp.eye(width)[None])) ** 2) / width
    return weights[0] * invariance + weights[1] * variance + weights[2] * covariance


@allow_explicit_axes
@jax.jit
def triplet(
    anchor: Rows, positive: Rows, negative: Rows, margin: ArrayLike = 1.0, mask: Mask = None
) -> Scalar:
    """Compute the mean of `max(‖anchor_i - positive_i‖ - ‖anchor_i - negative_i‖ + margin, 0)`."""
    mask, z = validate_views(mask, anchor, positive, negative)
    gaps = z[1:] - z[:1]
    near, far = jnp.sum(gaps * l2_normalize(gaps), 2)  # Lengths, with a finite gradient at 0.
    return masked_mean(jax.nn.relu(near - far + margin), mask)


@allow_explicit_axes
@jax.jit
def scaled_cosine(
    prediction: Rows, target: Rows, power: ArrayLike = 2, mask: Mask = None
) -> Scalar:
    """Compute GraphMAE's loss (Hou et al. 2022), the mean of `(1 - cos)^power` over the rows."""
    jax.eval_shape(
        validate_views, mask, prediction, target
    )  # Rows can be wide, so they are not stacked.
    (mask, (u,)), (_, (v,)) = validate_views(mask, prediction), validate_views(mask, target)
    return masked_mean(
        jnp.maximum(1 - (l2_normalize(u) * l2_normalize(v)).sum(1), 1e-12) ** power, mask
    )


def _center_rows(z: Array, mask: Array) -> Array:
    return jnp.where(
        mask[None, :, None], z - z.sum(1, keepdims=True) / jnp.maximum(mask.sum(), 1), 0
    )


def _standardize_columns(u: Rows, v: Rows, mask: Mask) -> Float[Array, "2 nodes width"]:
    """Give each column mean 0 and sample deviation 1, then divide by √N."""
    mask, z = validate_views(mask, u, v)
    n = jnp.maximum(mask.sum(), 1)
    return l2_normalize(_center_rows(z, mask).mT).mT * jnp.sqrt((n - 1) / n)
