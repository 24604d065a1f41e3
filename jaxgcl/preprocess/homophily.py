"""An estimate of homophily from a graph's features and edges, without labels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array

from jaxgcl.graph.host_graph import GraphLike, to_host_graph
from jaxgcl.graph.propagation import to_transition_matrix
from jaxgcl.ops.chunked_matrix import Matrix, jit_unless_chunked, multiply_rows, upload_matrix
from jaxgcl.ops.chunking import Rows, is_device_sized, upload_rows
from jaxgcl.ops.linalg import compute_reciprocal, scale_columns, scale_rows
from jaxgcl.preprocess.features import Features
from jaxgcl.preprocess.relations import balanced_walk, get_undirected_adjacency, is_typed
from jaxgcl.preprocess.scaling import subsample_rows

_MAX_WIDTH, _LEADING_WIDTH = 128, 16
_MIN_DEVIATION = 1e-3
_DRAWS_PER_NODE = 16


class HomophilyEstimate(NamedTuple):
    """How similar neighbors are, as features and edges alone show it."""

    homophily: float = 0.0  # From 0 to 1. Noise in the features does not lower it.
    strength: float = 0.0  # The norm of r1: 1 or more if single nodes show homophily clearly.
    typical: float = 0.0  # The median correlation between neighbors, over up to 128 directions.
    slope: float = 0.0  # Of a node's regression on its neighbors' mean, along such a direction.


def edge_agreement(graph: GraphLike, components: np.ndarray | None = None) -> HomophilyEstimate:
    """Estimate, without labels, how similar neighbors are.

    Along each of the features' 16 leading components, r1 is the correlation between nodes one hop
    apart, and r2 between distinct nodes two hops apart. If each hop keeps a fraction h of a signal,
    then r2 = h r1 along all of them, however much noise hides that signal. The homophily is the
    least-squares h, lowered by the residual, and the strength is the norm of r1.

    Args:
        graph: The graph.
        components: Its features' centered leading components, if they are already computed.
    """
    host = to_host_graph(graph)
    z = Features.fit(host, "robust", _MAX_WIDTH).apply(host) if components is None else components
    return estimate_homophily(
        balanced_walk(host) if is_typed(host) else get_undirected_adjacency(host), z
    )


def estimate_homophily(
    adjacency: sp.csr_array, z: Any, matrix: Matrix | None = None
) -> HomophilyEstimate:
    """Compute `edge_agreement`. `matrix` is `adjacency` from `upload_matrix`, where `z` is too."""
    rows = subsample_rows(np.flatnonzero(np.diff(adjacency.indptr)))
    if not rows.size:
        return HomophilyEstimate()
    if matrix is None:
        z = z[:, :_MAX_WIDTH]
        on_device = is_device_sized(4 * z.size + 20 * adjacency.nnz)
        matrix = upload_matrix(adjacency, on_device)
        z = upload_rows(z) if on_device else z
    inverse_degrees = 1 / (adjacency @ np.ones(adjacency.shape[0], np.float32)).clip(1e-37)
    outward = adjacency[rows] * inverse_degrees[rows, None]
    inward = adjacency[:, rows].T * inverse_degrees
    return_probabilities = (outward * inward).sum(1)
    sample = subsample_rows(np.arange(adjacency.shape[0]))
    moments = jax.device_get(_compute_moments(matrix, z, sample, rows, return_probabilities))
    r1, r2, covariance, neighbor_variances, is_varying = moments
    if (strength := float(np.linalg.norm(r1))) < 1e-6:
        return HomophilyEstimate()
    h = r1 @ r2 / strength**2
    residual = np.linalg.norm(r2 - h * r1) / strength
    # In the eigenbasis, correlation along a few directions cannot pass for correlation along all.
    eigenvalues = np.linalg.eigvalsh((covariance + covariance.T)[np.ix_(is_varying, is_varying)])
    median = float(np.median(eigenvalues)) / 2
    slope = median / float(np.median(neighbor_variances[is_varying]) + 1e-12)
    return HomophilyEstimate(float(np.clip(h - 1.5 * residual, 0, 1)), strength, median, slope)


def sample_same_type_neighbors(transition: sp.csr_array, rows: slice) -> sp.csr_array:
    """Count, for sampled walks from one type's `rows`, the first of that type within two hops."""
    rng, count = np.random.default_rng(0), rows.stop - rows.start
    starts = (np.flatnonzero(np.diff(transition.indptr)[rows]) + rows.start).repeat(_DRAWS_PER_NODE)
    ends = sample_columns(transition, starts, rng)
    is_other_type = (ends < rows.start) | (ends >= rows.stop)
    ends[is_other_type] = sample_columns(transition, ends[is_other_type], rng)
    is_pair = (ends >= rows.start) & (ends < rows.stop) & (ends != starts)
    pairs = starts[is_pair] - rows.start, ends[is_pair] - rows.start
    return sp.csr_array((np.ones(is_pair.sum(), np.float32), pairs), (count, count))


def sample_columns(matrix: sp.csr_array, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a column by weight from each of `rows`. An empty row gives its own index."""
    distinct, indices = np.unique(rows, return_inverse=True)
    matrix, result = matrix[distinct], rows.copy()
    totals = np.append(0, np.cumsum(matrix.data, dtype=np.float64))
    start, stop = matrix.indptr[indices], matrix.indptr[indices + 1]
    draws = totals[start] + rng.random(len(rows)) * (totals[stop] - totals[start])
    entries = np.clip(np.searchsorted(totals, draws) - 1, start, stop - 1)
    result[stop > start] = matrix.indices[entries[stop > start]]
    return result


@jit_unless_chunked
def _compute_moments(
    adjacency: Matrix, z: Rows, sample: np.ndarray, rows: np.ndarray, return_probabilities: Array
) -> tuple[Array, ...]:
    transition, z = to_transition_matrix(adjacency), z[:, :_MAX_WIDTH]  # type: ignore[type-var, index]
    deviations = jnp.std(z[sample], 0)  # type: ignore[index]
    is_varying = deviations > _MIN_DEVIATION
    scales = compute_reciprocal(deviations * is_varying)
    leading = np.s_[:, :_LEADING_WIDTH]
    x = scale_columns(jnp.asarray(z[rows]), scales)  # type: ignore[index]
    one_hop = scale_columns(multiply_rows(transition, rows, z), scales)
    two_hops = multiply_rows(transition, rows, transition @ z[leading])  # type: ignore[index]
    two_hops = scale_columns(two_hops, scales[:_LEADING_WIDTH]) - scale_rows(
        x[leading], return_probabilities
    )
    r1 = jnp.mean(x[leading] * one_hop[leading], 0)
    r2 = jnp.sum(x[leading] * two_hops, 0) / jnp.maximum(jnp.sum(1 - return_probabilities), 1)
    return r1, r2, x.T @ one_hop / len(x), jnp.mean(one_hop**2, 0), is_varying
