"""Timing one piece of work: its compilation, its runs and its peak memory."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

import jaxgcl as gcl


class PeerTask(NamedTuple):
    """The same work, as `torch_peer.py` names it."""

    task: str
    dataset: str
    graph: gcl.Graph
    modes: tuple[str, ...]
    precision: str = "float32"


class Work(NamedTuple):
    """Something to time."""

    call: Callable[[], Any]
    # If set, `call` runs once to compile, and this returns the seconds of each later run.
    time_run: Callable[[], float] | None = None
    flops: float | None = None  # The least that one step's dense products need.
    repeats: int | None = None  # 0 times only the first call, with its compilation.
    peer: PeerTask | None = None


def measure(work: Work, repeats: int) -> dict[str, Any]:
    """Return the median and range of the runs after the first, which also compiles."""
    compiling = []

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if event.endswith(("backend_compile_duration", "to_mlir_module_duration")):
            compiling.append(duration_secs)

    def in_use() -> int:
        on_device = jax.local_devices()[0].memory_stats() or {}
        return on_device.get("bytes_in_use") or psutil.Process().memory_info().rss

    jax.monitoring.register_event_duration_secs_listener(listen)
    with peak_of(in_use) as peak:
        first = time_call(work.call)
        if work.repeats is None and not work.time_run and first < 1.5 and repeats > 1:
            repeats *= 5 if time_call(work.call) < 0.05 else 1
        seconds = [
            time_work(work) for _ in range(repeats if work.repeats is None else work.repeats)
        ]
    jax.monitoring.unregister_event_duration_listener(listen)
    memory = {"compile_seconds": sum(compiling), "peak_gb": peak[0] / 1e9}
    return summarize_seconds(seconds or [first]) | memory


def time_call(call: Callable[[], Any]) -> float:
    """Return the seconds until the result of `call` is ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def time_work(work: Work) -> float:
    """Return the seconds of one run of `work`, which is compiled already."""
    return work.time_run() if work.time_run else time_call(work.call)


@contextlib.contextmanager
def peak_of(in_use: Callable[[], int]) -> Iterator[list[int]]:
    """Sample memory. The system's and the device's own peaks cannot be reset between cases."""
    peak, finished = [in_use()], threading.Event()

    def watch() -> None:
        with contextlib.suppress(psutil.Error):
            while True:
                peak[0] = max(peak[0], in_use())
                if finished.wait(0.05):
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        finished.set()


def product_rate(size: int) -> float:
    """Measure the device's float32 operations per second on a large matrix product."""
    x = jax.numpy.ones((size, size))
    product = jax.jit(lambda a, b: jax.numpy.matmul(a, b, precision="highest"))
    return 2 * size**3 / measure(Work(lambda: product(x, x)), 5)["fastest"]


def summarize_seconds(seconds: list[float]) -> dict[str, Any]:
    """Return the median and the range of `seconds`."""
    return {"seconds": float(np.median(seconds)), "fastest": min(seconds), "slowest": max(seconds)}
