"""Where a training step's time goes, by kernel, from JAX's profiler."""

import collections
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax

import jaxgcl as gcl


class Kernel(NamedTuple):
    """One kernel's launches and seconds in a step."""

    name: str
    launch_count: float
    seconds: float


def profile_step(
    graph: gcl.Graph, recipe: gcl.presets.Preset, precision: gcl.devices.Precision, step_count: int
) -> list[Kernel]:
    """Trace `step_count` steps of `fit` after the first. Returns the kernels, slowest first."""
    with tempfile.TemporaryDirectory() as directory:

        def switch_profiler(step: int, loss: float) -> None:
            if step == 1:
                jax.profiler.start_trace(directory)
            elif step == 1 + step_count:
                jax.profiler.stop_trace()

        gcl.fit(
            0,
            graph,
            recipe.method.replace(patience=None),
            optimizer=recipe.optimizer,
            steps=1 + step_count,
            precision=precision,
            progress=False,
            callback=switch_profiler,
        )
        profile = jax.profiler.ProfileData.from_file(str(*Path(directory).rglob("*.xplane.pb")))
    durations = collections.defaultdict(list)
    for plane in profile.planes:
        for line in plane.lines:
            for event in line.events:
                if _is_kernel(line.name, event):
                    durations[event.name].append(event.duration_ns / 1e9)
    kernels = [
        Kernel(name, len(seconds) / step_count, sum(seconds) / step_count)
        for name, seconds in durations.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.seconds)


def _is_kernel(line_name: str, event: jax.profiler.ProfileEvent) -> bool:
    """Return whether `event` is device work, and not control flow that contains other events."""
    if event.name.lstrip("%").startswith(("while", "cond", "call")):
        return False
    if jax.default_backend() == "cpu":
        return "hlo_op" in dict(event.stats)
    return line_name.startswith(("Stream", "XLA Ops"))  # A GPU's lines, and a TPU's.
