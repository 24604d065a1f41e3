"""Encodings of a node's degrees and neighborhood, which do not depend on how nodes are numbered."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Float, Int

from jaxgcl.devices import jit_full_precision
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.heterogeneous import build_transition_matrix, relation_means
from jaxgcl.graph.host_graph import GraphLike, HostGraph, resolve_graph, to_host_graph
from jaxgcl.graph.propagation import (
    incoming,
    to_transition_matrix,
)
from jaxgcl.ops.sparse_matmul import SparseMatrix
from jaxgcl.preprocess.pca import Basis, fit_pca
from jaxgcl.preprocess.relations import (
    PlainEdges,
    RelationInputs,
    Relations,
    index_node_types,
    load_relations,
)
from jaxgcl.serialization.records import Record

# Rounding keeps scaling from magnifying the noise in a column that is constant, as on a ring.
_DECIMALS = 4


class Roles(Record, static=("waves", "frequency", "hops")):
    """Describes each node from the edges alone, for graphs without features.

    Six columns give a node's role: its degrees and those around it. The others are random Fourier
    features of these, averaged along random walks, so that nodes of one community are similar.

    Attributes:
        edges: The unit of the weights.
        waves: The number of Fourier features.
        frequency: The deviation of their frequencies.
        hops: The lengths of the walks.
    """

    edges: PlainEdges
    waves: int = 64
    frequency: float = 2.0
    hops: tuple[int, ...] = (2, 8)

    @classmethod
    def fit(cls, graph: HostGraph) -> Roles:
        """Measure the unit of the weights."""
        return cls(PlainEdges.fit(graph))

    def apply(self, graph: GraphLike) -> Any:
        """Return a row for each node."""
        graph = resolve_graph(graph)
        a = self.edges.apply(graph)
        if isinstance(graph, Graph):
            is_edge = (listed := incoming(graph)).with_values(listed.values > 0)
            nodes = jnp.arange(a.shape[0])
            rows, columns = jnp.append(a.rows, nodes), jnp.append(a.columns, nodes)
            loops = SparseMatrix(rows, columns, jnp.append(a.values, jnp.ones(len(nodes))), a.shape)
            counts = jnp.stack([is_edge.sum_rows(), is_edge.T.sum_rows(), a.sum_rows()], 1)
            return _encode_roles(self, to_transition_matrix(loops), jnp.log1p(counts))
        # Rounding turns a change in the last bit into one of 1e-4, which scaling then magnifies.
        # So that a stored model keeps its embeddings, this runs in NumPy, mostly in float64.
        pattern, loops = graph.cleaned.adjacency > 0, a + sp.eye_array(a.shape[0], dtype=np.float32)
        counts = np.c_[pattern.sum(0), pattern.sum(1), a.sum(1)]
        return _encode_roles(self, sp.diags_array(1 / loops.sum(1)) @ loops, np.log1p(counts))


def structural_features(graph: GraphLike) -> np.ndarray:
    """Return a graph's `Roles`."""
    host = to_host_graph(graph)
    return Roles.fit(host).apply(host)


class Degrees(Record, static=()):
    """A node's role: its degree in each relation, and the degrees one and two hops around it.

    Attributes:
        moments: Each node type's mean and deviation of those columns.
        basis: Reduces the standardized columns.
    """

    moments: dict[str, np.ndarray]
    basis: Basis

    @classmethod
    def fit(cls, graph: HostGraph, relations: Relations, width: int) -> Degrees:
        """Measure a graph, for at most `width` columns."""
        return fit_degrees(graph, relations, load_relations(relations, graph), width)

    def apply(self, graph: HostGraph, relations: Relations) -> np.ndarray:
        """Return a row for each node, with a mean square length of 1 in the training graph."""
        inputs = load_relations(relations, graph)
        node_types = index_node_types(graph, self.moments, inputs.fitted.edges.shape[0])
        rows = jit_full_precision(encode_degrees)(self, relations, inputs, node_types)
        return np.array(rows)[: graph.num_nodes]


def fit_degrees(
    graph: HostGraph, relations: Relations, inputs: RelationInputs, width: int
) -> Degrees:
    """Compute `Degrees.fit` from edges that are on the device."""
    x = np.array(jit_full_precision(_describe_degrees)(relations, inputs))[: graph.num_nodes]
    # A node's own degrees weigh more than those around it, and their balance most.
    weights = np.repeat([1.5, 1, 1, 1, 3][: 4 + relations.parallel], 2 * len(relations.units) or 1)
    moments = {}
    for name, rows in graph.rows.items():
        mean = x[rows].mean(0, float)
        deviation = (x[rows].std(0, float) + 0.01) / weights
        moments[name] = np.stack([mean, deviation])
        x[rows] = (x[rows] - mean) / deviation
    return Degrees(moments, fit_pca(x, width))


def encode_degrees(
    degrees: Degrees, relations: Relations, inputs: RelationInputs, node_types: Int[Array, " nodes"]
) -> Float[Array, "nodes width"]:
    """Compute `Degrees.apply` as a pure function."""
    mean, deviation = jnp.stack(list(degrees.moments.values()), 1)[:, node_types]
    z = degrees.basis.apply((_describe_degrees(relations, inputs) - mean) / deviation)
    return z / z.shape[1] ** 0.5


class RelationMeans(Record, static=()):
    """The leading components of the neighbors' mean features, separately for each relation."""

    basis: Basis

    @classmethod
    def fit(
        cls, graph: HostGraph, relations: Relations, z: np.ndarray, width: int
    ) -> RelationMeans:
        """Measure a graph whose features have the components `z`, for at most `width` columns."""
        x = concatenate_relation_means(load_relations(relations, graph), z)
        return cls(fit_pca(x[: graph.num_nodes], width, power=1.0))

    def apply(self, graph: HostGraph, relations: Relations, z: np.ndarray) -> np.ndarray:
        """Return a row for each node, with a mean square length of 1 in the training graph."""
        return np.array(
            self.basis.apply(concatenate_relation_means(load_relations(relations, graph), z))
        )


@jax.jit
def concatenate_relation_means(inputs: RelationInputs, z: Array) -> Float[Array, "nodes width"]:
    """Return each relation's mean of the neighbors' leading components, in 256 columns at most."""
    return jnp.hstack(relation_means(inputs.fitted, z[:, : 256 // len(inputs.fitted.names)]))


def _summarize_neighbors(transition: SparseMatrix | sp.sparray, x: Any) -> list[Any]:
    """Return `x`, its mean and deviation over each node's neighbors, and the mean of that mean."""
    mean, a = transition @ x, transition

    def compute_variance(column: tuple[Array, Array]) -> Array:
        return a.with_values(a.values * (column[0][a.columns] - column[1][a.rows]) ** 2).sum_rows()

    if isinstance(a, SparseMatrix):  # In float32, a difference of squares would cancel.
        variance = jax.lax.map(compute_variance, (x.T, mean.T)).T
    else:
        variance = np.maximum(a @ x**2 - mean**2, 0)
    return [x, mean, (variance + 1e-4) ** 0.5, transition @ mean]


def _encode_roles(roles: Roles, transition: SparseMatrix | sp.sparray, log_degrees: Any) -> Any:
    """Encode the logarithms of each node's in-degree, out-degree and undirected weight."""
    xp = log_degrees.__array_namespace__()
    x = xp.hstack([log_degrees[:, :2], *_summarize_neighbors(transition, log_degrees[:, 2:])])
    generator = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    angles = x @ generator.normal(0, roles.frequency, (6, roles.waves))
    blocks = [x.astype("f")]
    x = xp.cos(angles + generator.uniform(0, 2 * np.pi, (1, roles.waves))).astype("f")
    for hop in range(1, max(roles.hops) + 1):
        x = transition @ x
        blocks += [x] * (hop in roles.hops)
    return xp.hstack(blocks).round(_DECIMALS)


def _describe_degrees(relations: Relations, inputs: RelationInputs) -> Array:
    a, relation_count = inputs.fitted.edges, len(relations.units)
    totals = jnp.zeros((a.shape[0], max(relation_count, 1), 2), a.values.dtype)
    totals = totals.at[a.rows, inputs.fitted.relations].add(jnp.stack([a.values > 0, a.values], 1))
    x = jnp.log1p(totals.reshape(len(totals), -1)[:, : 2 * relation_count or 1])
    blocks = _summarize_neighbors(build_transition_matrix(inputs.undirected), x)
    balance = [x - x.mean(1, keepdims=True)] * relations.parallel
    return jnp.hstack(blocks + balance).round(_DECIMALS)
