"""Clusters of embeddings, whose number need not be given."""

import functools
from collections.abc import Mapping

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances, silhouette_score
from threadpoolctl import threadpool_limits
lazy from sklearn.preprocessing import normalize

from jaxgcl.ops.chunking import map_row_chunks
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.serialization.records import Record

_COUNTS = (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 25, 32)


class Clusters(Record):
    """The k-means centres of unit-length embeddings, for each node type. The largest is 0."""

    centres: dict[str, np.ndarray]

    @classmethod
    def fit(
        cls,
        embeddings: np.ndarray,
        rows: Mapping[str, slice],
        count: int | None = None,
        seed: int = 0,
    ) -> Clusters:
        """Cluster each type's rows. Without a `count`, take the one with the best silhouette."""
        if count is not None and count < 1:
            raise ValueError(f"The number of clusters is {count}, but must be 1 or more.")
        return cls(
            {name: _fit_centers(embeddings[span], count, seed) for name, span in rows.items()}
        )

    def apply(self, embeddings: np.ndarray, rows: Mapping[str, slice]) -> np.ndarray:
        """Return each row's cluster. No two types share a number."""
        result, first = np.zeros(len(embeddings), int), 0
        for name, centres in self.centres.items():
            if len(z := embeddings[rows[name]]):
                result[rows[name]] = first + map_row_chunks(
                    functools.partial(_assign_clusters, centres), z
                )
            first += len(centres)
        return result


def cluster(embeddings: ArrayLike, count: int | None = None, *, seed: int = 0) -> np.ndarray:
    """Assign each node to a k-means cluster of the unit-length embeddings.

    Without a `count`, it is the one from 2 to 32 that sets the clusters furthest apart.
    """
    z, rows = np.asarray(embeddings), {"": slice(None)}
    return Clusters.fit(z, rows, count, seed).apply(z, rows)


def _assign_clusters(centres: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.argmin(np.sum(centres**2, 1) - 2 * normalize(z) @ centres.T, 1)


def _fit_centers(embeddings: np.ndarray, count: int | None, seed: int) -> np.ndarray:
    z = normalize(subsample_rows(embeddings))
    sample = z[np.random.default_rng(seed).permutation(len(z))[: max(1000, 10 * (count or 0))]]
    if (distinct := len({row.tobytes() for row in sample.round(4)})) < 3 or count == 1:
        count = min(count or distinct, distinct)
    with threadpool_limits(1):  # These products are too small to share among threads.
        count = min(count or _select_cluster_count(sample, distinct, seed), distinct)
        kmeans = KMeans(count, n_init=3, random_state=seed).fit(z[:: max(len(z) // 20_000, 1)])
    return kmeans.cluster_centers_[
        np.argsort(-np.bincount(kmeans.labels_, minlength=count), stable=True)
    ]


def _select_cluster_count(z: np.ndarray, distinct: int, seed: int) -> int:
    z = z - z.mean(0)
    z = z @ scipy.linalg.eigh(z.T @ z, driver="evd")[1][:, -32:]
    distances = pairwise_distances(z)

    def compute_silhouette(count: int) -> float:
        labels = KMeans(count, n_init=2, random_state=seed).fit_predict(z)
        return silhouette_score(distances, labels, metric="precomputed")

    return max(
        (k for k in _COUNTS if k <= max(min(distinct, len(z) / 5), 2)), key=compute_silhouette
    )
