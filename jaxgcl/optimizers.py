"""Adam as a record of settings, so that it can be saved, swept and changed without compiling."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from jaxgcl.settings import Positive, Settings, Weight


class Adam(Settings):
    """Optax's Adam, with the penalties and the schedule that the papers use.

    Attributes:
        learning_rate: The peak rate.
        l2: Added to the gradient, times the parameters, as `torch.optim.Adam` does.
        weight_decay: Decoupled decay, as in AdamW.
        warmup_steps: The rate rises linearly from 0 over these steps.
        decay_steps: If positive, the rate then follows a cosine, to reach 0 at this step.
    """

    learning_rate: Positive = 1e-3
    l2: Weight = 0.0
    weight_decay: Weight = 0.0
    warmup_steps: Weight = 0.0
    decay_steps: Weight = 0.0

    # A subclass may change these, or make them settings by annotating them.
    b1: ClassVar[float] = 0.9
    b2: ClassVar[float] = 0.999
    eps: ClassVar[float] = 1e-8

    def init(self, params: PyTree) -> optax.OptState:
        """Return the initial state, as any Optax optimizer does."""
        return self._build_chain().init(params)

    def update(
        self, grads: PyTree, state: optax.OptState, params: PyTree
    ) -> tuple[Any, optax.OptState]:
        """Return the updates and the next state, as any Optax optimizer does."""
        return self._build_chain().update(grads, state, params)

    def _compute_rate(self, step: jax.Array) -> jax.Array:
        warmup = jnp.minimum((step + 1) / jnp.maximum(self.warmup_steps, 1), 1)
        fraction = (step - self.warmup_steps) / jnp.maximum(self.decay_steps - self.warmup_steps, 1)
        decay = (1 + jnp.cos(jnp.pi * jnp.clip(fraction, 0, 1))) / 2
        return self.learning_rate * warmup * jnp.where(self.decay_steps > 0, decay, 1)

    def _build_chain(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(self.l2),
            # `eps_root` keeps the derivative of a step finite where a gradient is 0.
            optax.adamw(
                self._compute_rate,
                self.b1,
                self.b2,
                self.eps,
                1e-32,
                weight_decay=self.weight_decay,
            ),
        )


type Optimizer = Adam | optax.GradientTransformation
