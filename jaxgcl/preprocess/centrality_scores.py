"""Centrality, and the scores by which GCA drops important edges and columns less often."""

import functools
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgcl.devices import is_traced, matmul
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph
from jaxgcl.graph.propagation import incoming, to_transition_matrix
from jaxgcl.losses.masking import masked_mean
from jaxgcl.ops.chunking import upload_rows
from jaxgcl.ops.linalg import compute_reciprocal
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix

Centrality = Literal["degree", "eigenvector", "pagerank"]
_DAMPING = 0.85
_MAX_ITERATIONS = 1000
_MIN_EIGENVECTOR_ENTRY = 1e-6


def centrality(graph: GraphLike, kind: Centrality = "degree") -> Any:
    """Return each real node's centrality, using the weights of its incoming edges.

    PageRank sums to 1. The eigenvector is the leading one of each connected component, scaled to a
    mean of 1 there and kept above 1e-6, so that its logarithm is finite. Under `jit`, the padding
    nodes follow, with 0.
    """
    if kind not in get_args(Centrality):
        raise ValueError(f"The centrality is {kind!r}. Use 'degree', 'eigenvector' or 'pagerank'.")
    graph = graph.upload(np.empty((graph.num_nodes, 0))) if isinstance(graph, HostGraph) else graph
    result = _compute_centrality(graph, kind)
    return (
        result if is_traced(result) else np.array(result)[: np.flatnonzero(graph.node_mask)[-1] + 1]
    )


def edge_scores(graph: Graph, centralities: ArrayLike) -> Any:
    """Score each edge by `(max s - s) / (max s - mean s)`, where s is its log-importance.

    An undirected edge's importance is the mean of its endpoints' centralities, and a directed
    edge's is its receiver's. Scores average 1, and padding scores 0.
    """
    return _download_unless_traced(
        _score_edges(graph, _pad_centralities(centralities, len(graph.node_mask)))
    )


def column_scores(graph: GraphLike, centralities: ArrayLike) -> Any:
    """Score each feature column as `edge_scores` does, with importance `Σ_u |x_ui| φ(u)`.

    A column of no importance changes no other score, and gets the highest of them.
    """
    x = upload_rows(graph.host_features()) if isinstance(graph, HostGraph) else graph.features
    return _download_unless_traced(_score_columns(x, _pad_centralities(centralities, x.shape[0])))


def _pad_centralities(centralities: Any, row_count: int) -> Array:
    pad: Any = jnp.pad if is_traced(centralities) else np.pad
    return pad(centralities, (0, row_count - len(centralities)))


def _download_unless_traced(x: Array) -> Any:
    return x if is_traced(x) else np.array(x)


@jax.jit
def _score_edges(graph: Graph, phi: Array) -> Float[Array, " edges"]:
    importance = phi[graph.receivers]
    importance = importance if graph.directed else (phi[graph.senders] + importance) / 2
    is_real = graph.weights > 0
    return _score_importance(importance * is_real) * is_real


@jax.jit
def _score_columns(x: Features, phi: Array) -> Float[Array, " columns"]:
    if isinstance(x, SparseMatrix):
        return _score_importance(x.with_values(jnp.abs(x.values)).scale(phi).T.sum_rows())
    return _score_importance(matmul(phi, jnp.abs(x)))


def _score_importance(importance: Array) -> Array:
    is_positive = importance > 0
    logs = jnp.log(jnp.where(is_positive, importance.clip(max=3e38), 1))
    gaps = (logs.max(initial=-1e30, where=is_positive) - logs) * is_positive
    max_gap = gaps.max(initial=0)
    scores = jnp.where(is_positive, gaps, max_gap) * compute_reciprocal(
        masked_mean(gaps, is_positive)
    )
    return jnp.where(max_gap > 1e-5, scores, 1)  # Otherwise all are equal, up to rounding.


@functools.partial(jax.jit, static_argnames="measure")
def _compute_centrality(graph: Graph, measure: Centrality) -> Float[Array, " nodes"]:
    a, mask = incoming(graph), graph.node_mask
    a = a.with_values(a.values.astype(float))
    if measure == "degree":
        return a.sum_rows()
    return _compute_pagerank(a, mask) if measure == "pagerank" else _compute_eigenvector(a, mask)


def _compute_pagerank(a: SparseMatrix, mask: Bool[Array, " nodes"]) -> Array:
    transition = to_transition_matrix(a.T).T

    def run_iteration(_: int, x: Array) -> Array:
        x = _DAMPING * (transition @ x[:, None])[:, 0]
        # Teleports, and the mass of nodes without outgoing edges, are uniform.
        return (x + 1 - masked_mean(x, mask)) * mask

    iteration_count = math.ceil(math.log(jnp.finfo(a.values.dtype).eps, _DAMPING))
    x = jax.lax.fori_loop(0, iteration_count, run_iteration, mask.astype(a.values.dtype))
    return x / x.sum()


def _compute_eigenvector(a: SparseMatrix, mask: Bool[Array, " nodes"]) -> Array:
    a = jax.lax.stop_gradient(a)
    components = _label_components(a)
    sizes = jnp.bincount(components, length=len(mask))

    def normalize_components(x: Array) -> Array:
        sums = jax.ops.segment_sum(x, components, len(mask))
        return x * (sizes * compute_reciprocal(sums))[components]

    def run_iteration(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, _, x = carry
        # Keeping some of x stops a bipartite component from oscillating.
        y = normalize_components(x + 3 * normalize_components((a @ x[:, None])[:, 0]))
        return count + 1, masked_mean(jnp.abs(y - x) / (y + _MIN_EIGENVECTOR_ENTRY), mask), y

    def is_unconverged(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[0] < _MAX_ITERATIONS) & (carry[1] > 2 * jnp.finfo(a.values.dtype).eps)

    x = jnp.ones(len(mask), a.values.dtype)
    x = jax.lax.while_loop(is_unconverged, run_iteration, (jnp.int32(0), x[0], x))[2]
    return jnp.maximum(x, _MIN_EIGENVECTOR_ENTRY) * mask


def _label_components(a: SparseMatrix) -> Int[Array, " nodes"]:
    """Return the lowest node of each node's weakly connected component."""
    columns = jnp.where(a.values > 0, a.columns, a.rows)

    def merge_trees(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        _, parents = carry
        first, second = parents[a.rows], parents[columns]
        merged = parents.at[jnp.maximum(first, second)].min(jnp.minimum(first, second))
        return (merged[merged] != parents).any(), merged[merged]

    initial = jnp.array(True), jnp.arange(a.shape[0], dtype=a.rows.dtype)
    return jax.lax.while_loop(lambda carry: carry[0], merge_trees, initial)[1]
