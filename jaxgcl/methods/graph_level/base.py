"""What the methods that embed whole graphs share: batches of graphs, an encoder and pooling."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import nn
from jaxgcl.graph.batching import Batches, GraphBatch, count_graphs
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, resolve_graph
from jaxgcl.methods.base import Embeddings, Method, Params, State, Statistics
from jaxgcl.preprocess.features import transform_graph
from jaxgcl.preprocess.scaling import Scaling
from jaxgcl.settings import Size


class WholeGraphs(Method):
    """The base of methods that give one embedding per graph of a union. `data` is `Batches`.

    A graph's embedding is the sum of the encoder's rows over its nodes. `state` is the encoder's.

    Attributes:
        encoder: The name of a built-in encoder, or a module; see `gcl.nn.init`.
        layers: A built-in encoder's depth. Each layer is `width` wide, and has batch norm.
        batch_size: The most graphs in a batch. Batches are drawn up once, at random.
    """

    width: Size = 32
    scaling: Scaling = "none"
    encoder: nn.AnyEncoder = "gin"
    layers: Size = 3
    if TYPE_CHECKING:
        batch_size: Size = 128
    else:
        batch_size = 128  # A subclass makes it a setting by annotating it.

    encoder_options: ClassVar[dict[str, Any]] = {"keep_layers": True, "batch_norm": True}

    @property
    def network(self) -> Any:
        """The encoder that the settings describe."""
        return nn.encoder(self.encoder, (self.width,) * self.layers, **self.encoder_options)

    def calibrate(self, graph: HostGraph) -> Statistics:
        count_graphs(graph)  # Refuses anything but a union, before any work.
        return super().calibrate(graph) | {"vocabulary": getattr(graph, "vocabulary", None)}

    def prepare(self, statistics: Statistics, graph: GraphLike) -> Batches:
        if isinstance(host := resolve_graph(graph), Graph):
            return Batches.from_union(transform_graph(statistics["features"], host))
        fitted_labels = statistics.get("vocabulary")
        labels = getattr(host, "vocabulary", None)
        if fitted_labels and labels and fitted_labels != labels:
            raise ValueError(
                "The columns of these graphs stand for other labels than those that the model was "
                "fitted on. Read them with `read_tu(folder, like=training_folder)`."
            )
        host = host.with_features(statistics["features"].apply(host))
        if host.membership is None:  # A lone graph can be embedded, though not trained on.
            host = dataclasses.replace(host, membership=np.zeros(host.num_nodes, int))
        return Batches.of(host, self.batch_size)

    def num_rows(self, graph: HostGraph) -> int:
        return 1 if graph.membership is None else count_graphs(graph)

    def init(self, key: PRNGKeyArray, data: Batches) -> tuple[Params, State]:
        params, state = nn.init(self.network, key, data.graph)
        return {"encoder": params}, state

    def output_width(self, data: Batches) -> int:
        """Return the width of the encoder's rows."""
        return nn.output_width(self.network, data.graph)

    def encode(
        self, params: Params, state: State, key: PRNGKeyArray, graph: Graph
    ) -> tuple[Array, State]:
        """Run the encoder for training. Returns a row for each node, and the next state."""
        return nn.train(self.network, params["encoder"], state, key, graph)

    def pool(self, h: Array, graph: Graph, batch: GraphBatch) -> Array:
        """Pool the rows of a view of a batch into a row for each slot."""
        return nn.pool(h, graph, "sum", len(batch.mask))

    def embed(self, params: Params, state: State, data: Batches) -> Embeddings:
        def embed_graphs(batch: GraphBatch) -> Array:
            h = nn.embed(self.network, params["encoder"], state, batch.graph)
            return self.pool(h, batch.graph, batch)

        return data.map(embed_graphs)

    def embed_batch(
        self, params: Params, state: State, key: PRNGKeyArray, data: Batches, wanted: Array
    ) -> tuple[Array, Array, Array, State]:
        batch_key, key = jax.random.split(key)
        batch = data.draw(batch_key)
        h, state = self.encode(params, state, key, batch.graph)
        return self.pool(h, batch.graph, batch), batch.numbers, batch.mask, state
