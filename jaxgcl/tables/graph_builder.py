"""Joining edge tables, node tables, features and labels into one graph and its schema."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgcl.graph.edges import Edges
from jaxgcl.tables import label_rows, parsing, times
from jaxgcl.tables.edge_lists import EdgeLists, TypedSources, read_edge_lists
from jaxgcl.tables.formats.parts import concatenate_parts
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.inference import header
from jaxgcl.tables.label_rows import LabelRows, LabelTable
from jaxgcl.tables.nodes import FeatureLimits, Nodes, index_ids
from jaxgcl.tables.relational import Database, join_tables, name_tables
from jaxgcl.tables.schema import LabelLayout, Options, Schema, Task
from jaxgcl.tables.table import Table, format_names


class Sources(NamedTuple):
    """The parsed part files of each table."""

    edges: list[list[Table]]
    nodes: TypedSources
    features: TypedSources
    labels: TypedSources


def build_graph(sources: Sources, options: Options, schema: Schema | None) -> dict[str, Any]:
    """Return the fields of `Tables`."""
    if schema is not None:
        task = options.task or (schema.task if options.label == schema.label else None)
        options = options._replace(missing=options.missing or schema.missing, task=task)
        if bool(sources.edges) == schema.has_foreign_keys:
            expected = "only `nodes`, joined by foreign keys" if sources.edges else "`edges`"
            raise ValueError(f"The model was fitted on {expected}. Give it the same.")
    saved = schema.labels if schema else None
    graph, labels = _read_sources(sources, options, schema)
    labelled_times = labels.labelled_times if labels else None
    # Nothing is fitted on events after the last label, so later rows cannot see their future.
    cutoff = (
        None if labelled_times is None else float(np.fmax.reduce(labelled_times, initial=-np.inf))
    )
    limits = {
        k: _get_limits(k, graph.event_times.get(k), labels, cutoff, options)
        for k in graph.node_types
    }
    node_options = options._replace(label=None) if sources.labels else options
    nodes = graph.read_nodes(node_options, schema, limits, labels)
    has_label_times = bool(labels and labels.times) or bool(saved and saved.time)
    parts = graph.build_edges(nodes, options, schema, cutoff, has_label_times)
    time_columns = [*parts.time_columns, *([labels.times] if labels and labels.times else [])]
    if has_label_times:
        times.check_same_unit(time_columns)
    node_labels, task = _concatenate_labels(list(nodes.values()), options)
    groups, rows = _concatenate_groups(list(nodes.values())), None
    if labels is not None:
        latest = max((np.fmax.reduce(x.values, initial=-np.inf) for x in time_columns), default=0)
        rows = _build_label_rows(labels, nodes, groups, options, np.nextafter(latest, np.inf))
        task, node_count = labels.task, sum(len(x.keys) for x in nodes.values())
        if rows.times is None and rows.labels is not None:
            node_labels = np.full(node_count, np.nan if task == "number" else None)
            node_labels[rows.nodes] = rows.labels
        if rows.times is None and rows.groups is not None:
            groups = np.zeros(node_count, int)
            groups[rows.nodes] = rows.groups
    notes = [f"Type {k!r}. " * bool(k) + note for k, x in nodes.items() for note in x.notes]
    if all(x.features is None for x in nodes.values()):
        notes.append("There are no features, so only the edges count.")
    ids = [x.ids for x in nodes.values()]
    return {
        "edges": parts.edges,
        "nodes": {k: len(x.keys) if x.features is None else x.features for k, x in nodes.items()},
        "directed": parts.directed,
        "ids": np.concatenate(ids, dtype=None if len({x.dtype for x in ids}) == 1 else object),
        "relations": parts.relations,
        "schema": Schema(
            parts.layouts,
            {node_type: x.layout for node_type, x in nodes.items()},
            parts.directed,
            tuple(options.missing),
            options.label,
            task,
            labels.layout if labels else None,
            parts.edge_values,
            time_columns[0].is_date if time_columns else None,
        ),
        "labels": node_labels,
        "label_rows": rows,
        "groups": groups,
        "node_times": _compute_node_times(nodes, parts.edges),
        "remarks": (*parts.notes, *notes, *(labels.notes if labels else ())),
        "drift": tuple(note for x in nodes.values() for note in x.drift),
    }


def _read_sources(
    sources: Sources, options: Options, schema: Schema | None
) -> tuple[EdgeLists | Database, LabelTable | None]:
    """Infer what each table is for."""
    expected, saved = [*filter(None, (options.id, options.label))], schema and schema.labels
    node_tables = _concatenate_sources(sources.nodes, header.set_node_header, expected)
    features = _concatenate_sources(sources.features, header.set_feature_header, expected)
    label_files = _concatenate_sources(sources.labels, header.set_node_header, expected)
    tables = [x for _, x in label_files + node_tables + features if isinstance(x, Table)]
    if options.label:
        _check_column_names(tables[:1] if label_files else tables, [options.label], "the label")
    if options.typed is None and any(k for k, _ in node_tables + features + label_files):
        options = options._replace(typed=True)
    labels = None
    for _, table in label_files:
        labels = label_rows.read_label_table(table, options, saved or None, is_node_table=False)
    graph: EdgeLists | Database
    if sources.edges:
        graph = read_edge_lists(sources.edges, node_tables, features, options, schema)
        tables += [x.table for x in graph.edge_tables]
    else:
        has_times = bool(options.label_time or (labels and labels.times) or (saved and saved.time))
        graph = join_tables(name_tables(node_tables, schema), options, schema, has_times)
    ignored = [x for x in options.ignore if not any(x in table.skipped_types for table in tables)]
    _check_column_names(
        tables, [options.id, options.group, *ignored, *options.kinds], "that option"
    )
    if labels:
        hints = (
            [label_files[0][0]]
            if label_files[0][0]
            else [saved and saved.node_type, labels.layout.id, labels.table.stem]
        )
        labels = labels._replace(
            layout=labels.layout.replace(node_type=_match_type(hints, graph.node_types))
        )
    else:
        labels = _read_node_labels(graph.tables, options, saved or None)
    if options.horizon is not None and not (labels and labels.times):
        raise ValueError("`horizon` needs labels with times. Set `labels` or `label_time`.")
    return graph, labels


def _concatenate_sources(
    sources: TypedSources, set_header: Callable[..., Table], expected: Sequence[str]
) -> TypedSources:
    set_header = functools.partial(set_header, expected=expected)
    return [(k, concatenate_parts(x, set_header) if isinstance(x, list) else x) for k, x in sources]


def _check_column_names(tables: list[Table], columns: Sequence[str | None], purpose: str) -> None:
    for name in filter(None, columns):
        if not any(table.find_column(name) for table in tables):
            tables[0].require_column(name, purpose)


def _match_type(hints: Sequence[Any], node_types: list[str]) -> str:
    """Return the node type of a table of labels: the first that one of `hints` names."""
    matches = (names.match_node_type(hint, node_types) for hint in filter(None, hints))
    if (node_type := next(filter(None, matches), None)) or len(node_types) == 1:
        return node_type or node_types[0]
    advice = f"Give it as TYPE=FILE, with one of {format_names(node_types)}."
    raise ValueError(f"`labels` does not name a node type. {advice}")


def _read_node_labels(
    tables: Mapping[str, Table], options: Options, saved: LabelLayout | None
) -> LabelTable | None:
    """Read the labels of a node table, if they have times."""
    time = options.label_time
    if time is None and saved and not saved.id:
        time, tables = saved.time, {k: x for k, x in tables.items() if k == saved.node_type}
    candidates = [k for k, x in tables.items() if not options.label or x.find_column(options.label)]
    dated = [k for k in candidates if tables[k].find_column(time)]
    if len(dated) > 1:
        raise ValueError(
            f"Each of {format_names(dated)} has labels with times. Give one in `labels`."
        )
    if not (time and candidates and (dated or options.label_time or options.label)):
        return None
    node_type, options = (*dated, *candidates)[0], options._replace(label_time=time)
    labels = label_rows.read_label_table(tables[node_type], options, saved, is_node_table=True)
    return labels._replace(layout=labels.layout.replace(node_type=node_type))


def _get_limits(
    node_type: str,
    event_times: np.ndarray | None,
    labels: LabelTable | None,
    cutoff: float | None,
    options: Options,
) -> FeatureLimits:
    if cutoff is not None and event_times is not None:
        return FeatureLimits((), event_times <= cutoff, lambda _: event_times)
    if labels is None or node_type != labels.layout.node_type:
        return FeatureLimits()
    # Beside a table of labels, a column of the label's name holds its latest value.
    excluded = options.label, None if labels.layout.id else labels.layout.time
    get_labels = labels.find_latest_labels if labels.layout.id and options.label else None
    return FeatureLimits(
        excluded, None, None if cutoff is None else labels.find_first_times, get_labels
    )


def _build_label_rows(
    labels: LabelTable,
    nodes: dict[str, Nodes],
    node_groups: np.ndarray | None,
    options: Options,
    now: float,
) -> LabelRows:
    """Match the rows of `labels` to nodes."""
    table, node_type = labels.table, labels.layout.node_type
    start = sum(len(x.keys) for x in list(nodes.values())[: list(nodes).index(node_type)])
    members, indices = nodes[node_type], np.arange(len(table))
    if labels.keys is not None:
        indices = index_ids(labels.keys, members.keys).fill_null(-1).to_numpy()
        advice = f"is not in {members.origin}. Add it there, spelled the same, or remove this row."
        parsing.check_cells(table, str(labels.layout.id), indices < 0, advice)
    if members.times is not None and labels.labelled_times is not None:
        advice = f"is before the time of the labelled row in {node_type!r}. Remove this label."
        is_early = labels.labelled_times < members.times[indices]
        parsing.check_cells(table, str(labels.layout.time), is_early, advice)
    groups = label_rows.encode_groups(table, options.group)
    if groups is None and node_groups is not None:
        groups = node_groups[start + indices]
    return labels.build_rows(start + indices, groups, now)


def _compute_node_times(nodes: dict[str, Nodes], edges: Edges) -> np.ndarray | None:
    """Return when each node appears: with its row, or else its first edge. -inf means always."""
    if edges.times is None:
        return None
    first_times = np.full(sum(len(x.keys) for x in nodes.values()), np.inf)
    for endpoint in edges[:2] if any(x.is_implicit for x in nodes.values()) else ():
        np.minimum.at(first_times, endpoint, np.nan_to_num(edges.times, nan=-np.inf))
    bounds = np.cumsum([len(x.keys) for x in nodes.values()])[:-1]
    for x, part in zip(nodes.values(), np.split(first_times, bounds), strict=True):
        if not x.is_implicit:
            part[:] = -np.inf if x.times is None else np.where(np.isnan(x.times), -np.inf, x.times)
    return first_times


def _concatenate_groups(nodes: list[Nodes]) -> np.ndarray | None:
    """Return a code for each node's group. Groups do not span node types."""
    if all(x.groups is None for x in nodes):
        return None
    codes = [np.arange(len(x.keys)) if x.groups is None else x.groups for x in nodes]
    return np.concatenate([x * len(nodes) + index for index, x in enumerate(codes)])


def _concatenate_labels(
    nodes: list[Nodes], options: Options
) -> tuple[np.ndarray | None, Task | None]:
    if len(tasks := {x.task for x in nodes} - {None}) > 1:
        raise ValueError(f"Column {options.label!r} holds {format_names(tasks)}. Set `task`.")
    if not tasks:
        return None, None
    filler = np.nan if tasks == {"number"} else None
    parts = [np.full(len(x.keys), filler) if x.labels is None else x.labels for x in nodes]
    return np.concatenate(parts), tasks.pop()
