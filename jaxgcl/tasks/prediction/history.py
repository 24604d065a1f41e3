"""What was known of a node before a time: its columns, events and labels, and its neighbors'."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Float

from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.ops.chunking import map_rows
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.serialization.records import Record
from jaxgcl.tables.schema import name_key_relation
from jaxgcl.tasks.prediction.event_log import Decay, EventLog

_MAX_RELATIONS, _MAX_COLUMNS, _MAX_NEIGHBOR_COLUMNS, _MAX_CATEGORIES = 12, 128, 24, 8
# Half-lives in time are in units of `HistoryEncoder.time_scale`. One of 0.01 keeps a single event.
_DECAYS = (
    *(Decay(time=x) for x in (0.5, 2, 8, 32)),
    *(Decay(events=x, is_compressed=True) for x in (0.01, 2, 8)),
    Decay(),
)
_NEIGHBOR_DECAYS = Decay(time=4), Decay(events=4, is_compressed=True)
_UNTIMED_DECAYS = Decay(), Decay(is_compressed=True)
_NEIGHBOR_COUNT, _QUANTILE_COUNT, _CHUNK_ROWS = 8, 64, 2**14

type NamedColumns = Iterator[tuple[list[str], np.ndarray]]


class ValueColumns(Record):
    """Some of a node type's features, as the values in its table. Quantities come first.

    Attributes:
        names: The table's column for each.
        indices: Each one's index among the features.
        offsets: What the encoding subtracted.
        flags: The index of the feature that marks an empty cell, or -1.
        is_date: Whether it is a date.
    """

    names: tuple[str, ...]
    indices: np.ndarray
    offsets: np.ndarray
    flags: np.ndarray
    is_date: np.ndarray

    @classmethod
    def fit(cls, graph: HostGraph, node_type: str) -> ValueColumns:
        """Choose every number and date, and the most frequent values of the other columns."""
        x, schema = graph.nodes[node_type], getattr(graph, "schema", None)
        counts = np.ravel((subsample_rows(x) != 0).sum(0))
        columns, start, entries = schema and schema.nodes[node_type].columns, 0, []
        for column in columns.encodings if columns else ():
            indices = np.arange(start, (start := start + column.num_features) - column.flagged)
            is_quantity, flag = (
                column.kind in ("number", "date"),
                start - 1 if column.flagged else -1,
            )
            max_count = None if column.kind == "vector" else _MAX_CATEGORIES
            entries += [
                (
                    -np.inf if is_quantity else -counts[i],
                    column.name,
                    i,
                    column.median,
                    flag,
                    column.kind == "date",
                )
                for i in indices[np.argsort(-counts[indices], stable=True)[:max_count]]
            ]
        entries = entries or [
            (-count, f"feature {i}", i, 0, -1, False) for i, count in enumerate(counts)
        ]
        fields = list(zip(*sorted(entries)[:_MAX_COLUMNS], strict=True))[1:] or [()] * 5
        return cls(fields[0], *map(np.array, fields[1:], (int, float, int, bool), strict=True))

    def apply(self, x: np.ndarray | sp.csr_array, times: np.ndarray, max_count: int) -> np.ndarray:
        """Decode rows of features. A date becomes its age at `times`, or NaN if it lies later."""
        indices, flags, is_date = (a[:max_count] for a in (self.indices, self.flags, self.is_date))
        x = x[:, np.r_[indices, flags]]
        values, is_empty = np.split(x.toarray() if sp.issparse(x) else x, 2, 1)  # type: ignore[union-attr]
        values = np.where((is_empty > 0) & (flags >= 0), np.nan, values + self.offsets[:max_count])
        ages = times[:, None] - values[:, is_date]
        values[:, is_date] = np.where(
            np.isfinite(ages), np.where(ages < 0, np.nan, ages), -values[:, is_date]
        )
        return values.astype(np.float32)


class Link(Record, eq=True):
    """The edges of one relation, as seen from one end.

    Attributes:
        relation: Its name.
        sides: 0 if the node is their sender, 1 if it is their receiver, or both.
        node_type: The node's type.
        neighbor_type: The type at the other end.
        is_key: Whether this is a foreign key of the node, so that there is one edge at most.
        has_times: Whether the edges have times.
        values: The columns of `Edges.values` that these edges have.
        signed_values: Those among them that have negative numbers.
    """

    relation: str
    sides: tuple[int, ...]
    node_type: str
    neighbor_type: str
    is_key: bool
    has_times: bool
    values: tuple[int, ...]
    signed_values: tuple[int, ...]

    def describe(self) -> str:
        """Name these edges for a report."""
        if self.node_type != self.neighbor_type:
            return self.neighbor_type
        direction = "" if self.sides[1:] else ("outgoing ", "incoming ")[self.sides[0]]
        return direction + (self.relation or "edges")


class KnownLabels(NamedTuple):
    """Labels as evidence: their nodes, when each became known, and a row of targets for each."""

    nodes: np.ndarray
    times: np.ndarray
    values: np.ndarray


class HistoryEncoder(Record):
    """Which aggregates describe a node, and how they are scaled.

    Attributes:
        node_type: Of the nodes to describe.
        links: The relations to follow.
        columns: The columns of each node type.
        time_scale: The typical age of a node's latest event, which is the unit of half-lives.
        is_label_unique: Whether no node has several labels, so that neighbors' labels are events.
        names: What each aggregate is about.
        quantiles: Of each aggregate in training, `[quantiles, aggregates]`.
    """

    node_type: str
    links: tuple[Link, ...]
    columns: dict[str, ValueColumns]
    time_scale: float = 1.0
    is_label_unique: bool = False
    names: tuple[str, ...] = ()
    quantiles: np.ndarray | None = None

    @classmethod
    def from_graph(cls, graph: HostGraph, node_type: str) -> HistoryEncoder:
        """Choose the relations and columns of a training graph."""
        columns = {name: ValueColumns.fit(graph, name) for name in graph.nodes}
        return cls(node_type, tuple(_list_links(graph)), columns)

    def fit_quantiles(self, names: list[str], x: np.ndarray) -> HistoryEncoder:
        """Measure the result of `History.compute_aggregates`."""
        x = np.sort(subsample_rows(x), 0)
        ranks = np.linspace(0, 1, _QUANTILE_COUNT)[:, None] * (np.sum(~np.isnan(x), 0) - 1)
        return self.replace(
            names=tuple(names), quantiles=np.take_along_axis(x, ranks.astype(int), 0)
        )

    def rank_aggregates(self, x: np.ndarray) -> np.ndarray:
        """Map aggregates to their ranks in training, from -0.5 to 0.5, and NaN to -1."""
        return map_rows(_compute_ranks, self.quantiles, x)


class History:
    """A graph's events and known labels, indexed to describe any node as of any time."""

    def __init__(
        self, encoder: HistoryEncoder, graph: HostGraph, labels: KnownLabels | None = None
    ) -> None:
        self.encoder, self.graph, self.labels = encoder, graph, labels
        node_times = getattr(graph, "node_times", None)
        self.node_times = np.full(graph.num_nodes, -np.inf) if node_times is None else node_times
        self._get_log = functools.cache(self._build_log)
        self._get_label_log = functools.cache(self._build_label_log)

    def measure_time_scale(self, nodes: np.ndarray, times: np.ndarray) -> float | None:
        """Return the median age of the latest event of `nodes`, or of the rows they refer to."""
        ages = [np.zeros(0)]
        for node_type, rows in [(self.encoder.node_type, nodes), *self.list_parents(nodes)]:
            links = [x for x in self._list_links(node_type) if x.has_times and not x.is_key]
            logs = [self._get_log(link)[0] for link in links]
            latest = [log.compute_ages(*log.find_ranges(rows, times), times)[:, 0] for log in logs]
            ages += [np.fmin.reduce(latest)] if latest else []
        known = np.concatenate([x[~np.isnan(x)] for x in ages])
        return float(np.median(known)) if len(known) else None

    def hide_later_nodes(self, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Replace events after their `times` by -1. One that is predicted at its own time stays."""
        has_keys = any(link.is_key for link in self.encoder.links)
        return np.where(has_keys & (self.node_times[nodes] > times), -1, nodes)

    def list_parents(self, nodes: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """Return the type and the row, or -1, that each foreign key of `nodes` refers to."""
        links = [link for link in self._list_links(self.encoder.node_type) if link.is_key]
        return [(link.neighbor_type, self._find_parents(link, nodes)) for link in links]

    def compute_aggregates(
        self, nodes: np.ndarray, times: np.ndarray, label_times: np.ndarray | None = None
    ) -> tuple[list[str], np.ndarray]:
        """Describe each node by the events before its time, and the labels up to `label_times`.

        Returns:
            The name of each column, and a row for each node, with NaN where nothing is known.
        """
        order, blocks, names = np.argsort(nodes, stable=True), [], []
        label_times = times if label_times is None else label_times
        for rows in np.array_split(order, len(order) // _CHUNK_ROWS + 1):
            query = _Query(nodes[rows], times[rows], label_times[rows])
            # The constant column gives a graph without any values something to fit.
            columns = [(["constant"], np.zeros((len(rows), 1))), *self._describe_subject(query)]
            names = [name for block_names, _ in columns for name in block_names]
            blocks.append(np.hstack([x for _, x in columns], dtype=np.float32))
        return names, np.concatenate(blocks)[np.argsort(order)]

    def _describe_subject(self, query: _Query) -> NamedColumns:
        node_type = self.encoder.node_type
        query = query._replace(nodes=self.hide_later_nodes(query.nodes, query.times))
        yield from self._describe_nodes(node_type, query, is_detailed=True)
        for link in self._list_links(node_type):
            if link.is_key:
                parents = self._select_existing(self._find_parents(link, query.nodes), query)
                for names, x in self._describe_nodes(link.neighbor_type, parents, is_detailed=True):
                    yield [f"{link.neighbor_type}: {name}" for name in names], x
            else:
                yield from self._describe_neighbors(link, query)

    def _describe_neighbors(self, link: Link, query: _Query) -> NamedColumns:
        """Average the descriptions of the latest neighbors, or of the rows that those refer to."""
        log, neighbors = self._get_log(link)
        starts, stops = log.find_ranges(query.nodes, query.times)
        indices = stops[:, None] - 1 - np.arange(_NEIGHBOR_COUNT)
        latest = np.append(neighbors[log.order], -1)[
            np.where(indices >= starts[:, None], indices, -1)
        ].ravel()
        repeated = _Query(latest, *(x.repeat(_NEIGHBOR_COUNT) for x in query[1:]))
        keys = [
            x
            for x in self._list_links(link.neighbor_type)
            if x.is_key and x.relation != link.relation
        ]
        targets = [(key.neighbor_type, self._find_parents(key, latest)) for key in keys]
        weights = np.exp2(-np.arange(_NEIGHBOR_COUNT, dtype="f") / 2 * link.has_times)[:, None]
        for node_type, nodes in targets or [(link.neighbor_type, latest)]:
            existing = self._select_existing(nodes, repeated)
            # Many rows have the same neighbor at the same time.
            distinct, inverse = np.unique(np.stack(existing, 1), axis=0, return_inverse=True)
            distinct_query = _Query(distinct[:, 0].astype(int), *distinct[:, 1:].T)
            for names, x in self._describe_nodes(node_type, distinct_query, is_detailed=False):
                x = np.where(distinct[:, :1] >= 0, x, np.nan)[inverse.reshape(-1, _NEIGHBOR_COUNT)]
                means = _divide(np.nansum(weights * x, 1), np.sum(weights * ~np.isnan(x), 1))
                path = link.describe() + f": {node_type}" * bool(keys)
                yield [f"{path}: {name}" for name in names], means

    def _describe_nodes(self, node_type: str, query: _Query, is_detailed: bool) -> NamedColumns:
        """Yield the columns, events and labels of some nodes. The node -1 has none."""
        max_count = _MAX_COLUMNS if is_detailed else _MAX_NEIGHBOR_COLUMNS
        names = list(self.encoder.columns[node_type].names[:max_count])
        yield names, self._decode_columns(node_type, query.nodes, query.times, max_count)
        links = [link for link in self._list_links(node_type) if not link.is_key]
        for link in links:
            value_names = _list_value_names(self.graph)
            names = [value_names[i] for i in (*link.values, *link.signed_values)]
            names += self.encoder.columns[link.neighbor_type].names[:_MAX_NEIGHBOR_COLUMNS]
            log, names = (
                self._get_log(link)[0],
                [f"{link.describe()}: {x}" for x in ("number", *names)],
            )
            yield from self._summarize_log(
                log, names, query, link.has_times, is_detailed, query.times
            )
        if self.labels is None:
            return
        labelled_type, stop_times = self.encoder.node_type, np.nextafter(query.label_times, np.inf)
        label_links: list[Link | None] = [x for x in links if x.neighbor_type == labelled_type]
        for link_or_own in (
            label_links if self.encoder.is_label_unique else [None] * (node_type == labelled_type)
        ):
            log = self._get_label_log(link_or_own)
            name = f"{link_or_own.describe()}: labels" if link_or_own else "earlier labels"
            yield from self._summarize_log(
                log,
                [name] * (1 + log.width),
                query,
                link_or_own is None or link_or_own.has_times,
                is_detailed,
                stop_times,
            )

    def _summarize_log(
        self,
        log: EventLog,
        names: list[str],
        query: _Query,
        has_times: bool,
        is_detailed: bool,
        stop_times: np.ndarray,
    ) -> NamedColumns:
        """Yield ages; counts and sums that decay in time; and means over the latest events."""
        templates = (_DECAYS if is_detailed else _NEIGHBOR_DECAYS) if has_times else _UNTIMED_DECAYS
        decays = [x._replace(time=x.time * self.encoder.time_scale) for x in templates]
        ranges = log.find_ranges(query.nodes, stop_times)
        if has_times:
            yield names[:1] * 2, log.compute_ages(*ranges, query.times)
        results = log.compute_sums(*ranges, query.times, decays)
        for decay, counts, sums, weights in zip(decays, *results, strict=True):
            if not decay.is_compressed:
                yield names, np.hstack([counts, sums])
            if decay.time == np.inf:
                yield names[1:], _divide(sums, weights)

    def _list_links(self, node_type: str) -> list[Link]:
        return [link for link in self.encoder.links if link.node_type == node_type]

    def _select_existing(self, nodes: np.ndarray, query: _Query) -> _Query:
        return query._replace(nodes=np.where(self.node_times[nodes] < query.times, nodes, -1))

    def _find_parents(self, link: Link, nodes: np.ndarray) -> np.ndarray:
        log, neighbors = self._get_log(link)
        starts, stops = log.find_ranges(nodes, np.full(len(nodes), np.inf))
        return np.append(neighbors[log.order], -1)[np.where(stops > starts, starts, -1)]

    def _decode_columns(
        self, node_type: str, nodes: np.ndarray, times: np.ndarray, max_count: int
    ) -> np.ndarray:
        columns, is_present = self.encoder.columns[node_type], nodes >= 0
        values = np.full((len(nodes), len(columns.names[:max_count])), np.nan, np.float32)
        if values.size:
            x = self.graph.nodes[node_type][nodes[is_present] - self.graph.rows[node_type].start]
            values[is_present] = columns.apply(x, times[is_present], max_count)
        return values

    def _list_edges(self, link: Link) -> tuple[np.ndarray, ...]:
        """Return the index, the node, the neighbor and the time of each edge of `link`."""
        edges = self.graph.edges
        indices = _select_relation(self.graph, link.relation)
        ends = edges.senders[indices], edges.receivers[indices]
        nodes, neighbors = (
            np.concatenate([ends[side ^ flip] for side in link.sides]) for flip in (0, 1)
        )
        indices = np.tile(indices, len(link.sides))
        return (
            indices,
            nodes,
            neighbors,
            np.full(len(nodes), np.nan) if edges.times is None else edges.times[indices],
        )

    def _build_log(self, link: Link) -> tuple[EventLog, np.ndarray]:
        indices, nodes, neighbors, times = self._list_edges(link)

        def get_values(rows: np.ndarray) -> np.ndarray:
            x = self._decode_columns(
                link.neighbor_type, neighbors[rows], times[rows], _MAX_NEIGHBOR_COLUMNS
            )
            if not link.values:
                return x
            values = np.asarray(self.graph.edges.values)[indices[rows]]
            is_negative = np.heaviside(-values[:, link.signed_values], 0)
            return np.hstack([values[:, link.values], is_negative, x])

        return EventLog(nodes, times, get_values), neighbors

    def _build_label_log(self, link: Link | None) -> EventLog:
        """Index the nodes' own labels, or their neighbors' as of when edge and label are known."""
        assert self.labels is not None
        nodes, times, values = self.labels
        if link is None:
            return EventLog(nodes, times, values.__getitem__)
        label_indices = np.full(self.graph.num_nodes, -1)
        label_indices[nodes] = np.arange(len(nodes))
        _, owners, neighbors, edge_times = self._list_edges(link)
        is_labelled = label_indices[neighbors] >= 0
        indices = label_indices[neighbors[is_labelled]]
        times = np.fmax(times[indices], np.nextafter(edge_times[is_labelled], np.inf))
        return EventLog(owners[is_labelled], times, lambda rows: values[indices[rows]])


class _Query(NamedTuple):
    nodes: np.ndarray
    times: np.ndarray
    label_times: np.ndarray


def _list_links(graph: HostGraph) -> Iterator[Link]:
    schema, edges = getattr(graph, "schema", None), graph.edges
    layouts = schema.nodes.items() if schema else ()
    keys = {name_key_relation(name, *key) for name, x in layouts for key in x.foreign_keys}
    relations = {name: _select_relation(graph, name) for name in graph.relations or [""]}
    names = sorted(relations, key=lambda name: -len(relations[name]))[:_MAX_RELATIONS]
    stops = [rows.stop for rows in graph.rows.values()]
    for name in (name for name in sorted(names) if len(relations[name])):
        indices = relations[name]
        types = [
            list(graph.nodes)[np.searchsorted(stops, x[indices[0]], "right")] for x in edges[:2]
        ]  # type: ignore[index]
        has_times = edges.times is not None and not np.isnan(edges.times[indices]).all()
        minima = np.zeros(0) if edges.values is None else np.fmin.reduce(edges.values[indices], 0)
        values, signed_values = (
            tuple(np.flatnonzero(x).tolist()) for x in (~np.isnan(minima), minima < 0)
        )
        is_symmetric = types[0] == types[1] and not graph.directed and name not in keys
        link = Link(
            name,
            (0, 1) if is_symmetric else (0,),
            types[0],
            types[1],
            name in keys,
            has_times,
            values,
            signed_values,
        )
        yield link
        if not is_symmetric:
            yield link.replace(sides=(1,), node_type=types[1], neighbor_type=types[0], is_key=False)


def _select_relation(graph: HostGraph, name: str) -> np.ndarray:
    if not graph.relations or not name:
        return np.arange(len(graph.edges.senders))
    index = graph.relations.index(name) if name in graph.relations else -1
    return np.flatnonzero(graph.edges.relations == index)


def _list_value_names(graph: HostGraph) -> list[str]:
    if schema := getattr(graph, "schema", None):
        return [column.name for column in schema.edge_values for _ in range(column.num_features)]
    return [
        f"value {i}"
        for i in range(0 if graph.edges.values is None else graph.edges.values.shape[1])
    ]


def _divide(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.divide(sums, weights, out=np.full_like(sums, np.nan), where=weights > 1e-20)


def _compute_ranks(
    quantiles: Float[Array, "quantiles width"], x: Float[Array, "rows width"]
) -> Array:
    # Means of equal values differ in their last bits, which must not separate them.
    x, quantiles = (jax.lax.reduce_precision(a, 8, 16) for a in (x, quantiles))
    ranks = jnp.mean(jnp.sign(x[:, None] - quantiles[None]), 1) / 2
    return jnp.where(jnp.isnan(ranks), -1, ranks)
