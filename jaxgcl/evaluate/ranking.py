"""Scores of pairs, and each node's best candidates, in chunks of bounded size."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxgcl.devices import jit_full_precision, tuning
from jaxgcl.ops.chunking import HostMatrix
from jaxgcl.ops.padding import pad_rows
from jaxgcl.ops.threads import map_in_threads
from jaxgcl.ops.top_k import MAX_GROUP_SIZE, select_top_k

_CHUNK_ENTRIES = 2**23  # Of the sparse rows of pairs that are scored at once.
_BLOCK_ROWS = 2**13  # The sources of one call of `residual`.
_MIN_CAPACITY = 2**14  # Of a tile's sparse offsets.
_CACHED_ENTRIES = 2**16  # Of gathered rows, which stay in the cache until they are multiplied.


class Ranking(NamedTuple):
    """Each source's best targets, best first. Where they run out, -1 with the score -inf."""

    targets: np.ndarray
    scores: np.ndarray


class PairScorer(NamedTuple):
    """Scores a pair (i, j) by `left(i) · right[j] + bias[j] + residual(i)[j]`.

    Attributes:
        left: Returns a row for each of some sources.
        right: A row for each node. The two factors are both dense or both sparse.
        bias: A number for each node. It needs dense factors.
        residual: Returns a sparse matrix with a row for each of some sources.
    """

    left: Callable[[np.ndarray], HostMatrix]
    right: HostMatrix
    bias: np.ndarray | None = None
    residual: Callable[[np.ndarray], sp.csr_array] | None = None

    @classmethod
    def from_embeddings(cls, embeddings: ArrayLike) -> PairScorer:
        """Score by the inner product of two rows."""
        z = np.asarray(embeddings, np.float32)
        return cls(z.__getitem__, z)

    def score_pairs(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Score pairs of rows."""
        scores = np.zeros(len(sources), np.float32)
        is_dense = not sp.issparse(self.right)
        size = max(
            (_CACHED_ENTRIES if is_dense else _CHUNK_ENTRIES) // max(self.right.shape[1], 1), 16
        )
        for chunk in _split_range(len(sources), size):
            u, v = self.left(sources[chunk]), self.right[targets[chunk]]
            scores[chunk] = np.einsum("ij,ij->i", u, v) if is_dense else (u * v).sum(1)
        if self.bias is not None:
            scores += self.bias[targets]
        if self.residual:
            rows, indices = np.unique(sources, return_inverse=True)
            for block in _split_range(len(rows), _BLOCK_ROWS):
                is_inside = indices // _BLOCK_ROWS == block.start // _BLOCK_ROWS
                residual = self.residual(rows[block])
                scores[is_inside] += residual[indices[is_inside] - block.start, targets[is_inside]]
        return scores

    def rank_targets(
        self, sources: np.ndarray, targets: np.ndarray, excluded: sp.csr_array, k: int
    ) -> Ranking:
        """Rank the rows `targets` for each of the rows `sources`, and keep at most k.

        A source's own row, and its entries in `excluded`, are left out. Ties are broken by a hash
        of the pair, so no target wins them for every source.
        """
        shape = len(sources), min(k, len(targets))
        result = Ranking(np.empty(shape, int), np.empty(shape, np.float32))
        for block in _split_range(len(sources), _BLOCK_ROWS):
            rows = sources[block]
            offsets = (
                excluded[rows] + sp.eye_array(excluded.shape[1], dtype="f", format="csr")[rows]
            )
            offsets = sp.csr_array(
                (np.full(offsets.nnz, -np.inf, "f"), offsets.indices, offsets.indptr), offsets.shape
            )
            offsets = offsets + self.residual(rows) if self.residual else offsets
            result.targets[block], result.scores[block] = self._rank_block(
                rows, targets, offsets, k
            )
        return result

    def _rank_block(
        self, sources: np.ndarray, targets: np.ndarray, offsets: sp.csr_array, k: int
    ) -> Ranking:
        # Tiles of at most 8 MB stay in a CPU's cache, and are allocated without page faults.
        chunk_count = -(-len(targets) // (16 * tuning().tile))
        size = -(-len(targets) // (chunk_count * MAX_GROUP_SIZE)) * MAX_GROUP_SIZE
        best = Ranking(np.empty((len(sources), 0), int), np.empty((len(sources), 0), np.float32))
        for chunk in _split_range(len(targets), size):
            ranking = self._rank_chunk(sources, targets[chunk], offsets[:, targets[chunk]], size, k)
            merged = _sort_ranking(sources, *map(np.hstack, zip(best, ranking, strict=True)))
            best = Ranking(*(x[:, :k] for x in merged))
        return best

    def _rank_chunk(
        self,
        sources: np.ndarray,
        targets: np.ndarray,
        offsets: sp.csr_array,
        column_count: int,
        k: int,
    ) -> Ranking:
        """Select the top k, in no order. `offsets[source, target]` is added to each score."""
        right, tile_rows = self.right[targets], tuning().tile // 8
        k = min(k, len(targets))
        padded_targets = jax.device_put(pad_rows(targets, column_count, 0, np.int32))
        if is_sparse := sp.issparse(right):
            right = sp.csr_array(right.T, dtype=np.float32)
        else:  # The bias is one more factor, which saves a pass over the scores.
            bias = np.zeros(len(targets)) if self.bias is None else self.bias[targets]
            right = pad_rows(np.c_[right, bias], column_count, 0, np.float32)
            right[len(targets) :, -1] = -np.inf
            right = jax.device_put(right.T.copy())
        rank_tile = jit_full_precision(_rank_tile, ("k",))

        def select_tile(indices: np.ndarray, thresholds: np.ndarray | None) -> list[np.ndarray]:
            entries = offsets[indices].tocoo()
            padded = np.resize(indices, tile_rows)
            left: Any = self.left(sources[padded])
            if is_sparse:  # SciPy's product skips the zeros of both factors.
                padding = (0, 0), (0, column_count - len(targets))
                left = np.pad((left @ right).toarray(), padding, constant_values=-np.inf)
            else:
                left = np.pad(left, ((0, 0), (0, 1)), constant_values=1)
            # Few sizes, so that few programs compile.
            capacity = max(4 ** ((entries.nnz.bit_length() + 1) // 2), _MIN_CAPACITY)
            flat_indices = entries.row * column_count + entries.col
            top = rank_tile(
                left.astype(np.float32, copy=False),
                None if is_sparse else right,
                pad_rows(flat_indices, capacity, tile_rows * column_count, np.int32),
                pad_rows(entries.data, capacity, 0, np.float32),
                padded_targets,
                None if thresholds is None else (sources[padded].astype("i"), thresholds[padded]),
                min(k + 1, column_count),
            )
            return [np.asarray(x)[: len(indices)] for x in top]

        def select_rows(indices: np.ndarray, thresholds: np.ndarray | None) -> list[np.ndarray]:
            first, *others = (indices[tile] for tile in _split_range(len(indices), tile_rows))
            tiles = [select_tile(first, thresholds)]  # It compiles before the threads start.
            tiles += map_in_threads(lambda tile: select_tile(tile, thresholds), others)
            return list(map(np.concatenate, zip(*tiles, strict=True)))

        scores, selected = select_rows(np.arange(len(sources)), None)
        thresholds = scores[:, k - 1].copy()
        tied = np.flatnonzero(
            (scores[:, k:] == thresholds[:, None]).any(1) & (thresholds > -np.inf)
        )
        if len(tied):
            scores[tied], selected[tied] = select_rows(tied, thresholds)
        best = np.where(scores > -np.inf, targets.take(selected, mode="clip"), -1)
        return Ranking(best[:, :k], scores[:, :k])


def _rank_tile(
    left: Array,
    right: Array | None,
    indices: Array,
    offsets: Array,
    targets: Array,
    ties: tuple[Array, Array] | None,
    k: int,
) -> tuple[Array, Array]:
    """Select the top k of `left @ right`, or of `left`, plus `offsets` at the flat `indices`.

    `ties` holds each row's source, and the score among whose targets the hash decides.
    """
    scores = left if right is None else left @ right
    scores = scores.ravel().at[indices].add(offsets, mode="drop").reshape(scores.shape)
    if ties is None:
        return select_top_k(scores, k)
    sources, thresholds = (x[:, None] for x in ties)
    priorities = jnp.sign(scores - thresholds) + _hash_pairs(sources, targets[None]) / 2
    selected = select_top_k(priorities, k)[1]
    return jnp.take_along_axis(scores, selected, 1), selected


def _sort_ranking(sources: np.ndarray, targets: np.ndarray, scores: np.ndarray) -> Ranking:
    order = np.lexsort((-_hash_pairs(sources[:, None], targets), -scores))
    return Ranking(np.take_along_axis(targets, order, 1), np.take_along_axis(scores, order, 1))


def _hash_pairs(sources: Any, targets: Any) -> Any:
    """Map pairs of rows, in NumPy or in JAX, to pseudorandom numbers in [0, 1)."""
    x = sources.astype(np.uint32) * np.uint32(0x9E3779B1) + targets.astype(np.uint32)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ x >> 16) * np.uint32(multiplier)
    return (x >> 10).astype(np.float32) / 2**22


def _split_range(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))
