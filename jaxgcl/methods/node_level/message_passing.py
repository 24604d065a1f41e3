"""What the methods with a message-passing encoder share: the encoder and the way to batch."""

import dataclasses
import logging
import math
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import scipy.sparse as sp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxgcl import augment, nn
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, resolve_graph
from jaxgcl.methods.base import Embeddings, GraphInputs, Method, Params, State, Statistics
from jaxgcl.ops.sparse_matmul import dense
from jaxgcl.preprocess.features import transform_graph
from jaxgcl.sampling import Batch, Sampler
from jaxgcl.settings import Size

Training = Literal["auto", "exact", "sampled", "minibatch"]
_MAX_FULL_GRAPH_NODES, _MAX_FULL_GRAPH_EDGES = 50_000, 2_000_000
_MAX_LEAVES = 256  # Of a tree, beyond which further hops follow a single neighbour.
_DESCRIPTIONS = {
    "exact": "every node is in each step's loss",
    "sampled": "each step encodes the whole graph and takes the loss on a sample of nodes",
    "minibatch": "each step sees only a sample of nodes and what they need",
}
_log = logging.getLogger(__name__)


def choose_training(training: Training, graph: HostGraph, sample_size: int | None) -> Training:
    """Resolve `"auto"` from the size of the graph, and log the choice.

    `sample_size` is None for a loss that is linear in the nodes, and gains nothing from a sample.
    """
    if training != "auto":
        return training
    if graph.num_nodes > _MAX_FULL_GRAPH_NODES or graph.num_edges > _MAX_FULL_GRAPH_EDGES:
        training = "minibatch"
    else:
        training = "sampled" if sample_size and graph.num_nodes > 2 * sample_size else "exact"
    _log.info("Training is %s: %s.", training, _DESCRIPTIONS[training])
    return training


def corrupt(key: PRNGKeyArray, graph: Graph, edge_rate: ArrayLike, column_rate: ArrayLike) -> Graph:
    """Draw the usual view of a graph, with edges dropped and columns masked."""
    edge_key, column_key = jax.random.split(key)
    graph = augment.drop_edges(edge_key, graph, edge_rate)
    return augment.mask_columns(column_key, graph, column_rate)


class MessagePassing(Method):
    """The base of methods that embed with an encoder over the graph. `data` is a `Sampler`.

    Attributes:
        encoder: The name of a built-in encoder, or a module; see `gcl.nn.init`.
        hidden: The widths of a built-in encoder's layers before the last.
        activation: A built-in encoder's activation.
        training: `"exact"` puts every node in the loss, `"sampled"` a fresh sample of
            `sample_size` nodes, and `"minibatch"` encodes only sampled neighbourhoods of
            `batch_size` nodes. `"auto"` chooses by the size of the graph.
        fanouts: In a minibatch, the most neighbours kept at each distance from a sampled node.
            They are continued as far as the encoder looks.
    """

    encoder: nn.AnyEncoder = "gcn"
    hidden: tuple[Size, ...] = (512,)
    activation: nn.Activation = "relu"
    training: Training = "auto"
    sample_size: Size = 2048
    batch_size: Size = 512
    fanouts: tuple[Size, ...] = (8, 4)

    pairwise: ClassVar[bool] = False  # Whether the loss compares all pairs of nodes.
    extra_hops: ClassVar[int] = 0  # How far the loss looks beyond the encoder.
    encoder_options: ClassVar[dict[str, Any]] = {}

    @property
    def network(self) -> Any:
        """The encoder that the settings describe."""
        widths = (*self.hidden, self.width)
        return nn.encoder(self.encoder, widths, activation=self.activation, **self.encoder_options)

    def configure(self, graph: HostGraph) -> Self:
        sample_size = self.sample_size if self.pairwise else None
        return self.replace(
            training=choose_training(self.training, graph, sample_size),
            # A user's encoder expects the user's columns.
            components=self._resolve_components(graph, isinstance(self.encoder, str)),
        )

    def prepare(self, statistics: Statistics, graph: GraphLike) -> Any:
        graph = resolve_graph(graph)
        scaled = transform_graph(statistics["features"], graph)
        if isinstance(graph, Graph):
            return Sampler.of(scaled, neighbourhoods=self.training == "minibatch")
        # A user's encoder gets dense features if the user gave dense ones.
        if not (isinstance(self.encoder, str) or any(map(sp.issparse, graph.nodes.values()))):
            scaled = scaled.replace(features=dense(scaled.features))
        sampler = Sampler.of(scaled, neighbourhoods=self.training == "minibatch")
        if self.training != "minibatch" or isinstance(self.encoder, str):
            return sampler
        if (depth := nn.depth(self.network, sampler.graph)) is None:
            _log.warning("The encoder looks further than any minibatch. It gets `fanouts` hops.")
        return dataclasses.replace(sampler, depth=len(self.fanouts) if depth is None else depth)

    def batch(self, key: PRNGKeyArray, data: Sampler) -> Batch:
        """Draw what one step trains on."""
        if self.training == "minibatch":
            return data.neighbourhoods(
                key, self.batch_size, self._extend_fanouts(data, self.extra_hops)
            )
        return data.nodes(key, self.sample_size) if self.training == "sampled" else data.whole()

    def init(self, key: PRNGKeyArray, data: PyTree) -> tuple[Params, State]:
        params, running = nn.init(self.network, key, data.graph)
        return {"encoder": params}, {"running": running} if running else {}

    def output_width(self, data: GraphInputs) -> int:
        """Return the encoder's real width, which for a user's own need not be `width`."""
        return nn.output_width(self.network, data.graph)

    def encode(
        self, params: Params, state: State, key: PRNGKeyArray, graph: Graph
    ) -> tuple[Array, State]:
        """Run the encoder for training. Returns a row for each node, and the next state.

        Its running statistics are `state["running"]`. In a minibatch they follow the roots, since
        the other nodes' neighbourhoods are cut short.
        """
        is_minibatch = graph.cut_degrees is not None
        roots = jnp.arange(len(graph.node_mask)) < self.batch_size if is_minibatch else None
        encoder = self.network, params["encoder"], state.get("running", {})
        h, running = nn.train(*encoder, key, graph, roots)
        return h, state | {"running": running} if running else state

    def embed(self, params: Params, state: State, data: GraphInputs) -> Embeddings:
        running = state.get("running", {}) if isinstance(state, dict) else {}
        return nn.embed(self.network, params["encoder"], running, data.graph)

    def embed_batch(
        self, params: Params, state: State, key: PRNGKeyArray, data: PyTree, wanted: Array
    ) -> tuple[Array, Array, Array, State]:
        sampler = getattr(data, "sampler", data)
        (batch_key, key) = jax.random.split(key)
        batch = sampler.whole()
        if self.training == "minibatch":
            batch = sampler.neighbourhoods(
                batch_key, self.batch_size, self._extend_fanouts(sampler), wanted
            )
        h, state = self.encode(params, state, key, batch.graph)
        return batch.select(h), batch.numbers, batch.mask, state

    def _extend_fanouts(self, data: Sampler, extra: int = 0) -> tuple[int, ...]:
        depth = (len(self.hidden) + 1 if data.depth is None else max(data.depth, 1)) + extra
        fanouts = self.fanouts[:depth] or (8,)
        while len(fanouts) < depth:
            fanouts += (fanouts[-1] if math.prod(fanouts) * fanouts[-1] <= _MAX_LEAVES else 1,)
        return fanouts
