"""Collections of separate graphs: their union, and its padded batches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxgcl.graph.edges import Edges
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.ops.padding import pad_rows, round_up_size
from jaxgcl.ops.sparse_matmul import SparseMatrix

_MAX_DENSE_COLUMNS = 256  # Up to this many, a batch's features are multiplied faster when dense.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Collection(HostGraph):
    """A union that knows which label each of its one-hot columns encodes."""

    vocabulary: list[list[int]] | None = None


def union(graphs: Iterable[GraphLike]) -> Graph:
    """Join graphs into one, whose `membership` gives each node's graph. Runs on the host."""
    hosts = [to_host_graph(graph) for graph in graphs]
    signatures = {
        (h.num_columns, getattr(h.edges.features, "shape", ())[1:], h.directed) for h in hosts
    }
    if len(signatures) != 1:
        raise ValueError(
            "A union needs one or more graphs with the same feature columns, edge features and "
            f"direction. These have {sorted(signatures)}."
        )
    matrices, sizes = [h.host_features() for h in hosts], [h.num_nodes for h in hosts]
    x = (
        sp.vstack(list(map(sp.csr_array, matrices)))
        if any(map(sp.issparse, matrices))
        else np.vstack(matrices)
    )
    adjacencies = [h.cleaned.adjacency.tocoo() for h in hosts]
    edges = sp.block_diag(adjacencies, "coo")
    columns = None
    if hosts[0].edges.features is not None:
        pairs = zip(hosts, adjacencies, strict=True)
        columns = np.vstack([h.edges.features_between(*matrix.coords) for h, matrix in pairs])
    edge_list = Edges(edges.row, edges.col, edges.data, columns)
    membership = np.repeat(np.arange(len(hosts)), sizes)
    return HostGraph.of(edge_list, x, directed=hosts[0].directed, membership=membership).upload()


def select(graphs: GraphLike, numbers: np.ndarray | Sequence[int] | slice) -> Graph:
    """Return the union of some graphs of a union, given by their indices or a mask."""
    host = to_host_graph(graphs)
    nodes, sizes = _list_nodes(host, np.arange(count_graphs(host))[numbers])
    edges, columns = _induce_edges(host, nodes)
    edge_list = Edges(edges.col, edges.row, edges.data, columns)
    membership = np.repeat(np.arange(len(sizes)), sizes)
    x = host.host_features()[nodes]
    vocabulary = getattr(host, "vocabulary", None)
    return Collection.of(
        edge_list, x, directed=host.directed, membership=membership, vocabulary=vocabulary
    ).graph


def count_graphs(graphs: GraphLike) -> int:
    """Count the graphs of a union."""
    if graphs.membership is None:
        raise ValueError(
            "This needs a union of separate graphs. Make one with `gcl.union`, "
            "`gcl.interop.from_jraph` or `gcl.datasets.read_tu`."
        )
    return int(graphs.membership.max()) + 1


class GraphBatch(NamedTuple):
    """A padded union, with a slot for each of its graphs. `membership` numbers the slots."""

    graph: Graph
    mask: Bool[Array, " slots"]  # True for the slots that hold a graph.
    numbers: Int[Array, " slots"]  # Each slot's graph in the whole collection.


class Batches(NamedTuple):
    """A collection split at random into batches of one shape, stacked on the device."""

    stacked: GraphBatch
    places: Int[Array, " graphs"]  # Each graph's slot, counting through all batches.

    @classmethod
    def of(cls, graphs: GraphLike, batch_size: int = 128, *, seed: int = 0) -> Batches:
        """Split a union's graphs into batches of at most `batch_size`. Runs on the host."""
        host = to_host_graph(graphs)
        order = np.random.default_rng(seed).permutation(count_graphs(host))
        groups = np.array_split(order, -(-len(order) // batch_size))
        nodes, sizes = _list_nodes(host, order)
        edges, columns = _induce_edges(host, nodes)
        a, x = edges.tocsr(), host.host_features()[nodes]
        x = x.toarray() if sp.issparse(x) and x.shape[1] <= _MAX_DENSE_COLUMNS else x  # type: ignore[union-attr]
        first_graphs = np.cumsum([0, *map(len, groups)])
        starts = np.r_[0, np.cumsum(sizes)][first_graphs]
        size = round_up_size(np.diff(starts).max(), bits=4, min_size=64)
        slots = len(groups[0])

        def slice_matrix(matrix: sp.csr_array, rows: slice, columns: slice, width: int) -> Any:
            part = matrix[rows, columns]
            max_entries = np.diff(matrix.indptr[starts]).max()
            part.resize(size, width)
            return jax.device_get(
                SparseMatrix.from_scipy(part, num_entries=round_up_size(max_entries, bits=4))
            )

        def build_batch(
            group: np.ndarray, graph_span: tuple[int, int], node_span: tuple[int, int]
        ) -> GraphBatch:
            rows = slice(*node_span)
            m = slice_matrix(a, rows, rows, size)
            membership = np.repeat(np.arange(len(group)), sizes[slice(*graph_span)])
            features: Any = (
                slice_matrix(x, rows, slice(None), x.shape[1])
                if sp.issparse(x)
                else pad_rows(x[rows], size)
            )
            fields: dict[str, Any] = {"membership": pad_rows(membership, size, -1, np.int32)}
            if columns is not None:
                fields["edge_features"] = pad_rows(
                    columns[slice(*a.indptr[[*node_span]])], len(m.values)
                )
            masks: Any = np.arange(size) < len(membership), np.arange(slots) < len(group)
            graph = Graph(features, m.columns, m.rows, m.values, masks[0], host.directed, m.plan)
            indices: Any = pad_rows(group, slots, 0, np.int32)
            return GraphBatch(dataclasses.replace(graph, **fields), masks[1], indices)

        batches = map(
            build_batch,
            groups,
            itertools.pairwise(first_graphs),
            itertools.pairwise(starts),
            strict=True,
        )
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *batches)
        slot_indices: Any = np.flatnonzero(stacked.mask)[np.argsort(order)].astype(np.int32)
        return jax.device_put(cls(stacked, slot_indices))

    @classmethod
    def from_union(cls, graph: Graph) -> Batches:
        """Return a union as one batch, with as many slots as nodes. This is pure."""
        membership = (
            jnp.where(graph.node_mask, 0, -1) if graph.membership is None else graph.membership
        )
        slots = jnp.arange(len(membership))
        batch = GraphBatch(graph.replace(membership=membership), slots <= membership.max(), slots)
        return cls(jax.tree.map(lambda x: x[None], batch), slots)

    @property
    def graph(self) -> Graph:
        """The first batch's graph, whose shapes all share."""
        return jax.tree.map(lambda x: x[0], self.stacked.graph)

    def draw(self, key: PRNGKeyArray) -> GraphBatch:
        """Return one of the batches at random."""
        i = jax.random.randint(key, (), 0, len(self.stacked.mask))
        return jax.tree.map(lambda x: x[i], self.stacked)

    def map(self, function: Callable[[GraphBatch], Array]) -> Array:
        """Join the rows that a function gives for each batch's slots, in the collection's order."""
        rows = jax.lax.map(function, self.stacked)
        return rows.reshape(-1, *rows.shape[2:])[self.places]


def _list_nodes(host: HostGraph, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes of some graphs, one graph after another, and the graphs' sizes."""
    if len(np.unique(indices)) < len(indices):
        raise ValueError("A graph is selected twice. Join the copies with `gcl.union`.")
    members = sp.csr_array((np.ones(host.num_nodes), (host.membership, np.arange(host.num_nodes))))
    selected = members[indices]
    return selected.indices, np.diff(selected.indptr)


def _induce_edges(host: HostGraph, nodes: np.ndarray) -> tuple[sp.coo_array, np.ndarray | None]:
    """Return the matrix `[receiver, sender]` among some nodes, in order, and its edge features."""
    a = host.cleaned.adjacency[nodes][:, nodes].T.tocsr().tocoo()
    if host.edges.features is None:
        return a, None
    return a, host.edges.features_between(nodes[a.col], nodes[a.row])
