"""What a node's label can be predicted from: its embedding, its columns and its neighbours."""

import copy
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import scipy.sparse as sp
lazy from sklearn.preprocessing import normalize

from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.graph.propagation import propagate_host_rows
from jaxgcl.ops.chunking import ColumnChunks
from jaxgcl.preprocess import Features, PlainEdges
from jaxgcl.preprocess.pca import fit_pca
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.serialization.records import Record
from jaxgcl.tasks.prediction.history import History, HistoryEncoder

BASELINES = ("features", "two hops", "both")
LABELLED = ("neighbours' labels", "embedding with neighbours' labels")
TREES, EDGE_VALUES = "trees", "edge values"
WITHOUT_EMBEDDING = (*BASELINES, "features, curved", LABELLED[0], EDGE_VALUES)
_LEADING = 16  # Components of each kind that the trees see.


class FeatureExtractor(Record):
    """What is fitted, without labels, before the base models' inputs can be computed.

    Attributes:
        features: Gives the nodes' own leading components.
        edge_scaler: The unit of the weights.
        columns: The feature columns that the trees see as they are.
        mean: The mean unit-length embedding.
        directions: The leading directions around it.
        blocks: The embedding's named ranges of columns.
        histories: For each labelled node type, how edge values and related rows are aggregated.
    """

    features: Features
    edge_scaler: PlainEdges
    columns: np.ndarray
    mean: np.ndarray
    directions: np.ndarray
    blocks: dict[str, tuple[int, int]]
    histories: tuple[HistoryEncoder, ...] = ()

    @classmethod
    def fit(
        cls, graph: HostGraph, embeddings: np.ndarray, blocks: Mapping[str, slice], rows: np.ndarray
    ) -> FeatureExtractor:
        """Measure the training graph, whose labelled nodes are `rows`."""
        x = subsample_rows(graph.host_features())
        density = np.ravel((x != 0).mean(0))
        # Quantities are non-zero in most rows, and words and categories in few.
        columns = np.argsort(-density, stable=True)[: np.clip(np.sum(density > 0.6), 0, 256) + 32]
        width = embeddings.shape[1]
        ranges = {name: block.indices(width)[:2] for name, block in blocks.items()}
        ranges = {name: (a, b) for name, (a, b) in ranges.items() if 0 < b - a < width}
        features = Features.fit(graph, "robust", 256)
        return cls(
            features,
            PlainEdges.fit(graph),
            np.sort(columns),
            *_fit_directions(embeddings),
            ranges,
            tuple(_fit_histories(graph, rows)),
        )


class PredictorFeatures:
    """The inputs of a predictor's base models, for any rows of one graph."""

    def __init__(
        self, extractor: FeatureExtractor, graph: HostGraph, embeddings: np.ndarray
    ) -> None:
        self.extractor = extractor
        self.embeddings = embeddings
        self.histories = [History(encoder, graph) for encoder in extractor.histories]
        self.raw = graph.host_features()
        self.components = extractor.features.apply(graph)
        self.adjacency = extractor.edge_scaler.apply(graph)
        degrees, listed = self.adjacency.sum(1), graph.cleaned.adjacency
        self.inverse_degrees = 1 / np.where(degrees > 0, degrees, 1)
        self.two_hops = propagate_host_rows(self.adjacency, self.components, 2)
        x = np.hstack([self.components[:, :_LEADING], np.c_[degrees, np.log1p(degrees)]], dtype="f")
        average = functools.partial(propagate_host_rows, self.adjacency, hops=1, mean=True)
        means = average(x)[:]
        one_hop = means[:, :-2]
        log_degrees = np.log1p(np.c_[listed.sum(0), listed.sum(1), means[:, -2:]])
        two_hops = average(means)[:][:, : min(one_hop.shape[1], 8)]
        self.neighborhoods = ColumnChunks([one_hop, two_hops, log_degrees])

    def with_embeddings(self, embeddings: np.ndarray) -> PredictorFeatures:
        """Return these inputs with other embeddings of the same graph."""
        features, (mean, directions) = copy.copy(self), _fit_directions(embeddings)
        features.extractor = self.extractor.replace(mean=mean, directions=directions)
        features.embeddings = embeddings
        return features

    def iterate_inputs(
        self, rows: np.ndarray, labels: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, float]]:
        """Yield each base model's name, its input for some rows, and the gamma of its kernel.

        `labels` is `compute_label_features` for those rows.
        """
        z, components = self.embeddings[rows], normalize(self.components[rows])
        centered, hops = self.center_embeddings(rows), normalize(self.two_hops[rows])
        yield "embedding", normalize(z), 0
        yield "embedding, curved", centered, 2
        for name, (start, stop) in self.extractor.blocks.items():
            yield f"{name} block", normalize(z[:, start:stop]), 0
        yield from zip(
            BASELINES, (components, hops, np.hstack([components, hops])), (0, 0, 0), strict=True
        )
        yield "features, curved", components, 1
        yield from zip(
            LABELLED,
            (labels, normalize(np.hstack([centered, 0.7 * labels]))),
            (0, 1.5),
            strict=True,
        )
        raw = self.raw[rows][:, self.extractor.columns]
        parts = (
            raw.toarray() if sp.issparse(raw) else raw,
            self.components[rows, :_LEADING],
            self.neighborhoods[rows],
            *(ranks := [_rank_aggregates(history, rows) for history in self.histories]),
        )
        if ranks:
            yield EDGE_VALUES, np.hstack([np.where(x > -1, x, 0) for x in ranks]), 0
        yield TREES, np.hstack([*parts, centered @ self.extractor.directions], dtype=np.float32), 0

    def center_embeddings(self, rows: np.ndarray) -> np.ndarray:
        """Return the embeddings' directions from their mean."""
        return normalize(normalize(self.embeddings[rows]) - self.extractor.mean)

    def propagate_labels(
        self, labeled_rows: np.ndarray, y: np.ndarray
    ) -> tuple[sp.csr_array, sp.csr_array]:
        """Return the known labels beside a column that counts them, and the neighbours' sums."""
        entries = sp.hstack([sp.coo_array(y), np.ones((len(labeled_rows), 1))], dtype=np.float32)
        labels = sp.csr_array(
            (entries.data, (labeled_rows[entries.row].astype(np.int32), entries.col)),
            (len(self.inverse_degrees), entries.shape[1]),
        )
        return labels, self.adjacency @ labels

    def compute_label_features(
        self, rows: np.ndarray, propagated: tuple[sp.csr_array, sp.csr_array], prior: np.ndarray
    ) -> np.ndarray:
        """Return how the labels one and two hops from some rows differ from `prior`.

        A node's own label, which a walk of two hops can return to, is left out.
        """
        labels, neighbor_sums = propagated
        a = self.adjacency[rows]
        weighted = sp.csr_array(
            (a.data * self.inverse_degrees[a.indices], a.indices, a.indptr), a.shape
        )
        returns = weighted.multiply(a).sum(1)[:, None]
        sums = (
            neighbor_sums[rows].toarray(),
            (weighted @ neighbor_sums).toarray() - returns * labels[rows].toarray(),
        )
        pairs = zip(sums, (1, 0.5), strict=True)  # Few labels count for less.
        means = [
            (x[:, :-1] - x[:, -1:] * prior) / (x[:, -1:] + pseudocount) for x, pseudocount in pairs
        ]
        return np.hstack(means, dtype=np.float32)


def _fit_directions(embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean unit-length embedding, and the leading directions around it."""
    z = normalize(subsample_rows(embeddings))
    basis = fit_pca(z[:: len(z) // 2000 + 1] - z.mean(0), _LEADING)
    return z.mean(0), normalize(basis.directions, axis=0)


def _fit_histories(graph: HostGraph, rows: np.ndarray) -> Iterator[HistoryEncoder]:
    schema = getattr(graph, "schema", None)
    if graph.edges.values is None and not (schema and schema.has_foreign_keys):
        return
    for node_type, span in graph.rows.items():
        if len(nodes := subsample_rows(rows[(rows >= span.start) & (rows < span.stop)])):
            history = History(HistoryEncoder.from_graph(graph, node_type), graph)
            yield history.encoder.fit_quantiles(
                *history.compute_aggregates(nodes, np.full(len(nodes), np.inf))
            )


def _rank_aggregates(history: History, rows: np.ndarray) -> np.ndarray:
    """Aggregate all edges of `rows`. A node of another type than the history's has none."""
    span = history.graph.rows[history.encoder.node_type]
    nodes = np.where((rows >= span.start) & (rows < span.stop), rows, -1)
    return history.encoder.rank_aggregates(
        history.compute_aggregates(nodes, np.full(len(rows), np.inf))[1]
    )
