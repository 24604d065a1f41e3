"""Running `torch_peer.py` in a process of its own, on the graph that the library is timed on."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE
from typing import Any

import jax
import psutil
import scipy.sparse as sp

from benchmarks.measure import PeerTask, peak_of, summarize_seconds


@contextlib.contextmanager
def start_peer(python: str, task: PeerTask) -> Iterator[psutil.Popen]:
    """Yield a process that holds the graph of `task`, and waits for `time_peer`."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    matrices = {"features": task.graph.host_features(), "adjacency": task.graph.adjacency()}
    with tempfile.TemporaryDirectory() as directory:
        for name, matrix in matrices.items():
            sp.save_npz(Path(directory, name), sp.csr_matrix(matrix), compressed=False)
        script = Path(__file__).with_name("torch_peer.py")
        command = [python, script, task.dataset, directory, "--device", device]
        process = psutil.Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0)
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()


def time_peer(process: psutil.Popen, task: PeerTask, mode: str, step_count: int) -> list[float]:
    """Return the seconds of `step_count` steps, after one that compiles and allocates.

    The list is empty if the process has ended, as when it runs out of memory.
    """
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(f"{task.task} {mode} {task.precision} {1 + step_count}\n".encode())
    return json.loads(process.stdout.readline() or "[]")[1:]


def measure_peer(python: str, task: PeerTask, repeats: int) -> dict[str, Any]:
    """Return the time and the peak memory of each mode of `task`."""
    step_count = 15 if task.task.isdigit() or jax.default_backend() == "gpu" else repeats
    results = {}
    for mode in task.modes:
        with (
            start_peer(python, task) as process,
            peak_of(lambda: process.memory_info().rss) as peak,
        ):
            if seconds := time_peer(process, task, mode, step_count):
                results[mode] = summarize_seconds(seconds) | {"peak_gb": peak[0] / 1e9}
    return results
