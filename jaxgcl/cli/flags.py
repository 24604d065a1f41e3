"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Out = Annotated[
    Path | None, typer.Option(help="The directory for the results. By default, a new one in runs/.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a run in the directory.")]
Parquet = Annotated[bool, typer.Option("--parquet", help="Write the tables as Parquet too.")]
Seed = Annotated[int, typer.Option(help="The source of all randomness.", min=0, max=2**31 - 1)]

_Many = list[str]
# For each argument of `tables.read`: its type, its help, and its spelling or its value's name.
_TABLE_FLAGS: dict[str, tuple[Any, str, str]] = {
    "edges": (_Many, "An edge table, or a directory of its parts. Repeatable.", "FILE"),
    "nodes": (_Many, "A node table. Its columns become features. Repeatable.", "[TYPE=]FILE"),
    "features": (_Many, "Features instead: .npy, .npz, a table or a JSON map.", "[TYPE=]FILE"),
    "typed": (bool, "The names of the two end columns are node types.", "--typed/--untyped"),
    "directed": (bool, "Edges have a direction.", "--directed/--undirected"),
    "label": (str, "The column to predict, in the node table or in --labels.", "COLUMN"),
    "labels": (str, "A table of rows to predict: id, time and label.", "[TYPE=]FILE"),
    "label_time": (str, "The column that says when a row is predicted.", "COLUMN"),
    "horizon": (str, "How long after its time a label is known, as 90d.", "DURATION"),
    "group": (str, "Rows with one value here share a fold in validation.", "COLUMN"),
    "foreign_keys": (_Many, "A key between node tables. Repeatable.", "TABLE.COLUMN=TABLE"),
    "task": (str, "What the label holds: classes, number or tags.", "TASK"),
    "id": (str, "The node table's column of ids.", "COLUMN"),
    "source": (str, "The edge table's column of first ends.", "COLUMN"),
    "target": (str, "Its column of second ends.", "COLUMN"),
    "weight": (str, "Its column of weights, or '' for none.", "COLUMN"),
    "time": (str, "Its column of dates or times, or '' for none.", "COLUMN"),
    "relation": (str, "Its column of kinds of edge, or '' for none.", "COLUMN"),
    "rating": (str, "Its column of ratings or signs, or '' for none.", "COLUMN"),
    "ignore": (_Many, "A column that is no feature. Repeatable.", "COLUMN"),
    "kinds": (_Many, "number, date, category, text, list or vector. Repeatable.", "COLUMN=KIND"),
    "missing": (_Many, "A word for an empty cell or label. Repeatable.", "WORD"),
    "header": (bool, "Whether the edge table has a header.", "--header/--no-header"),
    "separator": (str, "What separates the cells of the text files.", "TEXT"),
    "decimal": (str, "The decimal mark, '.' or ','.", "MARK"),
}
FLAGS = {*_TABLE_FLAGS, "dataset", "node_fraction", "at", "candidates"}


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the table flags. Its `reading` gets those that were set, for `tables.read`."""

    def parameter(name: str, kind: Any, help: str, spelling: str) -> inspect.Parameter:
        names, metavar = (
            ([spelling], None) if kind is bool else ([f"--{name.replace('_', '-')}"], spelling)
        )
        panel = "Your own tables"
        option = typer.Option(
            *names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False
        )
        hint = Annotated[kind | None, option]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint
        )

    @functools.wraps(command)
    def run(**options: Any) -> None:
        reading = {name: x for name in _TABLE_FLAGS if (x := options.pop(name)) not in (None, [])}
        for name in reading.keys() & {"kinds", "foreign_keys"}:
            reading[name] = dict(pair.rpartition("=")[::2] for pair in reading[name])
        command(reading=reading, **options)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "reading"]
    every = own + [parameter(name, *flag) for name, flag in _TABLE_FLAGS.items()]
    run.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in every}
    return run
