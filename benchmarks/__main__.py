"""`python -m benchmarks` times the library on whatever device JAX finds."""

import importlib.metadata
import json
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from matplotlib.figure import Figure

from benchmarks import cases
from benchmarks.measure import measure, product_rate
from benchmarks.peer import measure_peer

_HEADINGS = (
    "| Case | Seconds | Range | Compiling | Peak GB | Of the product rate | Against the peer |"
)


def main(
    only: Annotated[str, typer.Argument(help="A regular expression for the cases' names.")] = "",
    peer: Annotated[str | None, typer.Option(help="A Python that has PyTorch Geometric.")] = None,
    quick: Annotated[bool, typer.Option(help="Tiny inputs, to find errors only.")] = False,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Print a table, and write it to OUT with a JSON file and a plot."""
    rate = product_rate(256 if quick else 2048 if jax.default_backend() == "cpu" else 8192)
    machine = {
        "devices": [device.device_kind for device in jax.devices()],
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "product_gflops": round(rate / 1e9),
        "python": platform.python_version(),
    } | {name: importlib.metadata.version(name) for name in ("jaxgcl", "jax", "flax", "optax")}
    lines, results = [json.dumps(machine), "", _HEADINGS, "|---" * 7 + "|"], {}
    print(*lines, sep="\n")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, build in cases.everything(Path(folder), quick).items():
            if not re.search(only, name):
                continue
            if not quick:
                jax.clear_caches()  # Each case pays for its own compilation.
            work = build()
            result = results[name] = measure(work, 1 if quick else repeats)
            result["share"] = work.flops and work.flops / result["seconds"] / rate
            result["peer"] = measure_peer(peer, work.peer, repeats) if peer and work.peer else {}
            del work
            lines.append(_row(name, result))
            print(lines[-1], flush=True)
            (out / "results.json").write_text(json.dumps(machine | {"results": results}, indent=1))
    if not results:
        raise typer.BadParameter(f"No case matches {only!r}. Real graphs need JAXGCL_DATA.")
    (out / "results.md").write_text("\n".join(lines) + "\n", "utf-8")
    _plot(results).savefig(out / "results.png")


def _row(name: str, r: dict[str, Any]) -> str:
    peers = (
        f"{p['seconds'] / r['seconds']:.1f}× {mode} ({p['seconds']:.3g} s, {p['peak_gb']:.1f} GB)"
        for mode, p in r["peer"].items()
    )
    cells = (
        name,
        f"{r['seconds']:.3g}",
        f"{r['fastest']:.3g} to {r['slowest']:.3g}",
        f"{r['compile_seconds']:.1f}",
        f"{r['peak_gb']:.1f}",
        f"{r['share']:.0%}" if r["share"] else "",
        ", ".join(peers),
    )
    return f"| {' | '.join(cells)} |"


def _plot(results: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 1.2 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.plot([r["seconds"] for r in results.values()], list(results), "o", label="jaxgcl")
    for mode in ("tuned", "usual"):
        peers = {
            name: r["peer"][mode]["seconds"] for name, r in results.items() if mode in r["peer"]
        }
        if peers:
            axes.plot(list(peers.values()), list(peers), "x", label=f"PyTorch, {mode}")
    axes.set(xscale="log", xlabel="Seconds", ylim=(len(results) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


if __name__ == "__main__":
    typer.run(main)
