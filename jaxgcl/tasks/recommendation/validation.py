"""Fitting the mix of an embedding's parts, and the weights of the score, on held-out pairs."""

import jax
import numpy as np
import scipy.sparse as sp
from scipy.optimize import minimize

from jaxgcl.devices import jit_full_precision
from jaxgcl.evaluate.link_metrics import sample_sources
from jaxgcl.evaluate.ranking import PairScorer
from jaxgcl.methods.link_level.inputs import LinkInputs
from jaxgcl.methods.link_level.links import Links, Parts
from jaxgcl.ops.pruned_product import prune_rows
from jaxgcl.tasks.recommendation.graph_filter import GraphFilter
from jaxgcl.tasks.recommendation.scoring import TERMS, ScoreTerms, ScoreWeights, get_default_weights
from jaxgcl.tasks.recommendation.splitting import Holdout
from jaxgcl.tasks.recommendation.trainer import TuningState

_MAX_SOURCES, _MAX_PAIRS = 3000, 15_000
_HARD_COUNT, _RANDOM_COUNT = 60, 100  # A source's best negatives by one score, and random ones.
_MIX = {"content": 0.2, "popularity": 0.02, "novelty": 0.1}  # With the first stride of the search.
# What one deviation of a pair's gain counts for, against a stride from the default.
_SCORE_WEIGHT = 2
_PRIOR_WEIGHT, _MAX_EVALUATIONS = 0.15, 25  # Of the search for the score's weights.
_FADE_RANK = 30


class ValidationRanker:
    """Ranks held-out pairs among their sources' candidates, for any weights of a score's terms.

    A pair's rank is counted exactly among its source's best candidates, and estimated among the
    rest from a sample. So weights are tried without scoring every pair again.

    Args:
        graph_filter: Of the history of `holdout`.
        holdout: The pairs.
        method: Those of its settings that differ from their defaults are not fitted.
    """

    def __init__(self, graph_filter: GraphFilter, holdout: Holdout, method: Links) -> None:
        history, truth = holdout.history, holdout.truth
        self.is_unipartite = history.is_unipartite
        self._known, self._excluded = history.known, sp.csr_array(history.known > 0) + truth
        self._sources = sample_sources(truth, _MAX_SOURCES)
        rows, positives = truth[self._sources].nonzero()
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:_MAX_PAIRS])
        self._rows, self._positives = rows[sample], positives[sample]
        self._fractions = 1 / np.bincount(rows)[self._rows]
        # A node with no edge at all can never be an answer, so it says nothing about cold nodes.
        has_edge = self._excluded.sum(0) + self._excluded.sum(1) > 0
        self._targets = np.flatnonzero(history.targets & has_edge)
        self._fixed = [name for name in _MIX if getattr(method, name) != getattr(Links, name)]
        self._default_weights = get_default_weights(method, graph_filter)
        self._terms = ScoreTerms(graph_filter, self._sources)

    def evaluate_run(self, run: TuningState, data: LinkInputs) -> TuningState:
        """Return the run with the best mix of its parts, the best weights, and their gains."""
        parts = jit_full_precision(Links.parts)(run.method, run.progress.state, data)
        parts = Parts(*(x[: self._excluded.shape[0]] for x in jax.device_get(parts)))
        best = self._find_best(PairScorer.from_embeddings(run.method.mixed(parts)))
        method, embedding_gains = self._fit_mix(run.method, parts, best)
        weights, gains = self._fit_score(np.asarray(method.mixed(parts)), best)
        return TuningState(method, run.progress, run.losses, weights, embedding_gains, gains)

    def _fit_score(self, z: np.ndarray, best: np.ndarray) -> tuple[ScoreWeights, np.ndarray]:
        """Choose the weights of the score, given each source's `best` targets by inner product.

        Candidates that one score chose would bias the weights. So they are the best by the inner
        product, by the filter, and then by the fitted sum of the two.
        """
        weights: ScoreWeights = self._default_weights
        names = [name for name in self._terms.graph_filter.list_signals() if weights[name] > 0]
        first, *others = self._terms.get_signals(self._sources, names).values()
        entries = prune_rows(sum(others, first), _HARD_COUNT).tocoo()
        by_filter, rows = np.full((len(best), _HARD_COUNT), -1), entries.row
        by_filter[rows, np.arange(len(rows)) - np.searchsorted(rows, rows)] = entries.col
        weights = self._fit_weights(z, weights, np.c_[best, by_filter])[0]
        by_score = self._find_best(self._terms.build_scorer(z, weights))
        return self._fit_weights(z, weights, np.c_[best, by_filter, by_score])

    def _fit_mix(self, method: Links, parts: Parts, best: np.ndarray) -> tuple[Links, np.ndarray]:
        """Choose the settings with which the inner product alone ranks best."""

        def compute_terms(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
            products = [_multiply_rows(np.asarray(block), sources, targets) for block in parts[:2]]
            return np.stack([*products, parts.log_degrees[targets], parts.isolated[targets]])

        negatives, counts = self._add_random_negatives(self._select_negatives(best))
        is_covered = self._mark_covered(best)
        negative_terms = compute_terms(self._sources, negatives)
        positive_terms = compute_terms(self._sources[self._rows], self._positives[:, None])
        free = [name for name in _MIX if name not in self._fixed]
        free = [name for name in free if name != "content" or parts.smoothed.size]
        strides = np.array([_MIX[name] for name in free])
        defaults = np.array([getattr(Links, name) for name in free])

        def build_method(point: np.ndarray) -> Links:
            values = np.clip(defaults + point * strides, [-(name != "content") for name in free], 1)
            return method.replace(**dict(zip(free, values.round(4).tolist(), strict=True)))

        def compute_gains(point: np.ndarray) -> np.ndarray:
            m = build_method(point)
            content = m.content if parts.smoothed.size else 0
            weights = np.array([1 - content, content, m.popularity, m.novelty], np.float32)
            margins = _compute_margins(weights, negative_terms, positive_terms, self._rows)
            ranks = np.einsum("er,er->e", margins >= 0, counts)
            # Within one type, pairs are also scored wherever they rank, so every rank counts.
            if self.is_unipartite:
                return -np.sqrt(ranks)
            # Another mix would lift other negatives too, so a pair cannot enter the short list.
            return _discount_ranks(ranks, self._fractions)[0] * is_covered

        point = (np.array([getattr(method, name) for name in free]) - defaults) / strides
        if free:
            # The first term keeps a setting near its default until enough edges speak against that.
            scale = _SCORE_WEIGHT / (compute_gains(point).std() + 1e-12)
            simplex = point + np.eye(len(free) + 1, len(free), -1)
            point = minimize(
                lambda point: point @ point / 2 - scale * compute_gains(point).sum(),
                point,
                method="Nelder-Mead",
                options={"initial_simplex": simplex, "maxfev": 12 * len(free)},
            ).x
        return build_method(point), compute_gains(point)

    def _fit_weights(
        self, z: np.ndarray, weights: ScoreWeights, candidates: np.ndarray
    ) -> tuple[dict[str, float], np.ndarray]:
        """Maximize a smooth NDCG, in which a sigmoid of the margin replaces each comparison.

        A held-out pair that is not among its source's `candidates` has no gain.
        """
        names, biases = list(weights), self._terms.biases
        signals = self._terms.get_signals(self._sources, [x for x in names[1:] if x not in biases])

        def compute_terms(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
            terms = {"embeddings": _multiply_rows(z, self._sources[rows], targets)}
            terms |= {name: bias[targets] for name, bias in biases.items()}
            indices = np.repeat(rows, targets.shape[1]), targets.ravel()
            terms |= {name: x[indices].reshape(targets.shape) for name, x in signals.items()}
            return np.stack([terms[name] for name in names])

        is_covered = self._mark_covered(candidates)
        rows, fractions = self._rows[is_covered], self._fractions[is_covered]
        negatives = self._select_negatives(candidates)
        counts, negatives = (negatives >= 0)[rows].astype("f"), negatives.clip(0)
        negative_terms = compute_terms(np.arange(len(self._sources)), negatives)
        positive_terms = compute_terms(rows, self._positives[is_covered, None])
        defaults, deviations, lower, upper = np.array([TERMS[name] for name in names]).T
        sum_by_source = sp.eye_array(len(self._sources), dtype="f", format="csr")[rows].T

        def compute_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            values = (defaults + deviations * point).astype(np.float32)
            tanh = np.tanh(_compute_margins(values / 2, negative_terms, positive_terms, rows))
            gains, derivatives = _discount_ranks(
                np.einsum("er,er->e", 1 + tanh, counts) / 2, fractions
            )
            by_margin = (1 - tanh * tanh) * counts * (derivatives / 4).astype("f")[:, None]
            gradient = np.tensordot(negative_terms, sum_by_source @ by_margin, 2)
            gradient -= positive_terms[..., 0] @ by_margin.sum(1)
            loss = _PRIOR_WEIGHT * point @ point - gains.sum()
            return loss, 2 * _PRIOR_WEIGHT * point - deviations * gradient

        start, *bounds = (
            (x - defaults) / deviations for x in (list(weights.values()), lower, upper)
        )
        options = {"maxfun": _MAX_EVALUATIONS, "ftol": 1e-5}
        point = minimize(
            compute_loss, start, jac=True, bounds=np.transpose(bounds), options=options
        ).x
        values = (defaults + deviations * point).round(3)
        margins = _compute_margins(values.astype("f"), negative_terms, positive_terms, rows)
        gains = np.zeros(len(is_covered))
        gains[is_covered] = _discount_ranks(np.einsum("er,er->e", margins >= 0, counts), fractions)[
            0
        ]
        return dict(zip(names, values.tolist(), strict=True)), gains

    def _find_best(self, scorer: PairScorer) -> np.ndarray:
        return scorer.rank_targets(self._sources, self._targets, self._known, _HARD_COUNT).targets

    def _mark_covered(self, candidates: np.ndarray) -> np.ndarray:
        return (candidates[self._rows] == self._positives[:, None]).any(1)

    def _select_negatives(self, candidates: np.ndarray) -> np.ndarray:
        """Return each source's distinct candidates that are not held out, padded with -1."""
        candidates = np.sort(candidates)
        is_held_out = self._excluded[self._sources[:, None], candidates.clip(0)].toarray()
        is_negative = (np.diff(candidates, prepend=-1) > 0) & ~is_held_out
        width = max(is_negative.sum(1).max(), 1)
        return np.sort(np.where(is_negative, candidates, -1))[:, -width:]

    def _add_random_negatives(self, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each source's negatives and, for each held-out pair, how many each stands for."""
        others = np.random.default_rng(0).choice(self._targets, (len(best), _RANDOM_COUNT))
        sources = self._sources[:, None]
        is_excluded = self._excluded[sources, others].toarray() | (others == sources)
        is_excluded |= (others[:, :, None] == best[:, None]).any(2)
        counts = [best >= 0, ~is_excluded * len(self._targets) / _RANDOM_COUNT]
        return np.hstack([best.clip(0), others]), np.hstack(counts, dtype=np.float32)[self._rows]


def _compute_margins(
    weights: np.ndarray, negative_terms: np.ndarray, positive_terms: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return how far the negatives of the sources `rows` are ahead of each one's positive."""
    return np.tensordot(weights, negative_terms, 1)[rows] - np.tensordot(weights, positive_terms, 1)


def _discount_ranks(ranks: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return NDCG's discount of ranks from 0, faded past a short list, and its derivative.

    `fractions` is each pair's share of its source's held-out pairs.
    """
    fade = 1 + (ranks / _FADE_RANK) ** 2
    gains = np.sqrt(fractions) / np.log2(2 + ranks) / fade
    rates = 1 / ((2 + ranks) * np.log(2 + ranks)) + 2 * ranks / _FADE_RANK**2 / fade
    return gains, -gains * rates


def _multiply_rows(z: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the inner products of each source with its row of `targets`."""
    scorer = PairScorer.from_embeddings(z)
    scores = scorer.score_pairs(np.repeat(sources, targets.shape[1]), targets.ravel())
    return scores.reshape(targets.shape)
