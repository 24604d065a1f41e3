"""Propagation over several relations, each of which has the same weight whatever its size."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgcl.graph.edges import Edges
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.graph.propagation import (
    Operator,
    apply_operator,
    incoming,
    symmetrize,
    to_transition_matrix,
)
from jaxgcl.ops.chunking import upload_rows
from jaxgcl.ops.linalg import compute_reciprocal
from jaxgcl.ops.padding import count_padded_rows
from jaxgcl.ops.sparse_matmul import SparseMatrix


class TypedEdges(NamedTuple):
    """A graph's deduplicated edges in every direction, with their relations' indices in `names`."""

    receivers: np.ndarray
    senders: np.ndarray
    weights: np.ndarray
    relations: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def from_graph(cls, graph: HostGraph, directed: bool, typed: bool = True) -> TypedEdges:
        """Deduplicate each relation separately. Runs on the host.

        If `typed`, there is a name for each relation and type of sender. If `directed`, each edge
        also appears backwards, under a name that starts with "reversed".
        """
        n, edges = graph.num_nodes, graph.edges
        relation_names = graph.relations if typed and graph.relations else ("edges",)
        type_rows = graph.rows if typed else {"": slice(0, n)}
        if len(relation_names) == 1 or edges.relations is None:
            adjacency, copies = graph.cleaned.adjacency, np.arange(n)
        else:  # Each relation gets copies of its nodes, so that one pass deduplicates them all.
            endpoints = edges.relations.astype(np.int64) * n + np.stack(edges[:2])
            copies, endpoints = np.unique(endpoints, return_inverse=True)
            separated = Edges(*endpoints.reshape(2, -1), edges.weights)  # type: ignore[call-arg]
            adjacency = separated.cleaned(len(copies), graph.directed).adjacency
        matrices = (adjacency, adjacency.T) if directed else (adjacency.maximum(adjacency.T),)
        directions = list(map(sp.coo_array, matrices))
        relations, senders = np.divmod(copies[np.concatenate([m.row for m in directions])], n)
        receivers = copies[np.concatenate([m.col for m in directions])] % n
        sender_types = np.searchsorted([rows.stop for rows in type_rows.values()], senders, "right")
        shape = (2, len(relation_names), len(type_rows))
        is_reversed = np.arange(len(senders)) >= directions[0].nnz
        codes = np.ravel_multi_index((is_reversed, relations, sender_types), shape)
        is_used = np.bincount(codes) > 0
        suffixes = [name and f" from {name}" for name in type_rows]
        names = tuple(
            "reversed " * direction + relation_names[relation] + suffixes[sender_type]
            for direction, relation, sender_type in np.transpose(
                np.unravel_index(np.flatnonzero(is_used), shape)
            ).tolist()
        )
        weights = np.concatenate([m.data for m in directions])
        return cls(receivers, senders, weights, (np.cumsum(is_used) - 1)[codes], names)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["edges", "relations", "groups"],
    meta_fields=["names"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class TypedGraph:
    """The edges of a graph with several node types or relations, as a pytree of fixed shapes.

    Attributes:
        edges: The weights as `[receiver, sender]`, over the nodes of all types. A pair has an entry
            for each relation that joins it. A dropped or padding edge has weight 0.
        relations: Each entry's index in `names`.
        groups: An index that the entries of one receiver and one relation share.
        names: The relations, separately for each type of sender and each direction. Static.
    """

    edges: SparseMatrix
    relations: Int[Array, " edges"]
    groups: Int[Array, " edges"]
    names: tuple[str, ...]

    @classmethod
    def of(cls, graph: GraphLike) -> TypedGraph:
        """Pad the edges of a `HostGraph`, of `Tables` or of a `Graph`. Runs on the host."""
        host = to_host_graph(graph)
        return build_typed_graph(host, host.directed)

    def with_weights(self, weights: Float[Array, " edges"]) -> TypedGraph:
        """Return this graph with other weights, in the order of `edges.values`."""
        return dataclasses.replace(self, edges=self.edges.with_values(weights))


def build_typed_graph(graph: GraphLike, directed: bool, typed: bool = True) -> TypedGraph:
    """Return the `TypedEdges` of a `HostGraph` on the device. For a `Graph`, this is pure."""
    if isinstance(graph, Graph):
        a = incoming(graph if directed else symmetrize(graph))
        if not directed:
            return TypedGraph(a, jnp.zeros_like(a.rows), a.rows, ("edges",))
        rows = jnp.concatenate([a.rows, a.columns])
        columns = jnp.concatenate([a.columns, a.rows])
        relations = jnp.arange(2).repeat(len(a.rows))
        matrix = SparseMatrix(rows, columns, jnp.tile(a.values, 2), a.shape)
        return TypedGraph(matrix, relations, 2 * rows + relations, ("edges", "reversed edges"))
    edges = TypedEdges.from_graph(graph, directed, typed)
    size = count_padded_rows(graph.num_nodes)
    keys = edges.receivers * len(edges.names) + edges.relations
    order = np.argsort(keys, stable=True)
    pointers = np.cumsum(np.bincount(edges.receivers + 1, None, size + 1))
    entries = edges.weights[order], edges.senders[order], pointers
    matrix = SparseMatrix.from_scipy(sp.csr_array(entries, (size, size)))
    codes = edges.relations[order], np.cumsum(np.diff(keys[order], prepend=-1) > 0) - 1
    relations, groups = (upload_rows(x.astype(np.int32), len(matrix.values)) for x in codes)
    return TypedGraph(matrix, relations, groups, edges.names)


@jax.jit
def build_transition_matrix(
    graph: TypedGraph, relation_weights: Float[ArrayLike, " relations"] | None = None
) -> SparseMatrix:
    """Return the matrix that `propagate_typed` applies."""
    a = graph.edges
    totals = jax.ops.segment_sum(a.values, graph.groups, max(len(a.values), 2 * a.shape[0]))
    values = a.values * compute_reciprocal(totals)[graph.groups]
    if relation_weights is not None:
        values *= jnp.asarray(relation_weights)[graph.relations]
    return to_transition_matrix(a.with_values(values))


@functools.partial(jax.jit, static_argnames="hops")
def propagate_typed(
    graph: TypedGraph,
    x: Float[ArrayLike, "nodes width"],
    hops: int = 1,
    relation_weights: Float[ArrayLike, " relations"] | None = None,
) -> Float[Array, "nodes width"]:
    """Replace each row by the mean, over the node's relations, of its neighbors' mean in each.

    So a paper's one venue counts as much as its fifty words. A node without edges gets zeros.
    Differentiable in `x` and in both kinds of weight, in memory linear in the graph.

    Args:
        graph: The edges.
        x: A row per node of any type, with or without the padding rows.
        hops: How often to repeat this. Static.
        relation_weights: The weight of each of `graph.names`. By default, they are equal.
    """
    if hops < 0:
        raise ValueError(f"`hops` is {hops}, but must be 0 or more.")
    if relation_weights is not None and jnp.shape(relation_weights) != (len(graph.names),):
        raise ValueError(f"`relation_weights` needs one number for each of {graph.names}.")
    operator = Operator(build_transition_matrix(graph, relation_weights), None)
    return apply_operator(operator, _pad_node_rows(graph.edges, x), hops)[: jnp.shape(x)[0]]


@jax.jit
def relation_means(
    graph: TypedGraph, x: Float[ArrayLike, "nodes width"]
) -> Float[Array, "relations nodes width"]:
    """Return each node's weighted mean of its neighbors' rows, for each of `graph.names`."""
    a, rows = graph.edges, _pad_node_rows(graph.edges, x)

    def compute_mean(relation: Array) -> Array:
        return to_transition_matrix(a.with_values(a.values * (graph.relations == relation))) @ rows

    return jax.lax.map(compute_mean, jnp.arange(len(graph.names)))[:, : jnp.shape(x)[0]]


def _pad_node_rows(a: SparseMatrix, x: ArrayLike) -> Array:
    x = jnp.asarray(x, jnp.result_type(x, a.values))
    if x.ndim != 2 or a.shape[1] not in (len(x), count_padded_rows(len(x))):
        raise ValueError(f"`x` has shape {x.shape}. It needs a row for each node of every type.")
    return jnp.pad(x, ((0, a.shape[1] - len(x)), (0, 0)))
