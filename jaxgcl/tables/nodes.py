"""One node type's ids, features and labels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.graph import validation
from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import Values, compute_fraction, is_in, is_unique
from jaxgcl.tables.columns import Block, Column, Columns, compute_quantiles, describe_drift
from jaxgcl.tables.formats.features import ID_LIST_COLUMN, is_id_lists
from jaxgcl.tables.inference import column_kinds, labels, leakage
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.label_rows import encode_groups
from jaxgcl.tables.schema import NodeLayout, Options, Task
from jaxgcl.tables.table import Table, format_names, normalize_name

MATRIX_ORIGIN = "the matrix"  # Of the nodes of an adjacency matrix.
_SAMPLE_SIZE = 10_000


class Nodes(NamedTuple):
    """The nodes of one type, in the order of their rows."""

    keys: Values  # The ids as text.
    ids: np.ndarray
    origin: str  # Where they come from, for a message.
    layout: NodeLayout = NodeLayout()
    features: Block | None = None
    labels: np.ndarray | None = None
    task: Task | None = None
    notes: tuple[str, ...] = ()
    drift: tuple[str, ...] = ()
    groups: np.ndarray | None = None
    times: np.ndarray | None = None  # When each row was written, in a table of events.
    is_implicit: bool = False  # Whether only edges and labels list the nodes.


class FeatureLimits(NamedTuple):
    """What the features of a node table must not depend on.

    Attributes:
        excluded: Columns that are no features.
        fit_mask: The rows that encodings are fitted on, if not all.
        get_times: Maps the rows' ids to the first time at which each row is used, or NaN.
        get_labels: Maps them to their latest labels in a separate table.
    """

    excluded: Sequence[str | None] = ()
    fit_mask: np.ndarray | None = None
    get_times: Callable[[Values], np.ndarray] | None = None
    get_labels: Callable[[Values], np.ndarray] | None = None


def index_ids(keys: Values, node_keys: Values) -> Values:
    """Return the index of each of `keys` in `node_keys`, or null."""
    rows = pc.index_in(keys, node_keys)
    if rows.null_count:
        return pc.coalesce(rows, pc.index_in(*map(parsing.normalize_ids, (keys, node_keys))))
    return rows


def list_id_candidates(table: Table, id: str | None) -> list[str]:
    """List the columns that may hold a table's ids, the likeliest name first."""
    if column := table.find_column(id):
        return [column]
    scalars = [name for name, x in table.columns.items() if not pa.types.is_nested(x.type)]
    named = [*filter(names.is_id, scalars), *list(filter(names.is_code, scalars))[:10]]
    return sorted(dict.fromkeys([*named, *scalars[:10], *scalars[-3:]]), key=names.is_row_number)


def read_nodes(
    table: Table | None,
    features: Any,
    linked: Nodes,
    options: Options,
    saved: NodeLayout | None,
    limits: FeatureLimits,
) -> Nodes:
    """Read a node table and its features, either of which may be None.

    Args:
        table: The node table.
        features: A matrix or a `Table`, given apart from it.
        linked: The nodes that the edges name.
        options: The user's.
        saved: A model's layout for this type.
        limits: What new encodings must not depend on.
    """
    id = options.id or (saved.id if saved else None)
    is_table = isinstance(features, Table)
    join_column = _find_join_column(features, linked.keys, id) if is_table else None
    if table is not None:
        nodes = _read_ids(table, _find_id_column(table, id, linked.keys), linked.keys)
    elif join_column is not None:
        nodes = _read_ids(features, join_column, linked.keys)
        nodes = sort_nodes(nodes.keys, "the features") if is_id_lists(features) else nodes
    elif features is not None:
        nodes = _number_nodes(len(features) if is_table else features.shape[0], linked)
    else:
        nodes = linked
    if table is not None and (label := table.find_column(options.label)):
        y, task, note = labels.read_labels(table, label, options)
        nodes = nodes._replace(labels=y, task=task, notes=(*nodes.notes, note))
    if table is not None:
        nodes = nodes._replace(groups=encode_groups(table, options.group))
    if is_table or features is None:
        table = _align_rows(features, join_column, nodes) if is_table else table
        return _encode_table(nodes, table, options, saved, limits, is_separate=is_table)
    if saved and saved.columns:
        raise ValueError(
            "The model took its features from a table or a map. Give it the same kind."
        )
    if features.ndim != 2 or features.shape[0] != len(nodes.keys):
        raise ValueError(
            f"`features` has shape {features.shape}, but {nodes.origin} has {len(nodes.ids)} nodes."
        )
    note = f"Features: {features.shape[1]:,} columns, with rows in the order of {nodes.origin}."
    return _attach_matrix(nodes, validation.validate_features(features, None), note, saved)


def sort_nodes(keys: Values, origin: str) -> Nodes:
    """Return distinct ids as nodes, sorted, and as numbers if they all are."""
    order = pc.sort_indices(keys).to_numpy()
    if arrays.to_mask(pc.ascii_is_decimal(keys)).all():
        order = order[np.argsort(pc.binary_length(keys).to_numpy()[order], stable=True)]
    return Nodes(keys := keys.take(order), parsing.to_user_values(keys), origin)


def _attach_matrix(nodes: Nodes, x: Block, note: str, saved: NodeLayout | None) -> Nodes:
    statistics = (0, 0, *compute_quantiles(x, range(x.shape[0]))) if min(x.shape) else ()
    is_comparable = len(nodes.keys) >= 5 and statistics
    drift = describe_drift(saved.usual, statistics) if saved and is_comparable else None
    return nodes._replace(
        features=x,
        layout=nodes.layout.replace(width=x.shape[1], usual=saved.usual if saved else statistics),
        notes=(*nodes.notes, note),
        drift=(f"The length of the features' rows has drifted: {drift}.",) * bool(drift),
    )


def _number_nodes(count: int, linked: Nodes) -> Nodes:
    """Return the nodes that a matrix of features has rows for, where there is no node table."""
    if linked.origin == MATRIX_ORIGIN and len(linked.keys) == count:
        return linked
    keys = arrays.to_text(pa.array(indices := np.arange(count)))
    ids = parsing.to_user_values(keys) if linked.ids.dtype == object else indices
    return Nodes(keys, ids, f"the ids 0 to {count - 1}")


def _measure_coverage(table: Table, column: str, linked_ids: Values) -> float:
    """Return the fraction of `linked_ids` that `column` holds, to one decimal."""
    text, sample = table.get_text(column), linked_ids[:_SAMPLE_SIZE]
    if table.columns[column].type == arrays.TEXT and pc.any(pc.ends_with(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"\.0$", "")
    return round(compute_fraction(is_in(sample, text.filter(is_in(text, sample)))), 1)


def _find_id_column(table: Table, id: str | None, linked_ids: Values) -> str:
    """Pick the column that holds most of the edges' ids, and among equals the likeliest name."""
    if not (best := list_id_candidates(table, id)):
        raise ValueError(f"{table.name} has no column of ids, only {format_names(table.columns)}.")
    is_obvious = names.is_id(best[0]) and _measure_coverage(table, best[0], linked_ids) == 1
    if len(best) > 1 and len(linked_ids) and not (is_obvious and is_unique(table.columns[best[0]])):
        coverages = {name: _measure_coverage(table, name, linked_ids) for name in best}
        best = [name for name in best if coverages[name] == max(coverages.values())]
        if len(best) > 1:
            best = [name for name in best if is_unique(table.get_text(name))] or best[:1]
        others = [
            name
            for name in best[1:]
            if not names.is_row_number(name) and (names.is_code(name) or not names.is_code(best[0]))
            if not table.get_text(name).equals(table.get_text(best[0]))
        ]
        if others and coverages[best[0]] and not names.is_id(best[0]):
            columns = format_names([best[0], *others])
            raise ValueError(f"The edges' ids fit each of {columns} in {table.name}. Set `id`.")
    is_inferred = table.separator and table.has_header and not names.is_id(best[0])
    if is_inferred and is_in(linked_ids, best[:1]).any():
        raise ValueError(f"{table.name} starts with the node {best[0]!r}. Add a header row.")
    return best[0]


def _find_join_column(table: Table, linked_ids: Values, id: str | None) -> str | None:
    """Return the column by which a table of features is joined, or None to go by position."""
    if is_id_lists(table):
        return ""
    candidates = list_id_candidates(table, id)
    for name in candidates if table.has_header else candidates[:1]:
        is_named = names.is_id(name) or names.is_code(name)
        if is_named or table.columns[name].type == arrays.TEXT:
            is_id = _measure_coverage(table, name, linked_ids) > 0.5
            if is_id and is_unique(table.get_text(name)):
                is_ambiguous = table.separator and table.has_header
                return _find_id_column(table, id, linked_ids) if is_ambiguous else name
    # Text goes by position only as a matrix of numbers, and not because its ids are misspelled.
    has_ids = id in table.columns or any(map(names.is_id, candidates))
    is_numeric = (parsing.cast_optional_numbers(x) is not None for x in table.columns.values())
    if table.separator and (has_ids or not all(is_numeric)):
        return _find_id_column(table, id, linked_ids)
    return None


def _read_ids(table: Table, column: str, linked_ids: Values) -> Nodes:
    values = arrays.combine_chunks(table.columns[column])
    if not len(keys := parsing.format_ids(values, f"Column {column!r} of {table.name}")):
        raise ValueError(f"{table.name} holds no nodes.")
    if (is_invalid := ~arrays.is_nonempty(keys) | ~arrays.is_first_occurrence(keys)).any():
        problem = "has no id. Add one, or remove the row if it is no node"
        if key := keys[row := is_invalid.argmax()].as_py():
            problem = f"repeats the id {key!r}. Keep one row for it"
        raise ValueError(f"{table.locate_row(row)}, column {column!r}, {problem}.")
    last = keys[-1].as_py()
    is_footer = normalize_name(last) in ("total", "totals", "grandtotal", "sum", "")
    if table.separator and len(table.columns) > 1 and " " in last:
        is_footer |= len(table.get_rows(len(table) - 1, 1)[0]) == 1
    if is_footer and not is_in(linked_ids, [last]).any():
        raise ValueError(f"{table.name} ends with a row {last!r}, which is no node. Remove it.")
    ids = parsing.to_user_values(values if arrays.is_numeric(values) else keys)
    origin, notes = f"column {column!r} of {table.name}", (f"Column {column!r}: node id.",)
    return Nodes(keys, ids, origin, NodeLayout(column or None), notes=notes * bool(column))


def _align_rows(table: Table, column: str | None, nodes: Nodes) -> Table:
    """Put a table of features in the order of the nodes, without its ids."""
    if column is None:
        if len(table) != len(nodes.keys):
            raise ValueError(
                f"{table.name} has {len(table)} rows, but there are {len(nodes.keys)} nodes."
            )
        if not table.separator:
            return table
        numbers = {
            name: pa.array(parsing.cast_optional_numbers(x), from_pandas=True)
            for name, x in table.columns.items()
        }
        return dataclasses.replace(table, columns=numbers)
    keys = _read_ids(table, column, nodes.keys).keys if column else table.columns[""]
    rows = pc.index_in(nodes.keys, keys)
    if rows.null_count and column:
        absent = nodes.keys.filter(rows.is_null())[0]
        raise ValueError(f"{table.name} has no row for the node {str(absent)!r}.")
    columns = {name: x.take(rows) for name, x in table.columns.items() if name != (column or None)}
    line_numbers = np.append(table.line_numbers, 0)[rows.fill_null(-1)]
    return dataclasses.replace(table, columns=columns, line_numbers=line_numbers)


def _encode_table(
    nodes: Nodes,
    table: Table | None,
    options: Options,
    saved: NodeLayout | None,
    limits: FeatureLimits,
    is_separate: bool,
) -> Nodes:
    """Add the features that a table's columns give. `is_separate` is false for the node table."""
    columns = options.columns or (saved.columns if saved else None)
    notes, drift = list[str](), list[str]()
    x: Block | None
    if columns is not None:
        has_id_lists = columns.encodings[0].kind == "ids"
        if table is None or has_id_lists != is_id_lists(table):
            expected = "a JSON map of feature ids" if has_id_lists else "a node table's columns"
            raise ValueError(f"The model took its features from {expected}. Give it the same kind.")
        x, drift = columns.apply(table, options.missing, options.decimal)
    elif table is None or (saved and not saved.width):
        return nodes
    elif is_id_lists(table):
        column, x = Column(ID_LIST_COLUMN, "ids").fit(table, ())
        if not column.values:
            raise ValueError(f"`features` lists nothing for any node, as for {nodes.ids[0]!r}.")
        columns, absent = Columns((column,)), table.columns[ID_LIST_COLUMN].null_count
        notes = [f"Features: {len(column.values):,} feature ids; {absent:,} nodes are not listed."]
    else:
        roles = nodes.layout.id, options.label, options.group
        excluded = set(map(table.find_column, (*roles, *options.ignore, *limits.excluded)))
        used = [name for name in table.columns if name not in excluded]
        notes = [
            f"Column {name!r}: not used, since it has the type {dtype}."
            for name, dtype in table.skipped_types.items()
        ]
        nodes = nodes._replace(notes=(*nodes.notes, *notes))
        if is_separate and (x := _to_matrix(table, used)) is not None:
            note = f"Features: {x.shape[1]:,} columns of {table.name}, as they are."
            return _attach_matrix(nodes, x, note, saved)
        columns, x, notes = _fit_table(nodes, table, used, options, limits)
    layout = nodes.layout.replace(columns=columns, width=0 if x is None else x.shape[1])
    notes = [*nodes.notes, *notes]
    return nodes._replace(features=x, layout=layout, notes=tuple(notes), drift=tuple(drift))


def _fit_table(
    nodes: Nodes, table: Table, used: list[str], options: Options, limits: FeatureLimits
) -> tuple[Columns | None, Block | None, list[str]]:
    """Fit encodings for those of the columns `used` that are known when a row is predicted."""
    trusted = set(map(table.find_column, options.kinds))
    suspects = [x for x in used if x not in trusted and not names.is_row_number(x)]
    rows = slice(None) if limits.fit_mask is None else limits.fit_mask
    training_table, reasons = table.select_rows(rows), {}
    if limits.get_times:
        reasons = leakage.find_later_dates(
            training_table, suspects, limits.get_times(nodes.keys)[rows]
        )
    y = limits.get_labels(nodes.keys) if limits.get_labels else nodes.labels
    if y is not None:
        suspects = [name for name in suspects if name not in reasons]
        leakage.check_leakage(training_table, suspects, y[rows])
    # Beside a table of rows with times, the nodes without a label are not those to predict.
    if y is not None and not (limits.get_labels and limits.get_times):
        has_times = bool(limits.get_times)
        reasons |= leakage.find_shifted_columns(training_table, suspects, y[rows], has_times)
        if len(training_table) < len(table):
            leakage.check_later_rows(table, [x for x in suspects if x not in reasons], y)
    used = [name for name in used if name not in reasons and len(training_table)]
    columns, x, notes = column_kinds.fit_columns(training_table, used, options)
    if columns and len(training_table) < len(table):
        x = columns.apply(table, options.missing, options.decimal)[0]
    return columns, x, notes + [f"Column {k!r}: not used, since {x}." for k, x in reasons.items()]


def _to_matrix(table: Table, columns: Sequence[str]) -> np.ndarray | None:
    """Return `columns` as a matrix if they are all numbers, which need no encoding."""
    values = [table.columns[name] for name in columns if not names.is_row_number(name)]
    if not values or not all(arrays.is_numeric(x) and not x.null_count for x in values):
        return None
    return np.stack(list(map(arrays.cast_numbers, values)), 1, dtype=np.float32)  # type: ignore[arg-type]
