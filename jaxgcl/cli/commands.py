"""The commands that fit a model and use it."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import jax

from jaxgcl import runs
from jaxgcl.cli import output
from jaxgcl.cli.flags import Out, Overwrite, Parquet, Seed, reads_tables
lazy from jaxgcl.runs import recipes
lazy from jaxgcl.runs.distributed import join_cluster
lazy from jaxgcl.tasks.similarity import find_similar


def _training(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Training", **options)


def _hosts(help: str, metavar: str | None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Several hosts")


@reads_tables
def fit(
    reading: dict[str, Any],
    dataset: Annotated[
        str | None,
        typer.Argument(help="A public graph, such as cora. With no input, a synthetic one."),
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an unfinished run.")] = False,
    parquet: Parquet = False,
    clusters: Annotated[
        int | None, typer.Option(min=1, help="By default, it is found out.")
    ] = None,
    splits: Annotated[int, typer.Option(min=1, help="The most of DATASET's splits to score.")] = 3,
    seed: Seed = 0,
    method: Annotated[str | None, _training("hop (the default), gca, asp or another.")] = None,
    preset: Annotated[bool, _training("Use the paper's recipe for DATASET.", "--preset")] = False,
    start: Annotated[Path | None, _training("An earlier run or model to go on from.")] = None,
    steps: Annotated[int | None, _training("By default, the method's.", min=0)] = None,
    settings: Annotated[
        list[str] | None,
        _training("Change a setting; `jaxgcl settings` lists them.", "--set", metavar="NAME=VALUE"),
    ] = None,
    precision: Annotated[str | None, _training("float32 (the default), mixed or bfloat16.")] = None,
    checkpoint: Annotated[
        str | None, _training("Keep progress here, as in gs://bucket/name.", metavar="DIRECTORY")
    ] = None,
    distributed: Annotated[
        bool, _hosts("Join the processes of a TPU pod or a Slurm job.", None, "--distributed")
    ] = False,
    coordinator: Annotated[str | None, _hosts("Where process 0 listens.", "HOST:PORT")] = None,
    processes: Annotated[int | None, _hosts("How many run this command.", "N")] = None,
    process_id: Annotated[int | None, _hosts("This one's number, from 0.", "I")] = None,
) -> None:
    """Train on a graph, and write its embeddings, predictions, model and report."""

    if distributed or (coordinator, processes, process_id) != (None, None, None):
        join_cluster(coordinator, processes, process_id)
    if jax.distributed.is_initialized() and jax.process_index():
        logging.getLogger("jaxgcl").setLevel(logging.ERROR)  # The first process speaks for all.
    recipe: Any = {"steps": steps}
    if method or preset or settings or not start:
        recipe = recipes.choose(
            method or "hop", preset and (dataset or ""), settings or [], steps
        )._asdict()
    job: Any = {
        "seed": seed,
        "precision": precision,
        "start": start,
        "clusters": clusters,
        "splits": splits,
    }
    writing: Any = {
        "out": out or True,
        "overwrite": overwrite,
        "resume": resume,
        "checkpoint": checkpoint and f"{checkpoint.rstrip('/')}/",
        "parquet": parquet,
    }
    output.show(runs.fit(dataset, **recipe, **job, **writing, **reading).sections)


@reads_tables
def embed(
    reading: dict[str, Any],
    run: Annotated[
        Path, typer.Argument(help="The directory of a finished run, or its model file.")
    ],
    out: Annotated[Path, typer.Option(help="The directory for the results.")],
    overwrite: Overwrite = False,
    parquet: Parquet = False,
    dataset: Annotated[str | None, typer.Option(help="A public graph, instead of tables.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="DATE", help="Use only what was known before this date.")
    ] = None,
) -> None:
    """Apply a model and its predictor to a grown or another graph, read as in the run."""
    found = runs.embed(
        run, dataset, at=at, out=out, overwrite=overwrite, parquet=parquet, **reading
    )
    output.show(found.sections)


def similar(
    run: Annotated[Path, typer.Argument(help="The directory of a finished run.")],
    id: Annotated[str, typer.Argument(help="A node's id, or in a typed graph TYPE:ID.")],
    top: Annotated[int, typer.Option(min=1, help="How many nodes to list.")] = 10,
    type: Annotated[
        str | None, typer.Option(help="Their type. By default, the node's own.")
    ] = None,
) -> None:
    """List the nodes that are most like one."""

    found = runs.load(run)
    columns = find_similar(found.embeddings, found.ids, found.types, id, top, type)
    columns["similarity"] = [f"{cosine:.4f}" for cosine in columns["similarity"]]
    output.table(columns, zip(*columns.values(), strict=True))


def settings(method: Annotated[str, typer.Argument(help="A method's name.")] = "hop") -> None:
    """List a method's settings, with their defaults and meanings."""

    print(recipes.describe(method))
