"""Edges as they were listed, and the rule that deduplicates them. Runs on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from jaxgcl.graph import validation
from jaxgcl.ops import spill

_BYTES_PER_EDGE, _SCAN_SIZE = 40, 2**20  # To deduplicate, and the edges in one pass.


class DeduplicatedEdges(NamedTuple):
    """A matrix `[sender, receiver]`, and how many listed edges did not become its entries."""

    adjacency: sp.csr_array
    self_loops: int = 0
    repeats: int = 0


class Edges(NamedTuple):
    """A list of edges with their attributes, repeats and self-loops included.

    Attributes:
        senders: The first node of each edge, numbered from 0.
        receivers: The second node.
        weights: A non-negative weight.
        features: A row of numbers.
        relations: The index of the edge's relation in `HostGraph.relations`.
        times: When the edge appeared, in any unit. NaN means that it has no time.
        ratings: The sender's opinion of the receiver, on any scale, or NaN.
        values: A row of numbers, or NaN, for a predictor. Encoders do not see them.
    """

    senders: np.ndarray
    receivers: np.ndarray
    weights: np.ndarray | None = None
    features: np.ndarray | None = None
    relations: np.ndarray | None = None
    times: np.ndarray | None = None
    ratings: np.ndarray | None = None
    values: np.ndarray | None = None

    def checked(self, num_nodes: int) -> Edges:
        """Return these edges as NumPy arrays of the right dtypes, or raise `ValueError`."""
        senders = validation.validate_indices("senders", self.senders, num_nodes)
        x = self.features
        if x is not None:
            x = x.toarray() if sp.issparse(x) else np.asarray(x)  # type: ignore[attr-defined]
            x = validation.validate_features(
                x[:, None] if x.ndim == 1 else x, len(senders), "edge_features"
            )
        edges = Edges(
            senders,
            validation.validate_indices("receivers", self.receivers, num_nodes),
            None if self.weights is None else validation.validate_weights(self.weights),
            x,
            *(None if part is None else np.asarray(part) for part in self[4:]),
        )
        for name, part in edges._asdict().items():
            is_matrix = name in ("features", "values")
            if part is not None and part.shape[: 1 if is_matrix else None] != senders.shape:
                raise ValueError(f"`{name}` has shape {part.shape}, but `senders` {senders.shape}.")
        return edges

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> Edges:
        """Return the edges that a mask, a slice or a list of indices selects."""
        return Edges(*(None if part is None else part[rows] for part in self))  # type: ignore[arg-type]

    def cleaned(self, num_nodes: int, directed: bool) -> DeduplicatedEdges:
        """Return the adjacency matrix, with the counts of dropped self-loops and merged repeats.

        Unweighted repeats of an edge collapse, and weighted ones add up per direction. An
        undirected edge takes the larger of its two directions. Self-loops are dropped, since
        propagation adds its own. Many edges are processed for one range of senders at a time.
        """
        part_count = spill.count_parts(_BYTES_PER_EDGE * len(self.senders))
        if part_count == 1:
            matrix, *counts = self._deduplicate_range(0, num_nodes, num_nodes)
            matrix = matrix if directed else matrix.maximum(matrix.T)
            validation.check_limit("edges", matrix.nnz, validation.MAX_ENTRIES)
            matrix.data = matrix.data.astype(np.float32, copy=False)
            return DeduplicatedEdges(matrix, *counts)
        step = len(self.senders) // (1000 * part_count) + 1
        endpoints = np.concatenate([x[::step] for x in self[: 2 - directed]])  # type: ignore[index]
        bounds = [
            0,
            *np.quantile(endpoints, np.arange(1, part_count) / part_count).astype(int).tolist(),
            num_nodes,
        ]

        def deduplicate_part(i: int) -> tuple[np.ndarray, ...]:
            m, *counts = self._deduplicate_range(bounds[i], bounds[i + 1], num_nodes)
            if not directed:
                reverse = self._replace(senders=self.receivers, receivers=self.senders)
                m = m.maximum(reverse._deduplicate_range(bounds[i], bounds[i + 1], num_nodes)[0])
            entries = m.data.astype(np.float32, copy=False), m.indices.astype(np.int32, copy=False)
            return *entries, np.diff(m.indptr).astype(np.int32), np.array(counts)

        *entries, degrees, part_counts = spill.concatenate_on_disk(deduplicate_part, part_count)
        validation.check_limit("edges", len(entries[0]), validation.MAX_ENTRIES)
        pointers = np.cumulative_sum(degrees, dtype=np.int32, include_initial=True)
        matrix = sp.csr_array((*entries, pointers), (num_nodes,) * 2)
        return DeduplicatedEdges(matrix, *part_counts.reshape(-1, 2).sum(0).tolist())

    def _deduplicate_range(self, start: int, stop: int, num_nodes: int) -> DeduplicatedEdges:
        """Deduplicate the edges that leave a range of nodes, each in its listed direction."""
        selected, loop_count = [], 0
        for first in range(0, max(len(self.senders), 1), _SCAN_SIZE):
            chunk = Edges(*self[:3]).take(slice(first, first + _SCAN_SIZE))
            is_selected = (chunk.senders >= start) & (chunk.senders < stop)
            is_loop = is_selected & (chunk.senders == chunk.receivers)
            selected.append(
                chunk if (is_selected := is_selected ^ is_loop).all() else chunk.take(is_selected)
            )
            loop_count += int(np.count_nonzero(is_loop))
        senders, receivers = (np.concatenate([chunk[i] for chunk in selected]) for i in range(2))
        senders -= start
        shape = stop - start, num_nodes
        if self.weights is None:
            del selected
            matrix = _build_pattern(senders, receivers, shape)
        else:
            weights = np.concatenate([chunk.weights for chunk in selected])
            del selected
            matrix = sp.csr_array((weights, (senders, receivers)), shape)
        repeats = len(senders) - matrix.nnz
        matrix.eliminate_zeros()
        return DeduplicatedEdges(matrix, loop_count, repeats)

    def features_between(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """Return each pair's features: the mean of its listings, else of its reverse's, else 0."""
        assert self.features is not None

        pairs, group = np.unique(_encode_pairs(self.senders, self.receivers), return_inverse=True)
        fractions, indices = 1 / np.bincount(group)[group], np.arange(len(group))
        means = (
            sp.csr_array((fractions, (group, indices)), (len(pairs), len(group))) @ self.features
        )
        result = np.zeros((len(senders), self.features.shape[1]), np.float32)
        for keys in (_encode_pairs(receivers, senders), _encode_pairs(senders, receivers)):
            positions = np.searchsorted(pairs, keys)
            is_found = np.append(pairs, -1)[positions] == keys
            result[is_found] = means[positions[is_found]]
        return result


def _encode_pairs(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    keys = np.left_shift(rows, 32, dtype=np.int64)
    return np.bitwise_or(keys, columns, out=keys)


def _build_pattern(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    """Return the boolean matrix with these entries. One sort is faster than SciPy's scatter."""
    keys = _encode_pairs(rows, columns)
    keys.sort()
    if not (is_new := keys[1:] != keys[:-1]).all():
        keys = keys[np.r_[True, is_new]]
    pointers = np.searchsorted(keys, np.arange(shape[0] + 1) << 32).astype(np.int32)
    matrix = sp.csr_array((np.ones(len(keys), bool), keys.astype(np.int32), pointers), shape)
    matrix.has_canonical_format = True
    return matrix
