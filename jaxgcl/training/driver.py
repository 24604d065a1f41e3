"""Calling the compiled loop from the host, with a progress bar and checks of the loss."""

import contextlib
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
import rich.console
import rich.progress
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from jaxgcl import devices
from jaxgcl.methods.base import Method
from jaxgcl.optimizers import Optimizer
from jaxgcl.training import loop, memory
from jaxgcl.training.loop import Progress

initialize_run = jax.jit(loop.init)
_run = devices.CompiledFunction(loop.run, donate_argnums=2)
# For a batch of runs. Methods, optimizers, progress and keys have a leading axis.
initialize_runs = jax.jit(jax.vmap(loop.init, (0, 0, 0, None)))
_run_batch = devices.CompiledFunction(
    jax.vmap(loop.run, (0, 0, 0, 0, None, None)), donate_argnums=2
)


def run_steps(
    method: Method,
    optimizer: Optimizer,
    progress: Progress,
    key: PRNGKeyArray,
    data: PyTree,
    end_step: int,
    losses: list[list[float]],
    *,
    precision: devices.Precision = "float32",
    mesh: Mesh | None = None,
    show_progress: bool = False,
    after_call: Callable[[Progress], object] = lambda _: None,
    call_interval: int | None = None,
) -> Progress:
    """Train until `end_step`, and return the progress on the host. `progress` is donated.

    Args:
        method: A batch of runs has a leading axis on this, `optimizer`, `progress` and `key`.
        optimizer: A pytree.
        progress: Where to start.
        key: The run's key.
        data: From `method.prepare`.
        end_step: Counted from the start of the run.
        losses: Each run's losses so far, to which the new ones are appended.
        precision: See `devices.computing`.
        mesh: The same.
        show_progress: Show a bar on a terminal or in a notebook.
        after_call: Runs after each call of the loop, and may raise `StopIteration`.
        call_interval: A call ends at each multiple of this step.
    """
    step, call_size = len(losses[0]), 1
    if step == end_step:
        return jax.device_get(progress)
    with _open_progress_bar(show_progress, end_step) as update_bar:
        with devices.computing(precision, mesh):
            arguments = method, optimizer, progress, key, data, end_step
            compiled = memory.compile_training_loop(
                method, _run_batch if key.ndim else _run, *arguments
            )
        while step < end_step:
            start_time = time.perf_counter()
            call_end = min(step + call_size, end_step)
            if call_interval:
                call_end = min(call_end, (step // call_interval + 1) * call_interval)
            with devices.computing(precision, mesh):
                progress, new_losses = compiled(method, optimizer, progress, key, data, call_end)
            steps = np.array(progress.step, ndmin=1)
            for history, row, last_step in zip(
                losses, np.atleast_2d(new_losses), steps, strict=True
            ):
                history += row[: last_step - len(history)].tolist()
                if not np.isfinite(history[-1]):
                    raise FloatingPointError(
                        f"The loss became {history[-1]} at step {last_step}. "
                        "Lower the learning rate, or scale the features."
                    )
            call_size = loop.steps_per_call((time.perf_counter() - start_time) / (call_end - step))
            step = int(steps.max())
            try:
                after_call(progress)
            except StopIteration:
                break
            update_bar(step, float(np.mean([history[-1] for history in losses])))
            if step < call_end:  # Early stopping.
                break
    return jax.device_get(progress)


@contextlib.contextmanager
def _open_progress_bar(enabled: bool, step_count: int) -> Iterator[Callable[[int, float], None]]:
    console = rich.console.Console(stderr=True)
    visible = enabled and jax.process_index() == 0 and (console.is_terminal or console.is_jupyter)
    columns = rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), "{task.description}"
    with rich.progress.Progress(
        *columns, rich.progress.TimeRemainingColumn(), console=console, disable=not visible
    ) as bar:
        task = bar.add_task("compiling", total=step_count)
        yield lambda step, loss: bar.update(task, completed=step, description=f"loss {loss:.4f}")
