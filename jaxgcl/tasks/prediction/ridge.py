"""Ridge regression, linear or with a kernel, whose cross-validation needs one decomposition."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgcl.devices import jit_full_precision
from jaxgcl.ops.chunking import map_rows
from jaxgcl.ops.padding import count_padded_rows, pad_rows, round_up_size
from jaxgcl.serialization.records import Record
from jaxgcl.tasks.prediction.folds import Fold

_LANDMARK_COUNT = 768
_PENALTIES = 10.0 ** np.arange(-4, 2.1, 0.5)  # Times the mean square length of a centered row.
_FOLD_PENALTIES = 10.0 ** np.arange(-2, 3.1, 0.7)
_MAX_MEAN_LEVERAGE = 0.98
_MAX_SELECTION_ENTRIES = 200_000  # Of the targets, on which the penalty is chosen.


class Ridge(Record, static=()):
    """Maps rows to targets by `φ(x) W + b`.

    Attributes:
        weights: W.
        bias: b.
        landmarks: If given, φ(x) is `exp(gamma * (x · l - 1))` for each of these rows l.
        gamma: Of that RBF kernel.
    """

    weights: np.ndarray
    bias: np.ndarray
    landmarks: np.ndarray | None = None
    gamma: float = 0.0

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        folds: Sequence[Fold],
        gamma: float = 0,
        *,
        is_dependent: bool = False,
    ) -> RidgeFit:
        """Fit rows that are in random order, with a kernel if they have length 1 and a `gamma`.

        The penalty is chosen by leaving out single rows, or `folds` if rows are `is_dependent`.
        """
        (row_count, width), size = x.shape, count_padded_rows(len(x))
        # Columns of zeros change no result, and let inputs of similar widths share a program.
        padding = (0, size - row_count), (0, round_up_size(width, min_size=128) - width)
        features, landmarks = np.pad(x.astype(np.float32, copy=False), padding), None
        if gamma:
            landmarks = features[: min(row_count, _LANDMARK_COUNT)]
            features, to_kernel = jit_full_precision(_compute_nystroem)(
                features, landmarks, float(gamma)
            )
            landmarks = landmarks[:, :width].copy()
        held_out = [np.flatnonzero(~fold.is_training) for fold in folds]
        fold_size = round_up_size(max(map(len, held_out)), bits=4, min_size=16)
        indices = np.stack([pad_rows(rows, fold_size, size, np.int32) for rows in held_out])
        is_scored = np.stack(
            [np.isin(rows, fold.validation) for rows, fold in zip(indices, folds, strict=True)]
        )
        solution = jit_full_precision(_solve_ridge)(
            features,
            pad_rows(y, size, 0, "f"),
            row_count,
            indices,
            is_scored if is_dependent else None,
        )
        weights, biases, predictions = map(np.array, solution)
        weights = np.asarray(to_kernel) @ weights if gamma else weights[:, :width]
        model, *others = (
            cls(w.copy(), b, landmarks, gamma) for w, b in zip(weights, biases, strict=True)
        )
        return RidgeFit(model, others, predictions[:row_count])

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Predict the targets of some rows."""
        return map_rows(_predict_rows, self, x)


class RidgeFit(NamedTuple):
    """The model of all rows, that of each fold, and each row's prediction from all other rows."""

    model: Ridge
    fold_models: list[Ridge]
    leave_one_out: np.ndarray


def _predict_rows(model: Ridge, x: Array) -> Array:
    x = x if model.landmarks is None else _compute_kernel(x, model.landmarks, model.gamma)  # type: ignore[arg-type]
    return x @ model.weights + model.bias[None]


def _compute_kernel(x: Array, landmarks: Array, gamma: float) -> Array:
    return jnp.exp(gamma * (x @ landmarks.T - 1))


def _compute_nystroem(x: Array, landmarks: Array, gamma: float) -> tuple[Array, Array]:
    """Return features whose inner products are the kernel, and the map from the kernel to them."""
    kernel = _compute_kernel(x, landmarks, gamma)
    identity = jnp.eye(len(landmarks), dtype=x.dtype)
    lower = jnp.linalg.cholesky(kernel[: len(landmarks)] + 1e-3 * identity)
    inverse = jax.scipy.linalg.solve_triangular(lower, identity, lower=True).T
    return kernel @ inverse, inverse


def _solve_ridge(
    x: Float[Array, "rows width"],
    y: Float[Array, "rows targets"],
    row_count: int,
    held_out: Int[Array, "folds size"],
    is_scored: Bool[Array, "folds size"] | None,
) -> tuple[Array, Array, Array]:
    """Fit the first `row_count` rows.

    Returns:
        The weights and the bias of all rows and then without each of `held_out`, and the
        leave-one-out predictions.
    """
    mask = jnp.arange(len(x))[:, None] < row_count
    x_mean, y_mean = (jnp.sum(a, 0, keepdims=True, where=mask) / row_count for a in (x, y))
    x, y = (x - x_mean) * mask, (y - y_mean) * mask
    # x = P Vᵀ, where V has orthonormal columns, and P orthogonal ones of these square lengths.
    squares, vectors = jnp.linalg.eigh(x.T @ x)
    is_significant = squares > 1e-6 * squares[-1] + 1e-12
    p = x @ vectors
    moments = p.T @ y

    def compute_shrinkage(penalties: Array) -> Float[Array, "width penalties"]:
        return jnp.where(is_significant[:, None], 1 / (squares[:, None] + penalties[None]), 0)

    def remove_single_rows(shrinkage: Array, rows: slice) -> Float[Array, "rows penalties targets"]:
        leverages = 1 / row_count + jnp.square(p[rows]) @ shrinkage
        fitted = jnp.tensordot(p[rows], shrinkage[:, :, None] * moments[:, None], 1)
        return (y[rows, None] - fitted) / jnp.maximum(1 - leverages, 1e-4)[:, :, None]

    def remove_folds(shrinkage: Float[Array, " width"]) -> tuple[Array, Array]:
        """Return each fold's residuals when it is left out, and its effect on P's weights."""

        def remove_fold(indices: Array) -> tuple[Array, Array]:
            p_fold, y_fold, ones = (
                a.at[indices].get(mode="fill", fill_value=0) for a in (p, y, mask.astype(x.dtype))
            )
            residuals = y_fold - p_fold @ (shrinkage[:, None] * moments)
            # They grow by (I - A Aᵀ)⁻¹, where A Aᵀ is the fold's block of the hat matrix.
            a = jnp.hstack([p_fold * jnp.sqrt(shrinkage)[None], ones / jnp.sqrt(row_count)])
            identity = (1 + 1e-6) * jnp.eye(min(a.shape), dtype=x.dtype)
            if len(a) <= a.shape[1]:
                residuals = jnp.linalg.solve(identity - a @ a.T, residuals)
            else:
                residuals += a @ jnp.linalg.solve(identity - a.T @ a, a.T @ residuals)
            return residuals, shrinkage[:, None] * (p_fold.T @ residuals)

        return jax.lax.map(remove_fold, held_out)

    def compute_fold_error(shrinkage: Array) -> Array:
        return jnp.sum(jnp.sum(remove_folds(shrinkage)[0] ** 2, 2), where=is_scored)

    scale = jnp.maximum(jnp.sum(squares, where=is_significant) / row_count, 1e-12)
    penalties = _PENALTIES if is_scored is None else _FOLD_PENALTIES
    shrinkage = compute_shrinkage(penalties.astype("f") * scale)
    if is_scored is None:
        rows = slice(int(np.clip(_MAX_SELECTION_ENTRIES // y.shape[1], 2000, 20_000)))
        errors = jnp.sum(remove_single_rows(shrinkage, rows) ** 2, (0, 2))
    else:
        errors = jax.lax.map(compute_fold_error, shrinkage.T)
    # Near interpolation, `1 - leverages` cancels in float32, and rounding would choose the penalty.
    is_stable = (1 + squares @ shrinkage) / row_count < _MAX_MEAN_LEVERAGE
    shrinkage = shrinkage[:, jnp.where(is_stable & jnp.isfinite(errors), errors, jnp.inf).argmin()]
    residuals, changes = (jnp.pad(a, ((1, 0), (0, 0), (0, 0))) for a in remove_folds(shrinkage))
    weights = vectors[None] @ ((shrinkage[:, None] * moments)[None] - changes)
    biases = y_mean - residuals.sum(1) / row_count - (x_mean[None] @ weights)[:, 0]
    return weights, biases, y + y_mean - remove_single_rows(shrinkage[:, None], slice(None))[:, 0]
