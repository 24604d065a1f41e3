"""MVGRL (Hassani and Khasahmadi 2020), with a sparse diffusion in place of a dense inverse."""

from typing import ClassVar

import flax.linen
import jax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxgcl import augment, nn
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.propagation import diffuse
from jaxgcl.methods.base import Embeddings, Method, Params, Scalar, State
from jaxgcl.methods.node_level.dgi import compute_infomax_loss, init_scorer
from jaxgcl.nn.layers import Bias, activate
from jaxgcl.settings import Rate, Size


class _Encoders(flax.linen.Module):
    width: int
    hops: int

    @flax.linen.compact
    def __call__(self, graph: Graph, teleport: ArrayLike) -> tuple[Array, Array]:
        # The authors add self-loops twice. Halving the other weights normalises to the same.
        local = nn.GCN((self.width,), "prelu")(graph.replace(weights=graph.weights / 2))
        x = nn.Linear(self.width, use_bias=False)(graph.features)
        return local, activate("prelu", diffuse(graph, x, teleport, self.hops) + Bias()(self.width))


class MVGRL(Method):
    """Contrast a one-hop and a diffusion encoder, each against the other's summary.

    Each step takes the whole graph, where the authors take windows of 2,000 nodes.

    Attributes:
        teleport: The restart probability of the personalised PageRank diffusion.
        hops: The iterations that compute it.
    """

    width: Size = 512
    patience: Size | None = 20
    teleport: Rate = 0.2
    hops: Size = 10

    steps: ClassVar[int] = 200

    def init(self, key: PRNGKeyArray, data: Graph) -> tuple[Params, State]:
        encoder_key, scorer_key = jax.random.split(key)
        encoders = _Encoders(self.width, self.hops).init(encoder_key, data, self.teleport)
        return {"encoders": encoders, "scorer": init_scorer(scorer_key, self.width)}, {}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Graph
    ) -> tuple[Scalar, State]:
        true, false = (
            self._encode_views(params, g) for g in (data, augment.shuffle_rows(key, data))
        )
        a, b = (
            compute_infomax_loss(params["scorer"], true[1 - i], true[i], false[i], data.node_mask)
            for i in range(2)
        )
        return (a + b) / 2, state

    def embed(self, params: Params, state: State, data: Graph) -> Embeddings:
        local, diffused = self._encode_views(params, data)
        return local + diffused

    def _encode_views(self, params: Params, graph: Graph) -> tuple[Array, Array]:
        return _Encoders(self.width, self.hops).apply(params["encoders"], graph, self.teleport)  # type: ignore[return-value]
