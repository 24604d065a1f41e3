"""Sparse scores from a source's history, by propagation over pruned similarity graphs."""

import functools
from collections.abc import Callable, Collection

import numpy as np
import scipy.sparse as sp

from jaxgcl.evaluate.link_metrics import build_baselines
from jaxgcl.ops.pruned_product import multiply_pruned, prune_rows
from jaxgcl.preprocess.interaction_graph import InteractionGraph

_NEIGHBOR_COUNT, _CLOSE_COUNT = 100, 50  # Similar nodes of one node, and the closest of those.
_SIGNAL_SIZE = 100  # The targets that one signal scores for one source.
_MIN_PATH_BUDGET, _PATHS_PER_EDGE = 10**8, 150  # Paths of two edges that a similarity may sum.
_SHORT_HALF_LIFE, _LONG_HALF_LIFE = 3, 15  # In edges of the same source.
_SEQUENCE_WINDOW = 10
_TREND_HALF_LIFE = 0.05  # As a fraction of all edges.

type Factors = tuple[sp.csr_array, sp.csr_array]


class GraphFilter:
    """Computes signals: sparse matrices `[source, target]` with entries in (0, 1].

    A signal is a product of two sparse matrices without the known pairs. It keeps each source's
    largest entries, which `_normalize_signal` scales. The similarities of a target are computed
    when a source first needs them.
    """

    def __init__(self, graph: InteractionGraph) -> None:
        self.graph = graph
        self.adjacency = graph.adjacency()
        self.adjacency.data = graph.compress_weights(self.adjacency.data)
        self._links = _scale(self.adjacency, graph.sources, graph.targets)
        self._has_similarities = np.zeros(len(graph.ids), bool)
        self._similar = self._close = sp.csr_array(self._links.shape, dtype=np.float32)

    def list_signals(self) -> list[str]:
        """List the signals for which the graph has evidence, without those of the baselines."""
        names = ["similar targets", "close targets", "second hop"]
        names += ["similar sources", "close sources"]
        if self.graph.is_unipartite or self.adjacency.nnz > 2 * self._links.nnz:
            names.append("common neighbors")
        if self.graph.times is not None:
            names += ["latest targets", "recent targets", "recent sources", "sequence"]
        return names + ["dislikes"] * bool(self._dislikes.nnz)

    def compute_signals(
        self, sources: np.ndarray, names: Collection[str]
    ) -> dict[str, sp.csr_array]:
        """Return the signals `names`, each with a row for each of `sources`."""
        history, known = self._links[sources], self.graph.known[sources]
        identity = _mark_columns(sources, history.shape[1])

        @functools.cache
        def find_similar_sources() -> sp.csr_array:
            return self._source_similarity.find_neighbors(history, identity)

        def propagate(rows: sp.csr_array, is_close: bool) -> Factors:
            self._add_similarities(rows.indices)
            return rows, self._close if is_close else self._similar

        def factorize_second_hop() -> Factors:
            first_hop = multiply_pruned(*propagate(history, True), _CLOSE_COUNT)
            return propagate(first_hop, True)

        def factorize_recent_sources() -> Factors:
            recent = self._decay_history(sources, _LONG_HALF_LIFE)
            neighbors = self._source_similarity.find_neighbors(recent, identity)
            return neighbors.power(2), self._source_links

        def factorize_baseline(name: str) -> Factors:
            scorer = build_baselines(self.adjacency, self.graph.is_unipartite)[name]
            return sp.csr_array(scorer.left(sources)), _scale(scorer.right.T, 1, self.graph.targets)

        factorizations: dict[str, Callable[[], Factors]] = {
            "similar targets": lambda: propagate(history, False),
            "close targets": lambda: propagate(history, True),
            "second hop": factorize_second_hop,
            "similar sources": lambda: (find_similar_sources(), self._source_links),
            "close sources": lambda: (
                prune_rows(find_similar_sources(), _CLOSE_COUNT).power(3),
                self._source_links,
            ),
            "common neighbors": lambda: (self.adjacency[sources], self._neighbor_links),
            "latest targets": lambda: propagate(
                self._decay_history(sources, _SHORT_HALF_LIFE), False
            ),
            "recent targets": lambda: propagate(
                self._decay_history(sources, _LONG_HALF_LIFE), False
            ),
            "recent sources": factorize_recent_sources,
            "sequence": lambda: (self._decay_history(sources, _SHORT_HALF_LIFE), self._sequence),
            "dislikes": lambda: propagate(self._dislikes[sources], False),
        }
        signals = {}
        for name in names:
            factors = factorizations.get(name, functools.partial(factorize_baseline, name))()
            signal = multiply_pruned(*factors, _SIGNAL_SIZE, known + identity)
            signals[name] = _normalize_signal(signal)
        return signals

    @functools.cached_property
    def biases(self) -> dict[str, np.ndarray]:
        """The terms of a score that depend on the target alone."""
        degrees = np.diff(self.adjacency.indptr)
        biases = {"popularity": np.log1p(degrees), "novelty": degrees == 0}
        if self.graph.times is not None:
            is_positive = self.graph.weights > 0
            times = self.graph.times[is_positive, 1]
            ages = 1 - np.searchsorted(np.sort(times), times, "right") / len(times)
            weights = np.repeat(0.5 ** (ages / _TREND_HALF_LIFE), 2)
            counts = np.bincount(self.graph.pairs[is_positive].ravel(), weights, len(degrees))
            biases["trend"] = np.log1p(counts)
        return {name: x.astype(np.float32) for name, x in biases.items()}

    def _add_similarities(self, targets: np.ndarray) -> None:
        is_missing = (np.bincount(targets, minlength=len(self.graph.ids)) > 0) & (
            ~self._has_similarities
        )
        if not is_missing.any():
            return
        rows = _scale(self._reverse_links, is_missing)
        similar = self._target_similarity.find_neighbors(rows, _to_diagonal(is_missing))
        close = prune_rows(similar, _CLOSE_COUNT).power(3)
        self._similar += _scale(similar, _invert(similar.sum(1)) ** 0.5)
        self._close += _scale(close, _invert(close.sum(1)) ** 0.75)
        self._has_similarities |= is_missing

    def _decay_history(self, sources: np.ndarray, half_life: float) -> sp.csr_array:
        history = self._timeline[sources]
        history.data = np.float32(0.5) ** ((history.data - 1) / np.float32(half_life))
        return history * self._links[sources]

    @functools.cached_property
    def _reverse_links(self) -> sp.csr_array:
        return sp.csr_array(self._links.T)

    @functools.cached_property
    def _target_similarity(self) -> _CosineSimilarity:
        return _CosineSimilarity(self._links)

    @functools.cached_property
    def _source_similarity(self) -> _CosineSimilarity:
        return _CosineSimilarity(self._reverse_links)

    @functools.cached_property
    def _source_links(self) -> sp.csr_array:
        degrees = self._links.sum(1), self._links.sum(0)
        return _scale(
            _sample_long_rows(self._links),
            _invert(degrees[0]) ** 0.25,
            _invert(degrees[1]) ** 0.2,
        )

    @functools.cached_property
    def _neighbor_links(self) -> sp.csr_array:
        weights = 1 / np.log(2 + np.diff(self.adjacency.indptr))
        return _scale(_sample_long_rows(self.adjacency), weights, self.graph.targets)

    @functools.cached_property
    def _dislikes(self) -> sp.csr_array:
        """How far each rating is below the neutral one."""
        graph, scale = self.graph, self.graph.rating_scale
        if scale is None or graph.ratings is None:
            return sp.csr_array(self._links.shape, dtype=np.float32)
        is_low = graph.ratings < scale.neutral
        return self._to_link_matrix(is_low, scale.neutral - graph.ratings[is_low])

    @functools.cached_property
    def _timeline(self) -> sp.csr_array:
        """For each link, 1 plus the number of its source's links that are newer."""
        assert self.graph.times is not None
        is_positive = self.graph.weights > 0
        ranks = np.unique(-self.graph.times[is_positive, 1], return_inverse=True)[1]
        timeline = self._to_link_matrix(is_positive, ranks + 1)
        rows = timeline.tocoo().row
        keys = rows.astype(np.int64) << 32 | timeline.data
        ages = np.searchsorted(np.sort(keys), keys) - timeline.indptr[rows]
        return sp.csr_array(
            (1 + ages.astype("f"), timeline.indices, timeline.indptr), timeline.shape
        )

    @functools.cached_property
    def _sequence(self) -> sp.csr_array:
        """The similarity of targets by how closely they follow each other in sources' histories."""
        entries = self._timeline.tocoo()
        order = np.lexsort(
            (np.random.default_rng(0).random(entries.nnz), entries.data, entries.row)
        )
        rows, columns = entries.row[order], entries.col[order]
        counts = sp.csr_array(entries.shape, dtype=np.float32)
        for gap in range(1, _SEQUENCE_WINDOW + 1):
            starts = np.flatnonzero(rows[gap:] == rows[:-gap])
            weights = np.full(len(starts), gap**-0.5, np.float32)
            counts += sp.csr_array(
                (weights, (columns[starts], columns[starts + gap])), counts.shape
            )
        counts += counts.T
        scale = _invert(counts.sum(1))
        return prune_rows(_scale(counts, scale**0.5, scale**0.25), _NEIGHBOR_COUNT)

    def _to_link_matrix(self, is_selected: np.ndarray, values: np.ndarray) -> sp.csr_array:
        """Put the `values` of some of the graph's pairs in a matrix `[source, target]`."""
        pairs = self.graph.pairs[is_selected]
        rows, columns = np.r_[pairs, pairs[:, ::-1]].T
        is_link = self.graph.sources[rows] & self.graph.targets[columns]
        values = np.tile(values.astype(np.float32 if values.dtype.kind == "f" else int), 2)
        return sp.csr_array((values[is_link], (rows[is_link], columns[is_link])), self._links.shape)


class _CosineSimilarity:
    """The cosine between the columns of a matrix, in which a row counts by `degree^-½`."""

    def __init__(self, matrix: sp.csr_array) -> None:
        self._weights = _invert(matrix.sum(1)) ** 0.5
        inverse_norms = _invert(self._weights @ matrix.power(2)) ** 0.5
        self._right = _scale(_sample_long_rows(matrix), self._weights, inverse_norms)

    def find_neighbors(self, columns: sp.csr_array, excluded: sp.csr_array) -> sp.csr_array:
        """Return the nearest columns to each of `columns`, which are given as rows."""
        left = _scale(columns, _invert(columns.power(2) @ self._weights) ** 0.5)
        return multiply_pruned(left, self._right, _NEIGHBOR_COUNT, excluded)


def _normalize_signal(matrix: sp.csr_array) -> sp.csr_array:
    """Replace each entry by the root of its ratio to the row's maximum, less a floor.

    With the floor, a full row falls to about 0 at its last entry, and has no step there.
    """
    matrix.sort_indices()
    lengths = np.diff(matrix.indptr)
    starts, lengths = matrix.indptr[:-1][lengths > 0], lengths[lengths > 0]
    roots = np.sqrt(matrix.data / np.repeat(np.maximum.reduceat(matrix.data, starts), lengths))
    floors = np.minimum.reduceat(roots, starts) * lengths.astype("f") / (_SIGNAL_SIZE + 1)
    matrix.data = roots - np.repeat(floors, lengths)
    return matrix


def _sample_long_rows(matrix: sp.csr_array) -> sp.csr_array:
    """Thin out the longest rows, so that paths through the rows are linear in the entries."""
    lengths = np.diff(matrix.indptr).astype(float)
    budget, max_length = max(_MIN_PATH_BUDGET, _PATHS_PER_EDGE * matrix.nnz), lengths.max()
    if lengths @ lengths <= budget:
        return matrix
    while lengths @ np.minimum(lengths, max_length) > budget:
        max_length *= 0.9
    draws = np.random.default_rng(0).random(matrix.nnz, np.float32)
    sample = matrix.copy()
    sample.data *= draws * np.repeat(lengths, np.diff(matrix.indptr)) < max_length
    sample.eliminate_zeros()
    return sample


def _scale(
    matrix: sp.sparray, row_factors: np.ndarray | float, column_factors: np.ndarray | None = None
) -> sp.csr_array:
    """Multiply each row, and each column, by its factor, and drop the entries that become 0."""
    result = sp.csr_array(matrix, dtype=np.float32, copy=True)
    row_factors = np.broadcast_to(np.float32(row_factors), result.shape[:1])
    result.data *= np.repeat(row_factors, np.diff(result.indptr))
    if column_factors is not None:
        result.data *= column_factors.astype(np.float32)[result.indices]
    result.eliminate_zeros()
    return result


def _invert(x: np.ndarray) -> np.ndarray:
    return np.divide(1, x, out=np.zeros(x.shape, np.float32), where=x > 1e-30)


def _to_diagonal(mask: np.ndarray) -> sp.csr_array:
    return _scale(sp.eye_array(len(mask)), mask)


def _mark_columns(columns: np.ndarray, column_count: int) -> sp.csr_array:
    return sp.eye_array(column_count, dtype="f", format="csr")[columns]
