"""The column to predict: its task, its classes and its unlabelled rows."""

import collections
import typing
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import Values, compute_fraction, is_in, match_pattern
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.schema import Options, Task
from jaxgcl.tables.table import Table, format_names

_UNLABELLED_WORDS = "unlabelled", "unlabeled", "unk", "tbd", "unclassified"
_MAX_NAMED_SPELLINGS = 2000
_KEEP_ADVICE = "or give the column the kind category in `kinds` to keep every class as typed"


def read_labels(table: Table, column: str, options: Options) -> tuple[np.ndarray, Task, str]:
    """Return each row's label, the task, and a note that names every spelling that was changed.

    A class is as it was typed; a number is a float; tags are a tuple. A row without a label has
    None, or among numbers NaN.
    """
    if options.task not in (None, *typing.get_args(Task)):
        raise ValueError(f"`task` is {options.task!r}. Use 'classes', 'number' or 'tags'.")
    values, spellings = table.columns[column], table.get_text(column)
    kinds = {table.find_column(name): kind for name, kind in options.kinds.items()}
    text = pc.replace_substring_regex(spellings, r"^(-?\d+)\.00?$", r"\1")
    if is_exact := kinds.get(column) == "category" and options.task in (None, "classes"):
        is_labelled = ~is_in(pc.utf8_lower(spellings), ["", *map(str.lower, options.missing)])
        task, separator = typing.cast(Task, "classes"), ""
    else:
        is_labelled, task, separator = _infer_task(table, column, text, options)
    merges: list[str] = []
    labels = np.full(len(table), np.nan if task == "number" else None)
    if task == "number":
        labelled = table.select_column(column).select_rows(is_labelled)
        parsing.check_currency(labelled, column)
        labels[is_labelled] = parsing.parse_numbers(labelled, column, options.decimal)
        summary = "numbers"
    elif task == "tags":
        items, rows = parsing.split_items(text.filter(is_labelled), separator or "|;,")
        tags, merges = _merge_spellings(items)
        groups = np.split(tags, np.searchsorted(rows, np.arange(1, is_labelled.sum())))
        for row, row_tags in zip(np.flatnonzero(is_labelled), groups, strict=False):
            labels[row] = tuple(sorted(set(row_tags)))
        summary = f"{len(set(tags)):,} tags"
    else:
        if is_exact or arrays.is_numeric(values):
            labels[is_labelled] = parsing.to_user_values(values.filter(is_labelled))
        else:
            labels[is_labelled], merges = _merge_spellings(spellings.filter(is_labelled))
        summary = f"{len(set(labels[is_labelled])):,} classes"
    note = f"Column {column!r}: label, {summary}; {np.count_nonzero(~is_labelled):,} unlabelled"
    if words := sorted(set(pc.unique(spellings.filter(~is_labelled)).to_pylist()) - {""}):
        note += f", counting those with {format_names(words, _MAX_NAMED_SPELLINGS)}"
    return labels, task, "; ".join([note, *merges[:_MAX_NAMED_SPELLINGS]]) + "."


def _infer_task(
    table: Table, column: str, text: Values, options: Options
) -> tuple[np.ndarray, Task, str]:
    """Return a mask of the labelled rows, the task, and the separator of any tags."""
    is_labelled = ~parsing.is_missing(text, (*options.missing, *_UNLABELLED_WORDS))
    digits = parsing.strip_units(text.filter(is_labelled))
    if not (is_numeric := compute_fraction(match_pattern(digits, parsing.NUMBER)) > 0.9):
        missing = {word.lower() for word in options.missing}
        is_labelled |= is_in(pc.utf8_lower(text), [*{"none", "-"} - missing])
        if "na" not in missing and _is_na_class(table, column, text, is_labelled):
            is_labelled |= arrays.is_equal(text, "NA")
    labels, declared = text.filter(is_labelled), names.get_declared_kind(column)
    separator = "|" if arrays.is_list(table.columns[column]) else ""
    separator = separator or _infer_tag_separator(labels, is_numeric, declared == "list")
    is_quantity = is_numeric and declared != "token" and _is_quantity(column, labels)
    task = options.task or ("tags" if separator else "number" if is_quantity else "classes")
    if is_numeric and task != "tags":
        is_labelled &= ~_find_sentinel(table, column, text, labels, task, bool(options.task))
    return is_labelled, task, separator


def _is_na_class(table: Table, column: str, text: Values, is_labelled: np.ndarray) -> bool:
    """Return whether "NA" is a code among other codes, as for a region. Refuse if ambiguous."""
    classes = pc.unique(text.filter(is_labelled))
    is_code = match_pattern(classes, "[A-Z]{2,6}") & ~is_in(classes, ["TRUE", "FALSE", "YES"])
    if not (len(classes) and is_code.all() and arrays.is_equal(text, "NA").any()):
        return False
    # Where other cells are empty, that is how the table marks a missing label.
    if match_pattern(classes, "..").all() or not arrays.is_nonempty(text).all():
        return True
    raise ValueError(
        f"In column {column!r} of {table.name}, 'NA' could be a class or stand for none. "
        f"Put it in `missing`, {_KEEP_ADVICE}."
    )


def _merge_spellings(text: Values) -> tuple[np.ndarray, list[str]]:
    """Give variants of one label its most frequent spelling. Return the labels, and notes.

    Variants differ in letter case, Unicode form, a final full stop or a final `.0`.
    """
    codes, distinct = arrays.factorize(text)
    spellings, counts = distinct.to_pylist(), np.bincount(codes)
    keys = parsing.fold_case(pc.replace_substring_regex(distinct, r"^(-?\d+)\.00?$", r"\1"))
    groups = collections.defaultdict(list)
    for count, spelling, key in sorted(zip(counts, spellings, keys.to_pylist(), strict=True))[::-1]:
        groups[key].append((count, spelling))
    # Merged sources respell every class. Frequent variants of only some short codes are classes.
    is_selective = len(groups) == 1 or any(len(group) == 1 for group in groups.values())
    replacements, notes = {}, []
    for key, ((top_count, top), *variants) in groups.items():
        for count, variant in variants:
            is_irregular = variant not in (key, key.upper(), key.title(), key.capitalize())
            is_code = key.isalpha() and variant.lower() == top.lower() and len(key) <= 6
            is_code &= is_irregular or (len(key) <= 2 and is_selective)
            if is_code and count >= max(5, top_count / 4):
                notes.append(f"{variant!r} is kept apart from {top!r}")
            else:
                replacements[variant] = top
                notes.append(f"{variant!r} is read as {top!r}")
    return np.array([replacements.get(x, x) for x in spellings], object)[codes], notes


def _infer_tag_separator(text: Values, is_numeric: bool, is_declared: bool) -> str:
    """Find a separator whose items recur in other combinations, as a class's words do not."""
    distinct = pc.unique(parsing.fold_case(text))
    if match_pattern(distinct, parsing.INTERVAL).all():
        return ""
    for separator in "|;" + "," * (not is_numeric) + " " * is_declared:
        items, rows = parsing.split_items(distinct, separator)
        codes, lengths = arrays.factorize(items)[0], np.bincount(rows)
        # In "Salem, OR", each item has its own position in a list of one length.
        positions = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
        slots = zip(codes, positions, lengths[rows], strict=True)
        is_positional = separator == "," and len(set(slots)) == len(set(codes))
        is_recurring = compute_fraction(np.bincount(codes) > 1) > 0.5 and not is_positional
        if len(rows) > len(set(rows)) and (is_recurring or is_declared):
            return separator
    return ""


def _is_quantity(column: str, text: Values) -> bool:
    """Tell quantities from numbered classes."""
    if len(distinct := pc.unique(text)) <= 2:
        return False
    if not match_pattern(distinct, r"-?\d+").all():
        return True
    if names.has_word(column, names.MEASURES) != names.has_word(column, names.GROUPS):
        return names.has_word(column, names.MEASURES)
    x = np.array([number for number in map(float, distinct.to_pylist()) if number >= 0] or [0])
    is_range = x.min() <= 1 and len(x) == np.ptp(x) + 1 and len(x) <= len(text) / 2
    return not is_range and len(distinct) > 20


def _find_sentinel(
    table: Table, column: str, text: Values, labels: Values, task: Task, is_task_set: bool
) -> np.ndarray:
    """Mark the rows whose -1, or -999, stands for no label."""
    distinct: Sequence[str] = pc.unique(labels).to_pylist()
    negative = [label for label in distinct if label.startswith("-")]
    is_sentinel = is_in(text, negative) & match_pattern(text, r"-(1|9+)")
    is_sentinel &= len(negative) == 1 and len(distinct) >= 3
    if task == "classes" and set(distinct) != {"-1", "0", "1"}:
        return is_sentinel
    if is_task_set or is_sentinel.sum() < 3:
        return np.zeros(len(text), bool)
    raise ValueError(
        f"In column {column!r} of {table.name}, {negative[0]} could be a label or stand for none. "
        f"Put it in `missing`, or set `task` to {task!r} to keep it."
    )
