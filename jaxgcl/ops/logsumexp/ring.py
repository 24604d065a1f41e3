"""The log-sum-exp over a mesh of devices, each of which keeps its shard of the anchors."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from jaxgcl.devices import AXIS, count_shards
from jaxgcl.ops.logsumexp.api import compute_log_sums
from jaxgcl.ops.logsumexp.operands import LOG_ZERO, Pairs, pad_axis

type _Carry = tuple[Array, tuple[Array, Array, Array]]


def compute_view_log_sums(
    z: Float[Array, "views nodes width"], mask: Bool[Array, " nodes"], pairs: Pairs
) -> Float[Array, "views views nodes"]:
    """Compute `out[a, b, i] = log Σ_{j≠i} exp(z[a, i] · z[b, j])` for `pairs` and their reverses.

    Over a mesh, the shards pass around a ring.
    """
    view_count, node_count, _ = z.shape
    shard_count = count_shards()

    def compute_local(z: Array, mask: Array) -> Array:
        return compute_log_sums((z,), (jnp.broadcast_to(mask, z.shape[:2]),), pairs)

    if shard_count == 1:
        return compute_local(z, mask)
    # The remote shard's views follow the local ones.
    remote_pairs = {(x, view_count + y) for a, b in pairs for x, y in ((a, b), (b, a))}
    step_count = shard_count // 2  # A step serves both shards, so half of the ring is enough.

    def rotate[T](tree: T, distance: int) -> T:
        permutation = [(i, (i + distance) % shard_count) for i in range(shard_count)]
        return jax.lax.ppermute(tree, AXIS, permutation)

    @jax.shard_map(
        in_specs=(PartitionSpec(None, AXIS), PartitionSpec(AXIS)),
        out_specs=PartitionSpec(None, None, AXIS),
        check_vma=False,
    )
    def run_ring(z: Array, mask: Array) -> Array:
        def run_step(carry: _Carry, distance: Array) -> tuple[_Carry, None]:
            remote_z, remote_mask, remote_log_sums = rotate(carry[1], 1)
            out = compute_log_sums(
                (jnp.concatenate([z, remote_z]),),
                (jnp.stack([mask, remote_mask]).repeat(view_count, 0),),
                tuple(sorted(remote_pairs)),
                exclude_diagonal=False,
            )
            # Opposite devices compute the same step, so each counts half.
            out -= jnp.where(2 * distance == shard_count, jnp.log(2), 0)
            log_sums = jnp.logaddexp(carry[0], out[:view_count, view_count:])
            remote_log_sums = jnp.logaddexp(remote_log_sums, out[view_count:, :view_count])
            return (log_sums, (remote_z, remote_mask, remote_log_sums)), None

        log_sums = compute_local(z, mask)
        initial = log_sums, (z, mask, jnp.full_like(log_sums, LOG_ZERO))
        (log_sums, remote), _ = jax.lax.scan(run_step, initial, jnp.arange(1, step_count + 1))
        return jnp.logaddexp(log_sums, rotate(remote[2], -step_count))

    return run_ring(pad_axis(z, 1, shard_count), pad_axis(mask, 0, shard_count))[..., :node_count]


def compute_candidate_log_sums(
    u: Float[Array, "anchors width"],
    v: Float[Array, "candidates width"],
    mask: Bool[Array, " candidates"],
    offsets: Float[Array, " candidates"] | None,
    exclude_diagonal: bool,
) -> Float[Array, " anchors"]:
    """Compute `log Σ_j exp(u_i · v_j + offsets_j)`. Over a mesh, `v` is replicated."""

    def compute_local(u: Array, candidates: tuple[Array, Array, Array | None]) -> Array:
        v, mask, offsets = jax.tree.map(lambda x: x[None], candidates)
        masks = jnp.ones((1, u.shape[0]), bool), mask
        return compute_log_sums(
            (u[None], v), masks, ((0, 0),), offsets=offsets, exclude_diagonal=exclude_diagonal
        )[0, 0]

    if (shard_count := count_shards()) == 1:
        return compute_local(u, (v, mask, offsets))
    sharded = PartitionSpec(AXIS)

    @jax.shard_map(in_specs=(sharded, PartitionSpec()), out_specs=sharded, check_vma=False)
    def compute_shard(u: Array, candidates: tuple[Array, Array, Array | None]) -> Array:
        start = jax.lax.axis_index(AXIS) * len(u)  # Rolling by it aligns the diagonal.
        return compute_local(u, jax.tree.map(lambda x: jnp.roll(x, -start, 0), candidates))

    return compute_shard(pad_axis(u, 0, shard_count), (v, mask, offsets))[: len(u)]
