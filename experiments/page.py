"""The results page and its plots, built from the records alone."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxgcl as gcl
from experiments.budgets import Planner
from experiments.claims import CLAIMS, HEADLINES, difference, verdict
from experiments.studies import STUDIES

_HERE = Path(__file__).parent
_PROBES = {
    "our probe": "accuracy",
    "authors' probe": "authors_probe",
    "authors' probe, penalty 0.01": "penalised_probe",
}


def write_page(path: Path, records: gcl.Records, budgets: tuple[str, ...]) -> None:
    """Write the page, with a table for each study under each budget that adds results."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tables = {b: {name: _results(name, b, records) for name in STUDIES} for b in budgets}
    opening = "\n".join([*_headlines(tables[budgets[0]]), *_claims(tables)])
    lines = [(_HERE / "introduction.md").read_text("utf-8").replace("{tables}\n", opening)]
    elsewhere = {key for table in tables[budgets[0]].values() for key in _keys(table.cells)}
    for name, study in STUDIES.items():
        lines += [f"## {str(study.__doc__).rstrip('.')}", ""]
        shown: set[str] = set()
        for budget in budgets:
            results = tables[budget][name]
            new = {at: own for at, own in results.cells.items() if {r["key"] for r in own} - shown}
            if budget not in (budgets[0], "paper"):
                new = _not_replaced(new, tables[budgets[0]][name].cells)
            if not _keys(new) - (set() if budget == budgets[0] else elsewhere):
                continue
            results = results if budget == budgets[0] else results.replace(cells=new)
            shown, elsewhere = shown | _keys(new), elsewhere | _keys(new)
            what = "Validation accuracy" if name == "default-ablation" else "Test accuracy"
            command = f"python -m experiments {name}" + f" --budget {budget}" * (budget != "full")
            lines += [f"{what}, from `{command}`.{_rounded(results) * (name != 'precision')}", ""]
            results = _by_probe(results) if name == "asp-code" else results
            rows, columns = results.axes
            lines.append(results.to_markdown(transpose=len(columns) > max(5, len(rows))))
            if name.endswith(("rates", "grid")) and budget in ("paper", "toy"):  # The fine grids.
                _heat_map(results).savefig(path.with_name(f"{name}-{budget}.png"), dpi=90)
                lines += [f"![The table as a heat map]({name}-{budget}.png)", ""]
        lines += [] if shown else [f"Not run. `python -m experiments {name}` runs it.", ""]
    path.write_text("\n".join(lines), "utf-8")


def _not_replaced(cheap: dict[Any, Any], full: Any) -> dict[Any, Any]:
    """Keep each column whole until full runs replace all of it, so that like meets like."""
    open_columns = {at[1] for at, own in cheap.items() if len(own) > len(full.get(at, ()))}
    return {at: own for at, own in cheap.items() if at[1] in open_columns}


def _by_probe(results: gcl.Comparison) -> gcl.Comparison:
    """Give each probe a column, in place of a study's one graph."""
    cells = {
        (row, probe): [
            {**r, "scores": {name: r["scores"][name]}} for r in own if name in r["scores"]
        ]
        for (row, _), own in results.cells.items()
        for probe, name in _PROBES.items()
    }
    published = {(row, "authors' probe"): x for (row, _), x in results.published.items()}
    return gcl.Comparison(cells, published=published)


def _keys(cells: Any) -> set[str]:
    return {record["key"] for own in cells.values() for record in own}


def _results(study: str, budget: str, records: gcl.Records) -> gcl.Comparison:
    def found(trial: gcl.Trial) -> dict[str, Any] | None:
        exact = trial if study == "precision" else trial._replace(precision="float32")
        if not (record := records.find(trial) or records.find(exact)):
            return None
        name = "roc_auc" if record["dataset"] == "minesweeper" else "accuracy"
        name = "validation" if study == "default-ablation" else name  # These chose the recipe.
        scores = {name: record["scores"][name]} | record["scores"]  # A table shows the first.
        return record | {"scores": scores, "stale": False}

    trials = STUDIES[study](Planner(budget))
    cells = {at: list(filter(None, map(found, own))) for at, own in trials.items()}
    known = tomllib.loads((_HERE / "published.toml").read_text("utf-8")).get(study, {})
    columns, used = known.pop("columns", []), {column for _, column in cells}
    figures = {
        (row, column): value
        for row, values in known.items()
        for column, value in zip(columns, values, strict=True)
        if column in used and np.isfinite(value)
    }
    cells |= {at: [] for at in figures if at not in cells}
    return gcl.Comparison(cells, published=figures)


def _rounded(results: gcl.Comparison) -> str:
    cells = results.cells.items()
    found = {at[1]: 0 for at, own in cells if any(r["precision"] == "bfloat16" for r in own)}
    return f" The full recipes are in bfloat16 on {', '.join(found)}." if found else ""


def _markdown(grid: list[list[str]]) -> list[str]:
    return [*(f"| {' | '.join(row)} |" for row in (grid[0], ["---"] * len(grid[0]), *grid[1:])), ""]


def _headlines(results: dict[str, gcl.Comparison]) -> list[str]:
    grid = [["Method", "Graph", "Published", "Ours, authors' probe", "Ours, our probe"]]
    grid[0] += ["Step 0", "Two hops", "Runs"]
    for study, row, graphs in HEADLINES:
        table, method = results[study], row.split(",")[0]
        for graph in graphs:
            runs, untrained = table.cells.get((row, graph), []), f"{method}, step 0"
            theirs = [s["authors_probe"] for r in runs if "authors_probe" in (s := r["scores"])]
            ours = (table.scores(name, graph) for name in (row, untrained, "two hops"))
            published = [table.published[row, graph]] if (row, graph) in table.published else []
            means = [f"{np.mean(x):.1f}" if x else "" for x in (published, theirs, *ours)]
            means[1] += f" (n = {len(theirs)})" * (0 < len(theirs) < len(runs))
            grid.append(
                [row, graph, *means, f"{len(runs)}, {runs[0]['precision']}" if runs else "not run"]
            )
    return _markdown(grid)


def _claims(tables: dict[str, dict[str, gcl.Comparison]]) -> list[str]:
    """Judge each comparison of a claim under the first budget that gives it an interval."""
    grid = [["Claim", "Verdict", "Difference in points, with its 95% interval"]]
    for words, study, comparisons, by in CLAIMS:
        found, gaps = [], []
        for graph, cells in comparisons.items():
            each = {
                b: difference(*(own[study].scores(*at) for at in cells))
                for b, own in tables.items()
            }
            budget = max(each, key=lambda b: np.isfinite(each[b]).sum())
            gap, reach = each[budget]
            figures = f"{gap:+z.1f} " + (f"± {reach:.1f}" if np.isfinite(reach) else "on one seed")
            figures += " (laptop)" * (budget == "laptop")
            found.append((gap, reach))
            gaps.append(f"{graph} {figures if np.isfinite(gap) else 'not run'}")
        grid.append([words, verdict(found, by), "; ".join(gaps)])
    return _markdown(grid)


def _heat_map(results: gcl.Comparison) -> Figure:
    rows, columns = results.axes
    means = np.array([[np.mean(results.scores(r, c) or np.nan) for c in columns] for r in rows])
    figure = Figure(figsize=(2.5 + len(columns), 1 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(means, aspect="auto"), label="Accuracy (%)")
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    return figure
