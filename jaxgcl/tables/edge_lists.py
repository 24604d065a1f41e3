"""A graph from edge tables, with any node tables and features."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxgcl.graph.edges import Edges
from jaxgcl.ops import chunking, spill
from jaxgcl.tables import arrays, parsing
from jaxgcl.tables.arrays import TEXT, Values, is_in
from jaxgcl.tables.edge_values import encode_edge_values, fit_edge_values
from jaxgcl.tables.edges import EdgeTable, Endpoint, GraphEdges, read_edges
from jaxgcl.tables.formats.features import is_id_lists
from jaxgcl.tables.formats.parts import concatenate_parts
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.inference import edge_layout
from jaxgcl.tables.label_rows import LabelTable
from jaxgcl.tables.nodes import (
    MATRIX_ORIGIN,
    FeatureLimits,
    Nodes,
    index_ids,
    list_id_candidates,
    read_nodes,
    sort_nodes,
)
from jaxgcl.tables.schema import EdgeLayout, Options, Schema
from jaxgcl.tables.table import Table, format_names

type TypedSources = list[tuple[str | None, Any]]  # Tables or matrices, each with any stated type.


class EdgeLists(NamedTuple):
    """Edge tables, and each node type's table and features, with their meanings inferred."""

    edge_tables: list[EdgeTable]
    layouts: tuple[EdgeLayout, ...]
    linked: dict[str, Nodes]
    tables: dict[str, Table]
    matrices: dict[str, Any]
    node_types: list[str]
    event_times: Mapping[str, np.ndarray] = {}  # Only edges are events.

    def read_nodes(
        self,
        options: Options,
        schema: Schema | None,
        limits: Mapping[str, FeatureLimits],
        labels: LabelTable | None,
    ) -> dict[str, Nodes]:
        """Read each type's nodes. Where only edges list them, `labels` may add more."""
        nodes = {}
        for node_type in self.node_types:
            saved = schema.nodes[node_type] if schema else None
            table, matrix, linked = (
                self.tables.get(node_type),
                self.matrices.get(node_type),
                self.linked[node_type],
            )
            is_implicit = table is matrix is None and linked.origin != MATRIX_ORIGIN
            if is_implicit and labels and labels.layout.node_type == node_type:
                if schema is None:
                    labels.check_coverage(linked.keys)
                linked = _list_linked_nodes(node_type, self.edge_tables, labels.keys)
            x = read_nodes(table, matrix, linked, options, saved, limits[node_type])
            if not len(x.keys):
                absent = f"nodes of type {node_type!r}" if node_type else "edges"
                raise ValueError(f"The edge tables hold no {absent}, and there is no node table.")
            if table is None:
                _check_missing_ids(x.keys, node_type, self.edge_tables)
            if saved and not saved.width:
                x = x._replace(features=None, layout=x.layout.replace(width=0))
            nodes[node_type] = x._replace(is_implicit=is_implicit)
        return nodes

    def build_edges(
        self,
        nodes: dict[str, Nodes],
        options: Options,
        schema: Schema | None,
        cutoff: float | None,
        has_label_times: bool,
    ) -> GraphEdges:
        """Index the endpoints over the nodes of all types, and the relations by name."""
        tables, columns = self.edge_tables, schema.edge_values if schema else ()
        if options.label and not (schema and schema.label):
            columns = fit_edge_values(tables, options, cutoff)
        for column in columns:
            if not any(x.table.find_column(column.name) for x in tables):
                tables[0].table.require_column(column.name, "the model's predictor")
        encodings = [x.encode_relations() for x in tables]
        relations = sorted({name for _, relation_names in encodings for name in relation_names})
        parts, time_columns = [], [x.parse_times(has_label_times) for x in tables]
        for x, (codes, relation_names), times in zip(tables, encodings, time_columns, strict=True):
            senders, receivers = (_index_endpoint(x, endpoint, nodes) for endpoint in x.endpoints)
            weights = x.parse_weights()
            if weights is None and any(other.layout.weight for other in tables):
                first = np.unique(senders.astype(np.int64) << 32 | receivers, return_index=True)[1]
                weights = np.bincount(first, minlength=len(senders))
            indices = np.array(list(map(relations.index, relation_names)), np.int32)
            part = Edges(
                senders,
                receivers,
                weights,
                x.parse_features(),
                indices[codes] if any(relations) else None,
            )
            values = encode_edge_values(x, columns, options.missing) if columns else None
            parts.append(
                part._replace(
                    times=times and times.values, ratings=x.parse_ratings(), values=values
                )
            )  # type: ignore[arg-type]
        if (directed := options.directed) is None:
            directed = bool(schema.directed) if schema else _infer_direction(tables)
        notes = dict.fromkeys(
            f"{x.table.name}: " * (len(self.layouts) > 1)
            + x.describe_usage(columns, has_label_times)
            for x in tables
        )
        return GraphEdges(
            _concatenate_edges(parts),
            tuple(relations) if any(relations) else (),
            directed,
            list(filter(None, time_columns)),
            self.layouts,
            columns,
            tuple(notes),
        )


def read_edge_lists(
    sources: list[list[Table]],
    node_tables: TypedSources,
    features: TypedSources,
    options: Options,
    schema: Schema | None,
) -> EdgeLists:
    """Infer the layout of each edge table, and the node type of each other table."""
    all_tables = [x for _, x in node_tables + features if isinstance(x, Table)]
    node_ids = pa.chunked_array(list(_list_possible_ids(all_tables, options.id)), TEXT)
    has_one_type = max(len(node_tables), len(features)) == 1
    edge_tables, layouts = read_edges(sources, options, schema, node_ids, has_one_type)
    endpoint_types = (endpoint.node_type for x in edge_tables for endpoint in x.endpoints)
    node_types = list(dict.fromkeys([*(schema.nodes if schema else ()), *endpoint_types]))
    if schema and (unknown := node_types[len(schema.nodes) :]):
        known = format_names(schema.nodes)
        raise ValueError(f"The model knows the node types {known}, not {unknown[0]!r}.")
    linked = {node_type: _list_linked_nodes(node_type, edge_tables) for node_type in node_types}
    tables = _group_by_type(node_tables, linked, "nodes", [])
    matrices = _group_by_type(features, linked, "features", list(tables))
    # The types that have tables come first, whatever the order of the columns.
    node_types = node_types if schema else list(dict.fromkeys([*tables, *matrices, *node_types]))
    return EdgeLists(edge_tables, layouts, linked, tables, matrices, node_types)


def _list_possible_ids(tables: list[Table], id: str | None) -> Iterator[pa.Array]:
    for table in tables:
        for index, name in enumerate([""] if is_id_lists(table) else list_id_candidates(table, id)):
            if index == 0 or arrays.is_unique(table.columns[name][:5000]):
                yield from arrays.get_chunks(table.get_text(name))


def _infer_direction(edge_tables: list[EdgeTable]) -> bool:
    directions = {
        flag
        for x in edge_tables
        for flags in edge_layout.read_directions(x.table).values()
        for flag in flags
    }
    if len(directions) > 1:
        raise ValueError(
            f"{edge_tables[0].table.name} marks some edges as directed and some as undirected. Add "
            "--directed (`directed=True`) or --undirected (`directed=False`) for all of them."
        )
    return any(directions)


def _list_linked_nodes(
    node_type: str, edge_tables: list[EdgeTable], more_keys: Values | None = None
) -> Nodes:
    """Return the nodes of one type that the edges, a matrix or `more_keys` name."""
    sides = [(x, i) for x in edge_tables for i in (0, 1) if x.endpoints[i].node_type == node_type]
    ranges = [np.arange(*x.table.id_ranges[i]) for x, i in sides if x.table.id_ranges]
    keys = [x.endpoints[i].keys for x, i in sides] + [pa.array(x).cast(TEXT) for x in ranges]
    keys += [] if more_keys is None else arrays.get_chunks(more_keys)
    origin = MATRIX_ORIGIN if ranges else "the edges"
    ids: Any = None
    if all(x.endpoints[i].is_numeric for x, i in sides):
        with contextlib.suppress(pa.ArrowInvalid):
            ids = np.sort(pc.unique(pa.chunked_array(keys, TEXT).cast(pa.int64())))
    if ids is not None and (ids >= 0).all():  # Their order as numbers is that of `sort_nodes`.
        return Nodes(pa.array(ids).cast(TEXT), ids, origin)
    distinct = pc.unique(pa.chunked_array(keys, TEXT))
    if (normalized := parsing.normalize_ids(distinct)) is not distinct:
        distinct = distinct.filter(arrays.is_first_occurrence(normalized))
    nodes = sort_nodes(distinct, origin)
    return nodes if ids is None else nodes._replace(ids=nodes.keys.cast(pa.int64()).to_numpy())


def _check_missing_ids(keys: Values, node_type: str, edge_tables: list[EdgeTable]) -> None:
    """Refuse a word for an empty cell among numbered ids, since it would become a hub."""
    words = keys.filter(~arrays.to_mask(pc.ascii_is_decimal(keys)))
    is_missing = arrays.match_pattern(words, r"\\N|<NA>|#N/A|#[A-Z/0]+[!?]")
    if len(words) <= 3 and len(keys) >= 10:
        is_missing |= parsing.is_missing(words, ("inf",))
    for table, _, endpoints in edge_tables if is_missing.any() else ():
        for _, codes, ids, _ in (x for x in endpoints if x.node_type == node_type):
            if (is_invalid := is_in(ids, words.filter(is_missing))[codes]).any():
                raise ValueError(
                    f"{table.locate_row(row := is_invalid.argmax())}, has {str(ids[codes[row]])!r} "
                    "in place of an id. Remove the row, or list that node in a node table."
                )


def _group_by_type(
    sources: TypedSources, linked: dict[str, Nodes], role: str, default_types: list[str]
) -> dict[str, Any]:
    """Give each node table, or matrix of features, its node type."""
    groups: dict[Any, list[Any]] = {}
    for stated_type, source in sources:
        parts: dict[Any, Any] = {"": source}
        if stated_type:
            if "" in linked:
                raise ValueError(
                    f"`{role}` names the type {stated_type!r}, but there are no types."
                )
            parts = {names.match_node_type(stated_type, linked): source}
        elif "" not in linked and isinstance(source, Table):
            parts = _split_by_type(source, linked) or {_infer_node_type(source, linked): source}
        elif "" not in linked:
            parts = {default_types[0] if len(default_types) == 1 else None: source}
        if None in parts:
            problem = (
                f"names the type {stated_type!r}" if stated_type else "does not say its node type"
            )
            advice = f"Give it as TYPE=FILE, with one of {format_names(linked)}."
            raise ValueError(f"`{role}` {problem}. {advice}")
        for node_type, part in parts.items():
            groups.setdefault(node_type, []).append(part)
    if any(len(group) > 1 and not isinstance(group[0], Table) for group in groups.values()):
        raise ValueError("`features` has two matrices for one type of node. Join them first.")
    return {
        k: concatenate_parts(x, lambda part: part) if x[1:] else x[0] for k, x in groups.items()
    }


def _split_by_type(table: Table, linked: dict[str, Nodes]) -> dict[str | None, Table]:
    """Split a node table that has a column of node types."""
    for name in table.columns:
        if names.has_word(name, names.RELATIONS | {"label"}):
            codes, words = arrays.factorize(table.get_text(name))
            node_types = [names.match_node_type(word, linked) for word in words[:201].to_pylist()]
            if all(node_types) and len(node_types) == len(words):
                row_types = np.array(node_types)[codes]
                return {k: table.select_rows(row_types == k) for k in dict.fromkeys(node_types)}
    return {}


def _infer_node_type(table: Table, linked: dict[str, Nodes]) -> str | None:
    """Find the type that a table's file or id column is named after, or whose ids it holds."""
    columns = list_id_candidates(table, None)
    for hint in (table.stem, *columns[:1]):
        if node_type := names.match_node_type(hint, linked):
            return node_type
    candidates = [
        node_type
        for node_type, nodes in linked.items()
        if len(nodes.keys) and any(is_in(nodes.keys, table.get_text(x)).all() for x in columns)
    ]
    return candidates[0] if len(candidates) == 1 else None


def _concatenate_edges(parts: list[Edges]) -> Edges:
    """Concatenate each field. Where only some parts have times or ratings, the others get NaN."""
    fields = {}
    for name, field in zip(Edges._fields, map(list, zip(*parts, strict=True)), strict=True):
        if name in ("times", "ratings") and any(x is not None for x in field):
            field = [
                np.full(len(part.senders), np.nan) if x is None else x
                for x, part in zip(field, parts, strict=True)
            ]
        if all(x is not None for x in field):
            fields[name] = spill.spill_to_disk(np.concatenate(field) if field[1:] else field[0])
    return Edges(**fields)


def _index_endpoint(edges: EdgeTable, endpoint: Endpoint, nodes: dict[str, Nodes]) -> np.ndarray:
    node_type, codes, keys, _ = endpoint
    start = sum(len(x.keys) for x in list(nodes.values())[: list(nodes).index(node_type)])
    rows = index_ids(keys, nodes[node_type].keys)
    if rows.null_count:
        row = arrays.to_mask(rows.is_null())[codes].argmax()
        total = f" ({rows.null_count:,} ids are missing in all)" * (rows.null_count > 1)
        raise ValueError(
            f"{edges.table.locate_row(row)}, names the node {str(keys[codes[row]])!r}, which is "
            f"not in {nodes[node_type].origin}{total}. Add it there, spelled the same, or remove "
            "its edges."
            + f" {edges.layout.describe()}. To use others, set `source` and `target`."
            * (len(edges.table.columns) > 2 and rows.null_count > len(rows) / 2)
        )
    return chunking.map_row_chunks((rows.to_numpy() + np.int32(start)).take, codes)
