"""GraphCL (You et al. 2020), which gives one embedding per graph."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import augment, losses, nn
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.graph_level.base import WholeGraphs
from jaxgcl.optimizers import Adam
from jaxgcl.sampling import Batches
from jaxgcl.settings import Positive, Rate, Size

_AUGMENTATIONS: dict[str, Any] = {
    "nodes": augment.drop_nodes,
    "edges": augment.drop_edges,
    "columns": augment.mask_columns,
    "subgraph": augment.walk_subgraph,
}


class GraphCL(WholeGraphs):
    """Match each graph of a batch with a corrupted copy of itself.

    A graph's embedding has every layer's output, and so `layers * width` columns.

    Attributes:
        augmentation: What the copy loses.
        rate: The fraction that it loses.
        temperature: Of the InfoNCE loss.
    """

    augmentation: Literal["nodes", "edges", "columns", "subgraph"] = "nodes"
    rate: Rate = 0.1
    temperature: Positive = 0.2
    batch_size: Size = 128

    steps: ClassVar[int] = 200
    optimizer: ClassVar[Adam] = Adam(learning_rate=0.01)

    def init(self, key: PRNGKeyArray, data: Batches) -> tuple[Params, State]:
        encoder_key, head_key = jax.random.split(key)
        params, state = super().init(encoder_key, data)
        h = jnp.zeros((1, self.output_width(data)))
        return params | {"head": self._build_head(h).init(head_key, h)}, state

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Batches
    ) -> tuple[Scalar, State]:
        batch_key, *keys = jax.random.split(key, 3)
        batch = data.draw(batch_key)
        # The clean view comes last, since the running statistics follow the newest batch.
        views = _AUGMENTATIONS[self.augmentation](keys[0], batch.graph, self.rate), batch.graph
        outputs: list[Any] = []
        for key, view in zip(keys, views, strict=True):
            h, state = self.encode(params, state, key, view)
            outputs.append(self._build_head(h).apply(params["head"], self.pool(h, view, batch)))
        copy, clean = outputs
        return losses.decoupled_info_nce(clean, copy, self.temperature, batch.mask), state

    def _build_head(self, h: Array) -> nn.Head:
        return nn.Head(h.shape[1], h.shape[1], "relu")
