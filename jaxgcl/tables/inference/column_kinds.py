"""Inferring the encoding of each column of a node table."""

import re
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from jaxgcl.ops import threads
from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import TEXT, Values, compute_fraction, match_pattern, to_text
from jaxgcl.tables.columns import UNSPACED, Block, Column, Columns, Kind, stack_blocks
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.schema import Options
from jaxgcl.tables.table import Table, normalize_name

KINDS = tuple(kind for kind in typing.get_args(Kind) if kind != "ids")
_SAMPLE_SIZE, _MAX_PHRASE_CATEGORIES = 5000, 50
_MIN_THREADED_ROWS = 5000  # Below this, the interpreter takes most of the time.
_NUMERIC_ITEM = rf"{parsing.NUMBER}|\.\.\.|nan"


def fit_columns(
    table: Table, columns: Sequence[str], options: Options
) -> tuple[Columns | None, Block | None, list[str]]:
    """Choose and fit an encoding for each column. Return those used, the features, and notes."""
    kinds = {table.find_column(name): kind for name, kind in options.kinds.items()}
    parsed = {}  # Plain numbers, so that they are parsed once.

    def draft_column(name: str) -> Column | str:
        if (kind := kinds.get(name)) not in (None, *KINDS):
            raise ValueError(f"The kind of {name!r} is {kind!r}. Use one of {', '.join(KINDS)}.")
        is_code = names.is_code(name) or names.get_declared_kind(name) in ("token", "list")
        if kind == "number" or not (kind or is_code):
            numbers = parsing.cast_optional_numbers(table.columns[name], options.missing)
            if numbers is not None and np.fmax.reduce(np.abs(numbers)) <= parsing.MAX_NUMBER:
                parsed[name] = numbers
                return Column(name, "number")
        return _infer_column(table, name, kind, options.missing)

    map_columns: Any = threads.map_in_threads if len(table) >= _MIN_THREADED_ROWS else map
    drafts = dict(zip(columns, map_columns(draft_column, columns), strict=True))
    numeric = [name for name, x in drafts.items() if isinstance(x, Column) and x.kind == "number"]
    mark = options.decimal or parsing.infer_decimal_mark(table, numeric)
    fitted, notes = {}, []
    for name, draft in drafts.items():
        if isinstance(draft, str):
            notes.append(f"Column {name!r}: not used, since {draft}.")
            continue
        if draft.kind == "number" and (mark or draft.form):
            column_mark = mark or parsing.infer_decimal_mark(table, [name], draft.form)
            draft = draft.replace(decimal=column_mark)
        if (numbers := parsed.pop(name, None)) is not None and mark != ",":
            column, x = draft.fit_content(numbers, np.isnan(numbers))
        else:
            column, x = draft.fit(table, options.missing)
        usage = "not used, since it has a single value"
        if column.kind in ("text", "list") and not column.values:
            usage = "not used, since nearly every value is different"
        elif column.values or (x.nnz if sp.issparse(x) else (x != x[:1]).any()):  # type: ignore[union-attr]
            fitted[name], usage = (column, x), column.describe()
            if empty_count := round(column.usual[0] * len(table)):
                filler = "the median" if column.kind in ("number", "date") else "zeros"
                usage += f"; {empty_count:,} empty cells filled with {filler}"
        notes.append(f"Column {name!r}: {usage}.")
    if not fitted:
        return None, None, notes
    encodings, blocks = zip(*map(fitted.get, sorted(fitted, key=normalize_name)), strict=True)  # type: ignore[call-overload]
    return Columns(encodings), stack_blocks(blocks), notes


def _infer_column(table: Table, name: str, kind: Any, missing: Sequence[str]) -> Column | str:
    """Return a column's kind and form, or the reason to skip it. `kind` is the user's."""
    values, declared = table.columns[name], names.get_declared_kind(name)
    is_code = names.is_code(name) and kind is None and declared != "list"
    kind = kind or (None if declared == "token" or is_code else declared)
    if pa.types.is_struct(values.type):
        return Column(name, "vector")
    if arrays.is_list(values):
        return Column(name, kind or _infer_list_kind(values[:200], ""))
    if arrays.is_date(values) and not (kind or is_code):
        return Column(name, "date")
    text = to_text(values)
    distinct = pc.unique(parsing.fold_case(pc.unique(text)))
    distinct = distinct.filter(arrays.is_nonempty(distinct))
    count = np.count_nonzero(arrays.is_nonempty(text))
    if not kind and len(distinct) < 2 and count in (0, len(table)):
        return "it has a single value"
    if is_code and len(distinct) > count / 2:
        return "it is an id"
    max_category_count = max(count / 2, 3)
    is_small = len(distinct) <= min(max_category_count, _MAX_PHRASE_CATEGORIES)
    plain_pattern = rf"[^\d|;\[]*|{parsing.INTERVAL}" if is_small else parsing.INTERVAL
    if not kind and match_pattern(distinct, plain_pattern).all():
        return Column(name, "category")
    sample = table.select_column(name).select_rows(~parsing.is_missing(text, missing))
    sample = sample.sample_rows(_SAMPLE_SIZE).get_text(name)
    separators, unit = infer_list_separators(sample), _infer_unit(sample)
    if not kind and len(sample) and not is_code:
        kind = _infer_structured_kind(sample, separators, unit)
        kind = None if (kind, declared) == ("number", "token") else kind
    if kind == "number":
        parsing.check_currency(table, name)
    if kind:
        forms = {"number": unit, "text": "scripts", "list": separators, "vector": separators}
        return Column(name, kind, form=forms.get(kind, ""))
    phrase = rf".*(\S[\s,;|\p{{Zs}}]+\S|[{UNSPACED}]{{4}}).*"
    has_phrases = compute_fraction(match_pattern(sample, phrase)) > 0.25
    if is_small or (len(distinct) <= max_category_count and not has_phrases):
        return Column(name, "category")
    return (
        Column(name, "text", form="scripts") if has_phrases else "nearly every value is different"
    )


def _infer_structured_kind(text: Values, separators: str, unit: str) -> Kind | None:
    """Recognize dates, numbers, vectors and lists. A few cells that differ are refused later."""
    if _is_majority(text, match_pattern(text, parsing.DATE)):
        return "date"
    if match_pattern(text, f"{arrays.SPARSE_VECTOR_FORMAT}.*").any():
        return "vector"
    is_id_list = " " in separators and match_pattern(text, r"\d{3}( \d{3})*").all()  # No thousands.
    is_number = match_pattern(parsing.strip_units(text, unit), parsing.NUMBER)
    if not is_id_list and _is_majority(text, is_number):
        return "number"
    if not separators:
        return None
    items = parsing.split_items(text, separators)[0]
    if compute_fraction(match_pattern(items, _NUMERIC_ITEM)) > 0.9:
        return _infer_list_kind(text, separators)
    is_short = compute_fraction(match_pattern(items, r"\S+( \S+){0,2}")) > 0.9
    is_delimited = separators in ";|" or match_pattern(text, r"\[.*\]").all()
    return "list" if is_short and is_delimited and len(pc.unique(items)) < len(items) / 2 else None


def _is_majority(text: Values, is_match: np.ndarray) -> bool:
    """Return whether the values that do not match are typos, rather than categories or text."""
    matching, other = (len(pc.unique(text.filter(rows))) for rows in (is_match, ~is_match))
    is_categorical = matching + other <= min(12, len(text) / 2)
    has_few_others = matching > other and other <= max(3, matching / 10)
    return compute_fraction(is_match) > 0.9 or (has_few_others and not is_categorical)


def _infer_list_kind(values: Values, separators: str) -> Kind:
    """Tell a vector, whose positions matter, from a list of ids."""
    items, rows = parsing.split_items(values, separators)
    text, lengths = to_text(items), np.bincount(rows)
    if items.type == TEXT and compute_fraction(match_pattern(text, _NUMERIC_ITEM)) <= 0.9:
        return "list"
    is_uniform = len(set(lengths[lengths > 0])) == 1
    if not match_pattern(text, r"\d+").all():
        return (
            "vector" if is_uniform or not match_pattern(text, r"-?\d*|true|false").all() else "list"
        )
    repeat_count = len(rows) - len(set(zip(rows.tolist(), text.to_pylist(), strict=True)))
    return "vector" if is_uniform and repeat_count > np.count_nonzero(lengths) / 2 else "list"


def infer_list_separators(text: Values) -> str:
    """Return what splits the lists in `text`, or "" if it holds none."""
    for separators in ("|", ";", ",", " "):
        if compute_fraction(match_pattern(text, rf".*\S\s*[{separators}]\s*\S.*")) > 0.1:
            return separators
    return "," if len(text) and match_pattern(text, r"\[.*\]").all() else ""


def _infer_unit(text: Values) -> str:
    """Return the unit, such as "kg" or "USD", of the first number."""
    pattern = r"[-+−]?\d[\d.,]*\s?([^\s\d.,\\]{1,8})|([A-Z]{3})\s[-+−]?\d[\d.,]*"
    match = re.fullmatch(pattern, text[0].as_py() if len(text) else "")
    return (match[1] or match[2]) if match else ""
