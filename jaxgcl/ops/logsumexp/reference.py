"""The dense formula, in memory quadratic in the rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgcl.ops.logsumexp.operands import LOG_ZERO, Pairs, Sides


def compute_log_sums(
    rows: Sides,
    masks: Sides,
    pairs: Pairs,
    *,
    offsets: Array | None = None,
    exclude_diagonal: bool = True,
) -> Array:
    """Compute `api.compute_log_sums` from the whole array of logits."""
    logits = jnp.einsum("aid,bjd->abij", rows[0], rows[-1], precision="highest")
    if offsets is not None:
        logits += offsets[None, :, None]
    is_listed = jnp.zeros(logits.shape[:2], bool).at[tuple(zip(*pairs, strict=True))].set(True)
    is_listed |= is_listed.T if len(rows) == 1 else False
    is_term = is_listed[..., None, None] & masks[0][:, None, :, None] & masks[-1][None, :, None]
    is_term &= ~(
        exclude_diagonal & jnp.eye(logits.shape[2], logits.shape[3], dtype=bool)[None, None]
    )
    return jax.nn.logsumexp(jnp.where(is_term, logits, LOG_ZERO), 3)
