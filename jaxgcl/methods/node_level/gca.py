"""GCA (Zhu et al. 2021), and GRACE (Zhu et al. 2020), which is GCA without adaptivity."""

from typing import Any, ClassVar, Literal, NamedTuple

import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxgcl import augment, losses, nn
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike
from jaxgcl.methods.base import Params, Scalar, State, Statistics
from jaxgcl.methods.node_level.message_passing import MessagePassing, corrupt
from jaxgcl.optimizers import Adam
from jaxgcl.preprocess import centrality_scores
from jaxgcl.sampling import Sampler
from jaxgcl.settings import Positive, Rate, Size


class GCAInputs(NamedTuple):
    """The graph, with the scores of whatever is dropped adaptively."""

    sampler: Sampler
    edge_scores: Float[Array, " edges"] | None
    column_scores: Float[Array, " columns"] | None

    @property
    def graph(self) -> Graph:
        return self.sampler.graph


class GCA(MessagePassing):
    """Make an encoder agree on two corrupted views of the graph that keep what is central.

    Attributes:
        centrality: What makes a node important.
        adaptive_edges: Drop unimportant edges more often. Otherwise, uniformly.
        adaptive_columns: The same for feature columns.
        edge_rates: The two views' base rates of dropping edges.
        column_rates: The two views' base rates of masking columns.
        cap: The highest adaptive rate.
        head_width: The hidden width of the projection head.
        temperature: Of the InfoNCE loss.
    """

    width: Size = 512
    components: Size | Literal["auto"] | None = "auto"
    sample_size: Size = 1024
    centrality: centrality_scores.Centrality = "degree"
    adaptive_edges: bool = True
    adaptive_columns: bool = True
    edge_rates: tuple[Rate, Rate] = (0.3, 0.4)
    column_rates: tuple[Rate, Rate] = (0.1, 0.2)
    cap: Rate = 0.7
    head_width: Size = 256
    temperature: Positive = 0.4

    steps: ClassVar[int] = 200
    optimizer: ClassVar[Adam] = Adam(l2=1e-5)
    pairwise: ClassVar[bool] = True

    def prepare(self, statistics: Statistics, graph: GraphLike) -> GCAInputs:
        sampler = super().prepare(statistics, graph)
        edge_scores = None
        column_scores = None
        if not (self.adaptive_edges or self.adaptive_columns):
            return GCAInputs(sampler, None, None)
        phi = centrality_scores.centrality(sampler.graph, self.centrality)
        if self.adaptive_edges:
            edge_scores = centrality_scores.edge_scores(sampler.graph, phi)
        if self.adaptive_columns:
            uses_raw_columns = graph.num_columns and statistics["features"].basis is None
            column_scores = centrality_scores.column_scores(
                graph if uses_raw_columns else sampler.graph, phi
            )
        return GCAInputs(sampler, *jax.device_put((edge_scores, column_scores)))

    def init(self, key: PRNGKeyArray, data: GCAInputs) -> tuple[Params, State]:
        encoder_key, head_key = jax.random.split(key)
        params, state = super().init(encoder_key, data)
        h = jax.numpy.zeros((1, self.output_width(data)))
        return params | {"head": self._build_head(h).init(head_key, h)}, state

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: GCAInputs
    ) -> tuple[Scalar, State]:
        batch_key, *keys = jax.random.split(key, 3)
        batch = self.batch(batch_key, data.sampler)
        views: list[Any] = []
        edge_rate: ArrayLike
        column_rate: ArrayLike
        for key, edge_rate, column_rate in zip(
            keys, self.edge_rates, self.column_rates, strict=True
        ):
            if data.edge_scores is not None:
                scores = data.edge_scores[batch.edges]
                edge_rate = augment.adaptive_rates(scores, edge_rate, self.cap)
            if data.column_scores is not None:
                column_rate = augment.adaptive_rates(data.column_scores, column_rate, self.cap)
            graph = corrupt(key, batch.graph, edge_rate, column_rate)
            h, state = self.encode(params, state, key, graph)
            views.append(self._build_head(h).apply(params["head"], batch.select(h)))
        u, v = views
        return losses.info_nce(u, v, self.temperature, batch.mask), state

    def _build_head(self, h: Array) -> nn.Head:
        return nn.Head(self.head_width, h.shape[1], cosines_only=True)


class GRACE(GCA):
    """GCA with edges and columns dropped uniformly."""

    adaptive_edges: bool = False
    adaptive_columns: bool = False
