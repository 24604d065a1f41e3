"""The graph that a method with a vector for each node stores. Runs on the host."""

import functools
import re
from typing import Any

import numpy as np
import scipy.sparse as sp
from jax.tree_util import Partial
from jaxtyping import Array
from numpy.typing import ArrayLike
lazy import pandas as pd
lazy from sklearn.tree import DecisionTreeClassifier

from jaxgcl.graph.edges import Edges
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.ops import chunking
from jaxgcl.ops.chunking import HostMatrix
from jaxgcl.ops.linalg import l2_normalize, scale_columns
from jaxgcl.ops.sparse_matmul import Features
from jaxgcl.preprocess.pairs import PairTable, RatingScale, to_symmetric_matrix
from jaxgcl.preprocess.pca import Basis, fit_pca, project_rows
from jaxgcl.preprocess.scaling import (
    Scaler,
    Scaling,
    center_sparse_rows,
    choose_storage_format,
    scale_features,
    subsample_rows,
)
from jaxgcl.serialization.records import Record

_NODE_FIELDS = "node_types", "sources", "targets", "features"


class FeatureEncoder(Record, static=()):
    """Turns one node type's features into components, in which rare columns have more weight."""

    scaler: Scaler
    idf: np.ndarray
    basis: Basis

    @classmethod
    def fit(cls, x: HostMatrix, scaling: Scaling, components: int) -> FeatureEncoder:
        """Measure a matrix."""
        x = choose_storage_format(subsample_rows(x))
        counts = np.asarray((x != 0).sum(0)).ravel()
        scaler = Scaler.fit(x, scaling)
        idf = np.float32(0.3 + np.log((1 + x.shape[0]) / (1 + counts)))
        basis = fit_pca(
            center_sparse_rows(scaler, x), components, Partial(_weight_features, scaler, idf)
        )
        return cls(scaler, idf, basis)  # type: ignore[arg-type]

    def apply(self, x: HostMatrix) -> np.ndarray:
        """Return centered rows whose mean squared length, on the training graph, is 1."""
        x = center_sparse_rows(self.scaler, choose_storage_format(x))
        z = project_rows(self.basis, x, Partial(_weight_features, self.scaler, self.idf))
        return z / z.shape[1] ** 0.5


def _weight_features(scaler: Scaler, idf: Array, x: Features) -> Features:
    return l2_normalize(scale_columns(scale_features(scaler, x), idf), 1)


class InteractionGraph(Record, static=("type_names", "ids")):
    """The nodes by id, with their links and features. New nodes are appended.

    Attributes:
        type_names: The node types. A graph without types has one, "".
        node_types: Each node's type, as an index in `type_names`.
        ids: Each node's id. In a graph without ids, its row within its type.
        sources: True for the nodes that get recommendations.
        targets: True for the nodes that are recommended.
        pairs: As in `PairTable`, like `weights`, `times` and `ratings`.
        median_weight: The median positive weight in the training graph.
        features: Each node's components. Each type has columns of its own.
        encoders: What gives the components, for each type that has features.
        rating_levels: The fields of the training graph's `RatingScale`, if it had ratings.
    """

    type_names: tuple[str, ...]
    node_types: np.ndarray
    ids: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    pairs: np.ndarray
    weights: np.ndarray
    median_weight: float
    features: np.ndarray
    encoders: dict[str, FeatureEncoder]
    times: np.ndarray | None = None
    ratings: np.ndarray | None = None
    rating_levels: tuple[float, ...] = ()

    @classmethod
    def fit(
        cls,
        graph: HostGraph,
        scaling: Scaling,
        components: int | None,
        source: str | None = None,
        target: str | None = None,
    ) -> InteractionGraph:
        """Record a graph. With no `components`, its features are left out."""
        featured = {name: x for name, x in graph.nodes.items() if components and min(x.shape)}
        type_width = max((components or 0) // max(len(featured), 1), 1)
        encoders = {
            name: FeatureEncoder.fit(x, scaling, type_width) for name, x in featured.items()
        }
        type_names = tuple(graph.nodes)
        scale = RatingScale.fit(graph.edges.ratings)
        table = PairTable.from_graph(graph, scale)
        sample = table.weights[:: len(table.weights) // 2**22 + 1]
        sample = sample[sample > 0]
        return cls(
            type_names,
            *_identify_nodes(graph, type_names),
            *get_source_target_masks(graph, source, target),
            median_weight=float(np.median(sample)) if len(sample) else 1.0,
            features=_encode_features(graph, encoders),
            encoders=encoders,
            rating_levels=tuple(scale or ()),
            **table._asdict(),
        )

    @property
    def table(self) -> PairTable:
        """The known pairs with their attributes."""
        return PairTable(self.pairs, self.weights, self.times, self.ratings)

    @property
    def rating_scale(self) -> RatingScale | None:
        """How ratings are interpreted, if there are any."""
        return RatingScale(*self.rating_levels) if self.rating_levels else None

    @property
    def is_unipartite(self) -> bool:
        """Whether the sources are also the targets."""
        return bool((self.sources & self.targets).any())

    @functools.cached_property
    def known(self) -> sp.csr_array:
        """The symmetric matrix that marks every known pair, whatever its weight."""
        return to_symmetric_matrix(self.pairs, len(self.ids))

    def with_pairs(self, table: PairTable) -> InteractionGraph:
        """Return these nodes with other pairs."""
        return self.replace(**table._asdict())

    def adjacency(self) -> sp.csr_array:
        """Return the symmetric matrix of positive weights."""
        return to_symmetric_matrix(self.pairs, len(self.ids), self.weights)

    def compress_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return `log₂(1 + weight / median)`, since weights can have long tails."""
        median = np.float64(self.median_weight)
        return chunking.map_row_chunks(lambda x: np.log2(1 + x / median).astype("f"), weights)

    def take(self, rows: np.ndarray) -> InteractionGraph:
        """Return some nodes in a new order, with the pairs among them."""
        new_indices = np.full(len(self.ids), -1, np.int32)
        new_indices[rows] = np.arange(len(rows))
        pairs = chunking.map_row_chunks(
            lambda selection: np.sort(new_indices[selection], 1), self.pairs
        )
        table = self.table._replace(pairs=pairs)
        if len(rows) < len(new_indices):
            table = table.take(pairs[:, 0] >= 0)
        nodes = {
            name: chunking.map_row_chunks(getattr(self, name).__getitem__, rows)
            for name in _NODE_FIELDS
        }
        return self.replace(ids=self.ids[rows], **table._asdict(), **nodes)

    def find_rows(self, node_type: int, ids: ArrayLike) -> np.ndarray:
        """Return the rows of one type's ids, compared as text, with -1 for an unknown one."""
        index, rows = self._id_indices[node_type]
        return rows[index.get_indexer(_to_text(ids))]

    def get_role_type(self, role: str) -> int:
        """Return the type of the sources, or of the targets."""
        return int(self.node_types[self._get_role_mask(role).argmax()])

    def get_role_rows(self, ids: ArrayLike, role: str) -> np.ndarray:
        """Find sources, or targets, by id. An unknown one is refused."""
        node_type, ids = self.get_role_type(role), to_id_array(ids)
        rows = self.find_rows(node_type, ids)
        if len(unknown := ids[(rows < 0) | ~self._get_role_mask(role)[rows]]):
            new_nodes = f", nor {len(unknown) - 1:,} more of those given" * (len(unknown) > 1)
            raise ValueError(
                f"There is no {self.type_names[node_type] or role} {unknown[0]!r}{new_nodes}."
            )
        return rows

    def as_graph(self) -> tuple[HostGraph, np.ndarray]:
        """Return the nodes and edges as a graph without features, and its nodes' rows here."""
        rows = np.argsort(self.node_types, stable=True)
        senders, receivers = chunking.map_row_chunks(
            np.argsort(rows).astype(np.int32).take, self.pairs
        ).T
        counts = dict(zip(self.type_names, np.bincount(self.node_types), strict=True))
        edges = Edges(senders, receivers, self.weights)
        return HostGraph.of(edges, counts, ids=self.ids[rows]), rows

    def merge_graph(self, graph: HostGraph) -> tuple[InteractionGraph, np.ndarray]:
        """Add a graph's new nodes and edges. Returns the result, and the graph's rows in it.

        A known node keeps its features, and a known pair follows `PairTable.merge`. An edge with
        neither weight nor rating has the median weight.
        """
        if unknown := [name for name in graph.nodes if name not in self.type_names]:
            raise ValueError(
                f"The graph has nodes of type {unknown[0]!r}, but the model was fitted on the "
                f"types {list(self.type_names)}. The type '' is that of a graph without types."
            )
        node_types, ids = _identify_nodes(graph, self.type_names)
        type_rows = (
            self.find_rows(self.type_names.index(name), ids[selection])
            for name, selection in graph.rows.items()
        )
        rows = np.concatenate(list(type_rows))
        new = rows < 0
        rows[new] = len(self.ids) + np.arange(new.sum())
        added = PairTable.from_graph(graph, self.rating_scale)
        if graph.edges.weights is None:
            is_unrated = True if added.ratings is None else np.isnan(added.ratings)
            added = added._replace(weights=np.where(is_unrated, self.median_weight, added.weights))
        merged = self.with_pairs(self.table.merge(added._replace(pairs=rows[added.pairs])))
        if not new.any():
            return merged, rows
        sources, targets = (
            np.isin(node_types, self.node_types[x]) for x in (self.sources, self.targets)
        )
        if (self.sources != self.targets).any() and (sources & targets).any():  # No types tell.
            sends = np.isin(np.arange(len(rows)), graph.edges.senders)
            sources, targets = sources & sends, targets & ~sends
        ids = ids if ids.dtype == self.ids.dtype else ids.astype(object)
        new_nodes = {"node_types": node_types, "ids": ids, "sources": sources, "targets": targets}
        new_nodes["features"] = _encode_features(graph, self.encoders)
        nodes = {
            name: np.concatenate([getattr(self, name), x[new]]) for name, x in new_nodes.items()
        }
        return merged.replace(**nodes), rows

    @functools.cached_property
    def _id_indices(self) -> list[tuple[pd.Index, np.ndarray]]:
        """For each type, an index of its ids, and their rows followed by -1."""
        rows = [np.flatnonzero(self.node_types == index) for index in range(len(self.type_names))]
        return [(pd.Index(_to_text(self.ids[x]), dtype=object), np.append(x, -1)) for x in rows]

    def _get_role_mask(self, role: str) -> np.ndarray:
        return {"source": self.sources, "target": self.targets}[role]

    def __str__(self) -> str:
        source, target = (
            f"{self._get_role_mask(role).sum():,} {role}s" + f" of type {name!r}" * bool(name)
            for role in ("source", "target")
            for name in [self.type_names[self.get_role_type(role)]]
        )
        return f"{target} to {source}, from {len(self.pairs):,} edges"


def to_id_array(ids: Any) -> np.ndarray:
    """Return one id, or several, as an array of plain Python values."""
    values = [ids] if np.isscalar(ids) else list(ids)
    return np.array([x.item() if isinstance(x, np.generic) else x for x in values], object)


def get_source_target_masks(
    graph: HostGraph, source: str | None = None, target: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the nodes that get recommendations, and the nodes that are recommended.

    With types, they are the ends of the first edge that fits `source` and `target`. Without, all
    nodes are both; but a table whose two columns share no id has users on the left, as long as
    some id on the right is repeated.
    """
    senders, receivers = graph.edges[:2]
    type_names = list(graph.nodes)
    for role, name in (("source", source), ("target", target)):
        if name is not None and name not in type_names:
            stored = (
                f"The types are {', '.join(type_names)}." if any(type_names) else "It has no types."
            )
            raise ValueError(f"`{role}` is {name!r}, which is no node type of the graph. {stored}")
    if len(type_names) == 1:
        sends, receives, all_nodes = np.zeros((3, graph.num_nodes), bool)
        sends[senders] = receives[receivers] = all_nodes[:] = True
        is_bipartite = graph.ids is not None and not (sends & receives).any()
        repeats = receives.sum() < len(receivers)
        if not (is_bipartite and repeats and not any(type_names)):
            return all_nodes, all_nodes
        is_source = _classify_sources(graph, sends, receives)
        return is_source, ~is_source
    node_types = _identify_nodes(graph, tuple(type_names))[0]
    left, right = (
        node_types == type_names.index(name) if name is not None else node_types >= 0
        for name in (source, target)
    )
    for first, second in ((senders, receivers), (receivers, senders)):
        if (is_match := left[first] & right[second]).any():
            return node_types == node_types[first[is_match.argmax()]], node_types == node_types[
                second[is_match.argmax()]
            ]
    raise ValueError(f"No edge joins {source or 'any type'} to {target or 'any type'}.")


def _classify_sources(graph: HostGraph, sends: np.ndarray, receives: np.ndarray) -> np.ndarray:
    """Mark the senders, and the nodes without edges that resemble them.

    The evidence is one feature that separates senders from receivers, or else the text before the
    first digit of the ids. Without either, a node without edges is a target.
    """
    is_source, unlinked = sends.copy(), np.flatnonzero(~(sends | receives))
    if not len(unlinked):
        return is_source
    samples = [subsample_rows(np.flatnonzero(mask)) for mask in (sends, receives)]
    if (x := graph.nodes[""]).shape[1]:
        if sp.issparse(x):  # scikit-learn's trees need 32-bit indices.
            x = sp.csr_array(x)
            x = sp.csr_array((x.data, *sp.safely_cast_index_arrays(x, np.int32)), x.shape)
        linked = np.concatenate(samples)
        stump = DecisionTreeClassifier(max_depth=1, random_state=0).fit(x[linked], sends[linked])
        if stump.score(x[linked], sends[linked]) == 1:
            is_source[unlinked] = stump.predict(x[unlinked])
            return is_source
    source_prefixes, target_prefixes, prefixes = (
        [re.sub(r"(?s)\d.*", "", str(name)) for name in np.asarray(graph.ids)[rows]]
        for rows in (*samples, unlinked)
    )
    if set(source_prefixes).isdisjoint(target_prefixes):
        is_source[unlinked] = np.isin(prefixes, source_prefixes)
    return is_source


def _identify_nodes(graph: HostGraph, type_names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    counts = [x.shape[0] for x in graph.nodes.values()]
    node_types = np.repeat([type_names.index(name) for name in graph.nodes], counts).astype(
        np.int32
    )
    return node_types, np.concatenate(
        list(map(np.arange, counts))
    ) if graph.ids is None else graph.ids


def _encode_features(graph: HostGraph, encoders: dict[str, FeatureEncoder]) -> np.ndarray:
    def encode_chunk(nodes: np.ndarray) -> np.ndarray:
        parts = [np.zeros((len(nodes), 0), np.float32)]
        for name, encoder in encoders.items():
            parts.append(np.zeros((len(nodes), len(encoder.basis.offset)), np.float32))
            if selection := graph.rows.get(name):
                inside = (nodes >= selection.start) & (nodes < selection.stop)
                if min((x := graph.nodes[name][nodes[inside] - selection.start]).shape):
                    parts[-1][inside] = encoder.apply(x)
        return np.concatenate(parts, 1)

    return chunking.map_row_chunks(encode_chunk, np.arange(graph.num_nodes))


def _to_text(ids: Any) -> np.ndarray:
    return np.array([str(name) for name in ids], object)
