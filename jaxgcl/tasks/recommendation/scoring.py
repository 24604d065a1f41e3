"""The delivered score: a weighted sum of the inner product, the filter's signals and biases."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from jaxgcl.evaluate.ranking import PairScorer
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.methods.link_level.links import Links
from jaxgcl.tasks.recommendation.graph_filter import GraphFilter

type ScoreWeights = Mapping[str, float]  # By the name of a term.


class Term(NamedTuple):
    """A term's default weight, the prior deviation around that, and its bounds."""

    default: float
    deviation: float
    lower: float = 0
    upper: float = np.inf


# On the scale of logits. The second hop removes what the first counts twice, as an inverse would.
TERMS = {
    "embeddings": Term(30, 10, lower=1),
    "popularity": Term(0, 0.7, lower=-np.inf),
    "novelty": Term(0, 3, lower=-np.inf),
    "trend": Term(0, 1),
    "similar targets": Term(5, 4),
    "close targets": Term(10, 6),
    "second hop": Term(-4, 4, lower=-np.inf, upper=0),
    "similar sources": Term(8, 4),
    "close sources": Term(4, 4),
    "common neighbors": Term(4, 4),
    "latest targets": Term(2, 4),
    "recent targets": Term(2, 4),
    "recent sources": Term(2, 4),
    "sequence": Term(2, 4),
    "dislikes": Term(-2, 4, lower=-np.inf, upper=0),
}


def get_default_weights(method: LinkMethod, graph_filter: GraphFilter) -> dict[str, float]:
    """Return the terms of a graph with their weights, or none if `method` takes no filter.

    A bias that the caller has set in `method` stays as it is, and so gets no term.
    """
    if not isinstance(method, Links):
        return {}
    fixed = [x for x in ("popularity", "novelty") if getattr(method, x) != getattr(Links, x)]
    names = "embeddings", *graph_filter.biases, *graph_filter.list_signals()
    return {name: float(TERMS[name].default) for name in names if name not in fixed}


class ScoreTerms:
    """The terms of one graph that need no training. It caches the signals of `cached_sources`."""

    def __init__(self, graph_filter: GraphFilter, cached_sources: np.ndarray | None = None) -> None:
        self.graph_filter = graph_filter
        self.biases = graph_filter.biases
        self._cached_sources = cached_sources
        self._signals: dict[str, sp.csr_array] = {}

    def get_signals(self, sources: np.ndarray, names: list[str]) -> dict[str, sp.csr_array]:
        """Return the signals of `sources`, which must be among any `cached_sources`."""
        if self._cached_sources is None:
            return self.graph_filter.compute_signals(sources, names)
        if missing := [name for name in names if name not in self._signals]:
            self._signals |= self.graph_filter.compute_signals(self._cached_sources, missing)
        rows = np.searchsorted(self._cached_sources, sources)
        return {name: self._signals[name][rows] for name in names}

    def build_scorer(self, embeddings: np.ndarray, weights: ScoreWeights) -> PairScorer:
        """Return the weighted sum of the terms, scaled so that the inner product has weight 1."""
        scale = weights.get("embeddings") or 1.0
        bias = np.zeros(len(embeddings), np.float32)
        signal_weights = {}
        for name, weight in weights.items():
            if name in self.biases:
                bias += weight / scale * self.biases[name]
            elif weight and name != "embeddings":
                signal_weights[name] = float(weight / scale)
        z = embeddings if weights.get("embeddings") else np.zeros((len(embeddings), 1), "f")
        residual = functools.partial(self._sum_signals, signal_weights)
        return PairScorer.from_embeddings(z)._replace(bias=bias, residual=residual)

    def _sum_signals(self, weights: dict[str, float], sources: np.ndarray) -> sp.csr_array:
        # Signals leave out the known pairs. A positive one gets the most that they can add.
        maximum = np.float32(sum(max(weight, 0) for weight in weights.values()))
        total = (self.graph_filter.adjacency[sources] > 0) * maximum
        for name, signal in self.get_signals(sources, list(weights)).items():
            total += weights[name] * signal
        return total
