"""Fine-tuning a fitted model with labels. It is separate from `fit`, which never sees any."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from jaxgcl import losses
from jaxgcl.evaluate.splits import encode_labels
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.methods.base import Method, Params, Scalar, State, Statistics
from jaxgcl.optimizers import Adam, Optimizer
from jaxgcl.training.fitting import fit
from jaxgcl.training.model import Model


class FineTuned(NamedTuple):
    """An encoder that has seen labels, and the linear layer that predicts them from its rows.

    Attributes:
        model: It embeds and saves as any other. Its `losses` are those of fine-tuning.
        kernel: The layer's weights.
        bias: The layer's bias.
        classes: The class of each output, or None for numbers.
    """

    model: Model
    kernel: np.ndarray
    bias: np.ndarray
    classes: np.ndarray | None

    def predict(self, graph: GraphLike) -> np.ndarray:
        """Return a class or a number for each node or, of a union, each graph."""
        if self.classes is not None:
            return self.classes[self.probabilities(graph).argmax(1)]
        return self.model.embed(graph) @ self.kernel + self.bias

    def probabilities(self, graph: GraphLike) -> np.ndarray:
        """Return each row's probability of each of `classes`."""
        if self.classes is None:
            raise ValueError("The labels were numbers, which have no probabilities. Use `predict`.")
        return scipy.special.softmax(self.model.embed(graph) @ self.kernel + self.bias, 1)


def fine_tune(
    key: PRNGKeyArray,
    model: Model,
    graph: GraphLike,
    labels: ArrayLike,
    train: ArrayLike | None = None,
    *,
    optimizer: Optimizer | None = None,
    steps: int = 200,
    **options: Any,
) -> FineTuned:
    """Train a fitted model's encoder further, under a new linear layer, to predict labels.

    Args:
        key: The source of all randomness.
        model: From `fit`, on this graph or on another with the same columns.
        graph: The labelled graph, or union of graphs.
        labels: One for each embedding. Floats are numbers to predict, with NaN for none, and may
            have several columns. Anything else is a class; see `evaluate.encode_labels`.
        train: The rows to learn from, as numbers or a mask. By default, all that have a label.
        optimizer: By default, Adam at 0.001.
        steps: The steps to take.
        **options: Any other option of `fit`.
    """
    z, labels = model.embed(graph), np.asarray(labels)
    if len(labels) != len(z):
        raise ValueError(f"There are {len(labels)} labels, but the model gives {len(z)} rows.")
    rows = np.unique(np.arange(len(z))[slice(None) if train is None else np.asarray(train)])
    if labels.dtype.kind == "f":
        y, classes = labels[rows].reshape(len(rows), -1), None
        is_labeled = np.isfinite(y).all(1)
    else:
        codes, classes = encode_labels(labels[rows])
        y, is_labeled = codes[:, None] == np.arange(len(classes)), codes >= 0
    if not is_labeled.any():
        raise ValueError("None of the training rows has a label.")
    rows, y = rows[is_labeled], y[is_labeled]
    # Standard inputs and outputs let one learning rate suit every encoder and every unit.
    center, size = z.mean(0), max(float(np.sqrt(z.var(0).mean())), 1e-12)
    mean, scale = (y.mean(0), y.std(0) + 1e-30) if classes is None else (0, 1)
    targets = np.full((len(z), y.shape[1]), np.nan, np.float32)
    targets[rows] = (y - mean) / scale
    task = rows.astype(np.int32), targets, center, np.float32(size)
    head = np.zeros((z.shape[1], y.shape[1]), np.float32), np.zeros(y.shape[1], np.float32)
    start = dataclasses.replace(
        model,
        method=_Supervised(
            inner=model.method, is_regression=classes is None, width=model.method.width
        ),
        params=(model.params, head),
        statistics={"inner": model.statistics, "task": task},
    )
    end = fit(key, graph, start=start, optimizer=optimizer or Adam(), steps=steps, **options)
    params, (kernel, bias) = end.params
    kernel, bias = kernel / size * scale, (bias - center @ kernel / size) * scale + mean
    if classes is None and labels.ndim == 1:
        kernel, bias = kernel[:, 0], bias[0]
    tuned = dataclasses.replace(model, params=params, state=end.state, losses=end.losses)
    return FineTuned(tuned, kernel, bias, classes)


class _Supervised(Method):
    """A method's embeddings under a linear layer. The labels come in with the statistics."""

    inner: Method
    is_regression: bool

    def prepare(self, statistics: Statistics, graph: GraphLike) -> Any:
        data = self.inner.prepare(statistics["inner"], to_host_graph(graph))
        return data, jax.device_put(statistics["task"])

    def init(self, key: PRNGKeyArray, data: PyTree) -> tuple[Params, State]:
        (params, state) = self.inner.init(key, data[0])
        (_, targets, center, _) = data[1]
        head = jnp.zeros((len(center), targets.shape[1])), jnp.zeros(targets.shape[1])
        return (params, head), state

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: PyTree
    ) -> tuple[Scalar, State]:
        (inner, (kernel, bias)), (rows, targets, center, size) = params, data[1]
        z, indices, real, state = self.inner.embed_batch(inner, state, key, data[0], rows)
        out, y = (z - center) / size @ kernel + bias, targets[indices]
        error = _compute_squared_error if self.is_regression else optax.softmax_cross_entropy
        return losses.masked_mean(error(out, jnp.nan_to_num(y)), real & ~jnp.isnan(y[:, 0])), state

    def embed(self, params: Params, state: State, data: PyTree) -> Array:
        return self.inner.embed(params[0], state, data[0])

    def num_rows(self, graph: HostGraph) -> int:
        return self.inner.num_rows(graph)


def _compute_squared_error(out: Array, y: Array) -> Array:
    return jnp.mean((out - y) ** 2, 1)
