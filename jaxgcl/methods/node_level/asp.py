"""ASP (Chen and Kou 2023): attribute and long-range views, at any level of homophily."""

import dataclasses
import logging
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import losses
from jaxgcl.devices import is_traced
from jaxgcl.graph.host_graph import GraphLike, HostGraph, resolve_graph, to_host_graph
from jaxgcl.methods.base import Embeddings, Method, Params, Scalar, State, Statistics
from jaxgcl.methods.node_level.asp_inputs import ASPInputs
from jaxgcl.methods.node_level.message_passing import Training, choose_training
from jaxgcl.optimizers import Adam
from jaxgcl.preprocess import Centring, edge_agreement
from jaxgcl.preprocess.features import transform_graph
from jaxgcl.preprocess.knn_graph import Distance, attribute_graph
from jaxgcl.sampling import sample
from jaxgcl.settings import Count, Positive, Rate, Size, Weight

_log = logging.getLogger(__name__)


class ASP(Method):
    """Contrast linear views: the graph, its attribute graph, and a long-range view of either.

    `prepare` leaves out the work for a loss weight or a rate of 0. If one of those is then traced
    and positive, the loss is NaN: prepare the data with that value.

    Attributes:
        variant: `"homophilous"` takes the long-range view over the graph, and `"heterophilous"`
            over the attribute graph. `"auto"` chooses by `preprocess.edge_agreement`.
        hops: The paper's p. By default, 2 for the homophilous variant and 0 for the other.
        long_hops: The paper's l.
        neighbours: The paper's k.
        distance: Between features, for the attribute graph.
        centred: Subtract the columns' means, and divide by one deviation. Without it, as in the
            paper, a mean that many columns share can make training worse than none.
        directed_neighbours: A node only sends to its neighbours, as in the authors' code.
        loss_weights: Of the attribute, structure and cross losses. One at 0 is not computed.
        dropout: The rate of input dropout, drawn anew for each of the five terms.
        dropout_by: Whether it drops single entries or whole columns.
        edge_rates: The rates of dropping edges of the graph and of the attribute graph.
        training: As for GCA. `"minibatch"` needs column dropout and no edge dropping.
        sample_size: The nodes in a step's loss, unless training is exact.
    """

    components: Size | Literal["auto"] | None = "auto"
    variant: Literal["auto", "homophilous", "heterophilous"] = "auto"
    hops: Count | None = None
    long_hops: Size = 10
    neighbours: Size = 20
    distance: Distance = "cosine"
    centred: bool = True
    directed_neighbours: bool = False
    loss_weights: tuple[Weight, Weight, Weight] = (1, 1, 1)
    temperature: Positive = 1
    dropout: Rate = 0.5
    dropout_by: Literal["entry", "column"] = "column"
    edge_rates: tuple[Rate, Rate] = (0, 0)
    training: Training = "auto"
    sample_size: Size = 1024

    steps: ClassVar[int] = 100
    optimizer: ClassVar[Adam] = Adam(l2=1e-5)
    # Each loss, as indices in (H_o, H_a, H_õ, H_s).
    pairs: ClassVar[tuple[tuple[int, int], ...]] = (0, 1), (2, 3), (0, 2)

    def configure(self, graph: HostGraph) -> Self:
        variant = self.variant
        training = choose_training(self.training, graph, self.sample_size)
        if not any(self.loss_weights):
            raise ValueError("`loss_weights` are all 0, which leaves nothing to train.")
        if variant == "auto":
            homophily = edge_agreement(graph).homophily
            variant = "homophilous" if homophily > 0.4 else "heterophilous"
            _log.info("ASP chose its %s variant: homophily measures %.2f.", variant, homophily)
        if training == "minibatch" and self._has_random_views:
            if self.training != "auto":
                raise ValueError("Minibatches need `dropout_by` 'column' and `edge_rates` of 0.")
            training = "sampled"
            _log.info("Training is sampled instead, since these views are drawn over the graph.")
        is_small = _is_small(graph.num_nodes, graph.num_columns)
        return self.replace(
            variant=variant,
            training=training,
            hops=2 * (variant == "homophilous") if self.hops is None else self.hops,
            components=self._resolve_components(graph, training == "minibatch" and not is_small),
        )

    def calibrate(self, graph: HostGraph) -> Statistics:
        statistics = super().calibrate(graph)
        if statistics["features"].basis or not self.centred:  # Components are centred already.
            return statistics
        return statistics | {
            "centring": Centring.fit(statistics["features"].apply(to_host_graph(graph)))
        }

    def prepare(self, statistics: Statistics, graph: GraphLike) -> ASPInputs:
        graph, centering = resolve_graph(graph), statistics.get("centring")
        scaled = transform_graph(statistics["features"], graph)
        # Scaling can change which entries are zero, and that is all that Jaccard reads.
        source: Any = graph if self.distance == "jaccard" else scaled
        attributes = attribute_graph(
            source, self.neighbours, self.distance, directed=self.directed_neighbours
        )
        if isinstance(attributes, HostGraph):
            attributes = attributes.upload(
                np.empty((graph.num_nodes, 0)), pad_to=len(scaled.node_mask)
            )
        data = ASPInputs(
            graph=scaled,
            attributes=attributes.replace(features=jnp.zeros((0, 0))),
            centering=jax.device_put(centering),
            node_count=scaled.node_mask.sum(),
            hops=(self.hops or 0, self.long_hops),
            long_over_graph=self.variant == "homophilous",
            losses=tuple(
                i for i, weight in enumerate(self.loss_weights) if _may_be_nonzero(weight)
            ),
        )
        is_small = (
            _is_small(graph.num_nodes, scaled.num_columns)
            if isinstance(graph, HostGraph)
            else False
        )
        if (
            is_small or (isinstance(graph, HostGraph) and self.training == "minibatch")
        ) and not self._has_random_views:
            return data.propagate_features()
        return data

    def init(self, key: PRNGKeyArray, data: ASPInputs) -> tuple[Params, State]:
        columns = data.graph.features.shape[1]
        # PyTorch's default, for Θ_a, Θ_õ and Θ_s. The last row of each is its bias.
        shape = (3, columns + 1, self.width)
        thetas = jax.random.uniform(key, shape, minval=-1) / columns**0.5
        return dict(zip(("attribute", "plain", "structure"), thetas, strict=True)), {}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: ASPInputs
    ) -> tuple[Scalar, State]:
        sample_key, key = jax.random.split(key)
        rows: Array | slice = slice(None)
        mask = data.graph.node_mask
        if self.training != "exact":
            rows, mask = sample(sample_key, data.node_count, min(self.sample_size, len(mask)))
        # Settings may have changed since `prepare`. Traced ones cannot select another program.
        if not is_traced(self):
            indices = tuple(
                i for i, weight in enumerate(self.loss_weights) if _may_be_nonzero(weight)
            )
            propagated = None if self._has_random_views else data.propagated
            data = dataclasses.replace(data, losses=indices, propagated=propagated)
        h = data.draw_views(params, rows, key, self.dropout, self.dropout_by, self.edge_rates)
        active = [self.pairs[i] for i in data.losses]
        used = sorted({view for pair in active for view in pair})
        pairs = tuple((used.index(u), used.index(v)) for u, v in active)
        terms = losses.asp_info_nce_pairs([h[i] for i in used], pairs, self.temperature, mask)
        loss = jnp.sum(terms * jnp.array([self.loss_weights[i] for i in data.losses]))
        ignored = [weight for i, weight in enumerate(self.loss_weights) if i not in data.losses]
        ignored += self._get_view_rates() if data.propagated else []
        return jnp.where(jnp.any(jnp.array(ignored)), jnp.nan, loss), state

    def embed(self, params: Params, state: State, data: ASPInputs) -> Embeddings:
        return data.embed(params)

    def _get_view_rates(self) -> list[float]:
        """Return the rates of what is dropped before propagation."""
        return [*self.edge_rates, *[self.dropout] * (self.dropout_by == "entry")]

    @property
    def _has_random_views(self) -> bool:
        return any(map(_may_be_nonzero, self._get_view_rates()))


def _may_be_nonzero(setting: float) -> bool:
    return is_traced(setting) or bool(np.any(setting))


def _is_small(node_count: int, column_count: int) -> bool:
    """Return whether the propagated features, which are dense, are small enough to hold."""
    return node_count * column_count <= 2**27
