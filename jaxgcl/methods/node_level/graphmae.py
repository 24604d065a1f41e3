"""GraphMAE (Hou et al. 2022)."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxgcl import augment, losses, nn
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.node_level.message_passing import MessagePassing
from jaxgcl.ops.sparse_matmul import dense
from jaxgcl.optimizers import Adam
from jaxgcl.sampling import Sampler
from jaxgcl.settings import Positive, Rate, Size


class GraphMAE(MessagePassing):
    """Hide some nodes' features, and rebuild them from their neighbours' embeddings.

    Attributes:
        mask_rate: The fraction of nodes that are hidden.
        replace_rate: The fraction of those that get another node's features, not the mask token.
        power: Of the cosine error, the paper's γ. A higher one stresses the hard nodes.
        heads: The attention heads of the encoder, if it is `"gat"`. The decoder has one.
        dropout: Of each built-in layer's input.
        attention_dropout: Of the attention weights.
    """

    width: Size = 512
    components: Size | Literal["auto"] | None = "auto"
    encoder: nn.AnyEncoder = "gat"
    activation: nn.Activation = "prelu"
    fanouts: tuple[Size, ...] = (4, 4, 2)
    mask_rate: Rate = 0.5
    replace_rate: Rate = 0.05
    power: Positive = 3
    heads: Size = 4
    dropout: Rate = 0.2
    attention_dropout: Rate = 0.1

    steps: ClassVar[int] = 300
    optimizer: ClassVar[Adam] = Adam(l2=2e-4)
    extra_hops: ClassVar[int] = 1

    @property
    def network(self) -> Any:
        options: dict[str, Any] = {"activation": self.activation, "dropout": self.dropout}
        if self.encoder == "gat":
            options |= {"heads": self.heads, "attention_dropout": self.attention_dropout}
        return nn.encoder(self.encoder, (*self.hidden, self.width), **options)

    def init(self, key: PRNGKeyArray, data: Sampler) -> tuple[Params, State]:
        encoder_key, bridge_key, decoder_key = jax.random.split(key, 3)
        params, state = super().init(encoder_key, data)
        graph, width = data.graph, self.output_width(data)
        h = jnp.zeros((len(graph.node_mask), width))
        return params | {
            "token": jnp.zeros(graph.num_columns),
            "bridge": jax.nn.initializers.glorot_uniform()(bridge_key, (width, width)),
            "decoder": self._build_decoder(data).init(decoder_key, graph.replace(features=h)),
        }, state

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Sampler
    ) -> tuple[Scalar, State]:
        batch_key, mask_key, swap_key, decoder_key = jax.random.split(key, 4)
        batch = self.batch(batch_key, data)
        graph, draw = batch.graph, batch.uniform(mask_key)
        hidden = graph.node_mask & (draw < self.mask_rate)
        swapped = hidden & (draw < self.mask_rate * self.replace_rate)
        view = augment.shuffle_rows(swap_key, graph, among=swapped)
        view = augment.mask_rows(view, hidden & ~swapped, params["token"])
        h, state = self.encode(params, state, swap_key, view)
        codes = graph.replace(features=h @ params["bridge"] * ~hidden[:, None])
        reconstruction, _ = nn.train(
            self._build_decoder(data), params["decoder"], {}, decoder_key, codes
        )
        pair = map(batch.select, (reconstruction, dense(graph.features)))
        return losses.scaled_cosine(*pair, self.power, batch.mask & hidden[batch.anchors]), state

    def _build_decoder(self, data: Sampler) -> nn.GAT:
        rates = {"dropout": self.dropout, "attention_dropout": self.attention_dropout}
        return nn.GAT((data.graph.num_columns,), activate_last=False, **rates)  # type: ignore[arg-type]
