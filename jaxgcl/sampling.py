"""Samples of nodes, neighbourhoods and whole graphs, drawn on the device in fixed shapes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxgcl.devices import is_traced, shard_rows
from jaxgcl.graph.batching import Batches, GraphBatch
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.propagation import degrees, incoming
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix

__all__ = ["Batch", "Batches", "GraphBatch", "Sampler", "sample"]
_MAX_ROW_ENTRIES = 64  # Of a sparse feature row. Longer rows are sampled like neighbours.


def sample(
    key: PRNGKeyArray, total: ArrayLike, size: int
) -> tuple[Int[Array, "*batch size"], Bool[Array, "*batch size"]]:
    """Draw `min(size, total)` distinct numbers below `total`, each equally likely, in O(size).

    The numbers are cut into `size` runs from a random start, and one is drawn from each run.

    Returns:
        The numbers, and a mask that is false where `total` had none left to give.
    """
    total, run = jnp.asarray(total)[..., None], jnp.arange(size)
    run = jax.lax.broadcast_to_rank(run, total.ndim)
    short, longer = total // size, total % size
    lengths = short + (run < longer)
    # One call for all the bits compiles faster than two calls of `randint`.
    bits = (jax.random.bits(key, (*total.shape[:-1], 1 + size), jnp.uint32) >> 1).astype(jnp.int32)
    start = bits[..., :1] % jnp.maximum(total, 1)
    within = bits[..., 1:] % jnp.maximum(lengths, 1)
    drawn = (start + run * short + jnp.minimum(run, longer) + within) % jnp.maximum(total, 1)
    return drawn, lengths > 0


class Batch(NamedTuple):
    """What one step trains on: a graph to encode, and the rows of it that enter the loss."""

    graph: Graph
    mask: Bool[Array, " anchors"]
    anchors: Int[Array, " anchors"] | slice = slice(None)
    edges: Int[Array, " edges"] | slice = slice(None)  # Positions in the whole graph's edges.
    nodes: Int[Array, " nodes"] | None = None  # In a forest, the node that each row is a copy of.

    @property
    def numbers(self) -> Int[Array, " anchors"]:
        """The anchors' numbers in the whole graph, by which to look up labels or scores."""
        return self._node_indices[self.anchors]

    @property
    def _node_indices(self) -> Array:
        return jnp.arange(len(self.graph.node_mask)) if self.nodes is None else self.nodes

    def uniform(self, key: PRNGKeyArray) -> Float[Array, " nodes"]:
        """Draw a number from 0 to 1 for each row of the graph. Copies of a node share theirs."""
        return jax.vmap(lambda i: jax.random.uniform(jax.random.fold_in(key, i)))(
            self._node_indices
        )

    def select(self, h: Array) -> Array:
        """Take the anchors' rows from an encoder's output."""
        return shard_rows(h[self.anchors])


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        "graph",
        "num_nodes",
        "edge_pointers",
        "feature_pointers",
        "degrees",
        "edge_order",
        "feature_order",
    ],
    meta_fields=["entries", "depth"],
)
@dataclasses.dataclass(frozen=True)
class Sampler:
    """A graph with the index needed to sample from it."""

    graph: Graph
    num_nodes: Int[Array, ""]
    edge_pointers: Array | None = None
    feature_pointers: Array | None = None
    degrees: Array | None = None
    entries: int = 0
    depth: int | None = None  # How many hops a method's encoder needs, if that was measured.
    edge_order: Array | None = None
    feature_order: Array | None = None

    @classmethod
    def of(cls, graph: Graph, *, neighbourhoods: bool = True) -> Sampler:
        """Index a graph, whose edges and sparse features may be in any order."""
        count = graph.node_mask.sum() if is_traced(graph) else np.int32(graph.num_nodes)
        sampler, x = cls(graph, jax.device_put(count)), graph.features
        if not neighbourhoods:
            return sampler
        pointers, order = index_rows(incoming(graph))
        fields: dict[str, Any] = {"edge_pointers": pointers, "edge_order": order}
        if isinstance(x, SparseMatrix):
            pointers, order = index_rows(x)
            entry_count = _MAX_ROW_ENTRIES if is_traced(pointers) else np.diff(pointers).max()
            fields |= {"feature_pointers": pointers, "feature_order": order}
            fields["entries"] = int(np.clip(entry_count, 1, _MAX_ROW_ENTRIES))
        return dataclasses.replace(sampler, degrees=jax.jit(degrees)(graph), **fields)

    def whole(self) -> Batch:
        """Return the whole graph, with every node in the loss."""
        return Batch(self.graph, self.graph.node_mask)

    def nodes(self, key: PRNGKeyArray, size: int) -> Batch:
        """Return the whole graph, with a fresh sample of `size` nodes in the loss."""
        anchors, mask = sample(key, self.num_nodes, min(size, len(self.graph.node_mask)))
        return Batch(self.graph, mask, anchors)

    def neighbours(self, key: PRNGKeyArray, nodes: Int[Array, " nodes"]) -> Int[Array, " nodes"]:
        """Draw a sender to each node, by weight among 8 uniform ones, or itself if it has none."""
        assert self.edge_pointers is not None
        draw_key, pick_key = jax.random.split(key)
        drawn, factors = _sample_entries(
            draw_key, self.edge_pointers, self.edge_order, nodes, jnp.array(True), 8
        )
        weights = (self.graph.weights[drawn] * factors).reshape(len(nodes), -1)
        picked = jnp.arange(len(nodes)) * 8 + jax.random.categorical(pick_key, jnp.log(weights))
        return jnp.where(weights.any(1), self.graph.senders[drawn[picked]], nodes)

    def neighbourhoods(
        self, key: PRNGKeyArray, size: int, fanouts: tuple[int, ...], among: Array | None = None
    ) -> Batch:
        """Return a forest of `size` sampled nodes, each with a tree of sampled neighbours.

        At depth d, a node keeps at most `fanouts[d]` incoming edges, weighted up so that its sum
        of messages is unbiased. With fanouts no smaller than the degrees, a GCN of that depth gives
        the roots exactly their full-graph rows. `among` lists the nodes that may be roots.
        """
        assert self.edge_pointers is not None and self.degrees is not None
        root_key, feature_key, *keys = jax.random.split(key, 2 + len(fanouts))
        roots = self.nodes(root_key, size)
        if among is not None:
            drawn, real = sample(root_key, len(among), len(roots.mask))
            roots = Batch(self.graph, real, among[drawn])
        nodes = [jnp.asarray(roots.anchors)]
        masks = [roots.mask]
        edges = []
        factors = []
        for key, fanout in zip(keys, fanouts, strict=True):
            drawn, factor = _sample_entries(
                key, self.edge_pointers, self.edge_order, nodes[-1], masks[-1], fanout
            )
            edges.append(drawn)
            factors.append(factor)
            nodes.append(self.graph.senders[drawn])
            masks.append(factor > 0)
        ids, mask, edge_ids = (jnp.concatenate(parts) for parts in (nodes, masks, edges))
        inner = len(ids) - len(nodes[-1])
        children = np.repeat(fanouts, [len(level) for level in nodes[:-1]])
        columns = self.graph.edge_features
        forest = Graph(
            self._sample_features(feature_key, ids, mask),
            senders=jnp.arange(len(roots.mask), len(ids)),
            receivers=jnp.asarray(np.repeat(np.arange(inner), children)),
            weights=self.graph.weights[edge_ids] * jnp.concatenate(factors),
            node_mask=mask,
            directed=True,
            cut_degrees=jnp.pad(self.degrees[nodes[-1]], (inner, 0)),
            edge_features=None
            if columns is None
            else columns[edge_ids] * mask[len(roots.mask) :, None],
        )
        return Batch(forest, roots.mask, slice(len(roots.mask)), edge_ids, ids)

    def _sample_features(self, key: PRNGKeyArray, ids: Array, mask: Array) -> Features:
        x = self.graph.features
        if not isinstance(x, SparseMatrix):
            return shard_rows(x[ids] * mask[:, None])
        assert self.feature_pointers is not None
        drawn, factors = _sample_entries(
            key, self.feature_pointers, self.feature_order, ids, mask, self.entries
        )
        rows, shape = jnp.arange(len(drawn)) // self.entries, (len(ids), x.shape[1])
        return SparseMatrix(rows, x.columns[drawn], x.values[drawn] * factors, shape)


def index_rows(matrix: SparseMatrix) -> tuple[Array, Array | None]:
    """Return where each row's non-zero entries start, and their order unless they are sorted."""
    xp: Any = jnp if is_traced(matrix) else np
    row_count = matrix.shape[0]
    rows = xp.where(xp.asarray(matrix.values) != 0, xp.asarray(matrix.rows), row_count)
    is_sorted = xp is np and (rows[1:] >= rows[:-1]).all()
    order = None if is_sorted else xp.argsort(rows, stable=True).astype("int32")
    pointers = xp.searchsorted(rows if is_sorted else rows[order], xp.arange(row_count + 1))
    return jax.device_put((pointers.astype("int32"), order))


def _sample_entries(
    key: PRNGKeyArray, pointers: Array, order: Array | None, rows: Array, mask: Array, size: int
) -> tuple[Array, Array]:
    """Sample the entries of some rows. Returns their indices and inverse probabilities."""
    counts = jnp.where(mask, pointers[rows + 1] - pointers[rows], 0)
    offsets, is_real = sample(key, counts, size)
    factors = is_real * jnp.maximum(counts / size, 1)[:, None]
    indices = jnp.where(is_real, pointers[rows, None] + offsets, 0).ravel()
    return indices if order is None else order[indices], factors.ravel()
