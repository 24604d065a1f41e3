"""A graph's linked pairs, each with one weight, rating and span of time. Runs on the host."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from jaxgcl.graph.edges import Edges
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.ops import chunking

# On a scale without negative ratings, as fractions of the highest: 2.5 and 3 of 5 stars.
_NEUTRAL_FRACTION, _LIKE_FRACTION = 0.5, 0.6


class RatingScale(NamedTuple):
    """A rating counts by its excess over `neutral`, and is a like if it exceeds `like`."""

    neutral: float
    like: float
    highest: float

    @classmethod
    def fit(cls, ratings: np.ndarray | None) -> RatingScale | None:
        """Infer the scale, which is centered on 0 if a rating is negative."""
        if ratings is None or not len(ratings := ratings[np.isfinite(ratings)]):
            return None
        highest = float(ratings.max()) if ratings.max() > 0 else 1.0
        if ratings.min() < 0:
            return cls(0.0, 0.0, highest)
        return cls(_NEUTRAL_FRACTION * highest, _LIKE_FRACTION * highest, highest)


class PairTable(NamedTuple):
    """The pairs of nodes that some edge joins, whatever its weight or rating.

    Attributes:
        pairs: Each pair once, the lower row first.
        weights: The larger of the two directions' weights, scaled by the rating. A pair with the
            weight 0 is known, but is no positive feedback.
        times: Of the first and the last edge. An edge without a time has -inf.
        ratings: The latest one, of two directions the lower, or NaN.
    """

    pairs: np.ndarray
    weights: np.ndarray
    times: np.ndarray | None = None
    ratings: np.ndarray | None = None

    @classmethod
    def from_graph(cls, graph: HostGraph, scale: RatingScale | None) -> PairTable:
        """List the pairs of `graph`, in ascending order. Without `scale`, ratings are ignored."""
        edges = graph.edges if scale else graph.edges._replace(ratings=None)
        weighted = cls(*_list_upper_entries(graph.cleaned.adjacency, graph.directed))
        has_zero_weight = edges.weights is not None and not edges.weights.all()
        if edges.times is None and edges.ratings is None and not has_zero_weight:
            return weighted
        edges = edges.take(edges.senders != edges.receivers)
        keys, groups = np.unique(encode_pairs(edges.senders, edges.receivers), return_inverse=True)
        weights, times, ratings = np.zeros(len(keys), np.float32), None, None
        weights[np.searchsorted(keys, encode_pairs(*weighted.pairs.T))] = weighted.weights
        edge_times = _to_float_times(edges)
        if edges.times is not None:
            times = _compute_spans(groups, len(keys), edge_times, edge_times)
        if scale and edges.ratings is not None:
            rated = np.flatnonzero(np.isfinite(edges.ratings))
            rated = rated[np.argsort(edge_times[rated], stable=True)[::-1]]
            directed_groups = 2 * groups[rated] + (edges.senders < edges.receivers)[rated]
            latest = rated[np.unique(directed_groups, return_index=True)[1]]
            ratings = np.full(len(keys), np.nan)
            np.fmin.at(ratings, groups[latest], edges.ratings[latest])
            factors = (ratings - scale.neutral) / (scale.highest - scale.neutral)
            weights *= np.nan_to_num(factors, nan=1).clip(0, 1)
        return cls(decode_pairs(keys), weights, times, ratings)

    def take(self, rows: np.ndarray) -> PairTable:
        """Return the pairs that a mask or an array of indices selects."""
        return PairTable(*(None if x is None else x[rows] for x in self))  # type: ignore[arg-type]

    def merge(self, added: PairTable) -> PairTable:
        """Add pairs. A known one takes the larger weight, unless a rating decides its weight.

        An added rating replaces a known one. An added pair without a time counts as the newest.
        """
        count = len(self.pairs)
        keys = encode_pairs(*np.concatenate([self.pairs, added.pairs]).T)
        keys, groups = np.unique(keys, return_inverse=True)
        known, new = groups[:count], groups[count:]
        weights, times, ratings = np.zeros(len(keys), np.float32), None, None
        np.maximum.at(weights, groups, np.r_[self.weights, added.weights])
        if self.ratings is not None:
            ratings = np.full(len(keys), np.nan)
            for rows, table in ((known, self), (new, added)):
                if table.ratings is not None:
                    is_rated = ~np.isnan(table.ratings)
                    ratings[rows[is_rated]] = table.ratings[is_rated]
                    weights[rows[is_rated]] = table.weights[is_rated]
        if self.times is not None:
            newest = np.full((len(new), 2), np.nextafter(self.times.max(), np.inf))
            spans = np.r_[self.times, newest if added.times is None else added.times]
            times = _compute_spans(groups, len(keys), *spans.T)
        return PairTable(decode_pairs(keys), weights, times, ratings)

    def find_likes(self, scale: RatingScale | None) -> np.ndarray:
        """Mark the pairs that count as hits: with a weight, and with a high rating or none."""
        if scale is None or self.ratings is None:
            return self.weights > 0
        return (self.weights > 0) & ~(self.ratings <= scale.like)

    def orient(self, sources: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs with a source first, and a mask of those that link one to a target."""
        pairs = np.where(sources[self.pairs[:, :1]], self.pairs, self.pairs[:, ::-1])
        return pairs, sources[pairs[:, 0]] & targets[pairs[:, 1]]


def to_symmetric_matrix(
    pairs: np.ndarray, node_count: int, weights: np.ndarray | None = None
) -> sp.csr_array:
    """Return the matrix that holds each pair's weight, by default 1, in both directions."""
    return Edges(pairs[:, 0], pairs[:, 1], weights).cleaned(node_count, False).adjacency


def encode_pairs(i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Return one integer for each unordered pair of rows."""
    return np.minimum(i, j).astype(np.int64) << 32 | np.maximum(i, j)


def decode_pairs(keys: np.ndarray) -> np.ndarray:
    """Undo `encode_pairs`, with the lower row first."""
    return np.stack(np.divmod(keys, 2**32), 1).astype(np.int32)


def _to_float_times(edges: Edges) -> np.ndarray:
    if edges.times is None:
        return np.zeros(len(edges.senders))
    return np.where(edges.times != edges.times, -np.inf, edges.times.astype(float))


def _compute_spans(
    groups: np.ndarray, group_count: int, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    first, last = np.full(group_count, np.inf), np.full(group_count, -np.inf)
    np.minimum.at(first, groups, starts)
    np.maximum.at(last, groups, ends)
    return np.stack([first, last], 1)


def _list_upper_entries(adjacency: sp.csr_array, directed: bool) -> tuple[np.ndarray, np.ndarray]:
    def list_entries(rows: sp.csr_array, first: int) -> tuple[np.ndarray, np.ndarray]:
        m = sp.triu(rows, first, "csr").tocoo()
        return np.stack([m.row + first, m.col], 1, dtype=np.int32).ravel(), m.data.astype("f")

    pairs, weights = chunking.map_entry_chunks(
        list_entries, adjacency.maximum(adjacency.T) if directed else adjacency
    )
    return pairs.reshape(-1, 2), weights
