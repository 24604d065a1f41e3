"""Checkpoints, from which an interrupted run ends as an uninterrupted one would."""

import contextlib
import logging
import re
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jaxgcl import devices
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.methods.base import Method
from jaxgcl.optimizers import Optimizer
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.training import stores
from jaxgcl.training.fingerprints import hash_value
from jaxgcl.training.loop import Progress
from jaxgcl.training.model import Model

_LOSS_TOLERANCE = 1e-3  # Relative. Preprocessing rounds differently on each device.
_log = logging.getLogger(__name__)


class RunIdentity(NamedTuple):
    """All that must be the same when a run is resumed."""

    method: Method
    optimizer: Optimizer
    key: np.ndarray
    graph: HostGraph
    precision: str
    start: Model | None


class Checkpoint:
    """The latest progress of one run."""

    def __init__(self, path: PathLike, interval_seconds: float, run: RunIdentity) -> None:
        self._store = stores.open_store(path)
        self._interval_seconds = interval_seconds
        self._next_save_time = 0.0
        self._run = run
        self._termination = threading.Event()
        self._previous_handler: Any = None
        graph, start = run.graph, run.start
        matrices = [
            (x.shape, subsample_rows(x)) for x in (graph.cleaned.adjacency, *graph.nodes.values())
        ]
        inputs = matrices, graph.edges.features, graph.membership, start and start.statistics
        parts = run._asdict() | {"graph": inputs, "start": start and start.params}
        self._hashes = {name: hash_value(x) for name, x in parts.items()}

    @contextlib.contextmanager
    def defer_termination(self) -> Iterator[None]:
        """Within the block, hold SIGTERM back until `save` has written the progress."""
        previous = signal.getsignal(signal.SIGTERM)
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or previous in (None, signal.SIG_IGN):
            yield
            return
        signal.signal(signal.SIGTERM, lambda *_: self._termination.set())
        self._previous_handler = previous
        try:
            yield
        finally:
            self._restore_handler()

    def save(self, progress: Progress, losses: list[float], *, force: bool = False) -> None:
        """Write the progress, if `force`, if the interval has passed, or after SIGTERM."""
        is_due = force or time.monotonic() >= self._next_save_time
        is_due, is_terminating = _reduce_any([is_due, self._termination.is_set()])
        if not (is_due or is_terminating):
            return
        arrays = {str(i): devices.get_key_data(x) for i, x in enumerate(jax.tree.leaves(progress))}
        arrays["losses"] = np.array(losses, np.float32)
        self._store.write(len(losses), (arrays, self._hashes))
        self._next_save_time = time.monotonic() + self._interval_seconds
        if is_terminating:
            _reduce_any([True])  # No process exits before the write has ended.
            _log.warning("SIGTERM: saved step %d in %s.", len(losses), self._store.path)
            self._termination.set()
            self._restore_handler()

    def restore(
        self, initial: Progress, step_count: int, compute_first_loss: Callable[[], float]
    ) -> tuple[Progress, list[float]] | None:
        """Return the saved progress and losses, if there are any.

        The first loss is computed again, to verify that preprocessing gave the same data.
        """
        templates, structure = jax.tree.flatten(initial)
        leaves = jax.device_get(list(map(devices.get_key_data, templates)))
        losses = np.zeros(0, np.float32)
        if content := self._store.read():
            arrays, hashes = content
            losses, shapes = arrays.pop("losses"), list(map(np.shape, leaves))
            leaves = [arrays[str(i)] for i in range(len(arrays))]
            expected = (
                _hash_in_format_1(self._run) if hashes["format_version"] == 1 else self._hashes
            )
            if isinstance(hashes["graph"], list):  # Of prepared data. The first loss verifies it.
                hashes["graph"] = expected["graph"]
            changed = [name for name in expected if hashes.get(name) != expected[name]]
            if changed or shapes != [leaf.shape for leaf in leaves]:
                raise self._describe_mismatch(changed[0] if changed else "method")
            if len(losses) > step_count:
                path = self._store.path
                raise ValueError(f"{path} is at step {len(losses)}, past `steps`, {step_count}.")
        if not (count := int(_broadcast_from_first_process(np.int32(len(losses))))):
            return None
        leaves, losses = _broadcast_from_first_process((leaves, np.resize(losses, count)))
        if not np.isclose(compute_first_loss(), losses[0], _LOSS_TOLERANCE, 1e-6):
            raise self._describe_mismatch("graph")
        leaves = list(map(devices.wrap_key_data, leaves, templates, strict=True))
        return jax.tree.unflatten(structure, leaves), losses.tolist()

    def _restore_handler(self) -> None:
        """End `defer_termination`, and deliver a SIGTERM that it held back."""
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)
            self._previous_handler = None
        if self._termination.is_set():
            self._termination.clear()
            signal.raise_signal(signal.SIGTERM)

    def _describe_mismatch(self, part: str) -> ValueError:
        return ValueError(
            f"{self._store.path} is from a run with another {part}, or with an earlier jaxgcl's "
            "form of it. Repeat that run's arguments, or start afresh without this checkpoint."
        )


def resolve_precision(
    precision: devices.Precision | None, path: PathLike | None
) -> devices.Precision:
    """Return `precision`, or else that of the checkpoint at `path`, or else the default."""
    if precision is not None or path is None:
        return precision or devices.DEFAULT_PRECISION
    names = get_args(devices.Precision)
    index = names.index(devices.DEFAULT_PRECISION)
    if content := stores.open_store(path).read():
        for candidate, name in enumerate(names):
            if content[1].get("precision") in (hash_value(name), _compute_checksum({name: 0})):
                index = candidate
    return names[int(_broadcast_from_first_process(np.int32(index)))]


def _reduce_any(flags: list[bool]) -> list[bool]:
    """Return, for each flag, whether any process has set it."""
    if jax.process_count() == 1:
        return flags
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


def _broadcast_from_first_process(tree: PyTree) -> Any:
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


def _hash_in_format_1(run: RunIdentity) -> dict[str, Any]:
    """Format 1 hashed the padded graph without edge features, and with padding in graph 0."""
    graph = run.graph.graph
    membership = jax.tree.map(lambda x: np.maximum(np.asarray(x), 0), graph.membership)
    graph = graph.replace(membership=membership, edge_features=None)
    parts = {"method": run.method, "optimizer": run.optimizer, "key": run.key}
    parts["precision"] = {run.precision: 0}
    checksums = {name: _compute_checksum(x) for name, x in parts.items()}
    return checksums | {"graph": _compute_checksum(graph, "]))")}


def _compute_checksum(tree: PyTree, suffix: str = "") -> int:
    """Return format 1's checksum of a pytree."""
    leaves, structure = jax.tree.flatten(tree)
    text = re.sub(r"0x[0-9a-f]+", "", str(structure))
    checksum = zlib.crc32((text.replace(f", None{suffix}", suffix) if suffix else text).encode())
    for leaf in leaves:
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum
