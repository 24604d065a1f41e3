"""Propagation with the normalized adjacency matrix S, by default D^-1/2 (A + I) D^-1/2."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, ArrayLike, Float

from jaxgcl import devices
from jaxgcl.graph.graph import Graph
from jaxgcl.ops.chunked_matrix import ChunkedMatrix, Matrix, jit_unless_chunked, upload_matrix
from jaxgcl.ops.chunking import ColumnChunks, Rows, is_device_sized, upload_rows
from jaxgcl.ops.linalg import compute_reciprocal
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix, dense

__all__ = ["degrees", "diffuse", "incoming", "propagate"]

Normalization = Literal["symmetric", "row"]


class Operator(NamedTuple):
    """S, as its off-diagonal entries and its diagonal."""

    matrix: Matrix
    diagonal: Float[Array, " nodes"] | None


def incoming(graph: Graph) -> SparseMatrix:
    """Return A as `[receiver, sender]`, so that A x sums each node's messages. Self-loops are 0."""
    weights = graph.weights * (graph.senders != graph.receivers)
    size = graph.node_mask.shape[0]
    return SparseMatrix(graph.receivers, graph.senders, weights, (size, size), graph.plan)


@devices.allow_explicit_axes
def degrees(graph: Graph) -> Float[Array, " nodes"]:
    """Return each node's incoming weight, without the self-loop."""
    sums = incoming(graph).sum_rows()
    return sums if graph.cut_degrees is None else sums + graph.cut_degrees


@devices.allow_explicit_axes
def propagate(
    graph: Graph,
    x: Features | None = None,
    hops: int = 1,
    *,
    self_loops: bool = True,
    normalization: Normalization = "symmetric",
) -> Float[Array, "nodes width"]:
    """Compute `S^hops x`, where `S = D^-1/2 (A + I) D^-1/2` and D holds the in-degrees of A + I.

    Differentiable in `x` and in the edge weights, in both modes and in memory linear in the graph.

    Args:
        graph: Messages flow from its senders to its receivers.
        x: A row per node, with or without the padding rows. By default, the graph's features.
        hops: How often to apply S. Static.
        self_loops: If false, A replaces A + I, and the inverse of a degree of 0 is 0. Static.
        normalization: `"row"` gives `S = D^-1 (A + I)`, a weighted mean. Static.

    Returns:
        A dense array of the shape of `x`.
    """
    return _propagate(graph, _validate_rows(graph, x, hops), None, hops, self_loops, normalization)


@devices.allow_explicit_axes
def diffuse(
    graph: Graph,
    x: Features | None = None,
    teleport: ArrayLike = 0.2,
    hops: int = 20,
    *,
    coefficients: ArrayLike | None = None,
    self_loops: bool = True,
    normalization: Normalization = "symmetric",
) -> Float[Array, "nodes width"]:
    """Apply personalized PageRank diffusion, `t (I - (1 - t) S)^-1 x`, by sparse iteration.

    The error is at most `2 (1 - t)^hops` times the norm of `x` on an undirected graph. `hops` is
    static. `self_loops` and `normalization` define S as in `propagate`.

    With `coefficients` c, it applies `Σ_k c_k S^k x` instead, from k = 0. Equal ones give Markov
    diffusion, and Poisson probabilities the heat kernel. They can be traced and learned.
    """
    x = _validate_rows(graph, x, hops)
    c = compute_pagerank_coefficients(teleport, hops) if coefficients is None else coefficients
    if (c := jnp.asarray(c)).ndim != 1 or not c.size:
        raise ValueError(f"`coefficients` has shape {c.shape}, but must list one or more numbers.")
    return _propagate(graph, x, c, len(c) - 1, self_loops, normalization)


def compute_pagerank_coefficients(teleport: Any, hops: int) -> Float[Array, " coefficients"]:
    """Return the coefficients of `hops` iterations of personalized PageRank."""
    return jnp.asarray(
        [(1 - teleport) ** k * (teleport if k < hops else 1) for k in range(hops + 1)]
    )


def symmetrize(graph: Graph) -> Graph:
    """Return an undirected graph, in which a pair has the larger of its two directions' weights."""
    if not graph.directed:
        return graph
    senders = jnp.concatenate([graph.senders, graph.receivers])
    receivers = jnp.concatenate([graph.receivers, graph.senders])
    weights = jnp.tile(graph.weights, 2)
    order = jnp.lexsort((-jax.lax.stop_gradient(weights), senders, receivers))
    senders, receivers = senders[order], receivers[order]
    is_first = (jnp.diff(senders, prepend=-1) != 0) | (jnp.diff(receivers, prepend=-1) != 0)
    edges = {"senders": senders, "receivers": receivers, "weights": weights[order] * is_first}
    return graph.replace(**edges, directed=False, edge_features=None)


def normalize_adjacency(
    adjacency: Matrix,
    node_degrees: Array | None = None,
    self_loops: bool = True,
    normalization: Normalization = "symmetric",
) -> Operator:
    """Return the S of `propagate`. `node_degrees` are by default the sums of the rows."""
    node_degrees = adjacency.sum_rows() if node_degrees is None else node_degrees
    inverse = compute_reciprocal(node_degrees + self_loops)
    if normalization == "row":
        return Operator(adjacency.scale(inverse), inverse if self_loops else None)
    if normalization != "symmetric":
        raise ValueError(f"`normalization` is {normalization!r}. Use 'symmetric' or 'row'.")
    scale = jnp.sqrt(jnp.where(inverse > 0, inverse, 1)) * (inverse > 0)
    return Operator(adjacency.scale(scale, scale), inverse if self_loops else None)


def to_transition_matrix[M: (SparseMatrix, ChunkedMatrix)](matrix: M) -> M:
    """Divide each row of `matrix` by its sum. An empty row stays empty."""
    return matrix.scale(compute_reciprocal(matrix.sum_rows()))


def apply_operator(
    operator: Operator, x: Rows, hops: int, coefficients: ArrayLike | None = None
) -> Any:
    """Compute `S^hops x` or, with `hops + 1` coefficients c, `Σ_k c_k S^k x` by Horner's rule.

    If S is chunked, then `x` is on the host, and the result is `ColumnChunks`.
    """
    matrix, diagonal = operator
    c = None if coefficients is None else jnp.asarray(coefficients)

    def run_hops(x: Array) -> Array:
        def run_hop(h: Array, coefficient: Array | None) -> tuple[Array, None]:
            h = matrix.multiply(h, diagonal)
            return h if coefficient is None else _add_scaled(h, coefficient, x), None

        h = x if c is None else c[-1].astype(x.dtype) * x
        addends = None if c is None else c[:-1][::-1].astype(x.dtype)
        if isinstance(matrix, SparseMatrix):
            return jax.lax.scan(run_hop, h, addends, hops, unroll=hops <= 2)[0] if hops else h
        for hop in range(hops):
            h, _ = run_hop(h, None if addends is None else addends[hop])
        return h

    if isinstance(matrix, ChunkedMatrix):
        return matrix.map_columns(run_hops, x, hops, *(a for a in (diagonal, c) if a is not None))
    return _map_column_blocks(run_hops, x)


def propagate_host_rows(
    adjacency: sp.csr_array, x: np.ndarray, hops: int, mean: bool = False
) -> np.ndarray | ColumnChunks:
    """Compute `propagate` for a matrix `[receiver, sender]` and rows of any size, on the host.

    With `mean`, a hop takes the mean of the neighbors.
    """
    if not is_device_sized(x.nbytes + 20 * adjacency.nnz):
        return _apply_power(upload_matrix(adjacency, on_device=False), x, hops, mean)
    return np.array(
        _apply_power(upload_matrix(adjacency, on_device=True), upload_rows(x), hops, mean)
    )[: len(x)]


@functools.partial(jit_unless_chunked, static=("hops", "mean"))
def _apply_power(adjacency: Matrix, x: Rows, hops: int, mean: bool) -> Any:
    operator = normalize_adjacency(adjacency, None, not mean, "row" if mean else "symmetric")
    return apply_operator(operator, x, hops)


@functools.partial(jax.jit, donate_argnums=0)
def _add_scaled(total: Array, coefficient: Array, x: Array) -> Array:
    return total + coefficient * x


def _validate_rows(graph: Graph, x: Features | None, hops: int) -> Features:
    x = graph.features if x is None else x
    size, row_count = graph.node_mask.shape[0], x.shape[0]
    if hops < 0:
        raise ValueError(f"`hops` is {hops}, but must be 0 or more.")
    is_traced = devices.is_traced(graph.node_mask)
    if row_count != size and (row_count > size if is_traced else row_count != graph.num_nodes):
        raise ValueError(f"`x` has {row_count} rows. It needs one for each node of {graph}.")
    return x


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _propagate(
    graph: Graph,
    features: Features,
    coefficients: Array | None,
    hops: int,
    self_loops: bool,
    normalization: Normalization,
) -> Array:
    graph, features, coefficients = devices.unify_varying_axes((graph, features, coefficients))
    x = dense(features)
    dtype = jnp.result_type(x, graph.weights)
    operator = normalize_adjacency(incoming(graph), degrees(graph), self_loops, normalization)
    padding = (0, graph.node_mask.shape[0] - x.shape[0]), (0, 0)
    h = jnp.pad(x.reshape(x.shape[0], -1).astype(jnp.promote_types(dtype, jnp.float32)), padding)
    h = apply_operator(operator, h, hops, coefficients)
    return h[: x.shape[0]].reshape(x.shape).astype(dtype)


def _map_column_blocks(function: Callable[[Array], Array], x: Any) -> Array:
    """Apply a column-wise function to a large matrix in place, a block of columns at a time."""
    if devices.is_symbolic(x):
        return function(x)
    tuning, column_count = devices.tuning(), x.shape[1]
    max_size = max(tuning.working_bytes // max(x.itemsize * len(x), 1), 2 * tuning.alignment)
    max_size *= devices.count_shards()
    if column_count <= max_size:
        return function(x)
    size = 1 << max_size.bit_length() - 1

    def replace_block(x: Array, start: ArrayLike, size: int) -> Array:
        block = function(jax.lax.dynamic_slice_in_dim(x, start, size, 1))
        return jax.lax.dynamic_update_slice_in_dim(x, block, start, 1)

    x = jax.lax.fori_loop(0, column_count // size, lambda i, x: replace_block(x, i * size, size), x)
    remainder = column_count % size
    return replace_block(x, column_count - remainder, remainder) if remainder else x
