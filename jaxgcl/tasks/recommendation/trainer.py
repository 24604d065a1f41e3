"""Training in segments, with a journal of their results from which a stopped fit resumes."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.methods.link_level.inputs import LinkInputs
from jaxgcl.optimizers import Adam
from jaxgcl.serialization import records
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.training import loop
from jaxgcl.training.checkpoints import Checkpoint, RunIdentity
from jaxgcl.training.driver import initialize_run, run_steps
from jaxgcl.training.fingerprints import hash_value

_CHECKPOINT_SECONDS = 30
_MIN_SEGMENT_STEPS, _SEGMENT_COUNT = 20, 50  # The latter divides a method's default steps.


class TuningState(NamedTuple):
    """A method partway through training, and what validation found.

    Attributes:
        method: With the settings chosen so far.
        progress: Of training. A `Journal` drops it once the run cannot be continued.
        losses: Of each step so far.
        weights: Of the terms of the delivered score.
        embedding_gains: For each held-out pair, the value of its rank by the inner product.
        gains: The same by the delivered score.
    """

    method: Any
    progress: Any
    losses: tuple[float, ...] = ()
    weights: Any = None
    embedding_gains: Any = None
    gains: Any = None


class Journal:
    """The result of each stage of a fit, in order. A resumed fit replays them, and then goes on.

    Attributes:
        best: The only run besides the latest that may still be continued.
    """

    def __init__(self, checkpoint: JournalFile | None, data: LinkInputs) -> None:
        self.best: TuningState | None = None
        self._checkpoint = checkpoint
        self._entries = checkpoint.read_entries(data) if checkpoint else []
        self._index = 0

    def record(self, compute: Callable[[], TuningState]) -> TuningState:
        """Return the next stored result, or compute and store it."""
        if self._index == len(self._entries):
            with (
                self._checkpoint.defer_termination()
                if self._checkpoint
                else contextlib.nullcontext()
            ):
                result = compute()
                self._entries = [
                    run if run is self.best else run._replace(progress=None)
                    for run in self._entries
                ] + [result]
                if len(self._entries) > 1:  # The first is the initialization, which is quick.
                    self.save()
        self._index += 1
        return self._entries[self._index - 1]

    def handle_termination(self) -> None:
        """After SIGTERM, save the finished stages and exit, without waiting for this one."""
        if self._checkpoint and self._checkpoint.is_terminating:
            self.save()

    def save(self, *, force: bool = False) -> None:
        """Write the checkpoint, if there is one and it is due."""
        if self._checkpoint and self._entries:
            self._checkpoint.write_entries(self._entries, force)


class JournalFile(Checkpoint):
    """A checkpoint that holds a journal. `inputs` names what else must match on resuming."""

    def __init__(self, path: PathLike, run: RunIdentity, inputs: dict[str, object]) -> None:
        super().__init__(path, _CHECKPOINT_SECONDS, run)
        self._written_count = 0
        self._hashes |= {name: hash_value(value) for name, value in inputs.items()}

    @property
    def is_terminating(self) -> bool:
        """Whether a SIGTERM is being held back."""
        return self._termination.is_set()

    def write_entries(self, entries: list[TuningState], force: bool) -> None:
        """Write the entries, under the conditions of `save`."""
        if len(entries) == self._written_count and not self.is_terminating:
            return
        arrays: dict[str, np.ndarray] = {}
        rows = [
            (run.method.to_dict(), jax.tree.leaves(run.progress), np.array(run.losses), *run[3:])
            for run in entries
        ]
        text = json.dumps([records.pack_value(rows, "", arrays), list(arrays)])
        content = [np.frombuffer(text.encode(), np.uint8), *arrays.values()]
        due_time = self._next_save_time
        self.save(content, list(entries[-1].losses), force=force)  # type: ignore[arg-type]
        if self._next_save_time != due_time:
            self._written_count = len(entries)

    def read_entries(self, data: LinkInputs) -> list[TuningState]:
        """Return what was written, or raise `ValueError` if that was by another fit."""
        if not (content := self._store.read()):
            return []
        arrays, hashes = content
        if changed := [name for name, value in self._hashes.items() if hashes.get(name) != value]:
            raise self._describe_mismatch(changed[0])
        packed, names = json.loads(arrays["0"].tobytes())
        rows = records.unpack_value(packed, {x: arrays[str(i)] for i, x in enumerate(names, 1)})
        method, optimizer, key = self._run[:3]
        structure = jax.tree.structure(jax.eval_shape(loop.init, method, optimizer, key, data))
        return [
            TuningState(
                method.replace(**settings),
                jax.tree.unflatten(structure, leaves) if leaves else None,
                tuple(losses.tolist()),
                *validation,
            )
            for settings, leaves, losses, *validation in rows
        ]


class LinkTrainer(NamedTuple):
    """What the runs on one set of edges share. `on_progress` gets each number of new steps."""

    key: PRNGKeyArray
    optimizer: Adam
    data: LinkInputs
    journal: Journal
    on_progress: Callable[[int], None]

    def start_run(self, method: LinkMethod, steps: int) -> TuningState:
        """Train from the start."""

        def initialize() -> TuningState:
            progress = initialize_run(method, self.optimizer, self.key, self.data)
            return TuningState(method, jax.device_get(progress))

        return self.continue_run(self.journal.record(initialize), steps)

    def continue_run(self, run: TuningState, steps: int) -> TuningState:
        """Take `steps` more steps."""
        end_step = len(run.losses) + steps
        segment_steps = max(_MIN_SEGMENT_STEPS, run.method.steps // _SEGMENT_COUNT)
        while len(run.losses) < end_step:
            segment_end = min(len(run.losses) + segment_steps, end_step)
            run = self.journal.record(functools.partial(self._train_segment, run, segment_end))
        return run

    def _train_segment(self, run: TuningState, end_step: int) -> TuningState:
        losses, reported_count = [list(run.losses)], len(run.losses)

        def report_steps(_: loop.Progress) -> None:
            nonlocal reported_count
            self.on_progress(len(losses[0]) - reported_count)
            reported_count = len(losses[0])
            self.journal.handle_termination()

        arguments = run.method, self.optimizer, run.progress, self.key, self.data
        progress = run_steps(*arguments, end_step, losses, after_call=report_steps)
        return run._replace(progress=progress, losses=tuple(losses[0]))
