"""A graph from tables that are joined by foreign keys: each row is a node, and each key an edge."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.graph.edges import Edges
from jaxgcl.tables import parsing, times
from jaxgcl.tables.arrays import TEXT
from jaxgcl.tables.edges import GraphEdges
from jaxgcl.tables.formats.parts import concatenate_parts
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.inference import foreign_keys
from jaxgcl.tables.nodes import FeatureLimits, Nodes, read_nodes
from jaxgcl.tables.schema import NodeLayout, Options, Schema, name_key_relation
from jaxgcl.tables.table import Table, format_names

_ROW_COLUMN = "row number"  # The ids of a table without a primary key.


class Database(NamedTuple):
    """Tables with their keys resolved.

    Attributes:
        tables: Each node type's table.
        layouts: Its primary key, foreign keys and time column.
        parent_rows: For each table and foreign key, the row of the parent table, or -1.
        event_times: For each table of events, when each row was written.
        time_columns: The columns that those times come from.
    """

    tables: dict[str, Table]
    layouts: dict[str, NodeLayout]
    parent_rows: dict[tuple[str, str], np.ndarray]
    event_times: dict[str, np.ndarray]
    time_columns: list[times.Times]

    @property
    def node_types(self) -> list[str]:
        """The tables' names."""
        return list(self.tables)

    def read_nodes(
        self,
        options: Options,
        schema: Schema | None,
        limits: Mapping[str, FeatureLimits],
        *_: object,
    ) -> dict[str, Nodes]:
        """Encode each table's other columns."""
        nodes, linked = {}, Nodes(pa.array([], TEXT), np.zeros(0, int), "")
        for name, table in self.tables.items():
            layout, saved = self.layouts[name], schema.nodes[name] if schema else None
            if not layout.id:
                numbers = {_ROW_COLUMN: pa.array(np.arange(1, len(table) + 1))}
                table = dataclasses.replace(table, columns=numbers | table.columns)
            ignore = *options.ignore, *dict(layout.foreign_keys), *filter(None, [layout.time])
            table_options = options._replace(id=layout.id or _ROW_COLUMN, ignore=ignore)
            if saved and not len(table):  # No such event has happened yet.
                x = linked._replace(layout=saved, features=np.zeros((0, saved.width), np.float32))
            else:
                x = read_nodes(table, None, linked, table_options, saved, limits[name])
            nodes[name] = x._replace(
                layout=layout.replace(columns=x.layout.columns, width=x.layout.width),
                notes=(*x.notes[:1], *self._describe_keys(name), *x.notes[1:]),
                times=self.event_times.get(name),
            )
        return nodes

    def build_edges(
        self, nodes: dict[str, Nodes], options: Options, schema: Schema | None, *_: object
    ) -> GraphEdges:
        """Return an edge from each row to each row that it refers to."""
        offsets = np.cumsum([0, *(len(x.keys) for x in nodes.values())])
        starts, parts = dict(zip(nodes, offsets, strict=False)), {}
        for (name, column), rows in self.parent_rows.items():
            parent, children = (
                dict(self.layouts[name].foreign_keys)[column],
                np.flatnonzero(rows >= 0),
            )
            edge_times = self.event_times.get(name, np.full(len(rows), np.nan))[children]
            parts[name_key_relation(name, column, parent)] = (
                children + starts[name],
                rows[children] + starts[parent],
                edge_times,
            )
        relations = tuple(sorted(parts))
        senders, receivers, edge_times = map(
            np.concatenate, zip(*map(parts.get, relations), strict=True)
        )  # type: ignore[call-overload]
        indices = np.arange(len(parts), dtype=np.int32).repeat(
            [len(parts[k][0]) for k in relations]
        )
        edges = Edges(
            senders, receivers, relations=indices, times=edge_times if self.event_times else None
        )
        directed = schema and schema.directed if options.directed is None else options.directed
        return GraphEdges(edges, relations, bool(directed), self.time_columns)

    def _describe_keys(self, name: str) -> list[str]:
        table, layout, notes = self.tables[name], self.layouts[name], []
        for column, parent in layout.foreign_keys:
            note = f"Column {column!r}: foreign key to {parent!r}"
            is_dangling = (self.parent_rows[name, column] < 0) & ~parsing.is_missing(
                table.get_text(column)
            )
            if is_dangling.any():
                note += (
                    f"; {is_dangling.sum():,} keys have no row there and give no edge, the first "
                    f"in {table.locate_row(is_dangling.argmax())}"
                )
            notes.append(f"{note}.")
        if layout.time:
            notes.append(f"Column {layout.time!r}: the time of each event.")
        elif name in self.event_times:
            notes.append("Each row is an event at the time of the latest row that it refers to.")
        elif self.event_times:
            notes.append("The rows have no time, so they count as known at every time.")
        return notes


def name_tables(sources: list[tuple[str | None, Table]], schema: Schema | None) -> dict[str, Table]:
    """Name each table as the user did, or after its file. Tables of one name are concatenated."""
    groups: dict[str, list[Table]] = {name: [] for name in schema.nodes} if schema else {}
    for name, table in sources:
        if not name and table.name.startswith("`"):
            raise ValueError("Without `edges`, give `nodes` as a map from names to tables.")
        name = name or table.stem
        if schema and not (name := names.match_node_type(name, groups)):
            raise ValueError(
                f"The model knows the tables {format_names(groups)}, and {table.name} is named "
                "after none. Give it as TYPE=FILE."
            )
        groups.setdefault(name, []).append(table)
    if absent := [name for name, group in groups.items() if not group]:
        raise ValueError(f"The model needs the table {absent[0]!r}. Add it to `nodes`.")
    return {
        k: concatenate_parts(x, lambda part: part) if x[1:] else x[0] for k, x in groups.items()
    }


def join_tables(
    tables: dict[str, Table], options: Options, schema: Schema | None, has_label_times: bool
) -> Database:
    """Resolve the keys and times of `tables`, as `schema` says or else as they are inferred."""
    if schema:
        layouts = {
            name: _match_layout(tables[name], x, options) for name, x in schema.nodes.items()
        }
    else:
        layouts = foreign_keys.infer_layouts(tables, options, has_label_times)
    if options.time and not any(table.find_column(options.time) for table in tables.values()):
        next(iter(tables.values())).require_column(options.time, "`time`")
    parent_rows = {}
    for name, layout in layouts.items():
        for column, parent in layout.foreign_keys:
            if not (id := layouts[parent].id):
                raise ValueError(f"{tables[parent].name} has no column of unique ids. Set `id`.")
            keys = (
                foreign_keys.read_keys(tables[name], column),
                foreign_keys.read_keys(tables[parent], id),
            )
            parent_rows[name, column] = pc.index_in(*keys).fill_null(-1).to_numpy()
    if not parent_rows:
        raise ValueError(
            f"No column of {format_names(tables)} holds the ids of one of these tables. "
            "Give `edges`, or name a key in `foreign_keys` as TABLE.COLUMN=TABLE."
        )
    columns = {
        name: times.parse_times(tables[name], layout.time, is_required=has_label_times)
        for name, layout in layouts.items()
        if layout.time
    }
    database = Database(
        tables,
        layouts,
        parent_rows,
        {k: x.values for k, x in columns.items()},
        list(columns.values()),
    )
    return database._replace(event_times=_inherit_times(database, has_label_times))


def _match_layout(table: Table, saved: NodeLayout, options: Options) -> NodeLayout:
    def require_column(name: str | None) -> str | None:
        return name and table.require_column(name, "the model's keys and times")

    keys = tuple((str(require_column(column)), parent) for column, parent in saved.foreign_keys)
    time = None if options.time == "" else require_column(saved.time)
    return saved.replace(id=require_column(saved.id), foreign_keys=keys, time=time)


def _inherit_times(database: Database, is_required: bool) -> dict[str, np.ndarray]:
    """Give each row of an undated table the latest time of the events that it refers to."""
    tables, layouts, parent_rows, event_times, _ = database
    undated = [k for k in tables if k not in event_times and foreign_keys.is_event_type(k, layouts)]
    result = event_times | {name: np.full(len(tables[name]), np.nan) for name in undated}
    for name in undated * len(undated):
        for column, parent in layouts[name].foreign_keys:
            if parent in result:
                parent_times = np.append(result[parent], np.nan)[parent_rows[name, column]]
                result[name] = np.fmax(result[name], parent_times)
    for name in undated if is_required else ():
        for column in _list_event_keys(layouts[name], result):
            is_dangling = (parent_rows[name, column] < 0) & ~parsing.is_missing(
                tables[name].get_text(column)
            )
            advice = "refers to no row, so this row has no time. Add that row, or remove this one."
            parsing.check_cells(tables[name], column, is_dangling | np.isnan(result[name]), advice)
    return result


def _list_event_keys(layout: NodeLayout, event_times: Mapping[str, np.ndarray]) -> list[str]:
    return [column for column, parent in layout.foreign_keys if parent in event_times]
