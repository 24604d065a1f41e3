"""Delimited text, split into cells by Arrow and kept as typed."""

import collections
import csv
import functools
import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxgcl.tables.arrays import TEXT, Values, is_nonempty, match_pattern
from jaxgcl.tables.table import Table

_SEPARATORS = "\t", ";", ",", "|", " "
_RARE_SEPARATOR = r"<\w+>|[-=]>|[\x01\x1f]|([^\w\s\"'.+\-/\\])(?:[^\w\s\"'.+\-]?\1)+"  # `::`, `~|~`
_UNIT_SEPARATOR = "\x1f"  # Replaces a separator that is not one byte.
_QUOTED_CELL = r'(?<![^\s,;|:])"(?:[^"]++|"")*+"(?![^\s,;|:])'
_COMMENT = r"([#%]+|//)(\s|$)|```"  # "#word" may be an id, so it is one only in an irregular row.
ADJACENCY_LIST_ADVICE = (
    "If each row is a node and its neighbours, it is an adjacency list. Convert it with "
    "`networkx.to_pandas_edgelist(networkx.read_adjlist(PATH))`, or pandas' `explode`."
)


def parse_text(content: bytes, name: str, separator: str | None) -> Table | None:
    """Return the rows that are neither empty nor comments, with titles and header, or None."""
    head = _read_head(content)
    if not (sample := [line for line in head if not re.match(_COMMENT, line)]):
        return None
    if not (separator := _infer_separator(sample) if separator is None else separator):
        raise ValueError("`separator` is empty. Omit it, or give one or more characters.")
    delimiter = separator = separator.replace("\\t", "\t")
    rows = reversed(_split_lines(sample, separator))
    if not (widths := collections.Counter(len(row) for row in rows if any(row))):
        return None
    if len(separator.encode()) > 1:
        pattern = b'"[^"]*"(?=%s|$|[\r\n])|(%s)' % ((re.escape(separator.encode()),) * 2)
        delimiter = _UNIT_SEPARATOR
        content = (
            re.sub(pattern, lambda match: b"\x1f" if match[1] else match[0], content)
            if b'"' in content
            else content.replace(separator.encode(), b"\x1f")
        )
    elif separator == " ":
        content = _replace_bytes(content, r"(?m)^[ \t]+|[ \t]+\r?$", "")
        content = _replace_bytes(content, r"[ \t]{2,}|\t", " ")
    elif b'"' in content and f'{separator} "'.encode() in content:  # Arrow would keep the quote.
        content = _replace_bytes(content, rf'("[^"]*")|(\Q{separator}\E) +', r"\1\2")
    columns, lines = _parse_cells(
        content, name, delimiter, widths.most_common(1)[0][0], max(widths)
    )
    if not content.isascii() or b" " in content or b"\t" in content or b'"' in content:
        columns = list(map(pc.utf8_trim_whitespace, columns))
    is_data = np.zeros(len(lines), bool)
    for values in columns:
        is_data |= is_data.all() or is_nonempty(values)
    if any(mark in content for mark in (b"#", b"%", b"/", b"`")):
        is_data &= ~match_pattern(columns[0], f"({_COMMENT}).*")
    comments = [line.lstrip("#%/") for line in head[: head.index(sample[0])][-1:]]
    comment = tuple(*_split_lines(comments, separator))
    columns_by_number = {str(number): values for number, values in enumerate(columns, 1)}
    table = Table(columns_by_number, lines, (name,), False, separator, comment)
    if (
        b'"' in content
        and content.count(b'"') % 2
        and any("\n" in (x[-1].as_py() or "") for x in columns)
    ):
        raise ValueError(f"{table.locate_row(-1)}, opens a quote that is never closed.")
    return table if is_data.all() else table.select_rows(is_data)


def _read_head(content: bytes) -> list[str]:
    """Return the first records that are not blank, each on one line."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", "replace").read(2**20)
    if '"' in text:
        text = re.sub(_QUOTED_CELL, lambda match: match[0].replace("\n", " "), text)
    lines = [line[:100_000] for line in text.split("\n", 400)[:400] if line.strip()]
    return lines[: max(40, 2**16 // len(lines[0]))] if lines else []


def _split_lines(lines: list[str], separator: str) -> list[list[str]]:
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    elif len(separator) > 1:
        lines, separator = [x.replace(separator, _UNIT_SEPARATOR) for x in lines], _UNIT_SEPARATOR
    rows: list[list[str]] = []
    try:
        rows += csv.reader(lines, delimiter=separator, skipinitialspace=True)
    except csv.Error:  # A cell is too long for this parser, and the rows so far are enough.
        rows = rows or [line.split(separator) for line in lines]
    return [list(map(str.strip, row)) for row in rows]


def _infer_separator(lines: list[str]) -> str:
    candidates = [x for x in _SEPARATORS if x == "\t" or any(x in line for line in lines)]
    rare = re.search(
        _RARE_SEPARATOR, "\n".join(lines[: 2 if " " in lines[0] else 1])
    )  # Or a title.
    if rare and not set(rare[0]) < {*_SEPARATORS}:  # A run such as ",," is only empty cells.
        candidates.insert(0, rare[0])
    return max(candidates, key=functools.partial(_score_separator, lines))


def _score_separator(lines: list[str], separator: str) -> tuple[int, int]:
    """Count the rows of the most common width, and those that start with two plain ids."""
    rows, others = _split_lines(lines, separator), set(_SEPARATORS) - {separator}
    plain = [len(row) for row in rows if len(row) > 1 and not others & set(row[0] + row[1])]
    widths = plain if separator == " " else [len(row) for row in rows if len(row) > 1]
    is_one_column = len(rows[0]) == 1 and rows[0][0].lower().endswith(("id", "name"))
    if is_one_column and separator not in _SEPARATORS[:-1]:
        widths = []  # Its cells hold spaces or punctuation.
    return max(collections.Counter(widths).values(), default=0), len(plain) * bool(widths)


def _replace_bytes(content: bytes, pattern: str, replacement: str) -> bytes:
    array = pa.array([content], pa.large_binary())
    return pc.replace_substring_regex(array, pattern, replacement)[0].as_py()


def _parse_cells(
    content: bytes, name: str, delimiter: str, width: int, max_width: int
) -> tuple[list[Values], np.ndarray]:
    """Parse rows of `width` cells, then merge in the others. Return columns and line numbers."""
    irregular: dict[int, str] = {}
    names = list(map(str, range(width)))

    def defer_row(row: pyarrow.csv.InvalidRow) -> str:
        irregular[row.number] = row.text
        return "skip"

    def read_rows(is_regular: bool) -> pa.Table:
        # Without threads, Arrow knows the number of an irregular row.
        block_size = min(max(2**22, 2**13 * width), 2**26) if is_regular else 2**26
        return pyarrow.csv.read_csv(
            pa.BufferReader(content if content.endswith(b"\n") else content + b"\n"),
            pyarrow.csv.ReadOptions(
                use_threads=is_regular, block_size=block_size, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=b'"' in content,
                ignore_empty_lines=False,
                invalid_row_handler=None if is_regular else defer_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
        )

    for is_regular in (True, False):
        try:
            table = read_rows(is_regular)
            break
        except pa.ArrowInvalid as error:
            cause = error
    else:
        raise ValueError(f"{name} is not a regular table; is a quote left open? {cause}")
    lines = np.arange(1, len(table) + len(irregular) + 1)
    lines = np.delete(lines, np.array(list(irregular), int) - 1) if irregular else lines
    rows = {n: _split_lines([x], delimiter)[0] for n, x in irregular.items() if x[0] not in "#%"}
    rows = {n: row for n, row in rows.items() if any(row) and not re.match(_COMMENT, row[0])}
    max_width = min(max_width, width + 100)
    for line, row in rows.items():
        if any(row[max_width:]):
            raise ValueError(
                f"{name}, line {line}, has {len(row)} cells, where most rows have {width}. "
                f"Put quotes around cells that hold the separator. {ADJACENCY_LIST_ADVICE}"
            )
    if not rows:
        return table.columns, lines
    order = np.argsort(lines := np.r_[lines, list(rows)], kind="stable")
    columns = table.columns + [pa.chunked_array([pa.nulls(len(table), TEXT)])] * (max_width - width)
    for index, values in enumerate(columns):
        extra = pa.array([row[index] if index < len(row) else None for row in rows.values()], TEXT)
        columns[index] = pa.chunked_array([*values.chunks, extra]).take(order)
    return columns, lines[order]
