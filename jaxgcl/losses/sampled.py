"""The denominator of a softmax over very many candidates, estimated from samples of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgcl.devices import cast_operand, matmul
from jaxgcl.losses.masking import Scalar

_MASKED_LOGIT = -1e30  # Being finite keeps a row with no candidates free of NaN.


class Strata(NamedTuple):
    """Runs of positions. One position from each, times the run's size, gives an unbiased sum."""

    starts: Int[Array, " strata"]
    sizes: Int[Array, " strata"]

    @classmethod
    def from_priorities(cls, priorities: Float[Array, " all"], count: int) -> Strata:
        """Cut falling priorities into at most `count` runs with about equal sums.

        A position with a large priority is a run by itself, and one with 0 is in none. Runs that
        are not needed have the size 0. `count` is static.
        """
        count = min(count, len(priorities))
        total = jnp.cumsum(priorities)
        real = priorities > 0
        k = jnp.arange(count)
        starts = k + jax.lax.cummax(jnp.searchsorted(total, total[-1] * k / count, "right") - k)
        bounds = jnp.minimum(jnp.append(starts, len(priorities)), real.sum())
        return cls(bounds[:-1], jnp.diff(bounds))

    def draw(self, key: PRNGKeyArray, samples: int) -> Int[Array, "samples strata"]:
        """Draw a position from each run, for each of `samples` independent samples."""
        return self.starts[None] + jax.random.randint(
            key, (samples, len(self.sizes)), 0, self.sizes[None]
        )

    def find_strata(self, positions: Int[Array, " some"]) -> Int[Array, " some"]:
        """Return the run that each position is in."""
        return jnp.searchsorted(self.starts, positions, "right") - 1


@jax.custom_jvp
def total_log_partition(
    u: Float[Array, "groups anchors width"],
    v: Float[Array, "groups candidates width"],
    weights: Float[Array, "groups anchors"],
    offsets: Float[Array, "groups candidates"],
    excluded: Bool[Array, "groups anchors candidates"],
) -> Scalar:
    """Sum `w_i log Σ_j exp(u_i · v_j + offset_j)` over anchors i, with j in the anchor's group.

    Excluded pairs are left out, and an anchor with no other adds 0. Since the result is a scalar,
    its gradient is found in the same pass over the groups, with three products and not four.
    """
    return jnp.vdot(
        weights, jax.lax.map(_compute_group_gradients, (u, v, weights, offsets, excluded))[2]
    )


@total_log_partition.defjvp
def _compute_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Scalar, Scalar]:
    gradients = jax.lax.map(_compute_group_gradients, primals)
    total = jnp.vdot(primals[2], gradients[2])
    return total, sum(map(jnp.vdot, gradients, tangents[:4], strict=True), jnp.zeros_like(total))


def _compute_group_gradients(group: tuple[Array, ...]) -> tuple[Array, Array, Array, Array]:
    """Differentiate one group's sum by u, v, the weights and the offsets."""
    u, v, weights, offsets, excluded = group
    logits = jnp.where(
        excluded, _MASKED_LOGIT, matmul(cast_operand(u), cast_operand(v.T)) + offsets[None]
    )
    row_max = jax.lax.stop_gradient(logits.max(1))
    exp_logits = jnp.exp(logits - row_max[:, None])
    row_sums, has_candidate = exp_logits.sum(1), row_max > _MASKED_LOGIT / 2
    row_scale = (weights * has_candidate / row_sums)[:, None]
    exp_logits = cast_operand(exp_logits)
    grad_u = matmul(exp_logits, cast_operand(v)) * row_scale
    grad_v = matmul(cast_operand((u * row_scale).T), exp_logits).T
    return (
        grad_u,
        grad_v,
        jnp.where(has_candidate, row_max + jnp.log(row_sums), 0),
        (exp_logits * row_scale).sum(0),
    )
