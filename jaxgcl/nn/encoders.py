"""Flax encoders from a graph to one row per node."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxgcl.graph.graph import Graph
from jaxgcl.graph.propagation import degrees, incoming, propagate
from jaxgcl.nn.layers import Activation, Bias, Linear, activate
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix, dense, multiply_sparse


@runtime_checkable
class Encoder(Protocol):
    """Anything hashable with these two pure methods. Flax Linen modules have them."""

    def init(self, key: PRNGKeyArray, graph: Graph, /) -> Any:
        """Return the parameters, a pytree of arrays."""

    def apply(self, params: Any, graph: Graph, /) -> Any:
        """Return a row for each node, padding included."""


class Functions(NamedTuple):
    """An encoder made of two functions. `apply` may also take `train` and `key`."""

    init: Callable[[PRNGKeyArray, Graph], Any]
    apply: Callable[..., Float[Array, "nodes width"]]


class Stack(nn.Module):
    """Layers of one kind, each followed by an activation. A subclass defines `layer`.

    Attributes:
        widths: The output width of each layer.
        activation: Follows each layer.
        activate_last: Whether the last layer has the activation too.
        batch_norm: Normalise over the real nodes before each activation, or `"after"` it. Batch
            statistics are used while `batch_stats` is mutable, and running ones otherwise.
        keep_layers: Return every layer's output side by side.
        dropout: The rate for each layer's input, while there is a key for `"dropout"`.
    """

    widths: tuple[int, ...]
    activation: Activation = "relu"
    activate_last: bool = True
    batch_norm: bool | Literal["after"] = False
    keep_layers: bool = False
    dropout: ArrayLike | None = None

    @nn.compact
    def __call__(self, graph: Graph) -> Float[Array, "nodes width"]:
        def normalize_batch(h: Array) -> Array:
            running = not self.is_mutable_collection("batch_stats")
            norm = nn.BatchNorm(running, momentum=0.01, use_fast_variance=False)
            return norm(h, mask=graph.node_mask[:, None])

        x, outputs, after = graph.features, [], self.batch_norm == "after"
        for depth, width in enumerate(self.widths, 1):
            h = self.layer(graph, self.dropped(x, self.dropout), width)
            h = normalize_batch(h) if self.batch_norm and not after else h
            last = depth == len(self.widths)
            h = h if last and not self.activate_last else activate(self.activation, h)
            outputs.append(x := normalize_batch(h) if after else h)
        return jnp.concatenate(outputs, 1) if self.keep_layers else outputs[-1]

    @nn.nowrap
    def layer(self, graph: Graph, x: Features, width: int) -> Array:
        """Compute one layer, before its activation."""
        raise NotImplementedError

    @nn.nowrap
    def dropped(self, x: Features | Float[Array, "..."], rate: ArrayLike | None) -> Any:
        """Apply dropout to an array or a sparse matrix, if this is training."""
        if rate is None or not self.has_rng("dropout"):
            return x
        if isinstance(x, SparseMatrix):
            return x.with_values(self.dropped(x.values, rate))
        keep_mask = jax.random.uniform(self.make_rng("dropout"), x.shape) >= rate
        return x * keep_mask / jnp.maximum(1 - rate, 1e-6)


def _aggregate_linear(aggregate: Callable[[Array], Array], x: Features, width: int) -> Array:
    """Compute `spread(x W)`, spreading whichever of x and x W is narrower."""
    linear = Linear(width, use_bias=False)
    if isinstance(x, SparseMatrix) or x.shape[1] > width:
        return aggregate(linear(x))
    return linear(aggregate(x))


class MLP(Stack):
    """Layers `x W + b`, which ignore the edges."""

    @nn.nowrap
    def layer(self, graph: Graph, x: Features, width: int) -> Array:
        return Linear(width)(x)


class GCN(Stack):
    """Layers `S x W + b` (Kipf and Welling 2017)."""

    @nn.nowrap
    def layer(self, graph: Graph, x: Features, width: int) -> Array:
        return _aggregate_linear(lambda h: propagate(graph, h), x, width) + Bias()(width)


class GraphSAGE(Stack):
    """Layers `x W₁ + mean(neighbours' x) W₂ + b`, with a weighted mean (Hamilton et al. 2017)."""

    @nn.nowrap
    def layer(self, graph: Graph, x: Features, width: int) -> Array:
        total = degrees(graph)[:, None]
        mean = _aggregate_linear(
            lambda h: incoming(graph) @ h / jnp.where(total > 0, total, 1), x, width
        )
        return Linear(width)(x) + mean


class GIN(Stack):
    """Layers `MLP(x + A x)`, where the MLP has one hidden layer (Xu et al. 2019)."""

    @nn.nowrap
    def layer(self, graph: Graph, x: Features, width: int) -> Array:
        summed = _aggregate_linear(lambda h: h + incoming(graph) @ h, x, width) + Bias()(width)
        return Linear(width)(activate(self.activation, summed))


class GINE(Stack):
    """Layers `MLP(x + Σ w ReLU(sender's x + e W))` that read the edge features e (Hu et al. 2020).

    The first layer maps the features to its width. Each holds an array of edges × width.
    """

    @nn.nowrap
    def layer(self, graph: Graph, x: Features, width: int) -> Array:
        if graph.edge_features is None:
            raise ValueError("GINE needs a graph with `edge_features`. Without them, use GIN.")
        h, a = dense(x) if x.shape[1] == width else Linear(width)(x), incoming(graph)
        messages = a.values[:, None] * nn.relu(h[a.columns] + Linear(width)(graph.edge_features))
        summed = Linear(width)(h + jax.ops.segment_sum(messages, a.rows, h.shape[0]))
        return Linear(width)(activate(self.activation, summed))


class GAT(Stack):
    """Layers of attention over a node and its neighbours (Veličković et al. 2018).

    An edge's weight multiplies its attention before normalisation. The heads' outputs stand side
    by side, so `heads` must divide each width. `attention_dropout` follows the normalisation.
    """

    heads: int = 1
    attention_dropout: ArrayLike | None = None

    @nn.nowrap
    def layer(self, graph: Graph, x: Features, width: int) -> Array:
        if width % self.heads:
            raise ValueError(f"`heads` is {self.heads}, which does not divide the width {width}.")
        a, n = incoming(graph), x.shape[0]

        def attend(h: Array, scores: Array) -> Array:
            sending, receiving = scores.T
            self_weights = nn.leaky_relu(sending + receiving, 0.2)
            logits = nn.leaky_relu(sending[a.columns] + receiving[a.rows], 0.2)
            row_max = jax.ops.segment_max(jnp.where(a.values > 0, logits, -jnp.inf), a.rows, n)
            row_max = jax.lax.stop_gradient(jnp.maximum(row_max, self_weights))
            # An edge of weight 0 keeps its logit, which gives the derivative in that weight.
            self_weights = jnp.exp(self_weights - row_max)
            attention = a.values * jnp.exp(jnp.minimum(logits - row_max[a.rows], 60))
            total = self_weights + jax.ops.segment_sum(attention, a.rows, n)
            self_weights, attention = (
                self.dropped(part, self.attention_dropout)
                for part in (self_weights / total, attention / total[a.rows])
            )
            return multiply_sparse(a.pattern, attention, h, self_weights)

        linear, *scorers = (Linear(size, use_bias=False) for size in (width, *[2] * self.heads))
        if self.heads == 1 and not isinstance(x, SparseMatrix) and x.shape[1] < width:
            linear(x[:0])  # This makes the kernel. Attending before it gives the same, sooner.
            scores = x @ scorers[0](linear.variables["params"]["kernel"])
            return linear(attend(x, scores)) + Bias()(width)
        heads = zip(jnp.split(linear(x), self.heads, 1), scorers, strict=True)
        return jnp.concatenate([attend(h, score(h)) for h, score in heads], 1) + Bias()(width)


class SGC(nn.Module):
    """The linear encoder `S^hops (x W + b)`, for any `hops >= 0` (Wu et al. 2019)."""

    width: int
    hops: int = 2

    @nn.compact
    def __call__(self, graph: Graph) -> Float[Array, "nodes width"]:
        return propagate(graph, Linear(self.width)(graph.features), self.hops)


EncoderName = Literal["gcn", "mlp", "sgc", "graphsage", "gin", "gine", "gat"]
# A name, `init` and `apply`, an NNX or Equinox module, or the latter with its state.
AnyEncoder = EncoderName | Encoder | Callable[..., Any] | tuple[Any, Any]


def encoder(choice: AnyEncoder, widths: tuple[int, ...], **options: Any) -> Any:
    """Build a named encoder with `Stack`'s options. Any other encoder is returned as it is.

    `"sgc"` has the last width, and as many hops as there are widths.
    """
    if not isinstance(choice, str):
        return choice
    if choice == "sgc":
        return SGC(widths[-1], len(widths))
    stacks = {"gcn": GCN, "mlp": MLP, "graphsage": GraphSAGE, "gin": GIN, "gine": GINE, "gat": GAT}
    return stacks[choice](widths, **options)
