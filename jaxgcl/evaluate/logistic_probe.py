"""L2-regularized logistic regression on frozen embeddings."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, ArrayLike, Bool, Float, Int
lazy from sklearn import metrics

from jaxgcl.devices import jit_full_precision
from jaxgcl.evaluate.splits import encode_labels, random_splits, validate_splits
from jaxgcl.graph.validation import MatrixLike
from jaxgcl.losses.masking import masked_mean
from jaxgcl.ops.chunking import HostMatrix, map_row_chunks, map_rows, upload_rows
from jaxgcl.ops.linalg import compute_reciprocal, normalize_rows
from jaxgcl.ops.padding import pad_rows, round_up_size
from jaxgcl.ops.sparse_matmul import Features

_STRENGTHS = np.array([0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000])  # C, the inverse regularization.
_MAX_NODES = 20_000  # To train or validate on. More barely changes a linear model.
_MAX_LOGITS = 2**24  # Of the strengths that are fitted at once.
_MAX_ITERATIONS = 200
_GRADIENT_TOLERANCE = 2e-5  # Of the mean loss.
_LOG_ZERO = -1e30


class Scores(NamedTuple):
    """A probe's results in percent, one per split. All but `validation` are on test nodes."""

    accuracy: np.ndarray
    macro_f1: np.ndarray
    roc_auc: np.ndarray | None  # Only for two classes.
    validation: np.ndarray  # Accuracy on the validation nodes.
    strength: np.ndarray  # The chosen C.

    def summary(self) -> dict[str, float]:
        """Return the means over splits, and the standard deviation of the accuracy."""
        names = ("accuracy", "macro_f1", "roc_auc", "validation")
        finite = {n: v[np.isfinite(v)] for n in names if (v := getattr(self, n)) is not None}
        means = {name: float(values.mean()) for name, values in finite.items() if values.size}
        return means | {"accuracy_std": float(self.accuracy.std())}


class Predictions(NamedTuple):
    """Each node's most probable class, and that probability."""

    classes: np.ndarray
    confidence: np.ndarray


class _LabeledRows(NamedTuple):
    x: Features
    labels: Int[Array, " rows"]  # Negative for a row that does not count.


def linear_probe(
    embeddings: MatrixLike, labels: ArrayLike, splits: Sequence[Any] | None = None
) -> Scores:
    """Score embeddings by L2-regularized logistic regression on their unit-length rows.

    The strength is chosen on each split's validation nodes, and test nodes decide nothing.
    Unlabelled nodes are left out. At most 20,000 nodes train, and as many validate.

    Args:
        embeddings: A row per node, dense or sparse.
        labels: A class per node; see `encode_labels`.
        splits: `(train, validation, test)` as node indices or masks, or a list of these. Masks may
            have a column per split. By default, `default_splits(labels)`.
    """
    x, y, classes = _validate_inputs(embeddings, labels)
    rows = []
    for train, validation, test in validate_splits(
        default_splits(y) if splits is None else splits, y
    ):
        weights, accuracies, _ = _fit_on_host(x, y, len(classes), train, validation, _STRENGTHS)
        best = accuracies.argmax()
        predicted, _, last_probability = _classify_rows(weights[best], x, test)
        is_binary = len(classes) == 2 and len(np.unique(y[test])) == 2
        auc = metrics.roc_auc_score(y[test], last_probability) if is_binary else np.nan
        f1 = metrics.f1_score(y[test], predicted, average="macro", zero_division=0)
        fractions = np.mean(predicted == y[test]), f1, auc, float(accuracies[best])
        rows.append((*(100 * fraction for fraction in fractions), _STRENGTHS[best]))
    scores = Scores(*np.array(rows).T)
    return scores if len(classes) == 2 else scores._replace(roc_auc=None)


def compute_probe_accuracy(
    z: Features,
    labels: Int[ArrayLike, " nodes"],
    train_mask: Bool[ArrayLike, " nodes"],
    validation_mask: Bool[ArrayLike, " nodes"],
    test_mask: Bool[ArrayLike, " nodes"],
    *,
    class_count: int,
) -> Float[Array, ""]:
    """Compute the test accuracy of `linear_probe` on one split, in percent, as a pure function.

    It runs under `jit` and `vmap`. Every row is multiplied in each iteration, whatever the masks.

    Args:
        z: A row per node. Rows beyond those of `labels`, such as padding, are ignored.
        labels: A class from 0 for each node. A negative one means no label.
        train_mask: The nodes that fit the classifiers.
        validation_mask: The nodes that choose the strength.
        test_mask: The nodes that are scored.
        class_count: Static.
    """
    masks = train_mask, validation_mask, test_mask
    if any(np.shape(mask) != np.shape(labels) for mask in masks) or z.shape[0] < np.size(labels):
        raise ValueError(
            f"`labels` has shape {np.shape(labels)}, the masks {list(map(np.shape, masks))} and "
            f"`z` {z.shape}. Each needs an entry for every node. Map over splits with `jax.vmap`."
        )
    return jit_full_precision(_score_split, ("class_count",))(z, labels, masks, class_count)


def default_splits(labels: ArrayLike, count: int = 5) -> list[Any]:
    """Split each class 10/10/80, or 60/20/20 if there are under 100 labelled nodes per class."""
    codes, classes = encode_labels(labels)
    is_small = np.count_nonzero(codes >= 0) < 100 * len(classes)
    return random_splits(codes, count, *((0.6, 0.2) if is_small else (0.1, 0.1)), per_class=True)


def predict(embeddings: MatrixLike, labels: ArrayLike) -> Predictions:
    """Predict every node's class from the labelled nodes.

    The strength is chosen by log loss on a fifth of them, so that confidences are probabilities
    rather than ranks. The classifier then learns from all, so a labelled node's own prediction is
    no test of it.
    """
    x, y, classes = _validate_inputs(embeddings, labels)
    train, validation, rest = random_splits(y, 1, 0.79, 0.2, per_class=True)[0]
    strength = 10.0
    if len(validation):
        strength = _STRENGTHS[
            _fit_on_host(x, y, len(classes), train, validation, _STRENGTHS)[2].argmax()
        ]
    # Each class's first node stays in, however many nodes there are.
    firsts = train[np.unique(y[train], return_index=True)[1]]
    rows = np.union1d(_limit_nodes(np.concatenate([train, validation, rest]), len(firsts)), firsts)
    weights = _fit_on_host(x, y, len(classes), rows, firsts, np.array([strength]))[0]
    predicted, confidence, _ = _classify_rows(weights[0], x, np.arange(len(y)))
    return Predictions(classes[predicted], confidence)


def _validate_inputs(
    embeddings: MatrixLike, labels: ArrayLike
) -> tuple[Any, np.ndarray, np.ndarray]:
    x = sp.csr_array(embeddings) if sp.issparse(embeddings) else np.asarray(embeddings)
    codes, classes = encode_labels(labels)
    if x.ndim != 2 or x.shape[0] != len(codes):
        raise ValueError(f"`embeddings` has shape {x.shape}, but there are {len(codes)} labels.")
    if not np.isfinite([x.min(), x.max()]).all():
        raise ValueError("`embeddings` holds NaN or infinity.")
    if len(classes) < 2:
        raise ValueError(
            f"The labels have {len(classes)} classes, and at least two are needed. "
            "A negative number counts as no label."
        )
    return x, codes, classes


def _limit_nodes(nodes: np.ndarray, reserved_count: int = 0) -> np.ndarray:
    if len(nodes) <= (max_count := max(_MAX_NODES - reserved_count, 0)):
        return nodes
    return np.random.default_rng(0).choice(nodes, max_count, replace=False)


def _fit_on_host(
    x: HostMatrix,
    y: np.ndarray,
    class_count: int,
    train: np.ndarray,
    validation: np.ndarray,
    strengths: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the weights, the validation accuracy and the log-likelihood for each strength."""

    def upload_nodes(nodes: np.ndarray) -> _LabeledRows:
        nodes = _limit_nodes(nodes)
        size = round_up_size(len(nodes), bits=3, min_size=128)
        return _LabeledRows(
            upload_rows(x[nodes].astype(np.float32), size), pad_rows(y[nodes], size, -1, np.int32)
        )

    fit_classifiers = jit_full_precision(_fit_classifiers, ("class_count",))
    return jax.device_get(
        fit_classifiers(upload_nodes(train), upload_nodes(validation), strengths, class_count)
    )


def _classify_rows(weights: np.ndarray, x: HostMatrix, nodes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each node's best class, its probability, and the probability of the last class."""
    columns = map_row_chunks(
        lambda rows: map_rows(_classify_chunk, weights, x[rows].astype("f")), nodes
    )
    return columns[:, 0].astype(int), columns[:, 1], columns[:, 2]


def _classify_chunk(weights: Array, x: Features) -> Array:
    probabilities = jax.nn.softmax(_compute_logits(weights, normalize_rows(x)), 0)
    return jnp.stack([probabilities.argmax(0), probabilities.max(0), probabilities[-1]], 1)


def _score_split(z: Features, labels: Array, masks: tuple[Array, ...], class_count: int) -> Array:
    padding = 0, z.shape[0] - len(labels)
    train, validation, test = (
        _LabeledRows(z, jnp.pad(jnp.where(mask, labels, -1), padding, constant_values=-1))
        for mask in masks
    )
    weights, accuracies, _ = _fit_classifiers(
        train, validation, jnp.asarray(_STRENGTHS), class_count
    )
    return 100 * _score_classifier(weights[accuracies.argmax()], test)[0]


def _fit_classifiers(
    train: _LabeledRows, validation: _LabeledRows, strengths: Array, class_count: int
) -> tuple[Array, Array, Array]:
    x = jax.lax.stop_gradient(normalize_rows(train.x))
    targets = (train.labels[None] == jnp.arange(class_count)[:, None]).astype(jnp.float32)
    batch_size = max(min(_MAX_LOGITS // targets.size, len(strengths)), 1)
    weights = jax.lax.map(
        functools.partial(_minimize_loss, x, targets), strengths, batch_size=batch_size
    )
    return weights, *jax.vmap(_score_classifier, (0, None))(weights, validation)


def _score_classifier(weights: Array, rows: _LabeledRows) -> tuple[Array, Array]:
    logits, mask = _compute_logits(weights, normalize_rows(rows.x)), rows.labels >= 0
    likelihoods = jnp.take_along_axis(jax.nn.softmax(logits, 0), rows.labels[None].clip(0), 0)[0]
    return masked_mean(logits.argmax(0) == rows.labels, mask), masked_mean(
        jnp.log(likelihoods + 1e-6), mask
    )


def _compute_logits(
    weights: Float[Array, "classes width+1"], x: Features
) -> Float[Array, "classes rows"]:
    return (x @ weights[:, :-1].T).T + weights[:, -1:]


def _minimize_loss(x: Features, targets: Float[Array, "classes rows"], strength: Array) -> Array:
    """Minimize `Σ cross-entropy + ‖W‖² / 2C` by nonlinear conjugate gradients.

    Logits are linear in the weights, so a line search needs no product with `x`. The rows are
    centered implicitly, which separates the biases from the other weights.
    """
    mask, is_present = targets.sum(0, keepdims=True), targets.any(1, keepdims=True)
    row_count = mask.sum()
    mean = (x.T @ mask.T).T / jnp.maximum(row_count, 1)
    # Two classes have a single weight vector, which is the difference of these two.
    penalties = (
        jnp.pad(jnp.ones_like(mean), ((0, 0), (0, 1))) * (1 + (is_present.sum() == 2)) / strength
    )
    preconditioner = jnp.pad(jnp.ones_like(mean), ((0, 0), (0, 1)), constant_values=0.1)

    def uncenter_weights(weights: Array) -> Array:
        return weights.at[:, -1].add(-jnp.sum(weights[:, :-1] * mean, 1))

    def run_iteration(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, weights, logits, direction, old_gradient = carry
        errors = jax.nn.softmax(logits, 0) * mask - targets
        sums = errors.sum(1, keepdims=True)
        gradient = jnp.hstack([(x.T @ errors.T).T - sums * mean, sums]) + penalties * weights
        beta = jnp.sum(preconditioner * gradient * (gradient - old_gradient))
        beta *= compute_reciprocal(jnp.sum(preconditioner * old_gradient**2))
        direction = jnp.maximum(beta, 0) * direction - preconditioner * gradient
        change = _compute_logits(uncenter_weights(direction), x) * mask
        max_step = 4 * compute_reciprocal(jnp.abs(change).max())  # Where curvature is no guide.

        def run_newton_step(_: int, step: Array) -> Array:
            p = jax.nn.softmax(logits + step * change, 0)
            derivative = jnp.sum((p - targets) * change) + jnp.sum(
                penalties * (weights + step * direction) * direction
            )
            variance = jnp.sum(p * (change - jnp.sum(p * change, 0, keepdims=True)) ** 2)
            curvature = variance + jnp.sum(penalties * direction**2)
            return step - jnp.clip(derivative * compute_reciprocal(curvature), -max_step, max_step)

        step = jax.lax.fori_loop(0, 2, run_newton_step, jnp.zeros_like(max_step))
        return count + 1, weights + step * direction, logits + step * change, direction, gradient

    def is_unconverged(carry: tuple[Array, ...]) -> Array:
        is_steep = jnp.abs(carry[-1]).max() > _GRADIENT_TOLERANCE * row_count
        return (carry[0] == 0) | (carry[0] < _MAX_ITERATIONS) & is_steep

    zeros = jnp.zeros((len(targets), mean.shape[1] + 1), penalties.dtype)
    offsets = jnp.where(is_present, 0, _LOG_ZERO).astype(zeros.dtype)
    initial: Any = jnp.int32(0), zeros, jnp.broadcast_to(offsets, targets.shape), zeros, zeros
    weights = jax.lax.while_loop(is_unconverged, run_iteration, initial)[1]
    return uncenter_weights(weights).at[:, -1:].add(offsets)
