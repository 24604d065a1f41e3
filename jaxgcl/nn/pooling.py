"""From a row for each node to a row for each graph."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgcl.graph.graph import Graph

Pooling = Literal["sum", "mean", "max"]


def pool(
    h: Float[Array, "nodes width"], graph: Graph, how: Pooling = "sum", count: int | None = None
) -> Float[Array, "graphs width"]:
    """Pool the rows of each graph of a union. Padding and dropped nodes belong to none.

    Args:
        h: A row for each node, with or without the padding rows.
        graph: One without `membership` counts as a single graph.
        how: A graph without nodes gets zeros, whichever it is.
        count: The number of graphs. Static, and needed under `jit`.
    """
    if how not in ("sum", "mean", "max"):
        raise ValueError(f"`how` is {how!r}, but must be 'sum', 'mean' or 'max'.")
    if count is None and isinstance(graph.membership, jax.core.Tracer):
        raise ValueError("Under `jit`, give the number of graphs as `count`.")
    if count is None:
        count = 1 if graph.membership is None else int(graph.membership.max()) + 1
    owner = jnp.where(graph.node_mask, 0 if graph.membership is None else graph.membership, -1)
    owner = owner[: len(h)]
    sizes = jax.ops.segment_sum(jnp.ones((len(h), 1), h.dtype), owner, count)
    if how == "max":
        return jnp.where(sizes > 0, jax.ops.segment_max(h, owner, count), 0)
    return jax.ops.segment_sum(h, owner, count) / (jnp.maximum(sizes, 1) if how == "mean" else 1)
