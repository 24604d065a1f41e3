"""Parsing ids, numbers, dates and lists as people type them."""

import contextlib
import decimal
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.tables.arrays import (
    TEXT,
    Values,
    cast_numbers,
    is_in,
    is_list,
    is_numeric,
    match_pattern,
    to_mask,
    to_text,
)
from jaxgcl.tables.table import Table, format_names

Decimal = Literal[".", ","]
MISSING_WORDS = (
    *("", "na", "n/a", "n.a.", "nan", "<na>", "nat", "null", "\\n", "none", "-", "--", "—", "?"),
    *("unknown", "missing", "not available", "#n/a"),
)
MAX_NUMBER = 1e38
_GROUP_MARKS = "'’ "
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_SHORT_DATE = r"^(\d\d?)([-/.])(\d\d?)[-/.](\d{4}|\d\d)\b"
DATE = (
    rf"(?i)(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|(?:\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d{{4}})(?:,?[t ]\d.*)?"
)
COMPACT_DATE = (
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-2]\d[0-5]\d[0-5]\d)?(?:\.0)?"
)
INTERVAL = r"\([^,\[]+,[^,]+\]|\[[^,]+,[^,]+\)"  # Half-open, so it is no list.


def _build_number_pattern(point: str, group: str) -> str:
    thousands = rf"[1-9]\d{{0,2}}(?:[{group}{_GROUP_MARKS}]\d{{3}})+"
    lakhs = rf"[1-9]\d?(?:[{group}]\d\d)+[{group}]\d{{3}}"
    integer = rf"(?:{thousands}|{lakhs}|\d+)"
    return rf"[+-]?(?:{integer}(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][+-]?\d+)?"


_NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
NUMBER = "|".join(_NUMBER_PATTERNS.values())


def is_missing(text: Values, words: Sequence[str] = ()) -> np.ndarray:
    """Mark the values that are empty, or in `MISSING_WORDS` or `words`."""
    return is_in(pc.utf8_lower(text), [*MISSING_WORDS, *map(str.lower, words)])


def fold_case(text: Values) -> Values:
    """Make spellings equal that differ in letter case, Unicode form or a final full stop."""
    return pc.utf8_rtrim(pc.utf8_lower(_normalize_compatibility(text)), ".")


def format_ids(values: Values, origin: str) -> Values:
    """Return ids as the text that they match by: as typed, but `7.0` among numbers is `7`."""
    text, rounded = to_text(values), []
    if pa.types.is_floating(values.type):
        max_exact = 2.0 ** (53 if values.type == pa.float64() else 24)
        rounded = text.filter(pc.greater(pc.abs(values), max_exact))[:1].to_pylist()
    elif values.type == TEXT and pc.any(pc.match_substring_regex(text, r"\d[.,E]")).as_py():
        powers = text.filter(match_pattern(text, r"\d([.,]\d+[eE]|E)\+\d\d?")).to_pylist()
        numbers = [decimal.Decimal(power.replace(",", ".")) for power in powers]
        rounded = [p for p, x in zip(powers, numbers, strict=True) if x.as_tuple().exponent > 0]  # type: ignore[operator]
        if powers and all(x == int(x) for x in numbers):
            integers = pa.array([str(int(x)) for x in numbers], TEXT)
            text = pc.replace_with_mask(text, pa.array(is_in(text, powers)), integers)
        if match_pattern(text, r"(-?\d+(\.0{1,2}|\.0{4,})?)?").all():
            text = pc.replace_substring_regex(text, r"\.0+$", "")
    if rounded:
        raise ValueError(
            f"{origin} holds the id {rounded[0]}, which was rounded as a number, so that different "
            "nodes may share it. Export the ids as text."
        )
    return text


def normalize_ids(ids: Values) -> Values:
    """Make ids equal that look the same: with accents apart or joined, in full width or half."""
    if pc.all(pc.string_is_ascii(ids)).as_py():
        return ids
    is_wide = pc.match_substring_regex(ids, "[\uff01-\uff5e]")
    return pc.if_else(is_wide, _normalize_compatibility(ids), pc.utf8_normalize(ids, "NFC"))


def to_user_values(values: Values) -> np.ndarray:
    """Return ids or labels for the user: numbers and booleans as such, all else as text."""
    if pa.types.is_floating(values.type):
        with contextlib.suppress(pa.ArrowInvalid):
            values = values.cast(pa.int64())
    if not is_numeric(values):
        return to_text(values).to_numpy(zero_copy_only=False)
    return np.array(values.to_pylist(), object) if values.null_count else values.to_numpy(False)


def strip_units(text: Values, unit: str = "") -> Values:
    """Remove a number's `unit`, currency or percent sign, and normalize its minus sign."""
    text = pc.replace_substring(_normalize_compatibility(text), "−", "-")
    text = pc.replace_substring_regex(text, r" ?[\p{Sc}%] ?", "")
    if unit:
        text = pc.replace_substring_regex(text, rf"^\Q{unit}\E ?| ?\Q{unit}\E$", "")
    return pc.replace_substring_regex(text, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")  # As in accounts.


def check_currency(table: Table, column: str) -> None:
    """Refuse a column of numbers in several currencies."""
    if (values := table.columns[column]).type != TEXT:
        return
    signs = pc.unique(
        pc.extract_regex(values, r"(?P<sign>\p{Sc})").flatten()[0].drop_null()
    ).to_pylist()
    if len(signs) > 1:
        raise ValueError(
            f"Column {column!r} of {table.name} mixes the currencies {format_names(signs)}. "
            "Convert the amounts to one currency."
        )


def infer_decimal_mark(table: Table, columns: Sequence[str], unit: str = "") -> Decimal | None:
    """Return the decimal mark of `columns`, or None if they have none. Refuse an ambiguous one."""
    ambiguous_cell, has_marks = None, False
    for column in columns:
        if (values := table.columns[column]).type != TEXT:
            continue
        if not (has_mark := to_mask(pc.match_substring_regex(values, "[.,]"))).any():
            continue
        rows, has_marks = np.flatnonzero(has_mark)[:1000], True
        text = strip_units(values[: rows[-1] + 1].take(rows), unit)
        point, comma = (match_pattern(text, pattern) for pattern in _NUMBER_PATTERNS.values())
        if (point != comma).any():
            return "." if (point & ~comma).sum() >= (comma & ~point).sum() else ","
        is_ambiguous = point & (to_mask(pc.match_substring(text, ",")) | (table.separator == ";"))
        ambiguous_cell = ambiguous_cell or next(((column, row) for row in rows[is_ambiguous]), None)
    if ambiguous_cell:
        raise ValueError(
            f"{_describe_cell(table, *ambiguous_cell)} could have a decimal or a thousands mark. "
            "Set `decimal` to '.' or ','."
        )
    return "." if has_marks else None


def cast_optional_numbers(values: Values, missing: Sequence[str] = ()) -> np.ndarray | None:
    """Like `cast_numbers`, with NaN for a word for an empty cell."""
    if missing and is_numeric(values):
        values = pc.if_else(is_missing(to_text(values), missing), None, values)
    numbers = None if missing and values.type == TEXT else cast_numbers(values)
    if numbers is None and values.type == TEXT:
        return cast_numbers(pc.if_else(is_missing(values, missing), None, values))
    return numbers


def parse_numbers(
    table: Table, column: str, mark: Decimal | None, missing: Sequence[str] = (), unit: str = ""
) -> np.ndarray:
    """Parse a column as float64, with NaN for an empty cell. Refuse any other cell."""
    values, is_invalid = table.columns[column], False
    is_plain = mark != "," or values.type != TEXT
    if (numbers := cast_optional_numbers(values, missing) if is_plain else None) is None:
        text, mark = to_text(values), mark or infer_decimal_mark(table, [column], unit) or "."
        digits = pc.replace_substring_regex(strip_units(text, unit), f"[{_GROUP_MARKS}]", "")
        is_empty = is_missing(text, missing)
        is_valid = match_pattern(digits, _NUMBER_PATTERNS[mark]) & ~is_empty
        digits = pc.replace_substring(digits.filter(is_valid), "," if mark == "." else ".", "")
        numbers, is_invalid = np.full(len(values), np.nan), ~(is_valid | is_empty)
        numbers[is_valid] = cast_numbers(pc.replace_substring(digits, ",", "."))
    check_cells(
        table,
        column,
        (np.abs(numbers) > MAX_NUMBER) | is_invalid,
        "is not a finite number in float32. Correct it, name it in `missing` if it stands for an "
        "empty cell, or give the column another of the `kinds`.",
    )
    return numbers


def parse_days(
    table: Table, column: str, missing: Sequence[str], order: str
) -> tuple[np.ndarray, str]:
    """Parse dates as days since 1970, with NaN for an empty cell. Return the days and the order.

    `order` is "day" or "month", whichever comes first in 01/02/2024, or "" to infer it.
    """
    values = table.columns[column]
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if not is_numeric(values):
            microseconds = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
            return microseconds.cast(pa.float64(), safe=False).to_numpy(False) / 86_400e6, order
    text = pc.replace_substring_regex(to_text(values), f"^{COMPACT_DATE}$", r"\1-\2-\3 \4")
    text = pc.utf8_rtrim_whitespace(text)
    is_empty = is_missing(text, missing)
    if (is_short := match_pattern(text, f"{_SHORT_DATE}.*")).any():
        order = order or _infer_date_order(text.filter(is_short))
        advice = "could start with the day or the month. Write dates as 2024-12-31, or `ignore` it."
        check_cells(table, column, is_short & (not order), advice)
        text = pc.replace_substring_regex(text, r"^(\d\d?/\d\d?/)([0-6]\d)\b", r"\120\2")
        text = pc.replace_substring_regex(text, r"^(\d\d?/\d\d?/)([7-9]\d)\b", r"\119\2")
        iso_format = r"\4-\3-\1" if order == "day" else r"\4-\1-\3"
        text = pc.replace_substring_regex(text, _SHORT_DATE, iso_format)
    dates = np.where(match_pattern(text, DATE), text.to_numpy(False), None)
    times = pd.to_datetime(dates, format="mixed", utc=True, errors="coerce")
    is_swapped = match_pattern(text, r"\d{4}[-/.](1[3-9]|[2-9]\d)\D.*")  # pandas would accept it.
    advice = "is not a date like the others. Write dates as 2024-12-31, or empty the cell."
    check_cells(table, column, (times.isna() | is_swapped) & ~is_empty, advice)
    return np.asarray((times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1), float), order


def _infer_date_order(text: Values) -> str:
    parts = [re.findall(_SHORT_DATE, date)[0] for date in pc.unique(text).to_pylist()]
    if any(int(first) > 12 or mark == "." for first, mark, *_ in parts):
        return "day"
    return "month" if any(int(second) > 12 for _, _, second, _ in parts) else ""


def split_items(values: Values, separators: str) -> tuple[Values, np.ndarray]:
    """Split lists, bracketed or not. Return the items that are not empty, and the row of each."""
    if not is_list(values):
        text = pc.utf8_trim(to_text(values), "[](){} ")
        values = pc.split_pattern_regex(text, f"[{separators or '|'}]".replace(" ", r"\s"))
    items, lengths = pc.list_flatten(values), pc.list_value_length(values).fill_null(0)
    rows = np.repeat(np.arange(len(values), dtype=np.int32), lengths)
    if is_numeric(items):
        return items, rows
    items = pc.utf8_trim(to_text(items), " \t\n'\"")
    keep_mask = to_mask(pc.not_equal(items, ""))
    return items.filter(keep_mask), rows[keep_mask]


def check_cells(table: Table, column: str, is_invalid: np.ndarray, problem: str) -> None:
    """Raise `ValueError` for the first invalid cell of `column`, if there is one."""
    if is_invalid.any():
        raise ValueError(f"{_describe_cell(table, column, int(is_invalid.argmax()))} {problem}")


def _describe_cell(table: Table, column: str, row: int) -> str:
    value = to_text(table.columns[column].slice(row, 1))[0].as_py()
    return f"{table.locate_row(row)}: {value[:60]!r} in column {column!r}"


def _normalize_compatibility(text: Values) -> Values:
    return text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFKC")
