"""Scoring a fitted recommender beside the baselines, and falling back to one that beats it."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from jaxgcl.evaluate import link_metrics
from jaxgcl.evaluate.ranking import PairScorer
from jaxgcl.preprocess.interaction_graph import InteractionGraph
from jaxgcl.tasks.recommendation.graph_filter import GraphFilter
from jaxgcl.tasks.recommendation.scoring import ScoreTerms, ScoreWeights
from jaxgcl.tasks.recommendation.splitting import PairSplit, Strategy

# The sources to rank for. A baseline's cost is about their number times the number of edges.
_MIN_SOURCES, _MAX_SOURCES, _MAX_COST = 1000, 2000, 10**9
_NEGATIVE_SOURCES = 1000  # From which unlinked pairs are drawn.
_FALLBACK_WEIGHTS = 4.0 ** np.arange(1, 7)
_METRIC = "ndcg@20"


class LinkEvaluation(NamedTuple):
    """Scores on edges that neither training nor the choice of settings saw.

    Attributes:
        scores: The metrics of `evaluate.link_scores` under "model", then each baseline's.
        held_out: The number of those edges.
        newest: Whether they were the newest ones, and not random ones.
        share: The fraction of the nodes that training and scoring saw.
        source_count: The number of sources that were ranked for.
        strategy: How the edges were chosen.
        fallback: The baseline that was mixed into the score because it was ahead on these edges.
        new_sources: With times, the same for the sources without an earlier edge, if there are any.
    """

    scores: dict[str, dict[str, float]]
    held_out: int
    newest: bool
    share: float = 1
    source_count: int = 0
    strategy: Strategy = "random"
    fallback: str | None = None
    new_sources: LinkEvaluation | None = None


def estimate_scores(
    embeddings: np.ndarray,
    weights: ScoreWeights | None,
    graph_filter: GraphFilter,
    split: PairSplit,
) -> tuple[LinkEvaluation, ScoreWeights | None]:
    """Score the test pairs. Return the weights to deliver too, with which no baseline is ahead.

    Without `weights`, the score is the inner product, and stays so.
    """
    history, truth, new_truth = split.test
    targets = np.flatnonzero(history.targets)
    count = np.clip(_MAX_COST // len(history.pairs), _MIN_SOURCES, _MAX_SOURCES)
    sources, new_sources = (link_metrics.sample_sources(x, count) for x in split.test[1:])
    positive = _list_pairs(truth, sources, history.is_unipartite)
    negative = _sample_negatives(history, truth + new_truth, len(positive))
    terms = ScoreTerms(
        graph_filter, np.unique(np.r_[sources, new_sources, positive[:, 0], negative[:, 0]])
    )
    baselines = link_metrics.build_baselines(graph_filter.adjacency, history.is_unipartite)

    def build_scorer(weights: ScoreWeights | None) -> PairScorer:
        if not weights:
            return PairScorer.from_embeddings(embeddings)
        return terms.build_scorer(embeddings, weights)

    def score_rankings(scorer: PairScorer) -> dict[str, float]:
        return link_metrics.score_rankings(scorer, truth, sources, targets, history.known)

    scores = {name: score_rankings(x) for name, x in baselines.items()}
    best, fallback = max(scores, key=lambda name: scores[name][_METRIC]), None
    model_scores = score_rankings(build_scorer(weights))
    if weights:
        mixtures = [{**weights, best: weights.get(best, 0) + w} for w in _FALLBACK_WEIGHTS.tolist()]
        for mixture in (*mixtures, {best: 1.0}):
            if model_scores[_METRIC] >= scores[best][_METRIC]:
                break
            weights, fallback, model_scores = mixture, best, score_rankings(build_scorer(mixture))
    scorers, scores = {"model": build_scorer(weights)} | baselines, {"model": model_scores} | scores
    for name, scorer in scorers.items():
        scores[name] |= link_metrics.score_classification(scorer, positive, negative)
    is_temporal, new = split.strategy != "random", None
    if len(new_sources):
        arguments = new_truth, new_sources, targets, history.known
        new_scores = {
            name: link_metrics.score_rankings(scorers[name], *arguments)
            for name in ("model", "popularity")  # The other baselines need a history.
        }
        counts = new_truth[new_sources].nnz, is_temporal, 1, len(new_sources)
        new = LinkEvaluation(new_scores, *counts, split.strategy)
    counts = len(positive), is_temporal, 1, len(sources)
    return LinkEvaluation(scores, *counts, split.strategy, fallback, new), weights


def _list_pairs(truth: sp.csr_array, sources: np.ndarray, is_unipartite: bool) -> np.ndarray:
    """List the entries in the rows `sources`, and of a pair's two directions only one."""
    rows, targets = truth[sources].nonzero()
    pairs = np.stack([sources[rows], targets], 1)
    is_repeated = is_unipartite & (pairs[:, 0] > targets) & np.isin(targets, sources)
    return pairs[~is_repeated]


def _sample_negatives(history: InteractionGraph, truth: sp.csr_array, count: int) -> np.ndarray:
    """Draw up to `count` distinct unlinked pairs, from few sources, since each costs signals."""
    rng = np.random.default_rng(0)
    sources = rng.permutation(np.flatnonzero(history.sources))[:_NEGATIVE_SOURCES]
    draws = [rng.choice(x, 4 * count) for x in (sources, np.flatnonzero(history.targets))]
    i, j = rng.permutation(np.unique(np.stack(draws, 1), axis=0)).T
    is_unlinked = (i != j) & (history.known[i, j] == 0) & (truth[i, j] == 0)
    return np.stack([i, j], 1)[is_unlinked][:count]
