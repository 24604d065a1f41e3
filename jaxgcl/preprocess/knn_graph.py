"""Nearest neighbors in feature space, and the attribute graph that joins them."""

import importlib.util
import logging
import warnings
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Bool, Int

from jaxgcl.devices import is_traced, jit_full_precision
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph
from jaxgcl.graph.propagation import symmetrize
from jaxgcl.graph.validation import MatrixLike, validate_features
from jaxgcl.ops.chunking import HostMatrix, upload_rows
from jaxgcl.ops.linalg import normalize_rows, sum_row_powers
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix
from jaxgcl.ops.top_k import select_top_k
from jaxgcl.preprocess.scaling import choose_storage_format, scale

Distance = Literal["cosine", "jaccard"]
_TILE_ENTRIES = 2**22
_ROWS_PER_CALL = 2**14  # Ctrl-C waits for one call.
_MAX_EXACT_MULTIPLICATIONS = 5e12  # Below this, exact search ends before NN-descent compiles.
_log = logging.getLogger(__name__)


class Neighbours(NamedTuple):
    """Each row's nearest other rows, nearest first."""

    indices: np.ndarray
    distances: np.ndarray


def nearest_neighbours(
    features: MatrixLike | GraphLike,
    k: int,
    distance: Distance = "cosine",
    *,
    exact: bool | None = None,
) -> Neighbours:
    """Find each row's `min(k, N - 1)` nearest other rows, never holding N × N distances.

    In exact search, ties go to the lower index. An all-zero row is at cosine distance 1 from every
    row, and at Jaccard distance 0 from other all-zero rows. Under `jit` the search is exact, and a
    graph's padding nodes are at an infinite distance.

    Args:
        features: A NumPy, JAX or SciPy sparse matrix, or a `Graph`, whose features are used.
        k: The number of neighbors. Static.
        distance: `"cosine"`, or `"jaccard"` between the patterns of non-zeros.
        exact: False uses NN-descent, from the extra `jaxgcl[large]`. By default, search is exact
            unless that would take minutes and the extra is installed.
    """
    if k < 1:
        raise ValueError(f"`k` is {k}, but must be 1 or more.")
    if distance not in get_args(Distance):
        raise ValueError(f"`distance` is {distance!r}. Use 'cosine' or 'jaccard'.")
    if not isinstance(features, HostGraph) and is_traced(features):
        x: Any = features.features if isinstance(features, Graph) else features
        mask = features.node_mask if isinstance(features, Graph) else jnp.ones(x.shape[0], bool)
        return _search_rows(x, mask, jnp.arange(len(mask)), min(k, len(mask) - 1), distance)
    if isinstance(features, Graph | HostGraph):
        x = choose_storage_format(features.host_features())
    else:
        x = choose_storage_format(validate_features(features, None))
    n, k = x.shape[0], min(k, x.shape[0] - 1)
    if distance == "jaccard" and n > 1 and np.isin((x != 0).sum(0), (0, n)).all():
        raise ValueError(
            "Every row has the same non-zero columns, so every Jaccard distance is 0. "
            "Use the cosine distance for dense features."
        )
    multiplications = n * ((7 * x.nnz if sp.issparse(x) else x.size) + 128 * n)
    if (
        not (multiplications <= _MAX_EXACT_MULTIPLICATIONS if exact is None else exact)
        and k < n - 1
    ):
        if importlib.util.find_spec("pynndescent"):
            return _search_approximately(x, k, distance)
        advice = "Approximate search needs `pip install 'jaxgcl[large]'`."
        if exact is False:
            raise ImportError(advice)
        _log.warning("Searching %s rows exactly, which takes minutes. %s", f"{n:,}", advice)
    return _search_exactly(x, np.arange(n), k, distance)


def attribute_graph[G: (Graph, HostGraph)](
    graph: G, k: int, distance: Distance = "cosine", *, directed: bool = False
) -> G:
    """Return the graph's nodes, each joined to its k nearest others by features.

    If `directed`, a node sends to its neighbors. The graph's own edges play no part.
    """
    indices, distances = nearest_neighbours(graph, k, distance)
    n, k = indices.shape
    if isinstance(graph, Graph) and is_traced(indices):
        is_edge = graph.node_mask[:, None] & jnp.isfinite(distances)
        edges = (
            jnp.arange(n).repeat(k),
            indices.ravel(),
            is_edge.ravel().astype(graph.weights.dtype),
        )
        result = Graph(graph.features, *edges, graph.node_mask, True, membership=graph.membership)  # type: ignore[arg-type]
        return result if directed else symmetrize(result)
    entries = np.ones(n * k, np.float32), indices.ravel(), np.arange(n + 1) * k
    return graph.with_adjacency(sp.csr_array(entries, (n, n)), directed=directed)


def _search_exactly(x: HostMatrix, rows: np.ndarray, k: int, distance: Distance) -> Neighbours:
    features = upload_rows(x)
    mask = np.arange(features.shape[0]) < x.shape[0]
    search_rows = jit_full_precision(_search_rows, ("k", "distance"))
    call_count = -(-len(rows) // _ROWS_PER_CALL)
    chunks = np.resize(rows, (call_count, -(-len(rows) // call_count)))
    results = [jax.device_get(search_rows(features, mask, chunk, k, distance)) for chunk in chunks]
    return Neighbours(*(np.concatenate(parts)[: len(rows)] for parts in zip(*results, strict=True)))


def _search_rows(
    x: Features,
    mask: Bool[Array, " nodes"],
    rows: Int[Array, " queries"],
    k: int,
    distance: Distance,
) -> Any:
    x, row_count = jax.lax.stop_gradient(x), x.shape[0]
    if distance == "cosine":
        x = normalize_rows(x)
    elif isinstance(x, SparseMatrix):
        x = x.with_values((x.values != 0).astype(x.values.dtype))
    else:
        x = (x != 0).astype(jnp.float32)
    counts = sum_row_powers(x, 1)

    def search_tile(queries: Array) -> tuple[Array, Array]:
        if isinstance(x, SparseMatrix):
            slots = jnp.full(row_count, len(queries)).at[queries].set(jnp.arange(len(queries)))
            columns = jnp.zeros((x.shape[1], len(queries)), x.values.dtype)
            scores = (x @ columns.at[x.columns, slots[x.rows]].add(x.values, mode="drop")).T
            scores = scores[slots[queries]]  # A query that repeats has a single slot.
        else:
            scores = jnp.matmul(x[queries], x.T, precision="highest")  # Ranks depend on it.
        if distance == "jaccard":
            unions = counts[queries, None] + counts[None] - scores
            scores = jnp.where(unions > 0, scores / jnp.maximum(unions, 1), 1)
        is_excluded = (queries[:, None] == jnp.arange(row_count)[None]) | ~mask[None]
        return select_top_k(jnp.where(is_excluded, -jnp.inf, scores), k)

    max_size = max(_TILE_ENTRIES // max(x.shape), 8 if isinstance(x, SparseMatrix) else 128)
    tile_count = -(-len(rows) // max_size)
    tiles = jnp.resize(rows, (tile_count, -(-len(rows) // tile_count)))
    scores, indices = (
        jax.lax.collapse(y, 0, 2)[: len(rows)] for y in jax.lax.map(search_tile, tiles)
    )
    return Neighbours(indices, jnp.maximum(1 - scores, 0))  # type: ignore[arg-type]


def _search_approximately(x: HostMatrix, k: int, distance: Distance) -> Neighbours:
    from pynndescent import NNDescent  # An extra. A fingerprint would load a lazy import.

    _log.info("Finding neighbours approximately, since exact search would be slow.")
    x = scale(x, "unit") if distance == "cosine" else (x != 0).astype(np.float32)
    data = sp.csr_matrix(x) if sp.issparse(x) else np.require(x, requirements=["C", "W"])
    list_size = min(max(k + 1, 30), x.shape[0])  # Shorter lists have poor recall.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to correctly find")  # These are searched below.
        # Real features converge within ten rounds. Noise never does, and would use any number.
        # All pairs in a leaf are compared, so the default leaves of 150 are slow.
        sizes = {"n_neighbors": list_size, "n_trees": 8, "n_iters": 10, "leaf_size": 60}
        indices, distances = NNDescent(data, distance, random_state=0, **sizes).neighbor_graph
    is_invalid = (indices < 0) | (indices == np.arange(len(indices))[:, None])
    order = np.argsort(is_invalid, axis=1, stable=True)[:, :k]
    indices, distances = (np.take_along_axis(a, order, 1) for a in (indices, distances))
    if (incomplete := np.flatnonzero((~is_invalid).sum(1) < k)).size:
        indices[incomplete], distances[incomplete] = _search_exactly(x, incomplete, k, distance)
    return Neighbours(indices, distances)
