"""The padded graph, as the device holds it."""

import dataclasses
import functools
import logging
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxgcl.graph.edges import Edges
from jaxgcl.graph.validation import MatrixLike, validate_features
from jaxgcl.ops.chunking import HostMatrix, upload_rows
from jaxgcl.ops.padding import count_padded_rows, pad_rows
from jaxgcl.ops.sparse_matmul import Features, Plan, SparseMatrix
from jaxgcl.ops.sparse_matmul.matrix import REPLACED_OBJECT, discard_stale_plan, register_for_export

_log = logging.getLogger(__name__)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        *("features", "senders", "receivers", "weights", "node_mask"),
        *("plan", "cut_degrees", "membership", "edge_features"),
    ],
    meta_fields=["directed"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A graph with node features, as a pytree of fixed shapes. Build one with `from_edges`.

    Attributes:
        features: One row per node, dense or sparse. Padding rows come last and are zero.
        senders: The node that each edge leaves. An undirected edge is listed both ways.
        receivers: The node that each edge enters.
        weights: Edge weights. A dropped or padding edge has weight 0.
        node_mask: True for real nodes.
        directed: Whether the two directions of an edge are distinct edges. Static.
        plan: A faster layout for propagation. A graph made under `jit` works without one.
        cut_degrees: In a sample of a larger graph, each node's incoming weight from outside it.
        membership: In a union of separate graphs, the index of each node's graph. Padding has -1,
            which segment operations skip.
        edge_features: A row for each edge, if there are any. Padding rows are zero.
    """

    features: Features
    senders: Int[Array, " edges"]
    receivers: Int[Array, " edges"]
    weights: Float[Array, " edges"]
    node_mask: Bool[Array, " nodes"]
    directed: bool = False
    plan: Plan | None = None
    cut_degrees: Float[Array, " nodes"] | None = None
    membership: Int[Array, " nodes"] | None = None
    edge_features: Float[Array, "edges edge_columns"] | None = None
    _replaced: dataclasses.InitVar[object] = REPLACED_OBJECT

    def __post_init__(self, _replaced: object) -> None:
        discard_stale_plan(self, _replaced, "senders", "receivers")

    @classmethod
    def from_edges(
        cls,
        senders: ArrayLike,
        receivers: ArrayLike,
        features: MatrixLike | None = None,
        weights: ArrayLike | None = None,
        directed: bool = False,
        *,
        num_nodes: int | None = None,
        pad_to: int | None = None,
        edge_features: MatrixLike | None = None,
    ) -> Graph:
        """Validate, deduplicate and pad a graph. Runs on the host.

        Unweighted repeats of an edge collapse, and weighted ones add up per direction. An
        undirected edge takes the larger of its two directions. Self-loops are dropped, since
        propagation adds its own.

        Args:
            senders: The first node of each edge, numbered from 0.
            receivers: The second node of each edge.
            features: A NumPy, JAX or SciPy sparse matrix with one row per node, or None.
            weights: A non-negative weight per edge.
            directed: If false, an edge may be listed in one direction or in both.
            num_nodes: Needed only without features.
            pad_to: The number of rows to pad to. By default, the next size bucket.
            edge_features: A row for each edge. Repeats of an edge share their mean, and a
                direction that is not listed takes the other's.
        """
        x = validate_features(features, num_nodes)
        edges = Edges(senders, receivers, weights, edge_features).checked(x.shape[0])  # type: ignore[arg-type]
        adjacency, *counts = edges.cleaned(x.shape[0], bool(directed))
        if any(counts):
            _log.info("Dropped %d self-loops and merged %d repeated edges.", *counts)
        return upload_graph(edges, adjacency, x, bool(directed), None, pad_to)

    @property
    def num_nodes(self) -> int:
        """The number of real nodes. Not available under `jit`."""
        return int(np.count_nonzero(np.asarray(self.node_mask)))

    @property
    def num_edges(self) -> int:
        """The number of real edges, counting an undirected one once. Not available under `jit`."""
        return int(np.count_nonzero(np.asarray(self.weights))) // (2 - self.directed)

    @property
    def num_columns(self) -> int:
        """The number of feature columns."""
        return self.features.shape[-1]

    def replace(self, **changes: Any) -> Graph:
        """Return a copy with some fields changed. New senders or receivers discard the plan."""
        return dataclasses.replace(self, **changes)

    def with_features(self, features: MatrixLike | None) -> Graph:
        """Return this graph with other features, one row per real node. Runs on the host."""
        x = validate_features(features, self.num_nodes)
        return self.replace(features=_upload_features(x, len(self.node_mask)))

    def with_adjacency(self, adjacency: MatrixLike, *, directed: bool) -> Graph:
        """Return these nodes with the edges of a matrix `[sender, receiver]`. Runs on the host."""
        node_count = self._count_leading_nodes()
        edges = build_edges(adjacency, list_edges(self)).checked(node_count)
        adjacency = edges.cleaned(node_count, directed).adjacency
        return self.replace(
            directed=directed, **_upload_edges(edges, adjacency, len(self.node_mask))
        )

    def adjacency(self) -> sp.csr_array:
        """Return the weights among real nodes as a SciPy matrix `[sender, receiver]`."""
        shape = (len(self.node_mask), len(self.node_mask))
        matrix = SparseMatrix(self.senders, self.receivers, self.weights, shape).to_scipy()
        matrix.resize((self._count_leading_nodes(),) * 2)
        return matrix

    def host_features(self) -> HostMatrix:
        """Return the real nodes' features as a NumPy or SciPy matrix."""
        x, node_count = self.features, self._count_leading_nodes()
        return (x.to_scipy() if isinstance(x, SparseMatrix) else np.asarray(x))[:node_count]

    def _count_leading_nodes(self) -> int:
        if not np.asarray(self.node_mask)[: self.num_nodes].all():
            raise ValueError(
                "This graph has masked nodes among its real ones, as after `drop_nodes`. "
                "Build the smaller graph with `Graph.from_edges`."
            )
        return self.num_nodes

    def __repr__(self) -> str:
        if not all(_is_concrete(x) for x in (self.node_mask, self.weights)):
            return f"Graph(features={self.features!r}, weights={self.weights!r})"
        return (
            f"Graph({self.num_nodes} nodes, {self.num_edges} "
            f"{'directed' if self.directed else 'undirected'} edges, "
            f"{self.num_columns} features)"
        )


register_for_export(Graph)


def list_edges(graph: Graph) -> Edges:
    """Return the edges of `graph` that have a weight, on the host."""
    fields = graph.senders, graph.receivers, graph.weights, graph.edge_features
    edges = Edges(*jax.device_get(fields))
    return edges.take(np.asarray(edges.weights) != 0)


def build_edges(adjacency: MatrixLike, source: Edges) -> Edges:
    """List the entries of a matrix `[sender, receiver]`, with their features in `source`."""
    coo = sp.coo_array(adjacency)
    features = None if source.features is None else source.features_between(coo.row, coo.col)
    return Edges(coo.row, coo.col, coo.data, features)


def upload_graph(
    edges: Edges,
    adjacency: sp.csr_array,
    features: HostMatrix,
    directed: bool,
    membership: np.ndarray | None,
    pad_to: int | None,
) -> Graph:
    """Pad validated arrays, and put them on the device. `adjacency` is that of `edges`."""
    node_count = features.shape[0]
    size = count_padded_rows(node_count) if pad_to is None else pad_to
    if size < node_count:
        raise ValueError(f"`pad_to` is {size}, but the graph has {node_count} nodes.")
    return Graph(
        _upload_features(features, size),
        directed=directed,
        node_mask=jax.device_put(np.arange(size) < node_count),
        membership=None
        if membership is None
        else jax.device_put(pad_rows(membership, size, -1, np.int32)),
        **_upload_edges(edges, adjacency, size),
    )


def _is_concrete(x: object) -> bool:
    return isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)


def _upload_edges(edges: Edges, adjacency: sp.csr_array, size: int) -> dict[str, Any]:
    incoming = adjacency.T.tocsr()
    incoming.resize(size, size)
    matrix, features = SparseMatrix.from_scipy(incoming), None
    if edges.features is not None:
        receivers, senders = incoming.tocoo().coords
        features = upload_rows(edges.features_between(senders, receivers), len(matrix.values))
    fields = {"senders": matrix.columns, "receivers": matrix.rows, "weights": matrix.values}
    return fields | {"plan": matrix.plan, "edge_features": features}


def _upload_features(x: HostMatrix, size: int) -> Features:
    if isinstance(x, np.ndarray):  # On a CPU, the device could share the caller's mutable buffer.
        return jax.device_put(pad_rows(x, size))
    # From a quarter full, the dense form is the smaller one.
    return upload_rows(x if x.nnz * 4 < x.shape[0] * x.shape[1] else x.toarray(), size)
