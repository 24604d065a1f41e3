"""Deep Graph Infomax (Veličković et al. 2019)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import augment, losses, nn
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.node_level.message_passing import MessagePassing
from jaxgcl.sampling import Sampler
from jaxgcl.settings import Size


def init_scorer(key: PRNGKeyArray, width: int) -> Params:
    """Return the parameters of the bilinear score `hᵀ B s + c`."""
    # The authors' Glorot limit, which counts fans over a tensor of shape [1, width, width].
    limit = (6 / (width * width + width)) ** 0.5
    return {"B": limit * jax.random.uniform(key, (width, width), minval=-1), "c": jnp.zeros(())}


def compute_infomax_loss(
    scorer: Params, summarised: Array, true: Array, false: Array, mask: Array
) -> Scalar:
    """Tell true rows from false ones by their scores against the summary of `summarised`."""
    direction = scorer["B"] @ jax.nn.sigmoid(losses.masked_mean(summarised, mask))
    true, false = (jnp.sum(h * direction, 1) + scorer["c"] for h in (true, false))
    return losses.jensen_shannon(true, false, mask)


class DGI(MessagePassing):
    """Tell the nodes of the graph from those of a copy whose features are shuffled."""

    width: Size = 512
    hidden: tuple[Size, ...] = ()
    activation: nn.Activation = "prelu"

    def init(self, key: PRNGKeyArray, data: Sampler) -> tuple[Params, State]:
        encoder_key, scorer_key = jax.random.split(key)
        params, state = super().init(encoder_key, data)
        return params | {"scorer": init_scorer(scorer_key, self.output_width(data))}, state

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Sampler
    ) -> tuple[Scalar, State]:
        batch_key, false_key, true_key = jax.random.split(key, 3)
        batch = self.batch(batch_key, data)
        # Running statistics follow the true graph alone.
        false, _ = self.encode(
            params, state, false_key, augment.shuffle_rows(false_key, batch.graph)
        )
        true, state = self.encode(params, state, true_key, batch.graph)
        true, false = batch.select(true), batch.select(false)
        return compute_infomax_loss(params["scorer"], true, true, false, batch.mask), state
