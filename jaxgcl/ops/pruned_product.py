"""The product of two sparse matrices, pruned to the largest entries of each row."""

import itertools

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array

from jaxgcl import devices
from jaxgcl.devices import jit_full_precision
from jaxgcl.ops.padding import pad_rows, round_up_size
from jaxgcl.ops.sparse_matmul import SparseMatrix
from jaxgcl.ops.threads import map_in_threads
from jaxgcl.ops.top_k import select_top_k

_CHUNK_PRODUCTS = 2**22  # The multiplications of one call to SciPy.
_TILE_ENTRIES, _MAX_TILE_ROWS = 2**26, 1024  # Of one dense tile on an accelerator.
_TOLERANCE = 1e-5  # Relative. Entries that differ only by the order of summation are tied.


def multiply_pruned(
    left: sp.csr_array, right: sp.csr_array, k: int, excluded: sp.csr_array | None = None
) -> sp.csr_array:
    """Compute `prune_rows(left @ right, k)` without ever holding the whole product.

    The factors are not negative. The entries of `excluded`, which has the product's shape, are
    removed before pruning. SciPy skips the zeros of both factors. `Tuning.use_dense_filter` selects
    dense tiles on the device, and is off since they have not run on an accelerator.
    """
    shape = left.shape[0], right.shape[1]
    if not (left.nnz and right.nnz):
        return sp.csr_array(shape, dtype=np.float32)
    excluded = sp.csr_array(shape, dtype=np.float32) if excluded is None else excluded
    kernel = _multiply_tiles if devices.tuning().use_dense_filter else _multiply_rows
    return kernel(left, right, k, excluded)


def prune_rows(matrix: sp.csr_array, k: int) -> sp.csr_array:
    """Keep the positive entries that exceed their row's entry of rank `k + 1`.

    Entries that tie at that rank are all removed, so the result does not depend on the order of
    the columns.
    """
    data, pointers = matrix.data, matrix.indptr
    lengths, thresholds = np.diff(pointers), np.zeros(matrix.shape[0], np.float32)
    long_rows = np.flatnonzero(lengths > k)
    spans = zip(pointers[long_rows].tolist(), pointers[long_rows + 1].tolist(), strict=True)
    thresholds[long_rows] = [np.partition(data[a:b], -k - 1)[-k - 1] for a, b in spans]
    kept = np.flatnonzero(data > np.repeat(thresholds.clip(0) * (1 + _TOLERANCE), lengths))
    new_pointers = np.searchsorted(kept, pointers).astype(pointers.dtype)
    return sp.csr_array((data[kept], matrix.indices[kept], new_pointers), matrix.shape)


def _multiply_rows(
    left: sp.csr_array, right: sp.csr_array, k: int, excluded: sp.csr_array
) -> sp.csr_array:
    if excluded.nnz:  # Appending -inf times the identity removes them in the same pass.
        penalties = sp.csr_array(excluded, dtype=np.float32, copy=True)
        penalties.data[:] = -np.inf
        left = sp.hstack([left, penalties], "csr")
        right = sp.vstack([right, sp.eye_array(right.shape[1], dtype="f", format="csr")], "csr")
    costs = np.cumulative_sum(np.diff(right.indptr)[left.indices], include_initial=True)
    starts = np.unique(costs[left.indptr[:-1]] // _CHUNK_PRODUCTS, return_index=True)[1]
    chunks = itertools.starmap(slice, itertools.pairwise([*starts, left.shape[0]]))
    return sp.vstack(map_in_threads(lambda rows: prune_rows(left[rows] @ right, k), chunks), "csr")


def _multiply_tiles(
    left: sp.csr_array, right: sp.csr_array, k: int, excluded: sp.csr_array
) -> sp.csr_array:
    tile_rows = int(np.clip(_TILE_ENTRIES // max(right.shape), 1, _MAX_TILE_ROWS))
    starts, transposed = range(0, left.shape[0], tile_rows), SparseMatrix.from_scipy(right.T)
    width, multiply_tile = (
        min(k + 1, right.shape[1]),
        jit_full_precision(_prune_tile, ("k", "size")),
    )
    bounds = [*starts, left.shape[0]]
    capacity = round_up_size(max(np.diff(x.indptr[bounds]).max() for x in (left, excluded)), bits=0)

    def list_entries(matrix: sp.csr_array, start: int) -> tuple[np.ndarray, ...]:
        tile = matrix[start : start + tile_rows].tocoo()
        indices = (pad_rows(x, capacity, tile_rows, np.int32) for x in tile.coords)
        return *indices, pad_rows(tile.data, capacity, 0, np.float32)

    tiles = [
        multiply_tile(
            list_entries(left, i), transposed, list_entries(excluded, i), width, tile_rows
        )
        for i in starts
    ]
    values, columns = (np.concatenate(x)[: left.shape[0]] for x in zip(*tiles, strict=True))
    is_kept = values > (values[:, k:] if width > k else 0) * np.float32(1 + _TOLERANCE)
    pointers = np.cumulative_sum(is_kept.sum(1), dtype=np.int32, include_initial=True)
    return sp.csr_array((values[is_kept], columns[is_kept], pointers), excluded.shape)


def _prune_tile(
    left: tuple[Array, ...],
    transposed: SparseMatrix,
    excluded: tuple[Array, ...],
    k: int,
    size: int,
) -> tuple[Array, Array]:
    """Select the top `k` of `size` rows. `left` and `excluded` are (rows, columns, values)."""
    x = jnp.zeros((transposed.shape[1], size), jnp.float32)
    product = (transposed @ x.at[left[1], left[0]].add(left[2], mode="drop")).T
    return select_top_k(product.at[excluded[:2]].set(0, mode="drop"), k)
