"""`read`, and the record that it returns."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse.csgraph import connected_components

from jaxgcl.graph.edges import Edges
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.tables.arrays import TEXT, is_first_occurrence
from jaxgcl.tables.columns import Columns
from jaxgcl.tables.edge_lists import TypedSources
from jaxgcl.tables.formats.features import read_features
from jaxgcl.tables.formats.files import read_parts
from jaxgcl.tables.graph_builder import Sources, build_graph
from jaxgcl.tables.label_rows import LabelRows
from jaxgcl.tables.parsing import Decimal, fold_case
from jaxgcl.tables.schema import Options, Schema, Task


class _ReadArguments(NamedTuple):
    sources: Sources
    options: Options
    schema: Schema | None
    edges: Edges


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tables(HostGraph):
    """A graph read from tables. Printing it shows how they were read.

    Attributes:
        schema: How the tables were read.
        labels: Each row's label, or None. A row without one has None, or among numbers NaN.
        label_rows: The rows to predict, if labels have times or a table of their own.
        groups: For each node, a code that the nodes of one validation fold share, or None.
        node_times: If edges have times, when each node appears: with its dated row, or without
            a table with its first edge. For the others it is -inf.
        drift: The columns that differ from a model's training tables, if its schema was applied.
    """

    schema: Schema
    labels: np.ndarray | None
    label_rows: LabelRows | None
    groups: np.ndarray | None
    node_times: np.ndarray | None
    drift: tuple[str, ...]
    remarks: tuple[str, ...]
    reading: _ReadArguments

    @property
    def columns(self) -> Columns | None:
        """How the features of a graph without types were encoded, if they were."""
        return self.schema.columns

    @property
    def notes(self) -> tuple[str, ...]:
        """What was read, merged and filled in, and how each column was used."""
        adjacency, loops, repeats = self.cleaned
        pattern = copy.copy(adjacency)  # Or SciPy would copy the weights, as float64.
        pattern.data = np.broadcast_to(1.0, adjacency.nnz)
        count = connected_components(pattern, connection="weak" if self.directed else "strong")[0]
        summary = f"{super().__repr__()}, {count:,} components."
        cleaning = f"Dropped {loops:,} self-loops and merged {repeats:,} repeated edges."
        return summary, cleaning, *self.remarks, *self._describe_near_duplicates(), *self.drift

    def under(self, schema: Schema) -> Tables:
        """Return these tables as a model's schema reads them, with the same rows."""
        sources, options, applied, _ = self.reading
        if schema in (self.schema, applied):
            return self
        read = _build_tables(sources, options._replace(label=None), schema)
        if not np.array_equal(read.ids, self.ids) or not np.array_equal(read.types, self.types):  # type: ignore[arg-type]
            raise ValueError(
                "The model reads these tables as other nodes than `read` found. "
                "Read them with `gcl.tables.read(..., schema=model.schema)`."
            )
        if self.edges is not self.reading.edges:  # As after `hold_out_edges`.
            read = dataclasses.replace(read, edges=self.edges, relations=self.relations)
        return dataclasses.replace(
            read, labels=self.labels, label_rows=self.label_rows or read.label_rows
        )

    def select_before(self, time: float) -> tuple[Tables, np.ndarray]:
        """Return the nodes and edges from before `time`, without labels, and those nodes' rows."""
        if self.edges.times is None or self.node_times is None:
            return self, np.arange(self.num_nodes)
        rows = np.flatnonzero(self.node_times < time)
        earlier = dataclasses.replace(
            self, edges=self.edges.take(~(self.edges.times >= time))
        ).take(rows)
        edges, relations = earlier.edges, self.relations
        if edges.relations is not None:  # A relation that appears only later leaves no trace.
            used, indices = np.unique(edges.relations, return_inverse=True)
            edges, relations = edges._replace(relations=indices), tuple(relations[i] for i in used)
        fields: dict[str, Any] = dict.fromkeys(("labels", "label_rows", "groups"))
        fields |= {"nodes": earlier.nodes, "ids": earlier.ids, "node_times": self.node_times[rows]}
        return dataclasses.replace(self, edges=edges, relations=relations, **fields), rows

    @property
    def files(self) -> list[str]:
        """The names of the files that were read."""
        edges, nodes, features, labels = self.reading.sources
        inputs = [*edges, *(x for _, x in nodes + features + labels)]
        mapped = [str(x.filename) for x in inputs if isinstance(x, np.memmap)]
        return [part.name for x in inputs if isinstance(x, list) for part in x] + mapped

    def _describe_near_duplicates(self) -> Iterator[str]:
        """Point out ids that may be one node, misspelled."""
        for rows in self.rows.values() if self.ids is not None and self.ids.dtype == object else ():
            ids = pa.array(list(map(str, self.ids[rows])), TEXT)  # type: ignore[index]
            if (later := np.flatnonzero(~is_first_occurrence(keys := fold_case(ids)))).size:
                first = ids[pc.index(keys, keys[later[0]]).as_py()]
                yield (
                    f"{len(later):,} ids differ from another only in letter case or a full stop, "
                    f"as {str(ids[later[0]])!r} and {str(first)!r} do. They are separate nodes."
                )

    def __repr__(self) -> str:
        return "\n".join(self.notes)


def read(
    edges: Any = None,
    nodes: Any = None,
    features: Any = None,
    *,
    label: str | None = None,
    labels: Any = None,
    label_time: str | None = None,
    horizon: object = None,
    group: str | None = None,
    foreign_keys: Mapping[str, str] | None = None,
    task: Task | None = None,
    id: str | None = None,
    source: str | None = None,
    target: str | None = None,
    weight: str | None = None,
    time: str | None = None,
    relation: str | None = None,
    rating: str | None = None,
    edge_features: Sequence[str] = (),
    typed: bool | None = None,
    directed: bool | None = None,
    ignore: Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
    missing: Sequence[str] = (),
    header: bool | None = None,
    separator: str | None = None,
    decimal: Decimal | None = None,
    schema: Schema | None = None,
    columns: Columns | None = None,
) -> Tables:
    """Read a graph from DataFrames, files, or directories of part files.

    What the arguments leave open is inferred from the cells, or else refused with the argument to
    set. Rows follow the node table, or else the sorted ids. Column names match in any letter case.

    Args:
        edges: An edge table, or a list of them. With none, foreign keys join the node tables.
        nodes: A node table with a header, whose columns become features unless `features` is set.
            For a typed graph, a list of them or a map from node types to them.
        features: A matrix in the order of the rows, a table with ids, a map from node id to feature
            ids, or a file of one. For a typed graph, a map from node types to these.
        label: The column to predict, in the node table or in `labels`. It is never a feature.
        labels: A table of rows to predict, each with a node's id and usually a time. For a typed
            graph, a map from the node type to it.
        label_time: The column that says when a row is predicted, in the node table or in `labels`.
        horizon: How long after its time a label is known, as "90d". By default, at the next time.
        group: A column whose rows of one value share a fold in validation.
        foreign_keys: Maps "table.column" to the table whose ids it holds, or to "" for none.
        task: Whether it holds `"classes"`, a `"number"`, or several `"tags"`.
        id: The node table's column of ids.
        source: The edge table's column of first ends. Without a header, columns are "1", "2", …
        target: Its column of second ends.
        weight: Its column of weights, or "" for none.
        time: Its column of dates or times, or "" for none.
        relation: Its column of kinds of edge, or "" for none.
        rating: Its column of ratings or signs, or "" for none.
        edge_features: Its columns of numbers that become edge features.
        typed: Whether the names of the two end columns are node types, as in `user_id,item_id`.
        directed: Whether edges have a direction. By default none, unless a column states it.
        ignore: Columns that are not used.
        kinds: A column's encoding: number, date, category, text, list or vector. For the label,
            "category" keeps every class as typed.
        missing: More words for an empty cell or label.
        header: Whether the edge table has a header.
        separator: The characters that separate the cells of the text files.
        decimal: The decimal mark.
        schema: A model's, to read these tables as its own were read. Other arguments override it.
        columns: Only a model's encodings, to use in place of new ones.
    """
    if nodes is labels is None and (label or label_time or group or id or ignore or kinds):
        raise ValueError(
            "`label`, `label_time`, `group`, `id`, `ignore` and `kinds` name columns of a node "
            "table. Give `nodes` or `labels`."
        )
    if (labels is not None or label_time) and not label and schema is None:
        raise ValueError("`labels` and `label_time` need `label`, the column to predict.")
    if edges is None and (nodes is None or features is not None):
        raise ValueError("Give `edges`, or else only `nodes` that foreign keys join.")
    if edges is not None and foreign_keys:
        raise ValueError("`foreign_keys` joins node tables in place of `edges`. Give one of them.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` is {decimal!r}. Use '.' or ','.")
    arguments: dict[str, Any] = dict(locals()) | {
        "kinds": kinds or {},
        "foreign_keys": foreign_keys or {},
    }
    for name in ("ignore", "missing", "edge_features"):
        arguments[name] = tuple(map(str, _to_list(arguments[name])))
    is_by_type = _are_paths(features) or (
        isinstance(features, Mapping)
        and not any(isinstance(x, list | set) or np.ndim(x) == 1 for x in features.values())
    )
    feature_sources = pair_with_types(features) if is_by_type else [(None, features)]
    sources = Sources(
        [
            read_parts(table, "edges", separator)
            for table in ([] if edges is None else _to_list(edges))
        ],
        [(k, read_parts(table, "nodes", separator)) for k, table in pair_with_types(nodes)],
        [(k, read_features(x, separator)) for k, x in feature_sources if x is not None],
        [(k, read_parts(table, "labels", separator)) for k, table in pair_with_types(labels)],
    )
    if not (sources.edges or (edges is None and sources.nodes)):
        raise ValueError(f"`{'nodes' if edges is None else 'edges'}` lists no table.")
    if len(sources.labels) > 1:
        raise ValueError(f"`labels` has {len(sources.labels)} tables, but a run predicts one.")
    return _build_tables(sources, Options(*map(arguments.get, Options._fields)), schema)  # type: ignore[arg-type]


def _build_tables(sources: Sources, options: Options, schema: Schema | None) -> Tables:
    tables = Tables.of(**build_graph(sources, options, schema), reading=None)
    pa.default_memory_pool().release_unused()
    arguments = _ReadArguments(sources, options, schema, tables.edges)
    return dataclasses.replace(tables, reading=arguments)


def _to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _are_paths(value: object) -> bool:
    return all(isinstance(x, str | os.PathLike) for x in _to_list(value))


def pair_with_types(value: object) -> TypedSources:
    """List tables with their node types, which a map gives, or a path such as `user=users.csv`."""
    if value is None or isinstance(value, Mapping):
        return list((value or {}).items())
    pairs: TypedSources = []
    for table in _to_list(value):
        has_type = _are_paths([table]) and "=" in str(table) and not os.path.exists(table)  # noqa: PTH110
        pairs.append(str(table).partition("=")[::2] if has_type else (None, table))
    return pairs
