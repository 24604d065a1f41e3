"""`fit`: the host's side of training, from a graph and a key to a model."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from jaxgcl import devices
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.methods import DEFAULT
from jaxgcl.methods.base import Method, Statistics
from jaxgcl.ops.chunked_matrix import drop_host_arrays
from jaxgcl.optimizers import Adam, Optimizer
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.settings import check_count
from jaxgcl.training import loop, memory
from jaxgcl.training.checkpoints import Checkpoint, RunIdentity, resolve_precision
from jaxgcl.training.collapse import check_collapse
from jaxgcl.training.driver import initialize_run, initialize_runs, run_steps
from jaxgcl.training.loop import Progress
from jaxgcl.training.model import Model, prepare_inputs


class PreparedGraph(NamedTuple):
    """A training graph with the method that was configured, and the data prepared, for it."""

    graph: HostGraph
    method: Method
    statistics: Statistics
    data: PyTree
    start: Model | None = None


def fit(
    key: PRNGKeyArray | int,
    graph: GraphLike,
    method: Method | None = None,
    *,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    precision: devices.Precision | None = None,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 10,
    progress: bool = True,
    callback: Callable[..., object] | None = None,
    callback_every: int | None = None,
    start: Model | None = None,
) -> Model:
    """Train a method on a graph, without labels.

    Args:
        key: The source of all randomness, such as `jax.random.key(0)`, or its seed.
        graph: A `Graph`, or `Tables` from `gcl.tables.read`.
        method: By default, `gcl.hop()`.
        optimizer: A `gcl.Adam` or any Optax optimizer. By default, the method's.
        steps: The most steps to take. By default, the method's. 0 gives the untrained model.
        precision: See `devices.computing`. By default, a resumed checkpoint's, or else float32.
        mesh: Devices to share the nodes. With several hosts, each must make the same call.
        checkpoint: A file to save progress in, and to resume from if it exists. Or a directory for
            Orbax: one that exists, a name that ends in "/", or `gs://bucket/name`.
        checkpoint_seconds: The time between saves. SIGTERM also causes one, before it takes effect.
        progress: Show a progress bar, if standard error is a terminal or this is a notebook.
        callback: Called now and then with the number of steps taken and the last loss. If it has a
            parameter `model`, that gets the `Model` so far. It may raise `StopIteration`.
        callback_every: Call it only at the multiples of this step, and at the last.
        start: A fitted model to go on from, as when the graph has grown. Its scaling and columns
            are kept, so the new embeddings stay comparable with its own.

    Raises:
        ValueError: If the job cannot fit in memory, or the checkpoint is from another run.
        FloatingPointError: If the loss stops being finite, or the embeddings collapse.
    """
    if callback_every is not None:
        check_count("callback_every", callback_every)
    with jax.transfer_guard("allow"):
        key = loop.as_key(key)
    return train_model(
        key,
        prepare_graph(graph, method, steps, start),
        optimizer=optimizer,
        steps=steps,
        precision=precision,
        mesh=mesh,
        checkpoint=checkpoint,
        checkpoint_seconds=checkpoint_seconds,
        progress=progress,
        callback=callback,
        callback_every=callback_every,
    )


@jax.transfer_guard("allow")
def prepare_graph(
    graph: GraphLike, method: Method | None, steps: int | None, start: Model | None = None
) -> PreparedGraph:
    """Do the part of `fit` that comes before training."""
    host = to_host_graph(graph)
    if start is not None:
        method, host = _resolve_start_method(start, method), start.encoded(graph)
    method = _configure_method(host, method, steps)
    with devices.computing(), memory.translate_out_of_memory():
        statistics = method.recalibrate(start.statistics, host) if start else method.calibrate(host)
    statistics = devices.broadcast_floats(statistics)
    return PreparedGraph(host, method, statistics, prepare_inputs(method, statistics, host), start)


@jax.transfer_guard("allow")
@memory.translate_out_of_memory("Training", "Lower `width`.")
def train_model(
    key: PRNGKeyArray,
    prepared: PreparedGraph,
    *,
    optimizer: Optimizer | None,
    steps: int | None,
    precision: devices.Precision | None,
    mesh: Mesh | None,
    checkpoint: PathLike | None,
    checkpoint_seconds: float = 10,
    progress: bool = True,
    callback: Callable[..., object] | None = None,
    callback_every: int | None = None,
) -> Model:
    """Do the rest of `fit`."""
    graph, method, _, data, start = prepared
    steps = int(method.steps if steps is None else steps)
    optimizer = _to_pytree(method.optimizer if optimizer is None else optimizer)
    precision = resolve_precision(precision, checkpoint)
    run_identity = RunIdentity(
        method, optimizer, np.asarray(devices.get_key_data(key)), graph, precision, start
    )
    saver = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_seconds, run_identity)
    sharded_data = devices.shard_tree(drop_host_arrays(data), mesh, split_rows=True)
    sharded_key = devices.shard_tree(key, mesh)
    with devices.computing(precision, mesh):
        initial = initialize_run(method, optimizer, sharded_key, sharded_data)
        if start is not None:
            parts = devices.shard_tree(_restructure_start(initial, start), mesh)
            initial = jax.jit(loop.begin)(method, optimizer, *parts)
    if mesh is None:
        memory.check_embedding(method, graph, initial.params, initial.state, data)
    run = functools.partial(run_steps, method, optimizer, precision=precision, mesh=mesh)

    def compute_first_loss() -> float:
        histories: list[list[float]] = [[]]
        run(initial, sharded_key, sharded_data, 1, histories)
        return histories[0][0]

    losses: list[float] = []
    if saver and (restored := saver.restore(initial, steps, compute_first_loss)):
        initial, losses = devices.shard_tree(restored[0], mesh), restored[1]

    def handle_call(current: Progress) -> None:
        if saver:
            saver.save(current, losses, force=len(losses) == steps)
        if callback and (len(losses) % (callback_every or 1) == 0 or len(losses) == steps):
            if _takes_model(callback):
                callback(
                    len(losses),
                    losses[-1],
                    model=_build_model(prepared, jax.device_get(current), losses),
                )
            else:
                callback(len(losses), losses[-1])

    hooks = {"show_progress": progress, "after_call": handle_call, "call_interval": callback_every}
    with saver.defer_termination() if saver else contextlib.nullcontext():
        final = run(initial, sharded_key, sharded_data, steps, [losses], **hooks)  # type: ignore[arg-type]
    model = _build_model(prepared, final.best or final, losses)
    check_collapse(model, key, graph, data)
    return model


@jax.transfer_guard("allow")
def fit_many(
    keys: Sequence[PRNGKeyArray | int] | PRNGKeyArray,
    graph: GraphLike,
    method: Method | Sequence[Method] | None = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    steps: int | None = None,
    precision: devices.Precision | None = None,
    progress: bool = True,
) -> list[Model]:
    """Train one model per key in one compiled call, through `vmap`. Each is what `fit` gives.

    `method` and `optimizer` may be lists with one entry per key. Their entries may differ only in
    real-valued settings, such as rates, weights and temperatures.
    """
    host, count = to_host_graph(graph), len(keys)
    precision = precision or devices.DEFAULT_PRECISION
    requested = _broadcast_argument("method", method, count)
    distinct = {id(m): m for m in requested}
    configured = {index: _configure_method(host, m, steps) for index, m in distinct.items()}
    methods = [configured[id(m)] for m in requested]
    optimizers = _broadcast_argument(
        "optimizer", methods[0].optimizer if optimizer is None else optimizer, count
    )
    batch = (
        _stack_settings("method", methods),
        _stack_settings("optimizer", list(map(_to_pytree, optimizers))),
    )
    key = jnp.stack(list(map(loop.as_key, keys)))
    with devices.computing():
        statistics = methods[0].calibrate(host)
    data = prepare_inputs(batch[0], statistics, host)
    device_data, losses = drop_host_arrays(data), [list[float]() for _ in methods]
    with devices.computing(precision):
        initial = initialize_runs(*batch, key, device_data)
    steps = int(methods[0].steps if steps is None else steps)
    finals = run_steps(
        *batch,
        initial,
        key,
        device_data,
        steps,
        losses,
        precision=precision,
        show_progress=progress,
    )
    models = []
    for index, method in enumerate(methods):
        final = jax.tree.map(operator.itemgetter(index), finals)
        prepared = PreparedGraph(host, method, statistics, data)
        models.append(_build_model(prepared, final.best or final, losses[index]))
        check_collapse(models[-1], key[index], host, data)
    return models


def _configure_method(graph: HostGraph, method: Method | None, steps: int | None) -> Method:
    method = DEFAULT() if method is None else method
    if not isinstance(method, Method):
        raise TypeError(f"`method` is {method!r}, but must be a method, such as `gcl.gca()`.")
    check_count("steps", method.steps if steps is None else steps, minimum=0)
    memory.check_sizes(method, graph)
    memory.free_old_programs()
    return method.configure(graph)


def _takes_model(callback: Callable[..., object]) -> bool:
    try:
        return "model" in inspect.signature(callback).parameters
    except ValueError:  # A built-in, such as `print`.
        return False


def _resolve_start_method(start: Model, method: Method | None) -> Method:
    if not isinstance(start, Model):
        raise TypeError(f"`start` is {type(start).__name__}, but must be a model from `gcl.fit`.")
    if method is not None and type(method) is not type(start.method):
        raise ValueError(f"`start` is a model of {type(start.method).__name__}. Omit `method`.")
    return start.method if method is None else method


def _restructure_start(initial: Progress, start: Model) -> tuple[Any, Any]:
    """Return a model's parameters and state, in the pytrees of new ones."""
    expected, actual = (
        [np.shape(x) for x in jax.tree.leaves((source.params, source.state))]
        for source in (initial, start)
    )
    if expected != actual:
        raise ValueError("`start` has parameters of other shapes than this method and graph need.")
    leaves = jax.tree.leaves((start.params, start.state))
    return jax.tree.unflatten(jax.tree.structure((initial.params, initial.state)), leaves)


def _build_model(
    prepared: PreparedGraph, progress: Progress | loop.Best, losses: list[float]
) -> Model:
    graph, method, statistics, *_ = prepared
    return Model.of(
        method, progress.params, progress.state, statistics, np.array(losses, np.float32), graph
    )


def _to_pytree(optimizer: Optimizer) -> Any:
    """Make any optimizer a valid argument of a jitted function."""
    if isinstance(optimizer, Adam):
        return optimizer
    functions = map(jax.tree_util.Partial, (optimizer.init, optimizer.update))
    if isinstance(optimizer, optax.GradientTransformationExtraArgs):
        return optax.GradientTransformationExtraArgs(*functions)
    return optax.GradientTransformation(*functions)


def _broadcast_argument(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if type(value) in (list, tuple) else [value] * count
    if len(values) != count or not count:
        raise ValueError(f"There are {count} keys, and `{name}` has {len(values)} entries.")
    return values


def _stack_settings(name: str, values: list[Any]) -> Any:
    if len({jax.tree.structure(value) for value in values}) > 1:
        raise ValueError(f"The entries of `{name}` may differ only in real-valued settings.")
    return jax.tree.map(lambda *leaves: np.array(leaves, np.float32), *values)
