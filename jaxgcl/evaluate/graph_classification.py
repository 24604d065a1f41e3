"""Scoring embeddings of whole graphs, and the baselines for them that need no training."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import sklearn
from numpy.typing import ArrayLike
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC

from jaxgcl.evaluate.splits import encode_labels
from jaxgcl.graph.batching import count_graphs
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.graph.validation import MatrixLike

_STRENGTHS = (0.1, 1, 10, 100, 1000)
_MIN_HELD_OUT = 800  # With fewer graphs, chance decides the strength.


class Folds(NamedTuple):
    """An SVM's accuracies in percent, one for each fold."""

    accuracy: np.ndarray
    validation: np.ndarray  # The best accuracy on the graphs that chose the strength.

    def summary(self) -> dict[str, float]:
        """Return the means over folds."""
        return {name: float(values.mean()) for name, values in self._asdict().items()}


def svm_probe(
    embeddings: MatrixLike, labels: ArrayLike, *, folds: int = 10, seed: int = 0
) -> Folds:
    """Cross-validate an SVM, as is usual for whole graphs.

    Dense rows are standardised and get an RBF kernel. Sparse ones, such as counts, are scaled to
    unit length and get a linear one. For each fold, the strength is raised tenfold from 0.1 until
    accuracy on held-out pairs of the other folds falls, and the SVM is then fitted on all folds
    but its own. There are up to four pairs: as many as it takes to hold out 800 graphs.
    """
    y, _ = encode_labels(labels)
    if len(y) != np.shape(embeddings)[0]:
        raise ValueError(f"There are {len(y)} labels for {np.shape(embeddings)[0]} embeddings.")
    if folds < 2:
        raise ValueError(f"`folds` is {folds}, but must be 2 or more.")
    if sp.issparse(embeddings):
        kernel = linear_kernel(normalize(sp.csr_array(embeddings, dtype=float)[y >= 0]))
    else:
        kernel = rbf_kernel(StandardScaler().fit_transform(np.asarray(embeddings, float)[y >= 0]))
    y = y[y >= 0]
    parts = [
        indices
        for _, indices in StratifiedKFold(folds, shuffle=True, random_state=seed).split(y, y)
    ]
    rounds = max(min(math.ceil(_MIN_HELD_OUT * folds / (2 * len(y))), (folds - 1) // 2, 4), 1)

    def build_scorer(test: np.ndarray, *unused: np.ndarray) -> Any:
        train = np.setdiff1d(np.arange(len(y)), np.concatenate([test, *unused]))
        inner, outer = kernel[np.ix_(train, train)], kernel[np.ix_(test, train)]
        return lambda c: (
            100 * SVC(C=c, kernel="precomputed").fit(inner, y[train]).score(outer, y[test])
        )

    def score_fold(i: int) -> tuple[float, float]:
        others, scores = parts[i + 1 :] + parts[:i], list[float]()
        pairs = [np.concatenate(others[2 * k : 2 * k + 2]) for k in range(rounds)]
        inner = [
            build_scorer(held_out if folds > 3 else held_out[::3], parts[i]) for held_out in pairs
        ]
        for strength in _STRENGTHS:
            scores.append(float(np.mean([score(strength) for score in inner])))
            if scores[-1] < max(scores):
                break
        return build_scorer(parts[i])(_STRENGTHS[np.argmax(scores)]), max(scores)

    with sklearn.config_context(assume_finite=True):
        return Folds(*np.array([score_fold(i) for i in range(folds)]).T)


def weisfeiler_lehman(graphs: GraphLike, rounds: int = 5) -> sp.csr_array:
    """Count each graph's node colours over some rounds of refinement (Shervashidze et al. 2011).

    A node's first colour is its row of features. Its next is its own with those of its neighbours.
    Columns belong to this union, so count all graphs that are to be compared in one call.
    """
    host, rng = to_host_graph(graphs), np.random.default_rng(0)

    def draw_hashes(size: int) -> np.ndarray:
        """Sums of random 64-bit numbers tell multisets apart."""
        return rng.integers(2**64, size=size, dtype=np.uint64)

    x = sp.csr_array(host.host_features(), copy=True)
    values, value_indices = np.unique(x.data, return_inverse=True)
    x.data = draw_hashes(len(values))[value_indices] | 1
    signature, blocks = x @ draw_hashes(x.shape[1]), []
    neighbours = (host.cleaned.adjacency.T > 0).astype(np.uint64)
    for _ in range(rounds + 1):
        palette, colours = np.unique(signature, return_inverse=True)
        blocks.append(
            _build_pooling_matrix(host) @ sp.eye_array(len(palette), format="csr")[colours]
        )
        signature = (
            draw_hashes(len(palette))[colours] + neighbours @ draw_hashes(len(palette))[colours]
        )
    return sp.hstack(blocks, "csr")


def graph_baselines(graphs: GraphLike) -> Iterator[tuple[str, Any]]:
    """Yield, by name, the embeddings of a union's graphs that need no training."""
    host = to_host_graph(graphs)
    sizes = np.c_[np.ones(host.num_nodes), host.cleaned.adjacency.sum(0)]
    summed = _build_pooling_matrix(host) @ sp.hstack(
        [sp.csr_array(host.host_features()), sp.csr_array(sizes)]
    )
    yield "summed features", summed.toarray()
    yield "Weisfeiler-Lehman", weisfeiler_lehman(host)


def _build_pooling_matrix(host: HostGraph) -> sp.csr_array:
    return sp.eye_array(count_graphs(host), format="csc")[:, host.membership].tocsr()
