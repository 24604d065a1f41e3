"""Detecting columns that would make the estimate higher than the accuracy on new rows."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.tables import arrays, parsing, times
from jaxgcl.tables.arrays import Values
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.table import Table

_MIN_ROWS, _MAX_ROWS, _MAX_SHIFT_ROWS = 20, 20_000, 2000
_MAX_ERROR_RATIO = 0.05  # A near copy makes at most this fraction of the majority class's errors.
_MIN_CORRELATION, _MIN_SEPARATION = 0.999, 0.98


def check_leakage(table: Table, columns: Sequence[str], labels: np.ndarray) -> None:
    """Refuse the first of `columns` that repeats `labels`, exactly or nearly."""
    if np.count_nonzero(is_labelled := pd.notna(labels)) < _MIN_ROWS:
        return
    is_sampled = _sample_mask(is_labelled, _MAX_ROWS)
    y, sample = labels[is_sampled], table.select_rows(is_sampled)
    codes, classes = pd.factorize(y)
    for name in columns:
        values = sample.columns[name]
        if pa.types.is_nested(values.type) and values.nbytes > 200 * len(values):
            continue
        x = parsing.cast_optional_numbers(values)
        if y.dtype == float:
            if x is None and values.type == arrays.TEXT:
                digits = pc.replace_substring(parsing.strip_units(values), ",", "")
                x = parsing.cast_optional_numbers(digits)
            is_copy = x is not None and _is_monotonic(x, y)
        else:
            is_varied = x is not None and len(np.unique(x[~np.isnan(x)])) > 4 * len(classes)
            is_varied = is_varied and (values.type != arrays.TEXT or not np.isnan(x).any())  # type: ignore[arg-type]
            is_copy = not is_varied and _determines_class(
                arrays.to_text(values), codes, names.is_code(name)
            )
        if is_copy:
            raise ValueError(
                f"Column {name!r} of {table.name} repeats the label, or nearly, so it "
                "would give the answer away. Put it in `ignore`, or name it in `kinds` if it is "
                "known in advance."
            )


def find_shifted_columns(
    table: Table, columns: Sequence[str], labels: np.ndarray, has_times: bool
) -> dict[str, str]:
    """Return the `columns` that tell labelled rows from the others, with the reason for each.

    Raises:
        ValueError: If labels have no times, and a column orders the labelled rows before or after
            the others. Leaving it out would not make those rows alike.
    """
    is_labelled = pd.notna(labels)
    is_sampled = _sample_mask(is_labelled, _MAX_SHIFT_ROWS) | _sample_mask(
        ~is_labelled, _MAX_SHIFT_ROWS
    )
    sample, is_labelled, reasons = table.select_rows(is_sampled), is_labelled[is_sampled], {}
    is_comparable = min(is_labelled.sum(), 2 * (~is_labelled).sum()) >= _MIN_ROWS
    for name in columns:
        if pa.types.is_nested(table.columns[name].type):
            continue
        if _is_row_number(table.columns[name]):
            reasons[name] = "it numbers the rows"
        elif is_comparable and (reason := _describe_shift(sample, name, is_labelled, has_times)):
            reasons[name] = reason
    return reasons


def check_later_rows(table: Table, columns: Sequence[str], labels: np.ndarray) -> None:
    """Refuse a column that events after the last label lack. They may not change the model."""
    for name, reason in find_shifted_columns(table, columns, labels, has_times=True).items():
        raise ValueError(
            f"Column {name!r} of {table.name} cannot be used, since {reason}. Put it in `ignore`."
        )


def find_later_dates(table: Table, columns: Sequence[str], row_times: np.ndarray) -> dict[str, str]:
    """Return the date `columns` that lie after `row_times`, since they were filled in later."""
    is_sampled = _sample_mask(~np.isnan(row_times), _MAX_ROWS)
    sample, reasons = table.select_rows(is_sampled), {}
    for name in columns if len(sample) else ():
        if (dates := _parse_dates(sample, name)) is not None:
            later_count = np.count_nonzero(dates > row_times[is_sampled])
            if later_count > 0.01 * np.count_nonzero(~np.isnan(dates)):
                reasons[name] = "its dates lie after the time of its rows or their labels"
    return reasons


def _sample_mask(mask: np.ndarray, max_count: int) -> np.ndarray:
    is_sampled = np.zeros(len(mask), bool)
    is_sampled[np.random.default_rng(0).permutation(np.flatnonzero(mask))[:max_count]] = True
    return is_sampled


def _parse_dates(table: Table, name: str) -> np.ndarray | None:
    with contextlib.suppress(ValueError):  # The encoding names a cell that is no date.
        if not pa.types.is_nested(table.columns[name].type) and times.is_time(table, name):
            return x.values if (x := times.parse_times(table, name)).is_date else None
    return None


def _is_row_number(values: Values) -> bool:
    for part in (values[:_MIN_ROWS], values):
        if (
            (x := arrays.cast_numbers(part)) is None
            or len(x) < _MIN_ROWS
            or (np.diff(x) != 1).any()
        ):
            return False
    return True


def _describe_shift(sample: Table, name: str, is_labelled: np.ndarray, has_times: bool) -> str:
    x = parsing.cast_optional_numbers(sample.columns[name])
    x = _parse_dates(sample, name) if x is None else x
    if x is None:
        text = sample.get_text(name)
        codes = np.where(parsing.is_missing(text), 0, arrays.factorize(text)[0] + 1)
    else:
        codes = np.where(np.isnan(x), 0, np.unique(x, return_inverse=True)[1] + 1)
    labelled, others = (
        np.bincount(codes[rows], minlength=codes.max() + 1) for rows in (is_labelled, ~is_labelled)
    )
    # The other rows may hold a placeholder, such as 0, where they would be empty.
    is_placeholder = (mode := others.argmax()) == 0 or (
        x is not None and x[codes == mode][0] in (0, -1)
    )
    filled_count = labelled.sum() - labelled[mode]
    expected_count = filled_count * others.sum() / labelled.sum()
    is_filled_later = (
        min(filled_count, expected_count) >= 10
        and others.sum() - others[mode] <= expected_count / 20
    )
    if is_filled_later and (is_placeholder or not (has_times or labelled[mode] == 0)):
        return "it is filled only in labelled rows"
    if has_times:  # Later rows differ, and validation in time measures that.
        return ""
    if x is not None and min(labelled[1:].sum(), 2 * others[1:].sum()) >= _MIN_ROWS:
        a, b = labelled[1:] / labelled[1:].sum(), others[1:] / others[1:].sum()
        if abs(b @ (a.cumsum() - a / 2) - 0.5) >= _MIN_SEPARATION - 0.5:
            raise ValueError(
                f"The labelled rows of {sample.name} lie apart from the others in column {name!r}, "
                "so random validation would overstate the accuracy. If it is a time, set "
                "`label_time` to it. If not, put it in `ignore`."
            )
    is_disjoint = x is None and others[labelled > 0].sum() <= 0.02 * others.sum()
    if is_disjoint and labelled[labelled > 1].sum() >= 0.9 * labelled.sum():
        return "its values in labelled rows do not occur in the others"
    return ""


def _determines_class(text: Values, codes: np.ndarray, is_code: bool) -> bool:
    """Return whether the values, or whether they are empty, give nearly every row's class.

    A code, such as a postcode, may be finer than the classes and still be known in advance.
    """

    def predicts_class(x: np.ndarray, y: np.ndarray) -> bool:
        pairs, counts = np.unique(x.astype(np.int64) * len(codes) + y, return_counts=True)
        correct_counts = np.zeros(x.max() + 1, int)
        np.maximum.at(correct_counts, pairs // len(codes), counts)
        # A value that occurs once says nothing, and with a tiny minority a match can be chance.
        is_repeated = np.bincount(x)[x] > 1
        error_count = is_repeated.sum() - correct_counts[np.bincount(x) > 1].sum()
        minority_count = is_repeated.sum() - np.bincount(y[is_repeated], minlength=1).max()
        class_count = len(np.unique(y))
        max_value_count = class_count if is_code else max(len(y) / 10, 4 * class_count)
        is_coarse = len(np.unique(x)) <= min(len(y) / 2, max_value_count)
        return (
            is_coarse and minority_count >= 5 and error_count <= _MAX_ERROR_RATIO * minority_count
        )

    x, is_filled = arrays.factorize(parsing.fold_case(text))[0], arrays.is_nonempty(text)
    is_partial_copy = is_filled.sum() >= _MIN_ROWS and predicts_class(
        x[is_filled], codes[is_filled]
    )
    return bool(
        is_partial_copy or predicts_class(x, codes) or predicts_class(is_filled.astype(int), codes)
    )


def _is_monotonic(x: np.ndarray, y: np.ndarray) -> bool:
    x, y = x[np.isfinite(x)], y[np.isfinite(x)]
    if len(x) < _MIN_ROWS or np.ptp(x) == 0 or np.ptp(y) == 0:
        return False
    # With a long tail, a few rows decide the linear correlation, so it must be exact.
    ranks = (np.unique(v, return_inverse=True)[1] for v in (x, y))
    rank_correlation, correlation = (
        abs(pd.Series(a).corr(pd.Series(b))) for a, b in (ranks, (x, y))
    )
    return bool(rank_correlation > _MIN_CORRELATION or correlation > 1 - 1e-6)
