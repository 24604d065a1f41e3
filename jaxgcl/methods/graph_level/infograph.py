"""InfoGraph (Sun et al. 2020), which gives one embedding per graph."""

from typing import Any, ClassVar

import flax.linen
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import losses, nn
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.graph_level.base import WholeGraphs
from jaxgcl.sampling import Batches
from jaxgcl.settings import Size


class _Head(flax.linen.Module):
    """Three ReLU layers, plus a linear shortcut."""

    @flax.linen.compact
    def __call__(self, x: Array) -> Array:
        h = x
        for _ in range(3):
            h = jax.nn.relu(nn.Linear(x.shape[1])(h))
        return h + nn.Linear(x.shape[1])(x)


class InfoGraph(WholeGraphs):
    """Tell each graph's own nodes from the other nodes of a batch, by its pooled embedding.

    A graph's embedding has every layer's output, and so `layers * width` columns.
    """

    batch_size: Size = 128

    steps: ClassVar[int] = 200
    encoder_options: ClassVar[dict[str, Any]] = {"keep_layers": True, "batch_norm": "after"}

    def init(self, key: PRNGKeyArray, data: Batches) -> tuple[Params, State]:
        encoder_key, *keys = jax.random.split(key, 3)
        params, state = super().init(encoder_key, data)
        h = jnp.zeros((1, self.output_width(data)))
        node_head, graph_head = (_Head().init(key, h) for key in keys)
        return params | {"local": node_head, "global": graph_head}, state

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Batches
    ) -> tuple[Scalar, State]:
        batch_key, key = jax.random.split(key)
        batch = data.draw(batch_key)
        h, state = self.encode(params, state, key, batch.graph)
        nodes: Any = _Head().apply(params["local"], h)
        graphs: Any = _Head().apply(params["global"], self.pool(h, batch.graph, batch))
        return losses.jensen_shannon_pairs(nodes, graphs, batch.graph.membership, batch.mask), state
