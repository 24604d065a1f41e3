"""Embeddings as of earlier times, from a bounded number of snapshots of the graph."""

from collections.abc import Callable

import numpy as np
lazy from sklearn.preprocessing import normalize

from jaxgcl.ops import threads
from jaxgcl.tables import Tables

type Embedder = Callable[[Tables], np.ndarray]


def round_down_times(times: np.ndarray, origin: float, interval: float) -> np.ndarray:
    """Round down to `origin` plus a multiple of `interval` that has three significant bits."""
    fractions, exponents = np.frexp(np.floor((times - origin) / interval + 1e-9))
    return np.minimum(origin + interval * np.ldexp(np.floor(8 * fractions) / 8, exponents), times)


def embed_snapshots(
    tables: Tables, embed: Embedder, nodes: np.ndarray, times: np.ndarray, width: int
) -> np.ndarray:
    """For each row of `nodes`, return the direction of their summed embeddings before its time.

    The node -1, and one that has not appeared by then, count as zeros. If no edge precedes any of
    `times`, the result has `width` columns.
    """
    event_times = np.zeros(0)
    if tables.edges.times is not None and tables.node_times is not None:
        event_times = np.union1d(tables.edges.times, tables.node_times)
    # Times that have the same events before them share a snapshot.
    _, first_rows, snapshot_indices = np.unique(np.searchsorted(event_times, times), True, True)

    def embed_snapshot(index: int) -> np.ndarray | None:
        snapshot, rows = tables.select_before(times[first_rows[index]])
        if snapshot is not tables and not snapshot.num_edges:
            return None
        z, positions = np.asarray(embed(snapshot)), np.full(tables.num_nodes + 1, -1)
        positions[rows] = np.arange(len(rows))
        members = positions[nodes[snapshot_indices == index]].T
        return normalize(sum(normalize(z[i]) * (i >= 0)[:, None] for i in members))

    parts = threads.map_in_threads(embed_snapshot, range(len(first_rows)), tables.num_nodes // 4)
    width = max((part.shape[1] for part in parts if part is not None), default=width)
    result = np.zeros((len(nodes), width), np.float32)
    for index, part in enumerate(parts):
        result[snapshot_indices == index] = 0 if part is None else part
    return result
