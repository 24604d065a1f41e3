"""The partition function over two sets of rows, and the losses that are a few lines on top of it.

Write `s_ij = cos(u_i, v_j) / temperature`. Memory is linear in the rows, gradient included.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgcl.devices import allow_explicit_axes
from jaxgcl.losses.masking import Mask, Rows, check_temperature, reduce_losses, validate_views
from jaxgcl.ops.linalg import l2_normalize
from jaxgcl.ops.logsumexp import LOG_ZERO, compute_candidate_log_sums
from jaxgcl.ops.sparse_matmul import SparseMatrix

Anchors = Float[Array, "anchors width"]
Candidates = Float[Array, "candidates width"]
Positives = SparseMatrix | Int[Array, " _rows"] | tuple[Int[Array, " _rows"], Int[Array, " _rows"]]


@allow_explicit_axes
def log_partition(
    u: Anchors,
    v: Candidates,
    temperature: ArrayLike = 0.5,
    mask: Bool[Array, " candidates"] | None = None,
    *,
    weights: Float[Array, " candidates"] | None = None,
    skip_own: bool = False,
    hardness: ArrayLike | None = None,
) -> Float[Array, " anchors"]:
    """Compute `log Σ_j w_j exp(s_ij)` for each anchor i, exactly and at any temperature.

    Args:
        u: The anchors.
        v: The candidates, of any number.
        temperature: It can be traced and differentiated, as can the weights and the hardness.
        mask: True for the candidates that count. An anchor with none gets minus infinity.
        weights: The `w_j`, of 0 or more. By default, 1.
        skip_own: Leave out `j = i`, as when `v` begins with the anchors. Static.
        hardness: With a hardness of β, each anchor's weights are multiplied by `exp(β s_ij)` and
            scaled back to their former sum (Robinson et al. 2021). It doubles the time.
    """
    check_temperature(temperature)
    if jnp.ndim(u) != 2 or jnp.ndim(v) != 2 or u.shape[1] != v.shape[1]:
        raise ValueError(f"`u` and `v` must be matrices of one width: {u.shape} and {v.shape}.")
    if weights is not None and jnp.shape(weights) != v.shape[:1]:
        raise ValueError(f"`weights` has shape {jnp.shape(weights)}, but `v` has {len(v)} rows.")
    if skip_own and len(v) < len(u):
        raise ValueError(f"`skip_own` needs a candidate for each of {len(u)} anchors: {len(v)}.")
    return _compute_log_partition(u, v, temperature, mask, weights, hardness, skip_own)


@allow_explicit_axes
def multi_positive_info_nce(
    u: Anchors,
    v: Candidates,
    positives: Positives,
    temperature: ArrayLike = 0.5,
    mask: Mask = None,
    *,
    per_node: bool = False,
    **options: Any,
) -> Array:
    """Compute the mean over anchors of `log Σ_j exp(s_ij) - mean s_ip`, over its positives p.

    Anchors without a positive are left out. With labels, this is the loss of Khosla et al. 2020.

    Args:
        u: The anchors.
        v: The candidates. They include the positives.
        positives: A `SparseMatrix` `[anchor, candidate]` of weights for the mean, such as
            `gcl.incoming(graph)`. Or integer labels, where equal ones are positives and a
            negative one matches none: one array for both sets, or a pair of arrays.
        temperature: It divides the cosines.
        mask: True for the candidates that count, and, if the sets are of one size, the anchors.
        per_node: Return each anchor's loss, with 0 for those left out.
        **options: Those of `log_partition`. With `skip_own`, no anchor is its own positive.
    """
    mask, (v,) = validate_views(mask, v)
    real, (u,) = validate_views(mask if len(u) == len(v) else None, u)
    rows = jnp.column_stack([l2_normalize(v), mask])  # The last column counts the positives.
    sums = _sum_positives(positives, rows, len(u), options.get("skip_own", False))
    real &= sums[:, -1] > 0
    positive = jnp.sum(l2_normalize(u) * sums[:, :-1], 1) / jnp.where(real, sums[:, -1], 1)
    denominators = log_partition(u, v, temperature, mask, **options)
    return reduce_losses(denominators - positive / temperature, real, per_node)


@allow_explicit_axes
def debiased_info_nce(
    u: Rows,
    v: Rows,
    temperature: ArrayLike = 0.5,
    mask: Mask = None,
    *,
    prior: ArrayLike = 0.1,
    hardness: ArrayLike | None = None,
    per_node: bool = False,
) -> Array:
    """Compute `-log[P / (P + G)]` with `P = exp(s_ii)`, for negatives that may be false or hard.

    The negatives of `u_i` are the n other rows of both views, with the sum N from `log_partition`
    at the given `hardness`. A share `prior` of them is taken to be of the anchor's class, so
    `G = max((N - n prior P) / (1 - prior), n exp(-1 / temperature))` (Chuang et al. 2020).
    """
    if isinstance(prior, int | float) and not 0 <= prior < 1:
        raise ValueError(f"`prior` is {prior}, but must be from 0 to below 1.")
    mask, (u, v) = validate_views(mask, u, v)

    def sum_negatives(temperature: ArrayLike) -> Array:
        sums = (log_partition(u, x, temperature, mask, skip_own=True) for x in (u, v))
        return jnp.logaddexp(*(jnp.maximum(x, LOG_ZERO) for x in sums))

    n = jnp.maximum(2 * mask.sum() - 2, 1e-30)
    negatives = _reweight_by_hardness(
        lambda power: sum_negatives(temperature / power), jnp.log(n), hardness
    )
    positive = jnp.sum(l2_normalize(u) * l2_normalize(v), 1) / temperature
    top = jax.lax.stop_gradient(jnp.maximum(negatives, positive))  # Keeps exp within float32.
    p, total, floor = (jnp.exp(x - top) for x in (positive, negatives, -1 / temperature))
    g = jnp.maximum((total - n * prior * p) / (1 - prior), n * floor)
    return reduce_losses(jnp.log(p + g) + top - positive, mask, per_node)


def _reweight_by_hardness(
    log_sum: Callable[[ArrayLike], Array], log_total: Array, hardness: ArrayLike | None
) -> Array:
    """Reweigh, given `log_sum(power) = log Σ_j w_j exp(power s_ij)` and `log Σ_j w_j`."""
    if hardness is None:
        return log_sum(1)
    hard, norm = log_sum(1 + hardness), log_sum(jnp.maximum(hardness, 1e-9))
    return jnp.where(hard > LOG_ZERO / 2, hard - norm + log_total, LOG_ZERO)


@functools.partial(jax.jit, static_argnums=6)
def _compute_log_partition(
    u: Array,
    v: Array,
    temperature: Array,
    mask: Mask,
    weights: Array | None,
    hardness: ArrayLike | None,
    skip_own: bool,
) -> Array:
    mask, (v,) = validate_views(mask, v)
    u, v = l2_normalize(validate_views(None, u)[1][0]), l2_normalize(v)

    def compute_log_sum(power: ArrayLike) -> Array:
        anchors, candidates = (x * (power / temperature) ** 0.5 for x in (u, v))
        if weights is None:
            return compute_candidate_log_sums(anchors, candidates, mask, None, skip_own)
        log_weights = jnp.log(jnp.where(weights > 0, weights, 1)).astype(v.dtype)
        sums = compute_candidate_log_sums(
            anchors, candidates, mask & (weights > 0), log_weights, skip_own
        )
        constants = jax.lax.stop_gradient((anchors, candidates, mask & (weights == 0), sums))
        return sums + _add_zero_weights(skip_own, weights.astype(v.dtype), constants)

    w = jnp.where(mask, 1.0 if weights is None else weights, 0)
    # Sums from both ends leave a weight out without the rounding of a subtraction.
    before, after = (jax.lax.cumsum(jnp.pad(w, 1), reverse=way) for way in (False, True))
    total = (before[:-2] + after[2:])[: len(u)] if skip_own else w.sum()
    out = _reweight_by_hardness(compute_log_sum, jnp.log(jnp.where(total > 0, total, 1)), hardness)
    return jnp.where(out > LOG_ZERO / 2, out, -jnp.inf)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _add_zero_weights(skip_own: bool, weights: Array, constants: tuple[Array, ...]) -> Array:
    """Return what the candidates of weight 0 add to the log-sums: 0, but with a derivative."""
    return 0 * constants[-1]  # Under `vmap`, this must be batched wherever its tangent is.


@_add_zero_weights.defjvp
def _compute_zero_weight_tangent(
    skip_own: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    weights, (u, v, is_zero, log_sums) = primals

    def compute_ratio(offsets: Array) -> Array:
        sums = compute_candidate_log_sums(u, v, is_zero, offsets, skip_own) - log_sums
        return jnp.exp(sums - jax.lax.stop_gradient(jax.nn.relu(sums - 60)))

    return jnp.zeros_like(log_sums), jax.jvp(
        compute_ratio, (jnp.zeros_like(weights),), tangents[:1]
    )[1]


def _sum_positives(positives: Positives, rows: Array, anchors: int, skip_own: bool) -> Array:
    """For each anchor, add up its positives among the candidates' `rows`."""
    if isinstance(positives, SparseMatrix):
        if positives.shape != (anchors, len(rows)):
            raise ValueError(f"`positives` has shape {positives.shape}, not {anchors, len(rows)}.")
        is_self = skip_own & (positives.rows == positives.columns)
        return positives.with_values(jnp.where(is_self, 0, positives.values)) @ rows
    pair = positives if isinstance(positives, tuple) else (positives, positives)
    anchor_labels, candidate_labels = map(jnp.asarray, pair)
    if (anchor_labels.shape, candidate_labels.shape) != (
        (anchors,),
        (len(rows),),
    ) or anchor_labels.dtype.kind not in "iu":
        raise ValueError(
            f"`positives` must be a SparseMatrix, or integer labels for {anchors} anchors and "
            f"{len(rows)} candidates. It has shapes {anchor_labels.shape} and "
            f"{candidate_labels.shape}."
        )
    ordered = jnp.sort(candidate_labels)  # A label's first place in this order numbers its class.
    indices = jnp.searchsorted(ordered, anchor_labels)
    sums = jax.ops.segment_sum(rows, jnp.searchsorted(ordered, candidate_labels), len(rows))[
        indices
    ]
    if skip_own:
        sums -= rows[:anchors] * (anchor_labels == candidate_labels[:anchors])[:, None]
    return jnp.where(((ordered[indices] == anchor_labels) & (anchor_labels >= 0))[:, None], sums, 0)
