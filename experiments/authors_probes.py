"""The classifiers with which GCA's and ASP's authors score: softmax by Adam, on unscaled rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgcl as gcl


class Probe(NamedTuple):
    """How long to train, how the validation nodes pick a step, and the weights' penalty."""

    steps: int
    every: int
    by_loss: bool
    l2: float = 0


# By method and by the name of the score.
PROBES = {
    (gcl.methods.GCA, "authors_probe"): Probe(3000, 20, by_loss=False),
    (gcl.methods.ASP, "authors_probe"): Probe(200, 1, by_loss=True),
    # The default penalty of their program, which their script lowers to 0.00001 or less.
    (gcl.methods.ASP, "penalised_probe"): Probe(200, 1, by_loss=True, l2=0.01),
}


def accuracy(probe: Probe, z: Any, labels: np.ndarray, splits: list[Any]) -> float:
    """Return the mean test accuracy over splits, in percent."""
    y, classes = gcl.evaluate.encode_labels(labels)
    parts = [[(z[rows], y[rows]) for rows in split] for split in splits]
    with gcl.devices.computing():
        return 100 * float(np.mean([_fitted(probe, len(classes), *part) for part in parts]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fitted(probe: Probe, classes: int, train: Any, validation: Any, test: Any) -> jax.Array:
    adam = gcl.Adam(learning_rate=0.01, l2=probe.l2)

    def loss(params: Any, part: Any) -> jax.Array:
        logits = part[0] @ params[0] + params[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, part[1]).mean()

    def right(params: Any, part: Any) -> jax.Array:
        return jnp.mean((part[0] @ params[0] + params[1]).argmax(1) == part[1])

    def step(_: Any, carry: Any) -> Any:
        updates, state = adam.update(jax.grad(loss)(carry[0], train), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def stretch(carry: Any, _: None) -> Any:
        params, _ = carry = jax.lax.fori_loop(0, probe.every, step, carry)
        merit = -loss(params, validation) if probe.by_loss else right(params, validation)
        return carry, (merit, right(params, test))

    kernel = jax.nn.initializers.glorot_uniform()(jax.random.key(0), (train[0].shape[1], classes))
    start = kernel, jnp.zeros(classes)
    merits, scores = jax.lax.scan(
        stretch, (start, adam.init(start)), length=probe.steps // probe.every
    )[1]
    return scores[merits.argmax()]
