"""Places on a plane for the nodes, in which small classes are not lost."""

import numpy as np
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits
lazy from sklearn.preprocessing import normalize

_LANDMARKS = 800


@config_context(transform_output="default")  # Whatever the user set, arrays are needed here.
def layout(embeddings: np.ndarray, groups: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose at most `most` rows, and place them by t-SNE. Returns the rows and their points.

    Every group's first rows are chosen before any other. The first few hundred rows are laid out,
    and the rest go between their nearest ones.
    """
    order = np.random.default_rng(0).permutation(len(embeddings))
    by_group = np.argsort(groups[order], stable=True)
    ranks = np.empty(len(order), int)
    grouped = groups[order][by_group]
    ranks[by_group] = np.arange(len(order)) - np.searchsorted(grouped, grouped)
    quotas = np.array([_LANDMARKS, most]) // (3 * len(np.unique(groups)))
    rows = order[np.argsort(np.searchsorted(np.sort(quotas), ranks, "right"), stable=True)][:most]
    z = normalize(np.asarray(embeddings)[rows])
    few = z[:_LANDMARKS]
    if len({row.tobytes() for row in few.round(4)}) <= 4 or z.shape[1] < 2:
        return rows, np.pad(z, ((0, 0), (0, 1)))[:, :2]
    z = PCA(min(48, *few.shape), svd_solver="randomized", random_state=0).fit(few).transform(z)
    few = z[:_LANDMARKS]
    with threadpool_limits(1):  # More threads gain little, and on a busy host they lose much.
        points = TSNE(
            perplexity=min(20, len(few) / 4), max_iter=350, angle=0.8, random_state=0
        ).fit_transform(few)
    parts = [points]
    for i in range(_LANDMARKS, len(z), 5000):
        block = z[i : i + 5000]
        distances = np.sum(few**2, 1) - 2 * block @ few.T
        near = np.argpartition(distances, range(4), 1)[:, :4]
        gaps = np.take_along_axis(distances, near, 1) + np.sum(block**2, 1, keepdims=True)
        # A neighbour that the map put far from the nearest one would pull a point into empty space.
        apart = np.sum((points[near] - points[near[:, :1]]) ** 2, 2) / (0.05 * points.var(0).sum())
        weights = np.exp(-apart) / (np.maximum(gaps, 0) + 1e-6) ** 2
        parts.append(np.einsum("nk,nkd->nd", weights / weights.sum(1, keepdims=True), points[near]))
    return rows, np.concatenate(parts)
