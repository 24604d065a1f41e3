"""The base of the methods that learn a vector for each node."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, resolve_graph, to_host_graph
from jaxgcl.methods.base import (
    MemoryEstimate,
    Method,
    Params,
    State,
    Statistics,
    compute_embeddings,
)
from jaxgcl.methods.link_level.inputs import LinkInputs
from jaxgcl.ops.chunking import is_device_sized
from jaxgcl.preprocess.interaction_graph import InteractionGraph
from jaxgcl.settings import Size


class LinkMethod(Method):
    """A base for methods whose inner product scores a pair of nodes. Direction is ignored.

    The model stores its graph by id. `embed` adds the edges that it is given to those, so a new
    node needs only its own edges.

    Attributes:
        source: The node type that gets recommendations. By default, the first edge's sender's.
        target: The node type that is recommended. By default, that edge's receiver's.
    """

    components: Size | None = None
    source: str | None = None
    target: str | None = None

    def calibrate(self, graph: HostGraph) -> Statistics:
        graph = to_host_graph(graph)
        if not graph.num_edges:
            raise ValueError("The graph has no edges, so there are no links to learn from.")
        settings = self.scaling, self.components, self.source, self.target
        catalog = InteractionGraph.fit(graph, *settings)
        if not catalog.weights.any():
            raise ValueError(
                "Every edge has a negative or low rating, so there are no likes to learn from. "
                "To count every edge as one, set `rating` to ''."
            )
        return {"catalog": catalog}

    def prepare(self, statistics: Statistics, graph: GraphLike) -> LinkInputs:
        if isinstance(graph := resolve_graph(graph), Graph):
            raise ValueError(
                f"{type(self).__name__} merges a graph into its own by id, which cannot be traced. "
                "Call `model.method.prepare` on the host, and transform `model.method.embed`."
            )
        return LinkInputs.from_graph(*statistics["catalog"].merge_graph(graph))

    def needs(self, graph: HostGraph) -> MemoryEstimate:
        return MemoryEstimate(device=self.training_bytes(graph.num_nodes, graph.num_edges))

    def training_bytes(self, nodes: ArrayLike, edges: ArrayLike) -> Any:
        """Estimate the minimum memory to train: vectors with their moments, and edge lists."""
        return 4 * 8 * self.width * nodes + 100 * edges

    def embedded(self, params: Params, state: State, catalog: InteractionGraph) -> np.ndarray:
        """Return a row for each node of `catalog`, which may be larger than memory."""
        byte_count = 4 * self.width * len(catalog.ids) + catalog.features.nbytes
        on_device = is_device_sized(byte_count + 40 * len(catalog.pairs))
        data = LinkInputs.from_graph(catalog) if on_device else LinkInputs.from_large_graph(catalog)
        return compute_embeddings(self, params, state, data)[: len(catalog.ids)]
