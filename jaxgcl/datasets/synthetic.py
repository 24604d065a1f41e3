"""Generated graphs with planted classes."""

import numpy as np
import scipy.sparse as sp

from jaxgcl.datasets.dataset import Dataset
from jaxgcl.evaluate.splits import random_splits
from jaxgcl.graph.graph import Graph


def planted(
    nodes: int = 3000,
    *,
    classes: int = 6,
    columns: int = 128,
    degree: float = 10,
    homophily: float = 0.7,
    skew: float = 0.5,
    noise: float = 6,
    density: float = 1,
    seed: int = 0,
) -> Dataset:
    """Generate a graph whose edges and features both follow hidden classes, in linear time.

    Args:
        nodes: The number of nodes.
        classes: The number of classes, all of one size.
        columns: The number of feature columns. With 0, the graph has no features.
        degree: The mean degree, before repeated edges are merged.
        homophily: The share of edges within a class.
        skew: From 0, for even degrees, to below 1, for a few huge hubs. The node of rank r gets
            edges in proportion to `r^-skew`.
        noise: The deviation of the Gaussian noise on class means of deviation 1.
        density: The share of feature entries kept. Below 1, the features are sparse.
        seed: Fixes the graph and its five 10/10/80 splits.
    """
    rules = {
        "`classes` must be from 2 to `nodes`": 2 <= classes <= nodes,
        "`homophily` must be from 0 to 1": 0 <= homophily <= 1,
        "`skew` must be from 0 to below 1": 0 <= skew < 1,
        "`density` must be above 0 and at most 1": 0 < density <= 1,
        "`columns`, `degree` and `noise` must not be negative": min(columns, degree, noise) >= 0,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"{broken[0]}.")
    rng, count = np.random.default_rng(seed), int(nodes * degree / 2)
    place = rng.permutation(nodes)  # Position p has class `p % classes` and rank `p // classes`.
    labels = np.empty(nodes, int)
    labels[place] = np.arange(nodes) % classes

    def draw(group: np.ndarray) -> np.ndarray:
        size = (nodes - group - 1) // classes + 1
        return place[(size * rng.random(count) ** (1 / (1 - skew))).astype(int) * classes + group]

    first = rng.integers(classes, size=count)
    shift = rng.integers(1, classes, size=count) * (rng.random(count) >= homophily)
    senders, receivers = draw(first), draw((first + shift) % classes)
    means = rng.standard_normal((classes, columns), np.float32)
    if density == 1:
        x = rng.standard_normal((nodes, columns), np.float32)
        x *= noise
        x += means[labels]
    else:
        kept = sp.random_array((nodes, columns), density=density, rng=rng)
        values = means[labels[kept.row], kept.col] + noise * rng.standard_normal(kept.nnz)
        x = sp.csr_array((values, kept.coords), kept.shape)
    graph = Graph.from_edges(senders, receivers, x)
    # With this seed, the first split would repeat `place`, and train on the hubs.
    return Dataset(graph, labels, random_splits(labels, 5, seed=seed + 1))
