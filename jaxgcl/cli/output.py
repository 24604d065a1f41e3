"""Printing, in which users' text stays text."""

import logging
import re
import sys
from collections.abc import Iterable
from typing import Any

from jaxgcl.cli.flags import FLAGS
from jaxgcl.report.sections import Section, printable


class Messages(logging.Handler):
    """Prints progress to standard output, and warnings to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        print(for_the_terminal(record.getMessage()), file=stream)


def for_the_terminal(text: str) -> str:
    """Spell arguments as flags, and show control characters rather than obey them."""
    text = re.sub(r" \(`\w+=\w+`\)", "", printable(text))
    return re.sub(
        r"`(\w+)`", lambda m: f"--{m[1].replace('_', '-')}" if m[1] in FLAGS else m[0], text
    )


def show(sections: Iterable[Section]) -> None:
    """Print the sections that are meant for the terminal too."""
    for section in sections:
        if section.summary:
            print(f"\n{printable(section.title)}")
            if section.rows:
                table(section.headings, section.rows)
            print(for_the_terminal(section.text))


def table(headings: Iterable[Any], rows: Iterable[Iterable[Any]]) -> None:
    """Print columns, and never cut a cell short."""
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
