"""`python -m experiments NAME` runs a study, and rebuilds the results page from the records."""

import re
import time
from pathlib import Path
from typing import Annotated

import jax
import typer

import jaxgcl as gcl
from experiments import runs
from experiments.budgets import BUDGETS, Planner
from experiments.studies import STUDIES

HERE = Path(__file__).parent


def main(
    names: Annotated[list[str], typer.Argument(help=f"all, page, or: {', '.join(STUDIES)}.")],
    budget: Annotated[str, typer.Option(help=", ".join(BUDGETS))] = "full",
    only: Annotated[str, typer.Option(help="A regular expression for 'ROW / COLUMN / SEED'.")] = "",
    stale: Annotated[bool, typer.Option(help="Repeat runs whose code has changed.")] = False,
    records: Path = HERE / "records",
    page: Annotated[Path, typer.Option(help="Plots go beside it.")] = HERE.parent
    / "docs/results.md",
    checkpoints: Path = Path("runs/experiments"),
    gigabytes: Annotated[
        float | None, typer.Option(min=0, help="Working memory. More of it speeds up exact runs.")
    ] = None,
) -> None:
    """Do the runs of some studies that have no record yet. `page` only rebuilds the page."""
    if budget not in BUDGETS or set(names) - {"all", "page", *STUDIES}:
        raise typer.BadParameter("Unknown study or budget. See --help.")
    if gigabytes is not None:
        sizes = gcl.devices.tuning()._replace(working_bytes=int(gigabytes * 1e9))
        gcl.devices.TUNINGS[jax.default_backend()] = sizes
    chosen = [study for name, study in STUDIES.items() if {name, "all"} & set(names)]
    done = gcl.Records(records)

    def is_due(trial: gcl.Trial) -> bool:
        return (record := done.find(trial)) is None or (stale and record["stale"])

    todo = {
        run.key: (label, run)
        for study in chosen
        for (row, column), cell in study(Planner(budget)).items()
        for run in cell
        if re.search(only, label := f"{row} / {column} / {run.seed}") and is_due(run)
    }
    started, missing = time.monotonic(), set()
    for i, (label, run) in enumerate(todo.values(), 1):
        done = gcl.Records(records)  # Another process may be doing some of the runs.
        if run.dataset in missing or not is_due(run):
            continue
        try:
            runs.load(run.dataset)
        except ValueError as error:
            missing.add(run.dataset)
            print(f"Skipping {run.dataset}: {error}")
            continue
        record = runs.perform(run, checkpoints)
        done.add(record)
        left = (time.monotonic() - started) / i * (len(todo) - i) / 60
        score = record["scores"]["accuracy"]
        print(f"[{i}/{len(todo)}] {label}: {score:.1f}; about {left:.0f} min left", flush=True)
    from experiments.page import write_page

    write_page(page, gcl.Records(records), ("toy",) if budget == "toy" else BUDGETS[:3])


if __name__ == "__main__":
    typer.run(main)
