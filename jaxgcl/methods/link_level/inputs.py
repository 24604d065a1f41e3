"""The arrays that the link methods read: on the device, or for a large graph on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgcl.ops.chunked_matrix import upload_matrix
from jaxgcl.ops.chunking import Rows, map_row_chunks
from jaxgcl.ops.padding import count_padded_rows, pad_rows, round_up_size
from jaxgcl.ops.sparse_matmul import SparseMatrix
from jaxgcl.preprocess.interaction_graph import InteractionGraph


class NodeSet(NamedTuple):
    """The rows of the sources, or of the targets, by descending degree. Padding has degree 0."""

    rows: Int[Array, " members"]
    degrees: Float[Array, " members"]


class LinkInputs(NamedTuple):
    """What the link methods' pure functions get. A graph on the host lacks the last four.

    Attributes:
        adjacency: All edges, in both directions.
        features: Each node's components.
        sources: The nodes that get recommendations.
        targets: The nodes that are recommended.
        order: The rows that `embed` returns.
        pairs: For each entry of `adjacency`, the index of the one that runs from the lower row.
        links: The edges from a source to a target, which are to be predicted.
        entries: For each of those, its index in `adjacency`.
    """

    adjacency: Any
    features: Any
    sources: NodeSet
    targets: NodeSet
    order: Any = None
    pairs: Any = None
    links: Any = None
    entries: Any = None

    @classmethod
    def from_graph(
        cls,
        graph: InteractionGraph,
        order: np.ndarray | None = None,
        template: LinkInputs | None = None,
    ) -> LinkInputs:
        """Pad `graph`, and put it on the device.

        With a `template` of the same nodes and more edges, it gets those shapes, and compiles once.
        """
        a, size = _compress_weights(graph), count_padded_rows(len(graph.ids))
        order = np.arange(len(graph.ids)) if order is None else order
        node_sets = _list_node_sets(graph, a)
        a.resize(size, size)
        a.sort_indices()
        rows, columns = a.tocoo().coords
        reverse = sp.csr_array((np.arange(a.nnz), a.indices, a.indptr), a.shape).tocsc().data
        entries = np.flatnonzero(graph.sources[rows] & graph.targets[columns])
        links = sp.csr_array((a.data[entries], (rows[entries], columns[entries])), a.shape)
        edge_count = len(template.pairs) if template else round_up_size(a.nnz, bits=4)
        link_count = len(template.entries) if template else round_up_size(len(entries), bits=4)
        inputs = cls(
            SparseMatrix.from_scipy(a, num_entries=edge_count),
            pad_rows(graph.features, size),
            *node_sets,
            pad_rows(order, count_padded_rows(len(order)), 0, np.int32),
            pad_rows(np.minimum(np.arange(a.nnz), reverse), edge_count, 0, np.int32),
            SparseMatrix.from_scipy(links, num_entries=link_count),
            pad_rows(entries, link_count, 0, np.int32),
        )
        return jax.device_put(inputs)

    @classmethod
    def from_large_graph(cls, graph: InteractionGraph) -> LinkInputs:
        """Leave `graph` on the host, from where it is embedded in chunks."""
        a = _compress_weights(graph)
        return cls(upload_matrix(a, on_device=False), graph.features, *_list_node_sets(graph, a))

    def degrees(self) -> Float[Array, " nodes"]:
        """Sum each node's weights."""
        return self.adjacency.sum_rows()

    def draw_vectors(self, key: PRNGKeyArray, width: int) -> Float[Array, "nodes width"]:
        """Draw a standard normal vector for each node with an edge. The others get zeros."""
        return jax.random.normal(key, (len(self.features), width)) * (self.degrees() > 0)[:, None]

    def pad_vectors(self, vectors: Float[Array, "trained width"]) -> Any:
        """Give zero vectors to the nodes that training did not have."""
        if self.order is not None:
            return jnp.pad(vectors, ((0, len(self.features) - len(vectors)), (0, 0)))
        stored = np.asarray(vectors)
        return map_row_chunks(
            lambda rows: stored.take(rows, 0, mode="clip") * (rows < len(stored))[:, None],
            np.arange(len(self.features)),
        )

    def select_rows(self, x: Rows) -> Any:
        """Return the rows of `x` that `embed` returns."""
        if self.order is not None:
            return x[self.order]  # type: ignore[index]
        return x if isinstance(x, np.ndarray) else map_row_chunks(np.asarray, x)


def _list_node_sets(graph: InteractionGraph, a: sp.csr_array) -> tuple[NodeSet, NodeSet]:
    def list_nodes(mask: np.ndarray, opposite_mask: np.ndarray) -> NodeSet:
        rows, degrees = np.flatnonzero(mask), a @ opposite_mask.astype(np.float32)
        rows, size = rows[np.argsort(-degrees[rows], stable=True)], count_padded_rows(len(rows))
        end = count_padded_rows(len(mask))
        return NodeSet(pad_rows(rows, size, end, np.int32), pad_rows(degrees[rows], size))

    return list_nodes(graph.sources, graph.targets), list_nodes(graph.targets, graph.sources)


def _compress_weights(graph: InteractionGraph) -> sp.csr_array:
    a = graph.adjacency()
    a.data = graph.compress_weights(a.data)
    return a
