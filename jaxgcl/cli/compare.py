"""`jaxgcl compare`."""

import enum
import functools
import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

lazy import jaxgcl as gcl
lazy from jaxgcl.serialization import atomic_write


class Format(enum.StrEnum):
    """How to print the table."""

    markdown = enum.auto()
    latex = enum.auto()
    csv = enum.auto()


def compare(
    method: Annotated[
        list[str],
        typer.Option(help="A name, or your own as FILE.py:NAME or MODULE:NAME. Repeatable."),
    ],
    dataset: Annotated[
        list[str], typer.Option(help="A public data set, a TU folder, or FILE.py:NAME. Repeatable.")
    ],
    out: Annotated[
        Path, typer.Option(help="The folder for the records and tables. Runs in it are reused.")
    ] = Path("runs/compare"),
    seeds: Annotated[int, typer.Option(min=1, help="The runs for each cell.")] = 3,
    steps: Annotated[int | None, typer.Option(min=0, help="By default, each method's.")] = None,
    preset: Annotated[bool, typer.Option("--preset", help="Use the papers' recipes.")] = False,
    baselines: Annotated[bool, typer.Option(help="Add step 0 and no training.")] = True,
    rerun_stale: Annotated[bool, typer.Option(help="Repeat runs whose code changed.")] = True,
    format: Annotated[Format, typer.Option(help="How to print the table.")] = Format.markdown,
) -> None:
    """Train and score methods over data sets and seeds. Run it again to resume."""

    def recipe(word: str) -> Any:
        if ":" in word:
            return _own(word)
        return functools.partial(gcl.presets.load, word) if preset else word

    def data(word: str) -> Any:
        if Path(word).is_dir() and any(Path(word).glob("*_A.txt")):
            return gcl.datasets.read_tu(word)
        return _own(word) if ":" in word else word

    def by_name(words: list[str], load: Any) -> dict[str, Any]:
        short = [Path(word.rpartition(":")[2]).name for word in words]
        return dict(
            zip(short if len({*short}) == len({*words}) else words, map(load, words), strict=True)
        )

    options: dict[str, Any] = {"steps": steps, "baselines": baselines, "rerun_stale": rerun_stale}
    table = gcl.compare(
        by_name(method, recipe), by_name(dataset, data), seeds, folder=out, **options
    )
    texts = table.to_markdown(), table.to_latex(), table.to_frame().to_csv()
    atomic_write.write_files(
        {out / f"table.{kind}": x for kind, x in zip(("md", "tex", "csv"), texts, strict=True)}
    )
    print(dict(zip(Format, texts, strict=True))[format], end="")


def _own(word: str) -> Any:
    """Import what a user has named."""
    place, _, name = word.rpartition(":")
    file = Path(place).resolve() if place.endswith(".py") else None
    if file and not file.is_file():
        raise ValueError(f"There is no file {place}.")
    sys.path.insert(0, str(file.parent if file else Path.cwd()))
    try:
        module = importlib.import_module(file.stem if file else place)
        if file and Path(module.__file__ or "").resolve() != file:
            raise ValueError(f"{place} has the name of another module. Rename it.")
        return getattr(module, name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise ValueError(f"Could not load {word}: {error}.") from None
