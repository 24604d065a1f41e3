"""`jaxgcl recommend`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxgcl import runs
from jaxgcl.cli import output
from jaxgcl.cli.flags import Out, Overwrite, Parquet, Seed, reads_tables
lazy from jaxgcl.runs import recipes


@reads_tables
def recommend(
    reading: dict[str, Any],
    dataset: Annotated[
        str | None,
        typer.Argument(help="A public graph, such as cora. With no input, a synthetic one."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="The most recommendations for each node.")] = 10,
    ids: Annotated[
        list[str] | None,
        typer.Option("--for", metavar="ID", help="Recommend for this node only. Repeatable."),
    ] = None,
    candidates: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|COLUMN[=VALUE]",
            help="Recommend only these targets: a file of ids, or those whose cell in a column "
            "of --nodes is true, or is or lists VALUE.",
        ),
    ] = None,
    pairs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of pairs of ids to score.")
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(
            help="An earlier run or its model, to answer from without training. Any --edges are "
            "added to its own. Without --out, the answer is only printed."
        ),
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished run.")] = False,
    parquet: Parquet = False,
    seed: Seed = 0,
    method: Annotated[
        str | None, typer.Option(help="links (the default), lightgcn or simgcl.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=0, help="By default, it is found out.")] = None,
    node_fraction: Annotated[
        float, typer.Option(help="Train on this fraction of the nodes, the best-linked ones.")
    ] = 1,
    holdout: Annotated[
        bool, typer.Option(help="Hold out edges, to choose settings and for the estimate.")
    ] = True,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="See `jaxgcl settings links`."),
    ] = None,
) -> None:
    """Recommend items or find missing links, and score that on edges that are held out."""

    job: Any = {"top": top, "ids": ids or None, "pairs": pairs, "model": model}
    job |= {"candidates": candidates, "resume": resume, "holdout": holdout}
    job |= {"seed": seed, "steps": steps, "node_fraction": node_fraction}
    if method or settings:
        recipe = recipes.choose(method or "links", None, settings or [], steps)
        job |= {"method": recipe.method, "optimizer": recipe.optimizer}
    writing: Any = {"out": out or not model, "overwrite": overwrite, "parquet": parquet}
    run = runs.recommend(dataset, **job, **writing, **reading)
    output.show(run.sections)
    if ids or not run.folder:
        only_pairs = run.pairs is not None and not (ids or candidates or reading)
        for frame in [run.links] * (not only_pairs) + [run.pairs] * (run.pairs is not None):
            shown = frame.assign(score=frame["score"].map("{:.4f}".format))
            output.table(shown.columns, shown.itertuples(index=False))
