"""Scores of predictions that were made without the node's own label, with their uncertainty."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import scipy.stats

_RESAMPLES = 200
BASELINES = "features", "two hops", "both", "history", "majority"  # They need no embedding.
ABLATIONS = "untrained predictor", "without embeddings"  # The delivered predictor, less one part.


class CrossValidationResult(NamedTuple):
    """How well a predictor does on labelled nodes that it has not seen. Scores are in percent.

    Attributes:
        scores: Of the delivered predictor, the most telling measure first.
        intervals: Each score's 95% interval, from resampling the nodes.
        spreads: Each score's standard error.
        others: The same scores for the majority answer and for each simpler model.
        lead: The best of `BASELINES`, and the interval of the first score's lead over it.
        rare: The class that `pr_auc` and `precision_at_top` are about.
        truth: Each node's class number, number or tags.
        outputs: Its probabilities, or its predicted number.
        shares: How much each base model moves the predictions.
        split: How the rows were split into training and validation.
        gain: The same predictor without training or without embeddings, if it was scored, and the
            interval of the first score's lead over it.
    """

    scores: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    spreads: dict[str, float]
    others: dict[str, dict[str, float]]
    lead: tuple[str, float, float]
    rare: int | None
    truth: np.ndarray
    outputs: np.ndarray
    shares: dict[str, float]
    split: str
    gain: tuple[str, float, float] | None

    @classmethod
    def from_outputs(
        cls,
        truth: np.ndarray,
        outputs: np.ndarray,
        others: Mapping[str, np.ndarray],
        shares: dict[str, float],
        split: str,
        groups: np.ndarray,
    ) -> CrossValidationResult:
        """Score outputs beside those of other models, resampling whole `groups` of rows."""
        distinct, codes = np.unique(groups, return_inverse=True)
        n, rng = len(distinct), np.random.default_rng(0)
        count = int(np.clip(2e7 // truth.size, 40, _RESAMPLES))
        draws = (np.bincount(rng.integers(n, size=n), minlength=n)[codes] for _ in range(count))
        weights = np.stack([np.ones(len(truth)), *draws], dtype=np.float32)
        results = compute_metrics(truth, outputs, weights)
        other_scores = {
            name: {m: float(x[0]) for m, x in compute_metrics(truth, other, weights[:1]).items()}
            for name, other in others.items()
        }
        first = next(iter(results))

        def compute_lead(name: str) -> tuple[str, float, float]:
            differences = results[first] - compute_metrics(truth, others[name], weights)[first]
            return name, *_compute_interval(differences)

        return cls(
            {name: float(x[0]) for name, x in results.items()},
            {name: _compute_interval(x) for name, x in results.items()},
            {name: float(np.nanstd(x)) for name, x in results.items()},
            other_scores,
            compute_lead(
                max(others.keys() & set(BASELINES), key=lambda k: (other_scores[k][first], k))
            ),
            find_rare_class(truth, outputs.shape[1]) if truth.dtype.kind == "i" else None,
            truth,
            outputs,
            shares,
            split,
            next((compute_lead(name) for name in ABLATIONS if name in others), None),
        )


def compute_metrics(
    truth: np.ndarray, outputs: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute each measure for each row of `weights`, which says how often each node counts.

    `truth` holds class numbers, real numbers, or a row of flags for each node. `mae` is in the
    label's own unit.
    """
    total = weights.sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        if truth.dtype.kind == "f":
            error, x = outputs - truth, truth - truth.mean()
            ranks = (scipy.stats.rankdata(v) - (len(v) + 1) / 2 for v in (truth, outputs))
            return {
                "r2": 100 * (1 - weights @ error**2 / _compute_covariance(x, x, weights) / total),
                "rank_correlation": 100
                * np.nan_to_num(_compute_correlation(*ranks, weights=weights)),
                "mae": weights @ np.abs(error) / total,
            }
        if truth.ndim == 2:
            real, chosen = sp.csr_array(truth), sp.csr_array(outputs > 0.5)
        else:
            real, chosen = (
                _encode_one_hot(codes, outputs.shape[1]) for codes in (truth, outputs.argmax(1))
            )
        hits = weights @ real.multiply(chosen)
        both = weights @ real + weights @ chosen
        results = {"macro_f1": 100 * np.nanmean(2 * hits / both, 1)}
        if truth.ndim == 2:
            exact = weights @ (truth == (outputs > 0.5)).all(1) / total
            return {"micro_f1": 200 * hits.sum(1) / both.sum(1), **results, "accuracy": 100 * exact}
        results = {"accuracy": 100 * hits.sum(1) / total} | results
        if (rare := find_rare_class(truth, outputs.shape[1])) is None:
            return results
        ranked = compute_ranking_metrics(truth == rare, outputs[:, rare], weights)
        return ranked | results if np.mean(truth == rare) < 0.2 else results | ranked


def find_rare_class(truth: np.ndarray, classes: int) -> int | None:
    """Return the rarer of two classes, or of a few classes one that has far fewer than the mean."""
    counts = np.bincount(truth, minlength=classes)
    if len(counts) == 2:
        return int(counts[1] <= counts[0])
    rarest = int(np.where(counts >= 5, counts, np.inf).argmin())
    return rarest if len(counts) <= 10 and 5 <= counts[rarest] < 0.15 * counts.mean() else None


def compute_ranking_metrics(
    real: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Score a ranking: average precision, precision among as many as are real, and ROC-AUC."""
    values, levels = np.unique(-scores, return_inverse=True)  # Equal scores share a level.
    by_level = _encode_one_hot(levels, len(values))
    hits, sizes = (weights * real) @ by_level, weights @ by_level
    cumulative_hits, cumulative_sizes = hits.cumsum(1, float), sizes.cumsum(1, float)
    count, misses = cumulative_hits[:, -1], sizes - hits
    top_fractions = np.clip(
        (count[:, None] - cumulative_sizes + sizes) / np.maximum(sizes, 1), 0, 1
    )
    return {
        "pr_auc": 100 * np.sum(hits * cumulative_hits / np.maximum(cumulative_sizes, 1), 1) / count,
        "precision_at_top": 100 * np.sum(hits * top_fractions, 1) / count,
        "roc_auc": 100 * np.sum(misses * (cumulative_hits - hits / 2), 1) / count / misses.sum(1),
    }


def _encode_one_hot(codes: np.ndarray, count: int) -> sp.csr_array:
    entries = np.ones(len(codes), np.float32), codes, np.arange(len(codes) + 1)
    return sp.csr_array(entries, (len(codes), count))


def _compute_covariance(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    fractions = weights / weights.sum(1, keepdims=True)
    return fractions @ (a * b) - (fractions @ a) * (fractions @ b)


def _compute_correlation(*pair: np.ndarray, weights: np.ndarray) -> np.ndarray:
    a, b = pair
    return _compute_covariance(a, b, weights) / np.sqrt(
        _compute_covariance(a, a, weights) * _compute_covariance(b, b, weights)
    )


def _compute_interval(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, [0.025, 0.975]) if len(finite) else (np.nan, np.nan)
    return float(low), float(high)
