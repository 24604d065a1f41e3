"""Edge weights and relations in the training graph's units, and the random walks over them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Bool, Float, Int

from jaxgcl.devices import jit_full_precision
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.heterogeneous import (
    TypedEdges,
    TypedGraph,
    build_transition_matrix,
    build_typed_graph,
)
from jaxgcl.graph.host_graph import GraphLike, HostGraph
from jaxgcl.graph.propagation import incoming, symmetrize, to_transition_matrix
from jaxgcl.ops.chunked_matrix import upload_matrix
from jaxgcl.ops.linalg import compute_reciprocal, scale_rows
from jaxgcl.ops.padding import pad_rows
from jaxgcl.ops.sparse_matmul import SparseMatrix
from jaxgcl.ops.spill import spill_to_disk
from jaxgcl.serialization.records import Record

_MAX_SEPARATE_RELATIONS = 16  # These get columns of their own. All relations count in a walk.
_OTHER_RELATIONS = "all others"
_MAX_IMPUTATION_HOPS = 16


class PlainEdges(Record, static=()):
    """Makes a graph undirected, and divides its weights by the training graph's median weight.

    Attributes:
        unit: That median. None takes the median of each graph that it is applied to.
    """

    unit: float | None

    @classmethod
    def fit(cls, graph: HostGraph) -> PlainEdges:
        """Measure the median."""
        if graph.edges.weights is None or not graph.num_edges:
            return cls(1.0)
        return cls(float(np.median(get_undirected_adjacency(graph).data)))

    def apply(self, graph: GraphLike) -> Any:
        """Return the symmetric matrix of scaled weights, on the device for a `Graph`."""
        if isinstance(graph, Graph):
            a = incoming(symmetrize(graph))
            unit: Any = self.unit
            if unit is None:
                unit = jnp.nan_to_num(
                    jnp.nanmedian(jnp.where(a.values > 0, a.values, jnp.nan)), nan=1
                )
            return a.with_values(a.values / unit)
        matrix = get_undirected_adjacency(graph)
        unit = float(self.unit or self.fit(graph).unit or 1)
        if unit == 1:
            return matrix
        return spill_to_disk(
            sp.csr_array((matrix.data / unit, matrix.indices, matrix.indptr), matrix.shape)
        )


class MatrixProduct(NamedTuple):
    """`first @ second`, which is applied without being formed."""

    first: SparseMatrix
    second: SparseMatrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape[0], self.second.shape[1]

    def __matmul__(self, x: Array) -> Array:
        padded = jnp.pad(x, ((0, self.shape[1] - len(x)), (0, 0)))
        return (self.first @ (self.second @ padded))[: len(x)]


type Transition = SparseMatrix | MatrixProduct


class RelationInputs(NamedTuple):
    """A graph's edges on the device, as the structural encodings read them.

    Attributes:
        undirected: Each relation in both directions.
        fitted: The edges under the names of `Relations.units`, and in those units.
        neighbor_counts: Each node's distinct neighbors in those two, where a pair can repeat.
    """

    undirected: TypedGraph
    fitted: TypedGraph
    neighbor_counts: tuple[Int[Array, " nodes"], ...] | None


class Relations(Record, static=("typed", "directed", "parallel")):
    """The training graph's relations, separately for each type of sender and each direction.

    Attributes:
        units: The median weight of each of the largest relations, by name, and of all others.
        typed: Whether the graph had several node types or relations.
        directed: Whether direction counts.
        parallel: Whether two relations or directions lead from one node type to the same other.
    """

    units: dict[str, float]
    typed: bool
    directed: bool
    parallel: bool

    @classmethod
    def fit(cls, graph: HostGraph) -> Relations:
        """Measure a graph."""
        edges = TypedEdges.from_graph(graph, graph.directed, is_typed(graph))
        sizes = np.bincount(edges.relations)
        order = sorted(range(len(sizes)), key=lambda r: (-sizes[r], edges.names[r]))
        groups = {edges.names[r]: [r] for r in order[:_MAX_SEPARATE_RELATIONS]}
        if others := order[_MAX_SEPARATE_RELATIONS:]:
            groups[_OTHER_RELATIONS] = others
        units = {
            name: float(np.median(edges.weights[np.isin(edges.relations, group)]))
            for name, group in groups.items()
        }
        stops = [rows.stop for rows in graph.rows.values()]
        receiver_types, sender_types = (np.searchsorted(stops, x, "right") for x in edges[:2])
        entries = (
            np.ones(len(sender_types)),
            (receiver_types * len(stops) + sender_types, edges.relations),
        )
        counts = np.diff(sp.csr_array(entries, (len(stops) ** 2, len(sizes))).indptr)
        return cls(units, is_typed(graph), graph.directed, bool(counts.max() > 1))

    def apply(self, graph: HostGraph) -> list[sp.csr_array]:
        """Return a matrix `[receiver, sender]` for each entry of `units`, in that unit."""
        fitted = jax.device_get(load_relations(self, graph).fitted)
        values = (fitted.edges.values * (fitted.relations == i) for i in range(len(self.units)))
        return [download_matrix(fitted.edges.with_values(x), graph) for x in values]

    def pooled_walk(self, graph: HostGraph) -> sp.csr_array:
        """Return the walk in which each edge counts by its weight, whatever its relation."""
        return download_matrix(_build_pooled_transition(load_relations(self, graph)), graph)

    def there_and_back(self, graph: HostGraph) -> MatrixProduct:
        """Return the walk, to apply with `@`, that follows a relation and then its reverse."""
        return _build_round_trip(load_relations(self, graph).fitted)


def load_relations(relations: Relations, graph: GraphLike) -> RelationInputs:
    """Put the edges of a `HostGraph` on the device. For a `Graph`, this is pure."""
    is_host_typed = isinstance(graph, HostGraph) and is_typed(graph)
    listed = undirected = build_typed_graph(graph, False, is_host_typed)
    if relations.directed or relations.typed != is_host_typed:
        listed = build_typed_graph(graph, relations.directed, relations.typed)
    names = tuple(relations.units)
    if listed.names and names and relations.units.keys().isdisjoint(listed.names):
        raise ValueError(
            f"The graph's edges are {list(listed.names)}, but the model was fitted on "
            f"{list(names)}. Give the relations and node types the same names."
        )
    fitted, counts = jit_full_precision(_rename_relations)(relations, listed), None
    if is_host_typed:
        counts = tuple(np.diff(g.edges.to_scipy().indptr) for g in (undirected, fitted))
    return RelationInputs(undirected, fitted, counts)


def build_position_transitions(inputs: RelationInputs, parallel: bool) -> list[Transition]:
    """List the walks of the positional encoding.

    The short one weights edges equally, and the long one relations. With `parallel` relations, a
    third joins the nodes that have the same neighbors in the same relation.
    """
    balanced = build_transition_matrix(inputs.undirected)
    counts = inputs.neighbor_counts or (balanced.with_values(balanced.values > 0).sum_rows(),) * 2

    def downweight_leaves(matrix: SparseMatrix, neighbor_counts: Array) -> SparseMatrix:
        # A leaf only returns a node's own row.
        return to_transition_matrix(matrix.scale(None, 1 - 0.9 / jnp.maximum(neighbor_counts, 1)))

    pooled = _build_pooled_transition(inputs)
    transitions = [downweight_leaves(pooled, counts[1]), downweight_leaves(balanced, counts[0])]
    return [*transitions, _build_round_trip(inputs.fitted)] if parallel else [*transitions]


def balanced_walk(graph: HostGraph) -> sp.csr_array:
    """Return the matrix that `propagate_typed` applies, with the edges taken as undirected."""
    return download_matrix(build_transition_matrix(build_typed_graph(graph, False)), graph)


@jax.jit
def impute_from_neighbors(
    transition: Transition, x: Float[Array, "nodes width"], is_observed: Bool[Array, " nodes"]
) -> Float[Array, "nodes width"]:
    """Impute the rows of `x` where `is_observed` is false with their neighbors' mean.

    Values propagate along `transition` for at most `_MAX_IMPUTATION_HOPS`. Unreached rows are 0.
    """

    def run_hop(values: Array) -> tuple[Array, Array]:
        sums = transition @ values
        is_reached = ~is_observed & (sums[:, -1] > 0)
        is_done = ~(is_reached & (values[:, -1] == 0)).any()
        means = scale_rows(sums, compute_reciprocal(sums[:, -1]))
        return jnp.where(is_reached[:, None] & ~is_done, means, values), is_done

    def run_hop_unless_done(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.lax.cond(carry[1], lambda _: carry, run_hop, carry[0])

    # The last column is 1 where a row has a value, so its product is the mean's denominator.
    values = scale_rows(jnp.pad(x, ((0, 0), (0, 1)), constant_values=1), is_observed)
    initial = values, jnp.array(False)
    return jax.lax.fori_loop(0, _MAX_IMPUTATION_HOPS, run_hop_unless_done, initial)[0][:, :-1]


def upload_transition(transition: Transition | sp.sparray) -> Any:
    """Return a transition matrix on the device, padded and with a plan."""
    if isinstance(transition, MatrixProduct):
        return MatrixProduct(*map(upload_transition, transition))
    if isinstance(transition, SparseMatrix):
        return transition if transition.plan else SparseMatrix.from_scipy(transition.to_scipy())
    return upload_matrix(sp.csr_array(transition), on_device=True)


def download_matrix(matrix: SparseMatrix, graph: HostGraph) -> sp.csr_array:
    """Return the entries of `matrix` among the real nodes of `graph`."""
    result = matrix.to_scipy()
    result.resize(graph.num_nodes, graph.num_nodes)
    return result


def get_undirected_adjacency(graph: HostGraph) -> sp.csr_array:
    """Return the weights of `graph`, with the larger of a pair's two directions for both."""
    a = graph.cleaned.adjacency
    return spill_to_disk(a.maximum(a.T)) if graph.directed else a


def is_typed(graph: HostGraph) -> bool:
    """Return whether a graph has several node types or relations."""
    return len(graph.nodes) > 1 or len(graph.relations) > 1


def match_node_types[T](graph: HostGraph, fitted: dict[str, T]) -> list[T]:
    """Return what was fitted for each node type of `graph`. A single type may have any name."""
    if len(fitted) == len(graph.nodes) == 1:
        return list(fitted.values())
    if unknown := [name for name in graph.nodes if name not in fitted]:
        raise ValueError(
            f"The graph has nodes of type {unknown[0]!r}, but the model was fitted on the types "
            f"{list(fitted)}. Fit a model on this graph."
        )
    return [fitted[name] for name in graph.nodes]


def index_node_types(graph: GraphLike, fitted: dict[str, Any], row_count: int) -> np.ndarray:
    """Return the index in `fitted` of each node's type, padded to `row_count`."""
    if isinstance(graph, Graph):
        return np.zeros(row_count, np.int32)
    indices = match_node_types(graph, {name: index for index, name in enumerate(fitted)})
    return pad_rows(
        np.array(indices, np.int32).repeat([x.shape[0] for x in graph.nodes.values()]), row_count
    )


def _rename_relations(relations: Relations, graph: TypedGraph) -> TypedGraph:
    """Drop the edges whose relation has no unit. `groups` is not updated."""
    names = tuple(relations.units)
    fallback = names.index(_OTHER_RELATIONS) if _OTHER_RELATIONS in names else len(names)
    indices = [names.index(name) if name in names else fallback for name in graph.names]
    codes = jnp.array([*indices, len(names)])[graph.relations]
    values = graph.edges.values / jnp.array([*relations.units.values(), jnp.inf])[codes]
    codes = codes.clip(max=max(len(names) - 1, 0))
    return dataclasses.replace(graph.with_weights(values), relations=codes, names=names)


def _build_pooled_transition(inputs: RelationInputs) -> SparseMatrix:
    if inputs.neighbor_counts is None:
        return build_transition_matrix(inputs.undirected)
    return to_transition_matrix(inputs.fitted.edges)


def _build_round_trip(graph: TypedGraph) -> MatrixProduct:
    a, n = graph.edges, graph.edges.shape[0]
    shape = (len(graph.names) * n, n)  # A copy of each node for each relation.
    offsets = graph.relations * n
    forward, backward = (
        to_transition_matrix(SparseMatrix(offsets + rows, columns, a.values, shape))
        for rows, columns in ((a.rows, a.columns), (a.columns, a.rows))
    )
    first = SparseMatrix(a.rows, offsets + a.columns, forward.values, shape[::-1], None)
    return MatrixProduct(to_transition_matrix(first), backward)
