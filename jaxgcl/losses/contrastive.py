"""Cosine InfoNCE losses: exact, masked, stable at any temperature and linear in memory.

Write `e(a, b) = exp(cos(a, b) / temperature)`. Each loss takes `mask`, which is true for the rows
that count, and the static `per_node`, which returns each row's loss in place of their mean. The
temperature can be traced. Derivatives of any order work in both modes.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxgcl.devices import allow_explicit_axes
from jaxgcl.losses.masking import (
    Mask,
    Rows,
    Scalar,
    check_temperature,
    reduce_losses,
    validate_views,
)
from jaxgcl.ops.linalg import l2_normalize
from jaxgcl.ops.logsumexp import Pairs, compute_view_log_sums

Sums = tuple[tuple[int, int], ...]


@allow_explicit_axes
def info_nce(
    u: Rows, v: Rows, temperature: ArrayLike = 0.5, mask: Mask = None, *, per_node: bool = False
) -> Array:
    """Compute GCA's loss, the mean over i of `(l_i(u, v) + l_i(v, u)) / 2`.

    `l_i(u, v) = -log[e(u_i, v_i) / (Σ_k e(u_i, v_k) + Σ_{k≠i} e(u_i, u_k))]` (Zhu et al. 2021).
    """
    terms = ((0, 1, ((0, 1), (0, 0))), (1, 0, ((1, 0), (1, 1))))
    return _compute_terms((u, v), terms, temperature, mask, per_node).mean(0)


def asp_info_nce(
    u: Rows, v: Rows, temperature: ArrayLike = 0.5, mask: Mask = None, *, per_node: bool = False
) -> Array:
    """Compute ASP's loss (Chen and Kou 2023), the mean over i of

    `-log[e(u_i, v_i) / (Σ_k e(u_i, v_k) + Σ_{k≠i} e(u_i, u_k) + Σ_{k≠i} e(v_i, v_k))]`.
    """
    return asp_info_nce_pairs((u, v), ((0, 1),), temperature, mask, per_node=per_node)[0]


@allow_explicit_axes
def asp_info_nce_pairs(
    views: Sequence[Rows],
    pairs: Pairs,
    temperature: ArrayLike = 0.5,
    mask: Mask = None,
    *,
    per_node: bool = False,
) -> Float[Array, "pairs ..."]:
    """Compute `asp_info_nce(views[a], views[b])` for each static `(a, b)` in `pairs`.

    Each view's sums over its own rows are computed once and shared.
    """
    terms = tuple((a, b, ((a, b), (a, a), (b, b))) for a, b in pairs)
    return _compute_terms(views, terms, temperature, mask, per_node)


@allow_explicit_axes
def decoupled_info_nce(
    u: Rows, v: Rows, temperature: ArrayLike = 0.2, mask: Mask = None, *, per_node: bool = False
) -> Array:
    """Compute GraphCL's loss, the mean over i of `-log[e(u_i, v_i) / Σ_{k≠i} e(u_i, v_k)]`."""
    return _compute_terms((u, v), ((0, 1, ((0, 1),)),), temperature, mask, per_node, True)[0]


@allow_explicit_axes
def mutual_information_bound(
    u: Rows, v: Rows, temperature: ArrayLike = 0.5, mask: Mask = None
) -> Scalar:
    """Estimate a lower bound on the two views' mutual information, in nats.

    This is `log N - info_nce(u, v)`. GCA's loss has every negative of the standard N-sample
    InfoNCE loss and more, so this lies below that loss's bound.
    """
    count = u.shape[0] if mask is None else jnp.sum(mask)
    return jnp.log(count) - info_nce(u, v, temperature, mask)


def _compute_terms(
    views: Sequence[Rows],
    terms: tuple[tuple[int, int, Sums], ...],
    temperature: ArrayLike,
    mask: Mask,
    per_node: bool,
    decoupled: bool = False,
) -> Array:
    """Compute a loss for each term: its two views, and the sums that make its denominator."""
    check_temperature(temperature)
    return _compute_losses(tuple(views), terms, temperature, mask, per_node, decoupled)


@functools.partial(jax.jit, static_argnums=(1, 4, 5))
def _compute_losses(
    views: tuple[Rows, ...],
    terms: tuple[tuple[int, int, Sums], ...],
    temperature: Scalar,
    mask: Mask,
    per_node: bool,
    decoupled: bool,
) -> Array:
    mask, z = validate_views(mask, *views)
    z = l2_normalize(z) * temperature**-0.5
    pairs = tuple(sorted({(min(pair), max(pair)) for *_, sums in terms for pair in sums}))
    log_sums = compute_view_log_sums(z, mask, pairs)
    losses = []
    for a, b, sums in terms:
        positive = jnp.sum(z[a] * z[b], 1)
        # A decoupled loss counts the positive only for a lone row, which has no negatives.
        positive_logit = jnp.where(decoupled & (mask.sum() > 1), -jnp.inf, jnp.zeros_like(positive))
        # Subtracting the positive first keeps the gradient of a loss near 0 accurate.
        logits = jnp.stack([positive_logit, *(log_sums[pair] - positive for pair in sums)])
        losses.append(reduce_losses(jax.nn.logsumexp(logits, 0), mask, per_node))
    return jnp.stack(losses)
