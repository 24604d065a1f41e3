"""Rows of a node, a time and a label: from a table of their own, or from a node table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.tables import arrays, parsing, times
from jaxgcl.tables.arrays import Values
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.inference import labels as label_inference
from jaxgcl.tables.schema import LabelLayout, Options, Task
from jaxgcl.tables.table import Table, format_names


class LabelRows(NamedTuple):
    """The rows to learn from and to predict. A node may have several, at different times.

    Attributes:
        nodes: Each row's node, as an index in the graph.
        times: Each row's time, or None if labels have no times.
        known_times: The first time at which each row's label is known.
        labels: Each row's label, in the form of `Tables.labels`, or None.
        groups: For each row, a code that the rows of one validation fold share, or None.
        columns: The id, time and label columns as they were read.
    """

    nodes: np.ndarray
    times: np.ndarray | None = None
    known_times: np.ndarray | None = None
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    columns: Mapping[str, Any] = {}


class LabelTable(NamedTuple):
    """A table of labels whose ids are not yet matched to nodes."""

    table: Table
    layout: LabelLayout
    keys: Values | None  # The ids as text. A node table's rows are its nodes.
    times: times.Times | None
    labels: np.ndarray | None
    task: Task | None
    notes: tuple[str, ...]

    @property
    def labelled_times(self) -> np.ndarray | None:
        """Each row's time, or NaN if it has no label. None unless labels have times."""
        if self.times is None or self.labels is None:
            return None
        return np.where(pd.notna(self.labels), self.times.values, np.nan)

    def find_first_times(self, keys: Values) -> np.ndarray:
        """Return the earliest time of a label for each of the node ids `keys`, or NaN."""
        assert self.labelled_times is not None
        if self.keys is None:
            return self.labelled_times
        first_times = np.full(len(keys) + 1, np.nan)
        np.fmin.at(first_times, pc.index_in(self.keys, keys).fill_null(-1), self.labelled_times)
        return first_times[:-1]

    def find_latest_labels(self, keys: Values) -> np.ndarray:
        """Return the latest label of each of the node ids `keys`, in the form of `labels`."""
        assert self.labels is not None
        rows = np.flatnonzero(pd.notna(self.labels))
        rows = rows[np.argsort(self.times.values[rows], stable=True)] if self.times else rows
        latest = np.full(len(keys) + 1, np.nan if self.task == "number" else None)
        latest[pc.index_in(self.keys, keys).fill_null(-1).to_numpy()[rows]] = self.labels[rows]
        return latest[:-1]

    def check_coverage(self, node_keys: Values) -> None:
        """Refuse labels whose ids are nearly all without an edge, as misspelled ones would be."""
        assert self.keys is not None
        is_absent = ~arrays.is_in(*map(parsing.normalize_ids, (self.keys, node_keys)))
        if is_absent.mean() > 0.95:
            advice = "is in no edge, like nearly all ids there. Spell them as the edges do."
            parsing.check_cells(self.table, str(self.layout.id), is_absent, advice)

    def build_rows(self, nodes: np.ndarray, groups: np.ndarray | None, now: float) -> LabelRows:
        """Return the rows, given their `nodes`. A row without a time gets the time `now`."""
        table, layout = self.table, self.layout
        columns = {
            name: parsing.to_user_values(table.columns[name])
            for name in filter(None, (layout.id, layout.time))
        }
        if self.times is None:
            _check_unique(table, nodes[:, None], "id. For several labels per node, add a time")
            return LabelRows(nodes, None, None, self.labels, groups, columns)
        row_times = np.nan_to_num(self.times.values, nan=now)
        if self.labels is not None:
            is_labelled = pd.notna(self.labels)
            pairs = np.c_[nodes, row_times][is_labelled]
            _check_unique(table.select_rows(is_labelled), pairs, "id and time. Keep one row")
        known_times = _compute_known_times(row_times, layout.horizon)
        return LabelRows(nodes, row_times, known_times, self.labels, groups, columns)


def read_label_table(
    table: Table, options: Options, saved: LabelLayout | None, is_node_table: bool
) -> LabelTable:
    """Find the columns of a table of labels, and parse them."""
    label = table.find_column(options.label)
    time = _find_time_column(table, options, saved)
    labels, task, notes = None, None, list[str]()
    if label:
        labels, task, note = label_inference.read_labels(table, label, options)
        notes += [note] * (not is_node_table)
    layout, parsed_times, keys = LabelLayout(time=time), None, None
    if time:
        if is_node_table and labels is not None:  # An unlabelled node may be asked about now.
            times.parse_times(table.select_rows(pd.notna(labels)), time, is_required=True)
        parsed_times = times.parse_times(table, time, is_required=not is_node_table)
        horizon = saved.horizon if saved else None
        if options.horizon is not None:
            horizon = times.parse_duration(options.horizon, parsed_times.is_date)
        layout = layout.replace(horizon=horizon)
        delay = "at the next label time" if horizon is None else f"after {horizon:g}"
        unit = " days" * (horizon is not None and parsed_times.is_date)
        notes.append(f"Column {time!r}: the time of each label, which is known {delay}{unit}.")
    if not is_node_table:
        group = table.find_column(options.group)
        column = _find_id_column(table, options.id or (saved and saved.id), (label, time), group)
        keys = parsing.format_ids(table.columns[column], f"Column {column!r} of {table.name}")
        parsing.check_cells(table, column, ~arrays.is_nonempty(keys), "is empty, so it is no id.")
        layout = layout.replace(id=column)
        unused = [name for name in table.columns if name not in (column, time, label, group)]
        summary = f"{table.name}: {len(table):,} rows, with node ids in column {column!r}"
        notes.insert(0, summary + f"; not used: {format_names(unused)}" * bool(unused) + ".")
    return LabelTable(table, layout, keys, parsed_times, labels, task, tuple(notes))


def encode_groups(table: Table, group: str | None) -> np.ndarray | None:
    """Return a code for each row's `group`, if the table has it. An empty cell has its own."""
    if not (column := table.find_column(group)):
        return None
    codes = arrays.factorize(text := table.get_text(column))[0]
    return np.where(arrays.is_nonempty(text), codes, len(table) + np.arange(len(table)))


def _find_time_column(table: Table, options: Options, saved: LabelLayout | None) -> str | None:
    if options.label_time is not None:
        name = options.label_time
        return table.require_column(name, "`label_time`") if name else None
    if saved and (column := table.find_column(saved.time)):
        return column
    sample = table.sample_rows()
    other_roles = set(map(table.find_column, (options.label, options.id, options.group)))
    found = [x for x in table.columns if x not in other_roles and times.is_time(sample, x)]
    if len(found) > 1:
        raise ValueError(
            f"{table.name} has times in each of {format_names(found)}. Set `label_time` to the "
            "time at which a row is predicted."
        )
    return next(iter(found), None)


def _find_id_column(table: Table, id: Any, used: Sequence[str | None], group: str | None) -> str:
    if column := table.find_column(id):
        return column
    columns = [
        x for x in table.columns if x not in used and not pa.types.is_nested(table.columns[x].type)
    ]
    columns = [name for name in columns if not names.is_row_number(name)] or columns
    for is_preferred in (names.is_id, lambda name: name != group, names.is_code, names.is_endpoint):
        columns = list(filter(is_preferred, columns)) or columns
    if len(columns) != 1:
        raise ValueError(
            f"{table.name} needs one column of node ids, but has {format_names(table.columns)}. "
            "Set `id`, and `label_time` if the rows have times."
        )
    return columns[0]


def _check_unique(table: Table, keys: np.ndarray, problem: str) -> None:
    if (is_repeat := pd.DataFrame(keys).duplicated().to_numpy()).any():
        raise ValueError(f"{table.locate_row(is_repeat.argmax())}, repeats an earlier {problem}.")


def _compute_known_times(row_times: np.ndarray, horizon: float | None) -> np.ndarray:
    """Return when each label is known: after `horizon`, or else at the next label time."""
    if horizon is not None:
        return np.maximum(row_times + horizon, np.nextafter(row_times, np.inf))
    distinct, indices = np.unique(row_times, return_inverse=True)
    last = distinct[-1] + (np.diff(distinct).min() if len(distinct) > 1 else 0)
    return np.r_[distinct[1:], max(last, np.nextafter(distinct[-1], np.inf))][indices]
