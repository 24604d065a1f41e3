"""Node embeddings that need no training."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Array
lazy from sklearn.preprocessing import normalize

from jaxgcl.devices import jit_full_precision
from jaxgcl.graph.host_graph import GraphLike, to_host_graph
from jaxgcl.graph.propagation import propagate_host_rows
from jaxgcl.ops.chunking import map_row_chunks, map_rows
from jaxgcl.ops.linalg import compute_randomized_svd, draw_test_matrix, normalize_rows
from jaxgcl.ops.sparse_matmul import Features
from jaxgcl.preprocess import features
from jaxgcl.preprocess.relations import get_undirected_adjacency
from jaxgcl.preprocess.scaling import Scaling, upload_sample


def baselines(graph: GraphLike, scaling: Scaling = "none") -> Iterator[tuple[str, np.ndarray]]:
    """Yield the embeddings that need no training, by name, one at a time.

    `"features"` is the 256 leading components of the unit-length feature rows, `"two hops"` is S²
    of that over the undirected graph, and `"both"` is the two side by side. Where columns have
    different units, set `scaling` to `"robust"`, or the largest of them decides everything.
    """
    host = to_host_graph(graph)
    x = features.Features.fit(host, scaling).apply(host)
    sample = upload_sample(x)
    rank = min(256, *sample.shape)
    decompose = jit_full_precision(_decompose_rows, ("rank",))
    scores, directions = decompose(sample, draw_test_matrix(sample.shape, rank), rank)
    z = np.array(scores) if len(scores) == x.shape[0] else map_rows(_project_rows, directions, x)
    yield "features", z
    two_hops = map_row_chunks(np.asarray, propagate_host_rows(get_undirected_adjacency(host), z, 2))
    yield "two hops", two_hops
    yield "both", map_row_chunks(lambda *xs: np.hstack(list(map(normalize, xs))), z, two_hops)


def _normalize_features(x: Features) -> Features:
    return normalize_rows(x) if x.shape[1] > 1 else x


def _decompose_rows(x: Features, test_matrix: Array, rank: int) -> tuple[Array, Array]:
    return compute_randomized_svd(_normalize_features(x), test_matrix, rank, 3)


def _project_rows(directions: Array, x: Features) -> Array:
    return _normalize_features(x) @ directions
