"""Stacking several models' outputs into one calibrated prediction."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.optimize

from jaxgcl.evaluate.metrics import CrossValidationResult
from jaxgcl.serialization.records import Record
from jaxgcl.tasks.prediction.targets import Target

_MAX_ENTRIES = 200_000  # Of the targets. A few dozen weights need no more.
_PENALTY = 1.0  # Towards equal weights, which are the safest guess from few labels.
_FLOOR = 0.1  # Under a logarithm, so that one model's near-zero chance vetoes no class.


class StackingEnsemble(Record):
    """A generalised linear model over the base models' outputs, with weights of 0 or more.

    Attributes:
        model_names: Their names.
        prior: Each target column's mean.
        weights: One for each model's output and, unless it is a number, for its logarithm.
        bias: One for each target column.
    """

    model_names: tuple[str, ...]
    prior: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(
        cls,
        target: Target,
        outputs: Mapping[str, np.ndarray],
        y: np.ndarray,
        start: StackingEnsemble | None = None,
    ) -> StackingEnsemble:
        """Maximise the likelihood of `y`, given outputs for rows that each model had not seen."""
        prior = ((y.sum(0) + 0.5) / (len(y) + 1)).astype(np.float32)
        rows = slice(cls.count_fitted_rows(y))
        terms = _compute_terms(target, [x[rows] for x in outputs.values()], prior)
        y = y[rows]
        flat, count = terms.reshape(len(terms), -1), len(terms)
        prior_weights = np.r_[np.full(count, 1 / len(outputs)), np.zeros(y.shape[1])]
        # Steps in these units change the loss about alike, which L-BFGS needs to be quick.
        variances = np.ones(y.shape[1]) if target.task == "number" else prior * (1 - prior)
        units = (len(y) * np.r_[(terms**2).mean(1) @ variances, variances] + _PENALTY) ** -0.5
        base = target.compute_base_logits(prior)

        def compute_objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
            theta = (steps * units).astype(np.float32)
            logits = (theta[:count] @ flat).reshape(y.shape) + theta[count:] + base
            error = (p := target.link(logits)) - y
            deviation = steps * units - prior_weights
            gradient = np.r_[flat @ error.ravel(), error.sum(0)] + _PENALTY * deviation
            return _compute_loss(
                target, p, y
            ) + _PENALTY * deviation @ deviation / 2, gradient * units

        first = prior_weights if start is None else np.r_[start.weights, start.bias]
        bounds = [(0, None)] * count + [(None, None)] * y.shape[1]
        options = {"maxiter": 60, "ftol": 1e-6}
        result = scipy.optimize.minimize(
            compute_objective, first / units, jac=True, bounds=bounds, options=options
        )
        theta = (result.x * units).astype(np.float32)
        return cls(tuple(outputs), prior, theta[:count], theta[count:])

    @staticmethod
    def count_fitted_rows(y: np.ndarray) -> int:
        """Return how many rows are fitted."""
        return max(_MAX_ENTRIES // y.shape[1], 2000)

    def uses_model(self, name: str) -> bool:
        """Return whether a model is needed: it has weight, or is first and gives the shape."""
        weights = self.weights.reshape(len(self.model_names), -1)
        return name == self.model_names[0] or (
            name in self.model_names and weights[self.model_names.index(name)].any()
        )

    def apply(self, target: Target, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return probabilities, or a number on the scale on which it was fitted."""
        logits = (
            np.zeros(next(iter(outputs.values())).shape)
            + self.bias
            + target.compute_base_logits(self.prior)
        )
        for _, part in self._iterate_contributions(target, outputs):
            logits += part
        return target.link(logits)

    def compute_importances(
        self, target: Target, outputs: Mapping[str, np.ndarray]
    ) -> dict[str, float]:
        """Return how much each model moves the predictions, in percent of all."""
        sizes = {
            name: float(x.std(0).mean()) for name, x in self._iterate_contributions(target, outputs)
        }
        return {name: 100 * size / (sum(sizes.values()) or 1) for name, size in sizes.items()}

    def _iterate_contributions(
        self, target: Target, outputs: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[str, Any]]:
        for name, weights in zip(
            self.model_names, self.weights.reshape(len(self.model_names), -1), strict=True
        ):
            if weights.any():
                yield (
                    name,
                    np.tensordot(weights, _compute_terms(target, [outputs[name]], self.prior), 1),
                )


def summarize_validation(
    target: Target,
    stack: StackingEnsemble,
    outputs: Mapping[str, np.ndarray],
    references: Mapping[str, Mapping[str, np.ndarray]],
    truth: np.ndarray,
    folds: np.ndarray,
    split: str,
    groups: np.ndarray,
) -> CrossValidationResult:
    """Cross-validate the weighting of outputs, each from a model that had not seen its row.

    Args:
        target: What is predicted.
        stack: The delivered weights.
        outputs: Of each base model, for rows in random order.
        references: The outputs of simpler predictors, to score alongside.
        truth: The rows' labels, as `Target.fit` codes them.
        folds: The fold of each row, for the weights.
        split: Says how the base models' training rows were chosen.
        groups: Rows with one code here are resampled together for the intervals.
    """
    y = target.matrix(truth)

    def predict_rows(outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        if len(outputs) == 1:  # Too few weights to overfit.
            return StackingEnsemble.fit(target, outputs, y).apply(target, outputs)
        predictions, start = (
            np.zeros(y.shape),
            stack if tuple(outputs) == stack.model_names else None,
        )
        for is_hidden in (folds == fold for fold in np.unique(folds)):
            rows = np.flatnonzero(~is_hidden)[: StackingEnsemble.count_fitted_rows(y)]
            fitted = StackingEnsemble.fit(
                target, {k: x[rows] for k, x in outputs.items()}, y[rows], start
            )
            predictions[is_hidden] = fitted.apply(
                target, {k: x[is_hidden] for k, x in outputs.items()}
            )
        return predictions

    predictions, others = predict_rows(outputs), {k: predict_rows(x) for k, x in references.items()}
    others["majority"] = np.broadcast_to(y.mean(0), y.shape)
    if target.task == "number":
        predictions, truth = target.compared(target.numbers(predictions)), target.compared(truth)
        others = {k: target.compared(target.numbers(x)) for k, x in others.items()}
    shares = stack.compute_importances(target, {k: x[:5000] for k, x in outputs.items()})
    return CrossValidationResult.from_outputs(truth, predictions, others, shares, split, groups)


def _compute_terms(target: Target, outputs: list[np.ndarray], prior: np.ndarray) -> np.ndarray:
    if target.task == "number":
        return np.stack(outputs)

    def compute_log_ratio(p: np.ndarray, prior: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(p, 0) / prior + _FLOOR)

    def compute_both_terms(p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        against = compute_log_ratio(1 - p, 1 - prior) if target.task == "tags" else 0
        return 3 * (p - prior), (compute_log_ratio(p, prior) - against) / 2

    return np.stack([term for p in outputs for term in compute_both_terms(p)])


def _compute_loss(target: Target, p: np.ndarray, y: np.ndarray) -> float:
    if target.task == "number":
        return float(np.sum((p - y) ** 2, dtype=np.float64) / 2)
    likelihoods = np.where(y > 0, p, 1 - p) if target.task == "tags" else np.sum(p * y, 1)
    return float(-np.log(likelihoods + 1e-30).sum(dtype=np.float64))
