"""Times of events and labels: dates as days since 1970, or numbers such as years."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import compute_fraction, is_in, is_nonempty, match_pattern
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.table import Table

_TIME_WORDS = names.TIMES | {"at", "unix", "epoch", "ms", "event"}
_PERIOD_WORDS = frozenset({"year", "season", "period", "step", "timestep"})
_MONTH = r"\d{4}-(?:0[1-9]|1[0-2])"
_DAYS_PER_UNIT = {"s": 1 / 86_400, "min": 1 / 1440, "h": 1 / 24, "d": 1, "w": 7}


class Times(NamedTuple):
    """A column of times, with NaN for an empty cell."""

    values: np.ndarray
    is_date: bool
    origin: str  # The column and its table, for a message.


def is_compact_date(sample: Table, name: str) -> bool:
    """Return whether a column holds dates such as 20241231, and not ids that resemble them."""
    text = sample.get_text(name)
    if not match_pattern(text, f"({parsing.COMPACT_DATE})?").all():
        return False
    is_varied = (
        len(pc.unique(text)) >= 20 and not names.is_endpoint(name) and name not in ("1", "2")
    )
    return bool(is_nonempty(text).any()) and (
        is_varied or names.has_word(name, _TIME_WORDS | {"dt"})
    )


def is_time(sample: Table, name: str) -> bool:
    """Return whether a column holds dates, epoch times, or numbers under the name of a time."""
    text = sample.get_text(name)[:2000]
    text = text.filter(~parsing.is_missing(text))
    date_fraction = compute_fraction(match_pattern(text, f"{parsing.DATE}|{_MONTH}"))
    is_named = names.has_word(name, _TIME_WORDS) and not names.is_code(name)
    if date_fraction > (0.5 if is_named else 0.9) or is_compact_date(sample, name):
        return True
    if (x := arrays.cast_numbers(text)) is None or not len(x):
        return False
    is_epoch = _find_epoch_unit(x) is not None
    if sample.has_header:
        return names.has_only(name, _TIME_WORDS | _PERIOD_WORDS) or (is_epoch and is_named)
    # Ids can be as large as times, but then another column holds such ids too.
    others = (sample.get_text(other) for other in sample.columns if other != name)
    is_disjoint = len(sample.columns) > 2 and not any(is_in(text, other).any() for other in others)
    return is_epoch and (name not in ("1", "2") or (is_disjoint and bool((np.diff(x) >= 0).all())))


def parse_times(table: Table, column: str, *, is_required: bool = False) -> Times:
    """Parse a column of times. With `is_required`, an empty cell is refused."""
    values, table = table.columns[column], table.select_column(column)
    is_number = not is_compact_date(table.sample_rows(), column)
    times = parsing.cast_optional_numbers(values) if is_number else None
    if times is not None:
        unit = _find_epoch_unit(times[~np.isnan(times)])
        times, is_date = times / (unit * 86_400) if unit else times, unit is not None
        parsing.check_cells(table, column, np.isinf(times), "is not a finite time.")
    else:
        if values.type == arrays.TEXT and match_pattern(values[:2000], _MONTH).any():
            days = pc.replace_substring_regex(values, f"^{_MONTH}$", r"\0-01")
            table = dataclasses.replace(table, columns={column: days})
        elif (
            compute_fraction(match_pattern(arrays.to_text(values[:2000]), r"\d{1,7}|\d{9,13}"))
            > 0.5
        ):
            parsing.parse_numbers(table, column, ".")  # It names the cell that is no number.
        times, is_date = parsing.parse_days(table, column, (), "")[0], True
    advice = "is empty, so it is unknown what came before this row. Date the row, or remove it."
    parsing.check_cells(table, column, np.isnan(times) & is_required, advice)
    return Times(times, is_date, f"column {column!r} of {table.name}")


def parse_instant(value: object, is_date: bool | None) -> float:
    """Parse the argument `at`, which must be a date if the tables' times are."""
    table = Table({"time": pa.array([str(value)], arrays.TEXT)}, np.ones(1, int), ["`at`"])
    try:
        time = parse_times(table, "time", is_required=True)
    except ValueError:
        time = None
    if time is None or is_date not in (None, time.is_date):
        expected = (
            "a number, as the tables' times are" if is_date is False else "a date: 2024-12-31"
        )
        raise ValueError(f"`at` is {str(value)!r}, but must be {expected}.")
    return float(time.values[0])


def parse_duration(value: object, is_date: bool) -> float:
    """Parse the argument `horizon`: as days if times are dates, and else as a number."""
    if is_date and hasattr(value, "total_seconds"):
        value = f"{value.total_seconds():f}s"
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:(s|min|h|d|w)[a-z]*)?", str(value).strip().lower())
    if not match or (bool(match[2]) != is_date and float(match[1])):
        expected = "a duration such as 90d, 2w or 12h" if is_date else "a number, as the times are"
        raise ValueError(f"`horizon` is {str(value)!r}, but must be {expected}.")
    return float(match[1]) * _DAYS_PER_UNIT.get(match[2], 1)


def format_time(time: float, is_date: bool | None) -> str:
    """Write a time as a date, with its time of day if it has one, or as a number."""
    if not is_date:
        return f"{time:.12g}"
    return str(np.datetime64(round(time * 86_400), "s")).replace("T", " ").removesuffix(" 00:00:00")


def check_same_unit(columns: list[Times]) -> None:
    """Refuse to compare dates with plain numbers."""
    origins = {x.is_date: x.origin for x in reversed(columns) if not np.isnan(x.values).all()}
    if len(origins) > 1:
        raise ValueError(
            f"The times cannot be compared: {origins[True]} holds dates, but {origins[False]} "
            "holds plain numbers. Write both in one way, or name another column in `time`."
        )


def _find_epoch_unit(x: np.ndarray) -> float | None:
    """Return the units in a second, if `x` holds times since 1970 that lie from 1980 to 2096."""
    if not len(x):
        return None
    return next((u for u in (1, 1e3, 1e6, 1e9) if x.min() / u > 3e8 and x.max() / u < 4e9), None)
