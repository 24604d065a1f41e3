"""`python -m benchmarks.device` checks a device in 8 minutes: its results, speed and kernels."""

import contextlib
import functools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import jaxgcl as gcl
from benchmarks import cases
from benchmarks.kernel_profile import profile_step
from benchmarks.measure import Work, measure, time_work
from benchmarks.peer import start_peer, time_peer
from jaxgcl.devices import Precision

_TIMEOUT_SECONDS = 470
# Of a difference from the CPU's float32 results, relative to their norm.
_TOLERANCES: dict[Precision, float] = {"float32": 1e-3, "mixed": 1e-2}
_JOBS = [("hop", "cora"), ("hop", "amazon-photo"), ("asp", "cora"), ("gca", "amazon-photo")]
_ROUND_COUNT, _PEER_STEP_COUNT, _KERNEL_COUNT = 3, 10, 12

type Row = tuple[str, ...]


def main(
    peer: Annotated[str | None, typer.Option(help="A Python that has PyTorch Geometric.")] = None,
    quick: Annotated[bool, typer.Option(help="Tiny inputs, to find errors only.")] = False,
    out: Annotated[Path | None, typer.Option(help="A file for the tables.")] = None,
) -> None:
    """Print Markdown tables. The exit status is 1 if a result differs from the CPU's."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peer shares the GPU.
    lines: list[str] = []
    failures: list[str] = []

    def print_line(line: str) -> None:
        lines.append(line)
        print(line, flush=True)
        if out:
            out.write_text("\n".join(lines) + "\n", "utf-8")

    def print_table(rows: Iterable[Row]) -> None:
        print_line("")
        try:
            for index, row in enumerate(rows):
                print_line(f"| {' | '.join(row)} |")
                if index == 0:
                    print_line("|---" * len(row) + "|")
        except ValueError as error:  # A graph cannot be downloaded, or does not fit the device.
            if quick:
                raise
            print_line(f"\nThe rest of this table was not run: {error}")

    def exit_at_timeout() -> None:
        print_line(f"\nThe rest was not run within {_TIMEOUT_SECONDS} seconds.")
        os._exit(bool(failures))  # A peer ends when its standard input closes.

    timer = threading.Timer(_TIMEOUT_SECONDS, exit_at_timeout)
    timer.daemon = True
    timer.start()
    print_line(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print_table(compare_results(["dgi"] if quick else ["hop", "gca", "asp", "links"], failures))
    print_table(compare_speed(list_workloads(quick), peer))
    print_table(time_jobs([("dgi", "tiny")] if quick else _JOBS))
    print_table(list_kernels(*(("dgi", "tiny") if quick else ("gca", "amazon-computers"))))
    if gcl.devices.get_compute_capability() == 9:
        print_table(compare_loss_kernels(failures))
    if failures:
        print_line(f"\nThese exceed their tolerance: {', '.join(failures)}.")
        raise typer.Exit(1)


def compare_results(names: list[str], failures: list[str]) -> Iterator[Row]:
    """Train three steps here and on the CPU. Each method that differs is added to `failures`."""

    def compute_results(name: str, device: jax.Device, precision: Precision) -> list[np.ndarray]:
        with jax.default_device(device):
            graph, method = gcl.datasets.planted(500, columns=32).graph, gcl.methods.named(name)
            options: dict[str, Any] = {"steps": 3, "precision": precision, "progress": False}
            model = gcl.fit(0, graph, method(width=64), **options)
            return [model.losses, model.embed(graph)]

    yield "Method", "Precision", "Losses, relative to the CPU's", "Embeddings"
    with _create_pool() as pool:
        cpu, device = jax.devices("cpu")[0], jax.devices()[0]
        expected = {name: pool.submit(compute_results, name, cpu, "float32") for name in names}
        actual = {
            (name, precision): pool.submit(compute_results, name, device, precision)
            for name in names
            for precision in _TOLERANCES
        }
        for (name, precision), results in actual.items():
            pairs = zip(results.result(), expected[name].result(), strict=True)
            errors = [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]
            if not all(error < _TOLERANCES[precision] for error in errors):
                failures.append(f"{name} in {precision}")
            yield name, precision, *(f"{error:.0e}" for error in errors)


def time_jobs(jobs: list[tuple[str, str]]) -> Iterator[Row]:
    """Time `fit` and `embed`, with and without compilation."""
    options: dict[str, Any] = {"precision": _get_fast_precision(), "progress": False}
    yield (
        f"Whole job in {options['precision']} precision",
        "Steps",
        "Seconds, first run",
        "Second run",
        "Test accuracy",
    )
    for name, on in jobs:
        data = cases.data(on)
        method, optimizer, steps = _load_recipe(name, on)
        if _has_paper_recipe(name, on) and jax.default_backend() == "cpu":
            yield f"{name}, {on}", "Not run: a paper's recipe needs an accelerator", "", "", ""
            continue
        jax.clear_caches()
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            model = gcl.fit(0, data.graph, method, optimizer=optimizer, steps=steps, **options)
            embeddings = model.embed(data.graph)
            seconds.append(f"{time.perf_counter() - start:.1f}")
        scores = gcl.evaluate.linear_probe(embeddings, data.labels, data.splits[:3])
        yield f"{name}, {on}", str(len(model.losses)), *seconds, f"{np.mean(scores.accuracy):.1f}"


def list_workloads(quick: bool) -> dict[tuple[str, str], Callable[[], Work]]:
    """Return a builder for each workload, by its name and its group."""
    workloads: dict[tuple[str, str], Callable[[], Work]] = {}
    precisions: list[Precision] = ["mixed"] if quick else ["mixed", "float32"]
    for precision in precisions:
        for name, on in [("dgi", "tiny")] if quick else cases.EXACT_STEPS:
            build = functools.partial(cases.step, name, on, precision)
            workloads[f"{name}, {on}", f"{precision} step"] = build
    for on in ["tiny"] if quick else ["amazon-photo", "amazon-computers"]:
        for width in (128, 256):
            build = functools.partial(cases.compare_propagation, on, width, ready=True)
            workloads[f"width {width}, {on}", "sparse product"] = build
    return workloads


def compare_speed(
    workloads: dict[tuple[str, str], Callable[[], Work]], python: str | None
) -> Iterator[Row]:
    """Time each workload in rounds that alternate with the peer's, after all have compiled."""
    yield "Workload", "Timed", "Milliseconds", "Usual PyTorch", "Tuned PyTorch"
    works = {key: build() for key, build in workloads.items()}
    tasks = {key: work.peer for key, work in works.items() if python and work.peer}
    with contextlib.ExitStack() as stack:
        processes = {}
        for task in tasks.values():
            if python and (task.task, task.dataset) not in processes:
                processes[task.task, task.dataset] = stack.enter_context(start_peer(python, task))

        def compile_peer(process_key: tuple[str, str]) -> None:
            for task in tasks.values():
                for mode in task.modes * ((task.task, task.dataset) == process_key):
                    time_peer(processes[process_key], task, mode, 0)

        with _create_pool() as pool:
            futures = [pool.submit(compile_peer, key) for key in processes]
            futures += [pool.submit(work.call) for work in works.values()]
            for future in futures:
                future.result()
        ratios: dict[str, dict[str, list[float]]] = {}
        for key, work in works.items():
            seconds, peer_seconds = [], dict[str, list[float]](usual=[], tuned=[])
            for _ in range(_ROUND_COUNT):
                seconds += [time_work(work) for _ in range(1 if work.time_run else 10)]
                for mode in (task := tasks[key]).modes if key in tasks else ():
                    process = processes[task.task, task.dataset]
                    peer_seconds[mode] += time_peer(process, task, mode, _PEER_STEP_COUNT)
            median, cells = statistics.median(seconds), []
            for mode, times in peer_seconds.items():
                if times:
                    ratio = statistics.median(times) / median
                    ratios.setdefault(key[1], {}).setdefault(mode, []).append(ratio)
                cells.append(f"{1e3 * ratio * median:.3g} ({ratio:.1f}×)" if times else "")
            yield *key, f"{1e3 * median:.3g}", *cells
    for group, by_mode in ratios.items():
        means = {m: f"{statistics.geometric_mean(x):.1f}× of {len(x)}" for m, x in by_mode.items()}
        yield "Geometric mean", group, "", means.get("usual", ""), means.get("tuned", "")


def list_kernels(method: str, on: str) -> Iterator[Row]:
    """Profile a step of `method`."""
    precision = _get_fast_precision()
    yield f"Kernel in a {precision} step of {method}, {on}", "Launches", "Microseconds"
    step_count = 1 if jax.default_backend() == "cpu" else 20
    kernels = profile_step(cases.data(on).graph, _load_recipe(method, on), precision, step_count)
    groups = [(kernel.name[:60], [kernel]) for kernel in kernels[:_KERNEL_COUNT]]
    for name, group in [*groups, ("Others", kernels[_KERNEL_COUNT:]), ("All", kernels)]:
        launch_count = sum(kernel.launch_count for kernel in group)
        yield name, f"{launch_count:.0f}", f"{1e6 * sum(kernel.seconds for kernel in group):.0f}"


def compare_loss_kernels(failures: list[str]) -> Iterator[Row]:
    """Time the loss and its gradient in mixed precision, without and with the fused kernel."""
    yield "Loss: rows, width", "Kernel", "Milliseconds", "Gradient, relative to float32's"
    tuning = gcl.devices.tuning()
    for shape in (2708, 128), (13_752, 128), (18_333, 256):
        u, v = jax.random.normal(jax.random.key(0), (2, *shape))
        expected = jax.grad(gcl.losses.info_nce)(u, v)
        for name, is_fused in ("XLA", False), ("fused", True):
            gcl.devices.TUNINGS["gpu"] = tuning._replace(use_fused_loss=is_fused)
            jax.clear_caches()
            with gcl.devices.computing("mixed"):
                call = functools.partial(
                    gcl.devices.CompiledFunction(jax.grad(gcl.losses.info_nce)), u, v
                )
                error = np.linalg.norm(call() - expected) / np.linalg.norm(expected)
                seconds = measure(Work(call), 3)["seconds"]
            if not error < _TOLERANCES["mixed"]:
                failures.append(f"the {name} loss")
            yield f"{shape[0]}, {shape[1]}", name, f"{1e3 * seconds:.3g}", f"{error:.0e}"
        gcl.devices.TUNINGS["gpu"] = tuning


def _get_fast_precision() -> Precision:
    return "float32" if jax.default_backend() == "cpu" else "mixed"


def _has_paper_recipe(name: str, on: str) -> bool:
    return name != "hop" and on != "tiny"


def _load_recipe(name: str, on: str) -> gcl.presets.Preset:
    """Return the paper's recipe, or the method's defaults where there is none."""
    if _has_paper_recipe(name, on):
        return gcl.presets.load(name, on)
    method = gcl.methods.named(name)()
    return gcl.presets.Preset(method, method.optimizer, 2 if on == "tiny" else method.steps)


def _create_pool() -> ThreadPoolExecutor:
    """Return a pool for compiling side by side, which releases Python's interpreter lock."""
    return ThreadPoolExecutor(max((os.cpu_count() or 1) * 3 // 4, 1))


if __name__ == "__main__":
    typer.run(main)
