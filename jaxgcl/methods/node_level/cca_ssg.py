"""CCA-SSG (Zhang et al. 2021)."""

from typing import Any, ClassVar

import jax
from jaxtyping import PRNGKeyArray

from jaxgcl import losses
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.node_level.message_passing import MessagePassing, corrupt
from jaxgcl.sampling import Sampler
from jaxgcl.settings import Rate, Size, Weight


class CCASSG(MessagePassing):
    """Correlate two views column by column, and decorrelate the columns of each.

    Attributes:
        edge_rate: Each view's rate of dropping edges.
        column_rate: Each view's rate of masking columns.
        decorrelation: The weight of the decorrelation term, the paper's λ.
    """

    width: Size = 512
    edge_rate: Rate = 0.4
    column_rate: Rate = 0.1
    decorrelation: Weight = 1e-3

    steps: ClassVar[int] = 50
    encoder_options: ClassVar[dict[str, Any]] = {"activate_last": False}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Sampler
    ) -> tuple[Scalar, State]:
        batch_key, *keys = jax.random.split(key, 3)
        batch, views = self.batch(batch_key, data), []
        for key in keys:
            view = corrupt(key, batch.graph, self.edge_rate, self.column_rate)
            h, state = self.encode(params, state, key, view)
            views.append(batch.select(h))
        return losses.cca(*views, self.decorrelation, batch.mask), state
