"""BGRL (Thakoor et al. 2022)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import losses, nn
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.node_level.message_passing import MessagePassing, corrupt
from jaxgcl.optimizers import Adam
from jaxgcl.sampling import Sampler
from jaxgcl.settings import Positive, Rate, Size


class BGRL(MessagePassing):
    """Predict from one view what a moving average of the encoder makes of another.

    Attributes:
        edge_rates: The two views' rates of dropping edges.
        column_rates: The two views' rates of masking columns.
        head_width: The hidden width of the predictor.
        momentum: The moving average's first momentum. It follows a cosine to 1.
        horizon: The step at which it gets there.
    """

    width: Size = 128
    hidden: tuple[Size, ...] = (256,)
    activation: nn.Activation = "prelu"
    edge_rates: tuple[Rate, Rate] = (0.4, 0.1)
    column_rates: tuple[Rate, Rate] = (0.1, 0.2)
    head_width: Size = 512
    momentum: Rate = 0.99
    horizon: Positive = 10_000

    steps: ClassVar[int] = 500
    optimizer: ClassVar[Adam] = Adam(learning_rate=5e-4, weight_decay=1e-5, warmup_steps=50)
    encoder_options: ClassVar[dict[str, Any]] = {"batch_norm": True}

    def init(self, key: PRNGKeyArray, data: Sampler) -> tuple[Params, State]:
        head_key, *keys = jax.random.split(key, 3)
        (online, running), (target, _) = (nn.init(self.network, key, data.graph) for key in keys)
        h = jnp.zeros((1, self.output_width(data)))
        params = {"encoder": online, "head": self._build_head(h).init(head_key, h)}
        return params, {"target": target, "running": running, "step": jnp.zeros(())}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: Sampler
    ) -> tuple[Scalar, State]:
        batch_key, *keys = jax.random.split(key, 3)
        batch = self.batch(batch_key, data)
        fraction = jnp.minimum(state["step"] / self.horizon, 1)
        step_size = (1 - self.momentum) * (1 + jnp.cos(jnp.pi * fraction)) / 2 * (state["step"] > 0)
        target = optax.incremental_update(params["encoder"], state["target"], step_size)
        predictions, targets = [], []
        for key, *rates in zip(keys, self.edge_rates, self.column_rates, strict=True):
            view = corrupt(key, batch.graph, *rates)
            y, _ = self.encode({"encoder": target}, state, jax.random.fold_in(key, 2), view)
            h, state = self.encode(params, state, key, view)
            predictions.append(self._build_head(h).apply(params["head"], batch.select(h)))
            targets.append(batch.select(y))
        loss = sum(map(losses.bootstrap, predictions, targets[::-1], [batch.mask] * 2, strict=True))
        return loss, state | {"target": target, "step": state["step"] + 1}  # type: ignore[return-value]

    def _build_head(self, h: Array) -> nn.Head:
        return nn.Head(self.head_width, h.shape[1], "prelu")
