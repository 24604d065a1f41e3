"""Telling the titles and the header of a text file from its rows."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from jaxgcl.tables.arrays import Values, is_equal, is_in
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.table import Table, normalize_name

_MAX_PREAMBLE_ROWS = 30


def set_node_header(table: Table, expected: Sequence[str]) -> Table:
    """Set a node table's header: the first row with an `expected` or id name, or the fullest."""
    top, expected_names = table.get_rows(0, _MAX_PREAMBLE_ROWS), set(map(normalize_name, expected))
    counts = [sum(map(bool, row)) for row in top]
    full_rows = [index for index, count in enumerate(counts) if count > max(counts[-5:]) / 2]
    for row in full_rows[:10]:
        if any(normalize_name(cell) in expected_names or names.is_id(cell) for cell in top[row]):
            return table.set_header(top[row], row + 1)
    if any(map(names.is_id, table.comment)) and len(table.comment) == len(top[0]):
        return table.set_header(table.comment, 0)
    # Above a column of row numbers, a header's first cell is empty.
    counts = [count + (not cells[0]) for count, cells in zip(counts, top, strict=True)]
    row = next(i for i in full_rows if counts[i] >= max(counts[i : i + 2]) or i == full_rows[-1])
    return table.set_header(top[row], row + 1)


def set_feature_header(table: Table, expected: Sequence[str]) -> Table:
    """Like `set_node_header`, but a first row of numbers is data, unless it numbers the columns."""
    first, second = (table.get_rows(0, 2) * 2)[:2]
    is_header = _is_ascending(first) and not _is_ascending(second)
    if all(first) and _is_numeric(first) and not is_header:
        return table.set_header(None, 0)
    return set_node_header(table, expected)


def set_edge_header(
    table: Table, has_header: bool | None, expected: Sequence[str], node_ids: Values
) -> Table:
    """Set an edge table's header, if it has one. No row that may be an edge is dropped.

    Args:
        table: The rows as they were parsed.
        has_header: None to infer it.
        expected: Names that the header must have.
        node_ids: The ids in the node tables.
    """
    if len(table.columns) < 2:
        return table
    preamble = _Preamble(table, node_ids)
    row = next((i for i, cells in enumerate(preamble.top) if _has_names(cells, expected)), None)
    if row is not None and has_header is not False and (expected or not preamble.has_node(row)):
        return table.set_header(preamble.top[row], row + 1)
    row = next(index for index in range(len(preamble.top)) if not preamble.is_title(index))
    if has_header is None:
        is_described = len(table.comment) == preamble.width and _is_header_comment(table.comment)
        if is_described and preamble.is_edge(row):
            return table.set_header(table.comment, row)
        has_header = bool(expected) or not preamble.top[row][0] or preamble.is_header(row)
    if has_header:
        return table.set_header(preamble.top[row], row + 1)
    return table.set_header(None, row + preamble.is_counts(row))


class _Preamble:
    """Predicates on the first rows of an edge table."""

    def __init__(self, table: Table, node_ids: Values) -> None:
        self.table, self.node_ids = table, node_ids
        self.top = table.get_rows(0, _MAX_PREAMBLE_ROWS)
        self.width = len(table.get_rows(len(table) // 2, 1)[0])

    def has_node(self, row: int) -> bool:
        """Return whether `row` names a node that a node table, or a different row, names too."""
        cells, columns = self.top[row], list(self.table.columns.values())[:10]
        ids = list(filter(None, cells))
        for rest in (slice(row + 1, row + 5000), slice(row + 5000, None)):  # The first is quick.
            if np.any(has_id := [is_in(values[rest], ids) for values in columns]):
                pairs = zip(columns, cells, strict=False)
                is_copy = np.all([is_equal(values[rest], cell) for values, cell in pairs], 0)
                if (has_id & ~is_copy).any():
                    return True
        return bool(is_in(self.node_ids, ids).any())

    def is_edge(self, row: int) -> bool:
        """Return whether `row` is clearly data."""
        endpoints = self.top[row][:2]
        is_complete = len(endpoints) == 2 and all(endpoints)
        return is_complete and (_is_numeric(endpoints) or self.has_node(row))

    def is_title(self, row: int) -> bool:
        """Return whether `row` has another shape than the table, and is no edge."""
        if row + 1 == len(self.top):
            return False
        cells, next_cells = self.top[row : row + 2]
        if (count := sum(map(bool, cells))) < 2:
            return len(cells) != self.width or not self.has_node(row)
        if len(cells) == self.width and count + (not cells[0]) >= sum(map(bool, next_cells)):
            return False
        if self.is_edge(row + 1):  # So this row is the header, if it can be.
            is_prose = self.table.separator == " " and len(cells) != self.width
            return is_prose and not _is_numeric(cells[:2]) and not all(map(self._is_id, cells[:2]))
        return not self.is_edge(row)

    def is_header(self, row: int) -> bool:
        """Compare the cells' patterns: "n17" is like "n5", and "price" is unlike "3.5"."""
        cells = self.top[row]
        if _is_numeric(cells) or self.has_node(row):
            return False
        body = self.table.select_rows(slice(row + 1, None)).sample_rows(500)
        has_endpoints = sum(map(names.is_endpoint, cells)) > 1
        if not len(body):
            return has_endpoints
        columns = ({_get_pattern(x or "") for x in c.to_pylist()} for c in body.columns.values())
        unlike = [c for x, c in zip(cells, columns, strict=False) if _get_pattern(x) not in c]
        if not unlike and all(re.search(r"\d", cell) for cell in cells[:2]):
            return False
        a, b = map(names.get_node_type, cells[:2])
        is_regular = any(c == {"0"} or len(c) <= len(body) // 7 for c in unlike)
        if len(self.node_ids) or is_regular or has_endpoints or names.are_roles(a, b) or a == b:
            return True
        raise ValueError(
            f"{self.table.name} starts with {cells[0]!r} and {cells[1]!r}, which could be a header "
            "or an edge. Say which with `header`, or name the columns source and target."
        )

    def is_counts(self, row: int) -> bool:
        """Return whether `row` gives the counts of nodes and edges, as some programs write."""
        cells, edge_count = self.top[row], len(self.table) - row - 1
        is_match = _is_numeric(cells) and cells[-1] == str(edge_count) and edge_count >= 20
        return is_match and not all(map(self._is_id, cells[:2]))

    def _is_id(self, cell: str) -> bool:
        return sum(is_equal(self.table.columns[name], cell).sum() for name in "12") > 1


def _has_names(cells: Sequence[str], expected: Sequence[str]) -> bool:
    if expected:
        return set(map(normalize_name, expected)) <= set(map(normalize_name, cells))
    return any(all(map(names.is_endpoint, pair)) for pair in names.list_endpoint_pairs(cells))


def _is_header_comment(comment: Sequence[str]) -> bool:
    attributes = names.WEIGHTS | names.TIMES | names.MEASURES
    has_attribute = len(comment) > 2 and names.has_only(comment[-1], attributes)
    return has_attribute or all(map(names.is_endpoint, comment[:2]))


def _get_pattern(cell: str) -> str:
    cell = re.sub(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?", "0", cell)
    return re.sub(r"(.)\1+", r"\1", "".join("aA"[c.isupper()] if c.isalpha() else c for c in cell))


def _is_numeric(cells: Sequence[str]) -> bool:
    return all(_get_pattern(cell) in ("0", "") for cell in cells)


def _is_ascending(cells: Sequence[str]) -> bool:
    is_integer = all(map(str.isdecimal, cells))
    return is_integer and all(int(a) < int(b) for a, b in itertools.pairwise(cells))
