"""The result of every reader: a graph with its ids and types, on the host."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse as sp

from jaxgcl.devices import is_traced
from jaxgcl.graph import validation
from jaxgcl.graph.edges import DeduplicatedEdges, Edges
from jaxgcl.graph.graph import Graph, build_edges, list_edges, upload_graph
from jaxgcl.graph.validation import MatrixLike
from jaxgcl.ops.chunking import HostMatrix

_DEVICE_ATTRIBUTES = ("features", "senders", "receivers", "weights", "node_mask", "edge_features")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HostGraph:
    """A graph in NumPy and SciPy arrays, unpadded. It can go wherever a `Graph` goes.

    Nothing crosses to the device until `graph`, or one of its arrays, is asked for. `fit` and
    `embed` never ask: they send only the prepared features.

    Attributes:
        edges: The edges as they were listed.
        nodes: Each node type's features, in the order of the rows. A matrix may have no columns.
            A graph of one unnamed type has the key "".
        directed: Whether the two directions of an edge are distinct edges.
        ids: Each row's id, unique within its type. Without ids, nodes are known by their rows.
        relations: The names of the relations, if there are several.
        membership: In a union of separate graphs, the index of each node's graph.
    """

    edges: Edges
    nodes: Mapping[str, HostMatrix]
    directed: bool = False
    ids: np.ndarray | None = None
    relations: tuple[str, ...] = ()
    membership: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        edges: Edges,
        nodes: MatrixLike | Mapping[str, Any],
        *,
        directed: bool = False,
        ids: Sequence[object] | np.ndarray | None = None,
        relations: Sequence[str] = (),
        **fields: Any,
    ) -> Self:
        """Check a graph's arrays.

        Args:
            edges: They number the nodes of all types together, in the order of `nodes`.
            nodes: A matrix of features or a count of nodes, or a map from node types to either.
            directed: If false, an edge may be listed in one direction or in both.
            ids: An id for each node.
            relations: The names for the indices in `edges.relations`.
            **fields: Any other attribute.
        """
        matrices: dict[str, Any] = {}
        for name, x in (nodes if isinstance(nodes, Mapping) else {"": nodes}).items():
            features, count = (None, int(x)) if np.isscalar(x) else (x, None)  # type: ignore[arg-type]
            is_empty_type = name and isinstance(x, np.ndarray) and x.ndim == 2 and not len(x)
            matrices[name] = x if is_empty_type else validation.validate_features(features, count)
        count = sum(x.shape[0] for x in matrices.values())
        validation.check_limit("nodes", count, validation.MAX_NODES)
        if ids is not None and len(ids) != count:
            raise ValueError(f"`ids` has {len(ids)} entries, but there are {count} nodes.")
        edges, ids = edges.checked(count), None if ids is None else np.asarray(ids)
        if (
            edges.relations is not None
            and not np.isin(edges.relations, range(len(relations))).all()
        ):
            raise ValueError(f"`edges.relations` must be indices in {list(relations)}.")
        return cls(edges, matrices, bool(directed), ids, tuple(relations), **fields)

    @property
    def num_nodes(self) -> int:
        """The number of nodes of all types."""
        return sum(x.shape[0] for x in self.nodes.values())

    @property
    def num_columns(self) -> int:
        """The number of feature columns of all types."""
        return sum(x.shape[1] for x in self.nodes.values())

    @property
    def num_edges(self) -> int:
        """The number of edges after cleaning, counting an undirected one once."""
        return self.cleaned.adjacency.nnz // (2 - self.directed)

    @property
    def rows(self) -> dict[str, slice]:
        """Each node type's rows."""
        bounds = np.cumsum([0, *(x.shape[0] for x in self.nodes.values())]).tolist()
        return dict(zip(self.nodes, map(slice, bounds, bounds[1:], strict=False), strict=True))

    @property
    def types(self) -> np.ndarray | None:
        """Each row's node type, or None if the graph has no types."""
        names = np.array(list(self.nodes), object)
        return names.repeat([x.shape[0] for x in self.nodes.values()]) if any(names) else None

    @functools.cached_property
    def cleaned(self) -> DeduplicatedEdges:
        """The edges after cleaning, with counts of what it removed."""
        return self.edges.cleaned(self.num_nodes, self.directed)

    @functools.cached_property
    def graph(self) -> Graph:
        """The padded graph on the device. It leads `fit` and `embed` back to this record."""
        graph = self.upload()
        vars(graph)["_host"] = self
        return graph

    def adjacency(self, relation: str | None = None) -> sp.csr_array:
        """Return the cleaned weights `[sender, receiver]`, of all edges or of one relation."""
        if relation is None:
            return self.cleaned.adjacency.copy()
        selected = self.edges.take(
            np.asarray(self.edges.relations) == self.relations.index(relation)
        )
        return selected.cleaned(self.num_nodes, self.directed).adjacency

    def host_features(self) -> HostMatrix:
        """Return the features as one matrix, in which each node type has columns of its own."""
        first, *others = self.nodes.values()
        return (
            sp.block_diag([sp.csr_array(x) for x in (first, *others)], "csr") if others else first
        )

    def with_features(self, features: MatrixLike | Mapping[str, MatrixLike]) -> Self:
        """Return this graph with other features: one matrix, or one for each node type."""
        if not isinstance(features, Mapping):
            features = {next(iter(self.nodes)) if len(self.nodes) == 1 else "": features}
        counts = {"": self.num_nodes} | {name: x.shape[0] for name, x in self.nodes.items()}
        names = [""] if "" in features else list(self.nodes)
        nodes = {
            name: validation.validate_features(features.get(name), counts[name]) for name in names
        }
        changed = dataclasses.replace(self, nodes=nodes)
        vars(changed)["cleaned"] = self.cleaned
        return changed

    def with_edges(self, edges: Edges, *, directed: bool | None = None) -> Self:
        """Return these nodes with other edges, such as `edges.take(kept)`."""
        directed = self.directed if directed is None else directed
        return dataclasses.replace(self, edges=edges.checked(self.num_nodes), directed=directed)

    def with_adjacency(self, adjacency: MatrixLike, *, directed: bool) -> Self:
        """Return these nodes with the edges of a matrix `[sender, receiver]`, of one relation."""
        edges = build_edges(adjacency, self.edges).checked(self.num_nodes)
        return dataclasses.replace(self, edges=edges, directed=directed, relations=())

    def take(self, rows: np.ndarray) -> HostGraph:
        """Return some nodes, given in ascending order, with the edges among them."""
        new_indices = np.full(self.num_nodes, -1, np.int32)
        new_indices[rows] = np.arange(len(rows))
        edges = self.edges._replace(
            senders=new_indices[self.edges.senders], receivers=new_indices[self.edges.receivers]
        )
        nodes = {name: self.nodes[name][new_indices[span] >= 0] for name, span in self.rows.items()}
        ids, membership = (None if x is None else x[rows] for x in (self.ids, self.membership))
        induced = edges.take((edges.senders >= 0) & (edges.receivers >= 0))
        return HostGraph(induced, nodes, self.directed, ids, self.relations, membership)

    def upload(self, features: MatrixLike | None = None, *, pad_to: int | None = None) -> Graph:
        """Pad this graph and put it on the device, with `features` in place of its own."""
        if "graph" in vars(self) and features is not None and pad_to is None:
            return self.graph.with_features(features)
        if features is None:
            x = self.host_features()
        else:
            x = validation.validate_features(features, self.num_nodes)
        adjacency = self.cleaned.adjacency
        return upload_graph(self.edges, adjacency, x, self.directed, self.membership, pad_to)

    def __getattr__(self, name: str) -> Any:
        if name in (*_DEVICE_ATTRIBUTES, "plan", "cut_degrees", "replace"):
            return getattr(self.graph, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __init_subclass__(cls) -> None:
        _register_pytree(cls)

    def __repr__(self) -> str:
        counts = ", ".join(f"{x.shape[0]:,} {name}" for name, x in self.nodes.items() if name)
        return (
            f"{self.num_nodes:,} nodes{f' ({counts})' * bool(counts)}, {self.num_edges:,} "
            f"{'' if self.directed else 'un'}directed edges, {self.num_columns:,} features"
        )


type GraphLike = Graph | HostGraph


def to_host_graph(graph: GraphLike) -> HostGraph:
    """Return a `HostGraph` as it is, or a `Graph` on the host."""
    if isinstance(graph, HostGraph):
        return graph
    if not isinstance(graph, Graph):
        raise TypeError(
            f"Expected a Graph, but got {type(graph).__name__}. Pass a data set's `.graph`, or "
            "make one with `gcl.Graph.from_edges`, `gcl.tables.read` or `gcl.interop`."
        )
    if "_host" in vars(graph):
        return vars(graph)["_host"]
    membership = None if graph.membership is None else np.asarray(graph.membership)
    host = HostGraph(
        list_edges(graph),
        {"": graph.host_features()},
        graph.directed,
        membership=None if membership is None else membership[: graph.num_nodes],
    )
    vars(host)["cleaned"] = DeduplicatedEdges(graph.adjacency())
    if graph.plan:
        vars(host)["graph"] = graph
    return host


def resolve_graph(graph: GraphLike) -> GraphLike:
    """Return a `Graph` that is being traced as it is, and any other graph on the host."""
    return graph if isinstance(graph, Graph) and is_traced(graph) else to_host_graph(graph)


def _register_pytree(cls: type) -> None:
    """Make `cls` a `Graph` when it is an argument of a JAX transformation."""
    jax.tree_util.register_pytree_node(cls, lambda h: ([h.graph], None), lambda _, x: x[0])


_register_pytree(HostGraph)
