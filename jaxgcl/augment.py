"""Augmentations: pure functions `(key, graph, ...) -> graph` with fixed shapes.

A rate is the chance of being dropped. It can be traced, and can be one number or an array with a
value for each edge, column or node. Edge features stay with their edges.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxgcl.devices import matmul
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.propagation import diffuse, incoming
from jaxgcl.ops.linalg import scale_columns
from jaxgcl.ops.sparse_matmul import SparseMatrix

Augmentation = Callable[[PRNGKeyArray, Graph], Graph]


def adaptive_rates(
    scores: Float[Array, " items"], rate: ArrayLike, cap: ArrayLike = 0.7
) -> Float[Array, " items"]:
    """Turn `preprocess.edge_scores` or `column_scores` into GCA's `min(score * rate, cap)`."""
    return jnp.minimum(scores * rate, cap)


def drop_edges(key: PRNGKeyArray, graph: Graph, rate: ArrayLike) -> Graph:
    """Drop each edge independently by zeroing its weight. Survivors are not rescaled.

    The two directions of an undirected edge are drawn separately.
    """
    weights = graph.weights * _sample_keep_mask(key, rate, graph.weights.shape)
    cut = None if graph.cut_degrees is None else graph.cut_degrees * (1 - jnp.mean(rate))
    return graph.replace(weights=weights, cut_degrees=cut)


def add_edges(key: PRNGKeyArray, graph: Graph, rate: ArrayLike, room: float | None = None) -> Graph:
    """Add `rate` times as many edges as there are, between random nodes of the same graph.

    A new edge has the mean weight and zeros as features, and may repeat an old one. The edge arrays
    grow by a static share `room`, which caps the rate. It is `rate`, or 1 if that is traced.
    """
    _check_rate(rate)
    room = (1.0 if isinstance(rate, jax.core.Tracer) else float(rate)) if room is None else room  # type: ignore[arg-type]
    direction_count, real = 2 - graph.directed, graph.weights > 0
    count = math.ceil(room * len(real) / direction_count)
    (owner, first, size) = _describe_graphs(graph)
    order, draw = jnp.argsort(owner), jax.random.bits(key, (count, 2)) >> 1
    position = draw[:, 0].astype(int) % jnp.maximum(graph.node_mask.sum(), 1)
    a = order[position]
    step = 1 + draw[:, 1].astype(int) % jnp.maximum(size[a] - 1, 1)
    b = order[first[a] + (position - first[a] + step) % size[a]]
    used = (jnp.arange(count) < jnp.round(rate * real.sum() / direction_count)) & (a != b)
    weights = used * graph.weights.sum() / jnp.maximum(real.sum(), 1)
    return _pad_edges(graph, direction_count * count).replace(
        senders=jnp.concatenate(
            [graph.senders, *(a, b)[:direction_count]], dtype=graph.senders.dtype
        ),
        receivers=jnp.concatenate(
            [graph.receivers, *(b, a)[:direction_count]], dtype=graph.senders.dtype
        ),
        weights=jnp.concatenate([graph.weights, *[weights] * direction_count]),
    )


def mask_edge_features(key: PRNGKeyArray, graph: Graph, rate: ArrayLike) -> Graph:
    """Zero each whole column of the edge features independently. Survivors are not rescaled."""
    if (x := graph.edge_features) is None:
        raise ValueError("The graph has no `edge_features` to mask.")
    return graph.replace(edge_features=x * _sample_keep_mask(key, rate, x.shape[1:])[None])


def mask_columns(key: PRNGKeyArray, graph: Graph, rate: ArrayLike) -> Graph:
    """Zero each whole feature column independently. Survivors are not rescaled."""
    keep = _sample_keep_mask(key, rate, graph.features.shape[1:])
    return graph.replace(features=scale_columns(graph.features, keep))


def drop_entries(key: PRNGKeyArray, graph: Graph, rate: ArrayLike) -> Graph:
    """Apply `dropout` to the entries of the features."""
    x = graph.features
    if isinstance(x, SparseMatrix):
        return graph.replace(features=x.with_values(dropout(key, x.values, rate)))
    return graph.replace(features=dropout(key, x, rate))


def dropout(key: PRNGKeyArray, x: Float[Array, " *shape"], rate: ArrayLike) -> Array:
    """Zero each entry of an array, and scale the survivors to keep the expected value."""
    return x * _sample_keep_mask(key, rate, x.shape) / jnp.maximum(1 - rate, 1e-6)


def drop_nodes(key: PRNGKeyArray, graph: Graph, rate: ArrayLike) -> Graph:
    """Drop each node independently: it is masked, and its features and edges become 0.

    Each graph of a union keeps at least one node.
    """
    keep = _sample_keep_mask(key, rate, graph.node_mask.shape)
    if graph.membership is not None:  # The node with the highest draw is the last to go.
        draw, owner = jax.random.uniform(key, keep.shape), _describe_graphs(graph)[0]
        keep |= draw == jax.ops.segment_max(draw, owner, len(keep) + 1)[owner]
    return subgraph(graph, keep)


def mask_rows(
    graph: Graph, hidden: Bool[Array, " nodes"], token: Float[Array, " columns"] | None = None
) -> Graph:
    """Replace some nodes' features with a token, or with zeros. Sparse features stay sparse."""
    x = graph.features
    if not isinstance(x, SparseMatrix):
        return graph.replace(
            features=jnp.where(hidden[:, None], 0 if token is None else token[None], x)
        )
    x = x.with_values(x.values * ~hidden[x.rows])
    if token is not None:
        x = _WithToken(x.rows, x.columns, x.values, x.shape, x.plan, hidden=hidden, token=token)
    return graph.replace(features=x)


def subgraph(graph: Graph, keep: Bool[Array, " nodes"]) -> Graph:
    """Mask all nodes but those in `keep`, and zero their features and edges."""
    keep = keep & graph.node_mask
    weights = graph.weights * (keep[graph.senders] & keep[graph.receivers])
    return mask_rows(graph, ~keep).replace(weights=weights, node_mask=keep)


def shuffle_rows(
    key: PRNGKeyArray, graph: Graph, among: Bool[Array, " nodes"] | None = None
) -> Graph:
    """Permute the features among the real nodes, or some of them. The edges stay as they are."""
    mask, x = graph.node_mask & (True if among is None else among), graph.features
    shuffled = jnp.argsort(jnp.where(mask, jax.random.uniform(key, mask.shape), 2))
    ranks = jnp.where(mask, jnp.cumsum(mask), mask.sum() + jnp.cumsum(~mask)) - 1
    sources = shuffled[ranks]
    if isinstance(x, SparseMatrix):
        targets = jnp.zeros_like(sources).at[sources].set(jnp.arange(len(mask)))
        # Entries that shared a row still do, so the plan holds.
        moved = dataclasses.replace(dataclasses.replace(x, rows=targets[x.rows]), plan=x.plan)
        return graph.replace(features=moved)
    return graph.replace(features=x[sources])


def walk_subgraph(key: PRNGKeyArray, graph: Graph, rate: ArrayLike = 0.2, length: int = 8) -> Graph:
    """Drop the share `rate` of each graph's nodes, and keep those that a random spread meets first.

    The spread starts at a random node, and crosses each incoming edge after a random delay that is
    shorter for a heavier edge. Where it ends, or after a static `length` of hops, another starts.
    Each graph keeps at least one node.
    """
    _check_rate(rate)
    a = incoming(graph)
    n = len(graph.node_mask)
    (start_key, delay_key) = jax.random.split(key)
    delays = jax.random.exponential(delay_key, a.values.shape) / jax.lax.stop_gradient(a.values)

    def run_hop(_: int, reached: tuple[Array, Array]) -> tuple[Array, Array]:
        start, time = reached  # When the spread that came first began, and how long it took.
        offered = jnp.where(a.values > 0, start[a.rows], jnp.inf)
        first = start.at[a.columns].min(offered)
        arrivals = jnp.where(offered == first[a.columns], time[a.rows] + delays, jnp.inf)
        return first, jnp.where(first < start, jnp.inf, time).at[a.columns].min(arrivals)

    starts = jax.random.uniform(start_key, (n,), delays.dtype)
    start, time = jax.lax.fori_loop(0, length, run_hop, (starts, jnp.zeros_like(starts)))
    owner, first, size = _describe_graphs(graph)
    rank = jnp.argsort(jnp.lexsort((time, start, owner))) - first
    return subgraph(graph, rank < jnp.maximum(jnp.round((1 - rate) * size), 1))


def diffuse_features(
    key: PRNGKeyArray, graph: Graph, teleport: ArrayLike = 0.2, hops: int = 20, **options: Any
) -> Graph:
    """Replace the features with their diffusion; see `gcl.diffuse`. The key is unused."""
    return graph.replace(features=diffuse(graph, None, teleport, hops, **options))


def chain(*augmentations: Augmentation) -> Augmentation:
    """Apply augmentations in order, each with its own key."""

    def apply(key: PRNGKeyArray, graph: Graph) -> Graph:
        for i, augmentation in enumerate(augmentations):
            graph = augmentation(jax.random.fold_in(key, i), graph)
        return graph

    return apply


def choice(*augmentations: Augmentation) -> Augmentation:
    """Apply one of the augmentations, picked uniformly. All must store features the same way."""

    def apply(key: PRNGKeyArray, graph: Graph) -> Graph:
        pick_key, key = jax.random.split(key)
        index = jax.random.randint(pick_key, (), 0, len(augmentations))
        shapes = [jax.eval_shape(augmentation, key, graph) for augmentation in augmentations]
        max_edge_count = max(len(g.weights) for g in shapes)
        planned = all(g.plan for g in shapes)

        def apply_branch(augmentation: Augmentation) -> Graph:
            view = augmentation(key, graph)
            return view if planned else _pad_edges(view, max_edge_count - len(view.weights))

        return jax.lax.switch(index, [functools.partial(apply_branch, a) for a in augmentations])

    return apply


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["rows", "columns", "values", "plan", "hidden", "token"],
    meta_fields=["shape"],
)
@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithToken(SparseMatrix):
    """A sparse matrix, plus one dense row wherever `hidden` is true."""

    hidden: Array
    token: Array

    def todense(self) -> Array:
        return super().todense() + self.hidden[:, None] * self.token[None]

    def __matmul__(self, x: Array) -> Array:
        return super().__matmul__(x) + self.hidden[:, None] * matmul(self.token[None], x)


def _describe_graphs(graph: Graph) -> tuple[Array, Array, Array]:
    """Return each node's graph, how many nodes the graphs before it have, and its size."""
    n = len(graph.node_mask)  # Masked nodes come last, as a graph of their own.
    owner = jnp.where(graph.node_mask, 0 if graph.membership is None else graph.membership, n)
    sizes = jnp.bincount(owner, length=n + 1)
    return owner, (jnp.cumsum(sizes) - sizes)[owner], sizes[owner]


def _pad_edges(graph: Graph, count: int) -> Graph:
    """Append padding edges. The plan no longer holds."""
    edges = {name: getattr(graph, name) for name in ("senders", "receivers", "weights")}
    edges["edge_features"] = graph.edge_features
    longer = jax.tree.map(lambda x: jnp.pad(x, [(0, count), (0, 0)][: x.ndim]), edges)
    return graph.replace(**longer)


def _check_rate(rate: ArrayLike) -> None:
    if isinstance(rate, int | float) and not 0 <= rate <= 1:
        raise ValueError(f"`rate` is {rate}, but must be a number from 0 to 1.")


def _sample_keep_mask(key: PRNGKeyArray, rate: ArrayLike, shape: tuple[int, ...]) -> Array:
    _check_rate(rate)
    return jax.random.uniform(key, shape) >= rate
