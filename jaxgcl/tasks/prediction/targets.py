"""Labels as a matrix to predict, and predictions as the user's own values again."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.special
import scipy.stats

from jaxgcl.evaluate import metrics
from jaxgcl.evaluate.splits import encode_labels
from jaxgcl.serialization.records import Record

Task = Literal["classes", "number", "tags"]
MAX_CLASSES, MAX_TREE_CLASSES = 2000, 32


class TooFewLabels(ValueError):
    """There are not enough labels to learn from."""


class Target(Record):
    """What is predicted.

    Attributes:
        task: One class, a number, or any number of tags for each node.
        names: The classes or tags.
        logarithm: Whether a number is fitted as `log(x + shift)`, since it has a long tail.
        shift: In that logarithm.
        limits: The least and the greatest number.
        mean: Subtracted from a number, after any logarithm.
        scale: It is then divided by this.
    """

    task: Task
    names: Any = None
    logarithm: bool = False
    shift: float = 0.0
    limits: tuple[float, float] = (0.0, 0.0)
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, labels: Any, task: Task | None) -> tuple[Target, np.ndarray, np.ndarray]:
        """Returns the record, the labelled rows, and each one's code, number or flags."""
        labels = labels if isinstance(labels, np.ndarray) else pd.Series(labels).to_numpy()
        task = task or _infer_task(labels)
        if task == "number":
            x = pd.Series(labels).to_numpy(float, na_value=np.nan)
            rows = np.flatnonzero(np.isfinite(x))
            _check_label_count(len(rows), len(np.unique(x := x[rows])))
            long_tail = bool(x.min() >= 0 and scipy.stats.skew(x) > 3)
            target = cls(
                task, None, long_tail, float(x[x > 0].min() if long_tail and not x.all() else 0)
            )
            y = target.scaled(x)
            limits = float(x.min()), float(x.max())
            return (
                target.replace(limits=limits, mean=float(y.mean()), scale=float(y.std())),
                rows,
                x,
            )
        if task == "classes":
            codes, names = encode_labels(labels)
            rows = np.flatnonzero(codes >= 0)
            _check_label_count(len(rows), len(names))
            _check_class_count(len(names), len(rows))
            return cls(task, names), rows, codes[rows]
        rows = np.flatnonzero([isinstance(tags, tuple | list | set) for tags in labels])
        codes, names = pd.factorize(
            np.array([t for tags in labels[rows] for t in tags], object), True
        )
        _check_label_count(len(rows), len({frozenset(tags) for tags in labels[rows]}))
        _check_class_count(len(names), 2 * len(codes))
        flags = np.zeros((len(rows), len(names)), bool)
        flags[np.repeat(np.arange(len(rows)), list(map(len, labels[rows]))), codes] = True
        return cls(task, names), rows, flags

    @property
    def width(self) -> int:
        """The number of columns to fit."""
        return 1 if self.names is None else len(self.names)

    def find_rare_class(self, labels: np.ndarray) -> int | None:
        """Return the class by which rows are ranked, if one of `labels` stands out as rare."""
        return metrics.find_rare_class(labels, self.width) if self.task == "classes" else None

    def compute_base_logits(self, prior: np.ndarray) -> np.ndarray:
        """Return the logits that `link` maps to `prior`. A number has a mean of 0."""
        if self.task == "number":
            return np.zeros_like(prior)
        return np.log(prior / (1 - prior) if self.task == "tags" else prior)

    def matrix(self, labels: np.ndarray) -> np.ndarray:
        """Return the columns to fit, for labels in the form that `fit` gives."""
        if self.task == "classes":
            labels = labels[:, None] == np.arange(len(self.names))
        return (self.scaled(labels)[:, None] if self.task == "number" else labels).astype(
            np.float32
        )

    def compared(self, x: np.ndarray) -> np.ndarray:
        """Return numbers on the scale on which their errors count."""
        return np.log(x + self.shift) if self.logarithm else x

    def scaled(self, x: np.ndarray) -> np.ndarray:
        """Return numbers on the scale on which they are fitted."""
        return (self.compared(x) - self.mean) / self.scale

    def numbers(self, outputs: np.ndarray) -> np.ndarray:
        """Undo `scaled`, and keep a number of one sign, or with a long tail, within reason."""
        x = outputs[:, 0].astype(float) * self.scale + self.mean
        (low, high) = self.limits
        if self.logarithm:
            return np.clip(np.exp(np.minimum(x, 700)) - self.shift, low, high)
        return np.maximum(x, 0) if low >= 0 else x

    def link(self, logits: np.ndarray) -> np.ndarray:
        """Turn sums of evidence into probabilities. A number stays as it is."""
        if self.task == "classes":
            return scipy.special.softmax(logits, 1)
        return scipy.special.expit(logits) if self.task == "tags" else logits

    def columns(self, outputs: np.ndarray) -> dict[str, Any]:
        """Return `predicted`, and for classes `confidence`, and each class's or tag's `p_NAME`."""
        if self.task == "number":
            return {"predicted": self.numbers(outputs)}
        probabilities = {f"p_{name}": p for name, p in zip(self.names, outputs.T, strict=True)}
        if self.task == "tags":
            return {"predicted": [tuple(self.names[row]) for row in outputs > 0.5]} | probabilities
        return {
            "predicted": self.names[outputs.argmax(1)],
            "confidence": outputs.max(1),
        } | probabilities

    def expand_frame(self, frame: pd.DataFrame, row_count: int) -> pd.DataFrame:
        """Add an empty row to a frame of `columns` for each index below `row_count` it lacks."""
        if len(frame) < row_count and self.task == "classes":
            frame = frame.astype({"predicted": object})  # Or whole numbers would become floats.
        return frame.reindex(range(row_count))


def _infer_task(labels: np.ndarray) -> Task:
    if labels.dtype.kind == "f":
        return "number" if (labels[np.isfinite(labels)] % 1).any() else "classes"
    is_many = labels.dtype == object and any(isinstance(x, tuple | list | set) for x in labels)
    return "tags" if is_many else "classes"


def _check_label_count(count: int, distinct: int) -> None:
    if count < 4 or distinct < 2:
        raise TooFewLabels(
            f"There are too few labels to predict from: {count:,} nodes have one, with {distinct} "
            "different values. At least 4 nodes and 2 values are needed."
        )


def _check_class_count(class_count: int, label_count: int) -> None:
    max_class_count = max(50, min(MAX_CLASSES, label_count // 2))
    if class_count > max_class_count:
        raise ValueError(
            f"The label has {class_count:,} different values on {label_count:,} nodes, but the "
            f"maximum for classes is {max_class_count:,}. For regression, set `task` to 'number'."
        )
