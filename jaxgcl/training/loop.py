"""The one training loop: a pure step, repeated on the device. It knows no method by name.

Nothing here is jitted. A method and a `gcl.Adam` can be arguments of a jitted function; bind an
Optax optimizer with `functools.partial`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxgcl import devices
from jaxgcl.methods.base import Method, Params, Scalar, State
from jaxgcl.optimizers import Optimizer

_MAX_STEPS_PER_CALL = 128  # Per call of `run`.


class Best(NamedTuple):
    """The lowest loss so far, with its step and what gave it."""

    loss: Scalar
    step: Int[Array, ""]
    params: Params
    state: State


class Progress(NamedTuple):
    """Everything that changes during training."""

    step: Int[Array, ""]
    params: Params
    state: State
    optimizer_state: optax.OptState  # With rivals, a list with one for each player.
    best: Best | None  # Only with early stopping.


def as_key(key: PRNGKeyArray | int) -> PRNGKeyArray:
    """Accept one random key, in either of JAX's forms, or a seed."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return jax.random.key(int(key))
    if not isinstance(key, jax.Array | np.ndarray) or np.ndim(devices.get_key_data(key)) != 1:
        raise TypeError(f"`key` is {key!r}, but must be a seed or one key: `jax.random.key(0)`.")
    is_typed = devices.get_key_data(key) is not key
    return jnp.asarray(key) if is_typed else jax.random.wrap_key_data(jnp.asarray(key))


def init(method: Method, optimizer: Optimizer, key: PRNGKeyArray, data: PyTree) -> Progress:
    """Return the progress at step 0, for the `data` that `method.prepare` gives."""
    return begin(method, optimizer, *method.init(jax.random.split(key)[0], data))


def begin(method: Method, optimizer: Optimizer, params: Params, state: State) -> Progress:
    """Return the progress at step 0, from parameters and a state that are given."""
    zero = jnp.zeros((), jnp.int32)
    best = Best(jnp.float32(jnp.inf), zero, params, state) if method.patience else None
    states = [
        optimizer.init(_select_params(params, names)) for names, _ in _list_players(method, params)
    ]
    optimizer_state = states if method.rivals() else states[0]
    return devices.replicate_tree(Progress(zero, params, state, optimizer_state, best))


def step(
    method: Method, optimizer: Optimizer, progress: Progress, key: PRNGKeyArray, data: PyTree
) -> tuple[Progress, Scalar]:
    """Take one step, in which each player moves once, and return the loss before the last move.

    Pass the same key every time. It is folded with the step number, so the result does not depend
    on how steps are grouped into calls.
    """
    step_index, params, state, optimizer_state, best = progress
    key = jax.random.fold_in(jax.random.split(key)[1], step_index)
    players = _list_players(method, params)
    states = list(optimizer_state) if method.rivals() else [optimizer_state]  # type: ignore[arg-type]
    for i, (names, objective) in enumerate(players):
        trained, before = _select_params(params, names), params
        player_key = jax.random.fold_in(key, i) if method.rivals() else key
        inputs = state, player_key, data
        (loss, state), grads = jax.value_and_grad(objective, has_aux=True)(params, *inputs)
        grads, extra = _select_params(grads, names), {}
        if isinstance(optimizer, optax.GradientTransformationExtraArgs):  # As for a line search.
            value_fn = functools.partial(_evaluate_objective, objective, before, names, inputs)
            extra = {"value": loss, "grad": grads, "value_fn": value_fn}
        updates, states[i] = optimizer.update(grads, states[i], trained, **extra)
        trained = optax.apply_updates(trained, updates)
        params = trained if names is None else params | trained
    if best is not None:
        select_if_better = functools.partial(jnp.where, loss < best.loss)
        best = jax.tree.map(
            select_if_better, Best(loss.astype(jnp.float32), step_index, before, state), best
        )
    return Progress(
        step_index + 1, params, state, states if method.rivals() else states[0], best
    ), loss


def run(
    method: Method,
    optimizer: Optimizer,
    progress: Progress,
    key: PRNGKeyArray,
    data: PyTree,
    until: ArrayLike,
) -> tuple[Progress, Float[Array, "128"]]:
    """Step on the device until step `until`, early stopping, or a loss that is not finite.

    It takes at most 128 steps. `until` can be traced.

    Returns:
        The new progress, and the losses of the steps taken, followed by zeros.
    """
    start = progress.step

    def should_continue(carry: tuple[Progress, Array]) -> Array:
        current, losses = carry
        has_steps = current.step < jnp.minimum(until, start + _MAX_STEPS_PER_CALL)
        return (
            has_steps & jnp.isfinite(losses).all() & jnp.logical_not(_has_stopped(method, current))
        )

    def run_step(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        after, loss = step(method, optimizer, carry[0], key, data)
        after = jax.tree.map(_restore_dtype, after, carry[0])
        return devices.replicate_tree(
            (after, carry[1].at[carry[0].step - start].set(loss.astype(jnp.float32)))
        )

    result = jax.lax.while_loop(
        should_continue, run_step, (progress, jnp.zeros(_MAX_STEPS_PER_CALL, jnp.float32))
    )
    return devices.replicate_tree(result)


def steps_per_call(seconds_per_step: float) -> int:
    """Choose how many steps `run` takes before the host looks again, which Ctrl-C waits for."""
    if jax.process_count() > 1:  # Processes must make the same calls, whatever their clocks say.
        return 8
    # Each call maps its working memory afresh, which can take 0.2 s, so calls are long.
    count = max(1.5 / seconds_per_step, min(8, 5 / seconds_per_step))
    return int(np.clip(count, 1, _MAX_STEPS_PER_CALL))


def _list_players(method: Method, params: Params) -> list[tuple[list[str] | None, Any]]:
    """List the entries of `params` that each player trains, and its loss. None means all."""
    if not (adversaries := method.rivals()):
        return [(None, method.loss)]
    if not isinstance(params, dict) or not adversaries.keys() < params.keys():
        raise ValueError(
            f"`init` must return a dictionary with {list(adversaries)} and another entry."
        )
    remaining = [name for name in params if name not in adversaries]
    return [*(([name], loss) for name, loss in adversaries.items()), (remaining, method.loss)]


def _evaluate_objective(
    objective: Callable[..., tuple[Scalar, State]],
    params: Params,
    names: list[str] | None,
    inputs: PyTree,
    trained: Params,
) -> Scalar:
    return objective(trained if names is None else params | trained, *inputs)[0]


def _select_params(params: Params, names: list[str] | None) -> Params:
    return params if names is None else {name: params[name] for name in names}


def _restore_dtype(new: Array, old: Array) -> Array:
    """Keep a float's type, which a step can widen where 64 bits are enabled."""
    return jnp.asarray(new, old.dtype) if jnp.issubdtype(old.dtype, jnp.floating) else new


def _has_stopped(method: Method, progress: Progress) -> Any:
    if progress.best is None or method.patience is None:
        return False
    return progress.step - progress.best.step > method.patience
