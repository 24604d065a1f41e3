"""AD-GCL (Suresh et al. 2021), in which a second player learns which edges to drop."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import losses, nn
from jaxgcl.graph.graph import Graph
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.graph_level.base import WholeGraphs
from jaxgcl.sampling import Batches, GraphBatch
from jaxgcl.settings import Positive, Size, Weight


class ADGCL(WholeGraphs):
    """Match each graph with the view of it that an adversary has made as hard as it could.

    The adversary has an encoder of the same kind, and gives each edge a weight from 0 to 1.

    Attributes:
        penalty: What the adversary pays for the fraction of edges that it drops, the paper's λ.
        scorer_width: The hidden width of its network that scores an edge from both ends.
        temperature: Of the InfoNCE loss.
    """

    layers: Size = 5
    penalty: Weight = 5.0
    scorer_width: Size = 64
    temperature: Positive = 0.2
    batch_size: Size = 32

    steps: ClassVar[int] = 1000
    encoder_options: ClassVar[dict[str, Any]] = {"batch_norm": True, "activate_last": False}

    def rivals(self) -> dict[str, Callable[..., tuple[Scalar, State]]]:
        return {"adversary": self.adversary_loss}

    def init(self, key: PRNGKeyArray, data: Batches) -> tuple[Params, State]:
        keys, width = jax.random.split(key, 4), self.output_width(data)
        (encoder, state), (adversary, adversary_state) = (
            nn.init(self.network, k, data.graph) for k in keys[:2]
        )
        head = nn.Head(width, width, "relu").init(keys[2], jnp.zeros(width))
        scorer = nn.Head(self.scorer_width, 1, "relu").init(keys[3], jnp.zeros(2 * width))
        params = {
            "encoder": encoder,
            "head": head,
            "adversary": {"encoder": adversary, "scorer": scorer},
        }
        return params, {"encoder": state, "adversary": adversary_state}

    def adversary_loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Batches
    ) -> tuple[Scalar, State]:
        """Return the penalty for dropped edges, minus the encoder's loss."""
        batch_key, key, *_ = jax.random.split(key, 4)
        batch, adversary = data.draw(batch_key), params["adversary"]
        graph, key = batch.graph, jax.random.fold_in(key, 1)
        h, running = nn.train(self.network, adversary["encoder"], state["adversary"], key, graph)
        edge_weights = self._sample_edge_weights(adversary, key, graph, h)
        views = graph.replace(weights=graph.weights * edge_weights), graph
        rows = [nn.embed(self.network, params["encoder"], state["encoder"], g) for g in views]
        counts = (
            jnp.stack([1 - edge_weights, jnp.ones_like(edge_weights)], 1)
            * (graph.weights > 0)[:, None]
        )
        per_node = jax.ops.segment_sum(counts, graph.receivers, len(graph.node_mask))
        dropped, edges = nn.pool(per_node, graph, "sum", len(batch.mask)).T
        dropped_fraction = losses.masked_mean(dropped / jnp.maximum(edges, 1), edges > 0)
        loss = self.penalty * dropped_fraction - self._compute_contrastive_loss(params, rows, batch)
        return loss, state | {"adversary": running}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Batches
    ) -> tuple[Scalar, State]:
        batch_key, key, *keys = jax.random.split(key, 4)
        batch, adversary, rows = data.draw(batch_key), params["adversary"], []
        graph = batch.graph
        h = nn.embed(self.network, adversary["encoder"], state["adversary"], graph)
        # The clean view comes last, since the running statistics follow the newest batch.
        views = (
            graph.replace(
                weights=graph.weights * self._sample_edge_weights(adversary, key, graph, h)
            ),
            graph,
        )
        for key, view in zip(keys, views, strict=True):
            h, state = self.encode(params, state, key, view)
            rows.append(h)
        return self._compute_contrastive_loss(params, rows, batch), state

    def encode(
        self, params: Params, state: State, key: PRNGKeyArray, graph: Graph
    ) -> tuple[Array, State]:
        h, running = super().encode(params, state["encoder"], key, graph)
        return h, state | {"encoder": running}

    def embed(self, params: Params, state: State, data: Batches) -> Array:
        return super().embed(params, state["encoder"], data)

    def _sample_edge_weights(
        self, adversary: Params, key: PRNGKeyArray, graph: Graph, h: Array
    ) -> Array:
        """Draw how much of each edge is kept: a Bernoulli variable, relaxed to have a gradient."""
        endpoints = jnp.hstack([h[graph.senders], h[graph.receivers]])
        logits: Any = nn.Head(self.scorer_width, 1, "relu").apply(adversary["scorer"], endpoints)
        return jax.nn.sigmoid(logits[:, 0] + jax.random.logistic(key, graph.weights.shape))

    def _compute_contrastive_loss(
        self, params: Params, rows: list[Array], batch: GraphBatch
    ) -> Scalar:
        head: Any = nn.Head(rows[0].shape[1], rows[0].shape[1], "relu")
        u, v = (head.apply(params["head"], self.pool(h, batch.graph, batch)) for h in rows)
        one, other = (
            losses.decoupled_info_nce(*pair, self.temperature, batch.mask)
            for pair in ((u, v), (v, u))
        )
        return (one + other) / 2
