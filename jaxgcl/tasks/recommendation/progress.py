"""A counter on the terminal."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import rich.console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn


@contextlib.contextmanager
def open_counter(unit: str, total: int | None, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a count of `unit`, shown on a terminal or in a notebook."""
    console = rich.console.Console(stderr=True)
    text = "{task.completed:,.0f} " + (f"of {total:,} " if total else "") + unit
    hidden = not (enabled and (console.is_terminal or console.is_jupyter))
    columns = SpinnerColumn(), text, TimeElapsedColumn()
    with Progress(*columns, console=console, disable=hidden, transient=True) as counter:
        yield functools.partial(counter.advance, counter.add_task("", total=None))
