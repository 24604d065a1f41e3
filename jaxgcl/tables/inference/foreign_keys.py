"""Inferring the primary key, the foreign keys and the event time of each table of a database."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from jaxgcl.tables import arrays, parsing, times
from jaxgcl.tables.arrays import Values, compute_fraction, is_in, is_unique, match_pattern
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.schema import NodeLayout, Options
from jaxgcl.tables.table import Table, format_names, normalize_name

# Words of a date that does not say when its row was written.
_OTHER_DATES = names.to_word_set(
    "birth birthday birthdate dob born last latest updated modified end ended expiry expires "
    "expiration closed cancelled canceled churn churned deleted due"
)


def infer_layouts(
    tables: Mapping[str, Table], options: Options, has_label_times: bool
) -> dict[str, NodeLayout]:
    """Return each table's `id`, `foreign_keys` and `time`."""
    named_keys = {name: _match_key_names(table, tables) for name, table in tables.items()}
    ids = {
        name: _find_primary_key(name, table, named_keys, options) for name, table in tables.items()
    }
    keys = {name: read_keys(tables[name], column) for name, column in ids.items() if column}
    overrides, layouts = parse_overrides(tables, options.foreign_keys), {}
    for name, table in tables.items():
        excluded = {
            ids[name],
            *map(table.find_column, (options.label, *options.ignore, *options.kinds)),
        }
        parents = {
            column: _find_parent(table, column, named_keys[name].get(column), ids, keys)
            for column in _list_scalar_columns(table)
            if column not in excluded and column not in overrides[name]
        }
        foreign_keys = {
            column: parent for column, parent in (parents | overrides[name]).items() if parent
        }
        time = (
            _find_time_column(table, options, {ids[name], *foreign_keys}) if foreign_keys else None
        )
        layouts[name] = NodeLayout(ids[name], foreign_keys=tuple(foreign_keys.items()), time=time)
    # Undated rows would be visible at all times, so they take the date of what they refer to.
    for name, layout in layouts.items() if has_label_times else ():
        for parent in () if is_event_type(name, layouts) else dict(layout.foreign_keys).values():
            time = _find_time_column(tables[parent], options, {ids[parent]})
            layouts[parent] = layouts[parent].replace(time=time)
    return layouts


def is_event_type(name: str, layouts: Mapping[str, NodeLayout]) -> bool:
    """Return whether a table has dates, or refers to one that has, directly or not."""
    reached = [name]
    for child in reached:
        reached += set(dict(layouts[child].foreign_keys).values()) - set(reached)
    return any(layouts[name].time for name in reached)


def read_keys(table: Table, column: str) -> Values:
    """Return a column of keys as the text that they match by."""
    keys = parsing.format_ids(table.columns[column], f"Column {column!r} of {table.name}")
    return parsing.normalize_ids(keys)


def parse_overrides(
    tables: Mapping[str, Table], foreign_keys: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """Resolve the argument `foreign_keys`: for each table, the parent of a column, or ""."""
    overrides: dict[str, dict[str, str]] = {name: {} for name in tables}
    for path, parent in foreign_keys.items():
        child, _, column = path.partition(".")
        child_type, parent_type = (names.match_node_type(x, tables) for x in (child, parent))
        if not (child_type and column and (parent_type or not parent)):
            raise ValueError(
                f"`foreign_keys` has {path}={parent}, but takes TABLE.COLUMN=TABLE, with the "
                f"tables {format_names(tables)}. With nothing after `=`, the column is no key."
            )
        column = tables[child_type].require_column(column, "`foreign_keys`")
        overrides[child_type][column] = parent_type or ""
    return overrides


def _list_scalar_columns(table: Table) -> list[str]:
    return [name for name, x in table.columns.items() if not pa.types.is_nested(x.type)]


def _match_key_names(table: Table, tables: Mapping[str, Table]) -> dict[str, str]:
    """Map each column that is named after a table, as `home_team_id` is, to that table."""
    matches = {}
    for column in _list_scalar_columns(table):
        words = names.split_words(column)
        starts = range(len(words) if names.is_key(column) else 1)
        candidates = (names.match_node_type("_".join(words[start:]), tables) for start in starts)
        if parent := next(filter(None, candidates), None):
            matches[column] = parent
    return matches


def _find_primary_key(
    name: str, table: Table, named_keys: Mapping[str, Mapping[str, str]], options: Options
) -> str | None:
    parents, columns = named_keys[name], _list_scalar_columns(table)
    free = [x for x in columns if parents.get(x, name) == name and not names.is_row_number(x)]
    named = [x for x in free if x == table.find_column(options.id)]
    named += [x for x in free if names.is_id(x) or (x in parents and names.is_key(x))]
    is_parent = any(name in x.values() for child, x in named_keys.items() if child != name)
    for column in (*named, *free[:1]):
        text = table.get_text(column)
        is_word = not match_pattern(text[:200], f"{parsing.NUMBER}|{parsing.DATE}").any()
        if (column in named or names.is_key(column) or is_word or is_parent) and is_unique(text):
            return column
    return named[0] if named and is_parent else None  # Its repeated id is refused later.


def _find_parent(
    table: Table,
    column: str,
    named_parent: str | None,
    ids: Mapping[str, str | None],
    keys: Mapping[str, Values],
) -> str | None:
    """Return the table whose ids a column holds, as its name or its values show."""
    sample = table.select_column(column)
    sample = sample.select_rows(~parsing.is_missing(sample.get_text(column))).sample_rows(2000)
    text = sample.get_text(column)
    same_name = [k for k, id in ids.items() if id and normalize_name(id) == normalize_name(column)]
    parent = named_parent or next(iter(same_name * (len(same_name) == 1)), None)
    if parent and parent in keys and not names.is_id(column):
        is_found = is_in(read_keys(sample, column), keys[parent])
        if compute_fraction(is_found) >= 0.5:
            return parent
        if names.is_code(column):
            advice = "Correct the ids, or set `foreign_keys`."
            parsing.check_cells(
                sample, column, ~is_found, f"is no id of {parent!r}, like most others. {advice}"
            )
    # Numbers coincide by chance, so they need a name such as `buyer_id` or `reply_to`.
    is_numeric = match_pattern(text, parsing.NUMBER).all()
    if is_numeric and not names.is_reference(column):
        return None
    found = [k for k, x in keys.items() if compute_fraction(is_in(text, x)) >= 0.9]
    if len(found) > 1:
        raise ValueError(
            f"Column {column!r} of {table.name} fits the ids of each of {format_names(found)}. "
            "Set `foreign_keys` to TABLE.COLUMN=TABLE, or to TABLE.COLUMN= if it is no key."
        )
    return next(iter(found), None)


def _find_time_column(table: Table, options: Options, keys: set[str | None]) -> str | None:
    """Return the column that says when a row was written. Dates are preferred to numbers."""
    if options.time == "" or table.find_column(options.time):
        return table.find_column(options.time)
    sample = table.sample_rows(2000)
    excluded = keys | set(map(table.find_column, (options.label, *options.ignore, *options.kinds)))
    candidates = [
        name
        for name in _list_scalar_columns(table)
        if name not in excluded and not names.has_word(name, _OTHER_DATES)
        if np.mean(parsing.is_missing(sample.get_text(name))) < 0.5 and times.is_time(sample, name)
    ]

    def rank_column(name: str) -> tuple[bool, bool, int]:
        x = arrays.cast_numbers(sample.columns[name])
        is_plain_number = x is not None and np.nanmax(x) < 1e7
        empty_count = int(parsing.is_missing(sample.get_text(name)).sum())
        return bool(is_plain_number), name != table.find_column(options.label_time), empty_count

    return min(candidates, key=rank_column, default=None)
