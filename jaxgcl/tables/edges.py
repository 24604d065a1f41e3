"""From edge tables to lists of edges between typed ids."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.graph.edges import Edges
from jaxgcl.ops import spill, threads
from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import Values, compute_fraction, is_in, match_pattern
from jaxgcl.tables.columns import Column
from jaxgcl.tables.formats.delimited import ADJACENCY_LIST_ADVICE
from jaxgcl.tables.formats.parts import concatenate_parts
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.inference import edge_layout, header
from jaxgcl.tables.schema import EdgeLayout, Options, Schema
from jaxgcl.tables.table import Table, format_names
from jaxgcl.tables.times import Times, parse_times

_MAX_NODE_TYPES = 100


class Endpoint(NamedTuple):
    """One endpoint column, encoded over the distinct ids that it holds."""

    node_type: str
    codes: np.ndarray  # Indices in `keys`.
    keys: pa.Array  # The ids as text.
    is_numeric: bool  # Whether the ids were given as numbers.


class EdgeTable(NamedTuple):
    """The rows of an edge table that join one pair of node types."""

    table: Table
    layout: EdgeLayout
    endpoints: tuple[Endpoint, Endpoint]

    def parse_weights(self) -> np.ndarray | None:
        """Return the weights, if the layout has any."""
        if (column := self.layout.weight) is None:
            return None
        weights = parsing.parse_numbers(self.table, column, self.layout.decimal)
        if (is_invalid := ~(weights >= 0)).any():
            raise ValueError(
                f"{self.table.locate_row(row := is_invalid.argmax())}: the weight in column "
                f"{column!r} is {str(self.table.get_text(column)[row])!r}. It must be 0 or more."
            )
        return weights

    def parse_ratings(self) -> np.ndarray | None:
        """Return the ratings, if the layout has any. True is 1 and false is -1."""
        if (column := self.layout.rating) is None:
            return None
        if match_pattern(pc.unique(self.table.get_text(column)), "(?i:true|false|)").all():
            text = pc.utf8_lower(self.table.get_text(column))
            return np.select([is_in(text, ["true"]), is_in(text, ["false"])], [1, -1], np.nan)
        return parsing.parse_numbers(self.table, column, self.layout.decimal)

    def parse_features(self) -> np.ndarray | None:
        """Return the edge features, if the layout has any."""
        table, layout, _ = self
        columns = [parsing.parse_numbers(table, name, layout.decimal) for name in layout.features]
        return np.stack(columns, 1) if columns else None

    def parse_times(self, is_required: bool = False) -> Times | None:
        """Return the times, if the layout has any. With `is_required`, each row must have one."""
        column = self.layout.time
        return None if column is None else parse_times(self.table, column, is_required=is_required)

    def describe_usage(self, value_columns: Sequence[Column], has_label_times: bool) -> str:
        """Say in a sentence how each column is used."""
        table, layout, _ = self
        values = list(filter(None, (table.find_column(x.name) for x in value_columns)))
        used = {getattr(layout, role) for role in edge_layout.ROLES}
        used |= {
            *values,
            *layout.features,
            *layout.type_columns,
            *edge_layout.read_directions(table),
        }
        unused = [name for name in (*table.columns, *table.skipped_types) if name not in used]
        return (
            layout.describe()
            + "; they have no time, so they count as known at every time"
            * (has_label_times and not layout.time)
            + f"; the predictor reads {format_names(values, 100)}" * bool(values)
            + f"; not used: {format_names(unused, 100)}" * bool(unused)
            + "."
        )

    def encode_relations(self) -> tuple[np.ndarray, list[str]]:
        """Return each row's relation as an index, and the relations' names."""
        codes, verbs = np.zeros(len(self.table), np.int8), [""]
        if self.layout.relation:
            codes, distinct = arrays.factorize(self.table.get_text(self.layout.relation))
            verbs = parsing.fold_case(distinct).to_pylist()
        a, b = (endpoint.node_type for endpoint in self.endpoints)
        return codes, ["-".join(filter(None, (a, verb, b))) for verb in verbs]


class GraphEdges(NamedTuple):
    """The edges of all tables, with what the schema and the notes say of them."""

    edges: Edges
    relations: tuple[str, ...]
    directed: bool
    time_columns: list[Times]
    layouts: tuple[EdgeLayout, ...] = ()
    edge_values: tuple[Column, ...] = ()
    notes: tuple[str, ...] = ()


def read_edges(
    sources: Sequence[list[Table]],
    options: Options,
    schema: Schema | None,
    node_ids: Values,
    has_one_type: bool,
) -> tuple[list[EdgeTable], tuple[EdgeLayout, ...]]:
    """Infer the meaning of each edge table. Return the edges and the layouts.

    Args:
        sources: Each table's part files.
        options: The user's.
        schema: A model's.
        node_ids: The ids in the node tables.
        has_one_type: Whether the other arguments describe one type of node.
    """
    if schema and options.typed is None:
        options = options._replace(typed="" not in schema.nodes)
    is_one_of_many = len(sources) > 1
    tables = [_read_table(parts, options, schema, node_ids, is_one_of_many) for parts in sources]
    for role in edge_layout.ROLES[2:]:
        if (name := getattr(options, role)) and not any(getattr(x.layout, role) for x in tables):
            tables[0].table.require_column(name, f"the edges' `{role}`")
    if options.typed or (options.typed is None and any(_is_typed(x, has_one_type) for x in tables)):
        tables = [_assign_types(x, tables) for x in tables]
    else:
        untyped = {"types": ("", ""), "type_columns": ()}
        tables = [x._replace(layout=x.layout.replace(**untyped)) for x in tables]
    parts = [part for x in tables for part in _split_by_types(x)]
    return parts, tuple(x.layout for x in tables)


def _read_table(
    parts: list[Table],
    options: Options,
    schema: Schema | None,
    node_ids: Values,
    is_one_of_many: bool,
) -> EdgeTable:
    saved, has_header = schema.edges if schema else (), options.header
    expected = [name for name in (options.source, options.target) if name and not name.isdigit()]
    rows = [] if parts[0].has_header else parts[0].get_rows(0, 5)
    for old in saved:  # A model's header stands, unless the file clearly has the other form.
        if old.header and any({old.source, old.target} <= set(row) for row in rows):
            expected = expected or [old.source, old.target]
    if saved and not any(old.header for old in saved):
        has_header = has_header if any(map(names.list_endpoint_pairs, rows)) else bool(has_header)
    set_header = functools.partial(
        header.set_edge_header, has_header=has_header, expected=expected, node_ids=node_ids
    )
    table = concatenate_parts(parts, set_header)
    matches = [x for x in saved if table.find_column(x.source) and table.find_column(x.target)]
    matches.sort(key=lambda old: not table.find_column(old.weight))
    for role in edge_layout.ROLES * is_one_of_many:  # An option holds where its column exists.
        if getattr(options, role) and not table.find_column(getattr(options, role)):
            options = options._replace(**{role: None})  # type: ignore[arg-type]
    old_layout = next(iter(matches or (saved if len(saved) == 1 else ())), None)
    if schema and schema.label and old_layout and options.time is None:
        # A predictor reads times as it did in training, or it could see later edges.
        options = (
            options._replace(time=old_layout.time or "")
            if schema.labels or not old_layout.time
            else options
        )
    layout = edge_layout.infer_layout(table, options, node_ids, old_layout)
    if matches and not (options.source or options.target):
        layout = layout.replace(types=matches[0].types)
    edges = EdgeTable(table, layout, _encode_endpoints(table, layout))
    _check_not_adjacency_list(edges)
    # Without a label, an inferred time that cannot be parsed is unused. With one, that would leak.
    if options.time is None and layout.time and not (options.label or (schema and schema.label)):
        try:
            edges._replace(table=table.sample_rows()).parse_times()
        except ValueError:
            return edges._replace(layout=layout.replace(time=None))
    return edges


def _encode_endpoints(
    table: Table, layout: EdgeLayout, node_types: Sequence[str] = ("", "")
) -> tuple[Endpoint, Endpoint]:
    """Encode both columns in parallel, since that is most of the time of reading."""
    columns = layout.source, layout.target
    for column in columns:
        if pa.types.is_nested(table.columns[column].type):
            raise ValueError(
                f"{table.name} has lists in column {column!r}. {ADJACENCY_LIST_ADVICE}"
            )
    values = (pa.chunked_array(arrays.get_chunks(table.columns[column])) for column in columns)
    encodings = threads.map_in_threads(lambda x: x.dictionary_encode("encode"), values)
    source, target = (
        _build_endpoint(table, column, node_type, arrays.get_chunks(encodings.pop(0)))
        for column, node_type in zip(columns, node_types, strict=True)
    )
    return source, target


def _build_endpoint(table: Table, column: str, node_type: str, chunks: list[pa.Array]) -> Endpoint:
    distinct = chunks[-1].dictionary
    keys = parsing.format_ids(distinct, f"Column {column!r} of {table.name}")
    codes = spill.concatenate_vectors(
        lambda index: chunks[index].indices.to_numpy(), len(chunks), 4 * len(table)
    )
    for is_invalid, problem in (
        (~arrays.is_nonempty(keys), "lacks one end of its edge. Complete it, or remove it"),
        (arrays.to_mask(pc.greater(pc.count_substring(keys, "\n"), 1)), "may have an open quote"),
    ):
        if is_invalid.any():
            location = table.locate_row(is_invalid[codes].argmax())
            raise ValueError(f"{location}, {problem} (column {column!r}).")
    return Endpoint(node_type, codes, keys, arrays.is_numeric(distinct))


def _check_not_adjacency_list(edges: EdgeTable) -> None:
    sources, targets = edges.endpoints[0].keys, edges.endpoints[1].keys[:1000]
    items, rows = parsing.split_items(targets, ",;| ")
    is_list = (counts := np.bincount(rows, minlength=len(targets))) > 1
    if is_list.any():
        source_counts = np.bincount(rows, is_in(items, sources), len(targets))
        is_list &= (source_counts > counts / 2) & ~is_in(targets, sources)
    has_colons = compute_fraction(match_pattern(sources[:1000], r"\d+:")) > 0.9
    if compute_fraction(is_list) > 0.3 or has_colons:
        raise ValueError(
            f"{edges.table.name} has several ids in a cell of column {edges.layout.target!r}. "
            + ADJACENCY_LIST_ADVICE
        )


def _is_typed(edges: EdgeTable, has_one_type: bool) -> bool:
    """Return whether the two endpoints are different node types. Refuse if that is ambiguous."""
    table, layout, (sources, targets) = edges
    a, b = names.get_endpoint_types(layout.source, layout.target)
    if layout.type_columns or table.id_ranges:
        return layout.source == "row" if table.id_ranges else not has_one_type
    if layout.header and (a == b or not (a and b) or names.are_roles(a, b)):
        return False
    if not layout.header and not _has_separate_ranges(sources, targets):
        return False
    if not len(common := sources.keys.filter(is_in(sources.keys, targets.keys))):
        return len(table) >= 20 and not has_one_type
    if len(table) < 20 and not all(map(names.is_endpoint, (layout.source, layout.target))):
        return False
    min_count = min(len(sources.keys), len(targets.keys))
    if not match_pattern(common, r"\d+").all() and len(common) > min_count / 5:
        return False  # Names do not coincide by chance, as numbers do.
    raise ValueError(
        f"{table.name} has the id {str(common[0])!r} in both {layout.source!r} and "
        f"{layout.target!r}. If those are two types of node, as in a bipartite graph, add --typed "
        "(`typed=True`) to keep them apart. If they are one, add --untyped (`typed=False`)."
    )


def _has_separate_ranges(sources: Endpoint, targets: Endpoint) -> bool:
    """Return whether each column counts its own nodes, from 0 or 1 to a different number."""
    a, b = arrays.cast_numbers(sources.keys), arrays.cast_numbers(targets.keys)
    if a is None or b is None or min(len(a), len(b)) < 20:
        return False
    is_dense = all(x.min() <= 1 and len(x) > 0.9 * x.max() for x in (a, b))
    is_unequal = min(a.max(), b.max()) < 0.85 * max(a.max(), b.max())
    # A sorted list of one type has one order.
    return is_dense and is_unequal and 0 < np.mean(a[sources.codes] < b[targets.codes]) < 1


def _assign_types(edges: EdgeTable, tables: list[EdgeTable]) -> EdgeTable:
    table, layout, (sources, targets) = edges
    if layout.type_columns:
        return edges
    columns = layout.source, layout.target
    a, b = layout.types
    if layout.header and not (a and b):
        a, b = names.get_endpoint_types(*columns)
    if not (a and b):
        if any((x.layout.source, x.layout.target) != columns for x in tables):
            raise ValueError(
                f"{table.name} does not name the node types of its ends, {format_names(columns)}. "
                "Name the columns as in `user,item` or `source_user,target_user`."
            )
        columns = columns if layout.header else ("source", "target")
        a, b = a or names.get_node_type(columns[0]), b or names.get_node_type(columns[1])
    endpoints = sources._replace(node_type=a), targets._replace(node_type=b)
    return EdgeTable(table, layout.replace(types=(a, b)), endpoints)


def _split_by_types(edges: EdgeTable) -> Iterator[EdgeTable]:
    """Split a table whose rows give their endpoints' types."""
    table, layout, _ = edges
    if not layout.type_columns:
        yield edges
        return
    (a, source_types), (b, target_types) = (
        arrays.factorize(pc.utf8_lower(table.get_text(name))) for name in layout.type_columns
    )
    if len(source_types) + len(target_types) > 2 * _MAX_NODE_TYPES:
        columns = format_names(layout.type_columns)
        raise ValueError(f"{table.name} has over {_MAX_NODE_TYPES} node types in {columns}.")
    for pair in np.unique(pairs := a * len(target_types) + b):
        part, (i, j) = table.select_rows(pairs == pair), divmod(int(pair), len(target_types))
        if not all(node_types := (str(source_types[i]), str(target_types[j]))):
            raise ValueError(f"{part.locate_row(0)}, lacks the node type of one end.")
        yield EdgeTable(part, layout, _encode_endpoints(part, layout, node_types))
