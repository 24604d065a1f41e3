"""The driver for arrays of any size, which streams chunks of them through jitted functions.

An array on the device is a single chunk. One on the host, which may be a mapped file, crosses to
the device a chunk at a time, and so does its result on the way back.
"""

import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, PyTree

from jaxgcl import devices
from jaxgcl.ops import spill
from jaxgcl.ops.padding import count_padded_rows, pad_rows
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix
from jaxgcl.ops.threads import map_in_threads
from jaxgcl.serialization.atomic_write import write_files

_CHUNK_ROWS = 8192
_MIN_CHUNK_COLUMNS, _MAX_CHUNK_COLUMNS = 16, 64  # The minimum fills one cache line.
_DEVICE_MEMORY_DIVISOR = 16  # A program holds several arrays of the size of its largest input.
_log = logging.getLogger(__name__)

type HostMatrix = np.ndarray | sp.csr_array
type Rows = Features | HostMatrix | ColumnChunks


@dataclasses.dataclass(frozen=True)
class ColumnChunks:
    """A matrix on the host, stored as narrow ones side by side. A slice of its rows is an array."""

    chunks: list[np.ndarray]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.chunks[0]), sum(chunk.shape[1] for chunk in self.chunks)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.hstack([chunk[rows] for chunk in self.chunks])


def is_device_sized(byte_count: int) -> bool:
    """Return whether arrays of `byte_count` bytes go to the device whole."""
    if jax.local_devices()[0].platform == "cpu":
        return not spill.is_large(byte_count)
    return byte_count <= spill.get_device_memory() // _DEVICE_MEMORY_DIVISOR


def upload_rows(x: HostMatrix, row_count: int | None = None) -> Any:
    """Pad `x` to `row_count` rows, by default its size bucket, and put it on the device."""
    row_count = row_count or count_padded_rows(x.shape[0])
    if isinstance(x, np.ndarray):
        return jax.device_put(x if len(x) == row_count else pad_rows(x, row_count))
    return SparseMatrix.from_scipy(x, row_count)


def map_rows(function: Callable[..., Array], constants: PyTree, *arrays: Rows) -> Any:
    """Compute the row-wise `function(constants, *arrays)`, jitted and in full precision.

    If `arrays` are on the host, so is the result. `function` must not be a new closure on each
    call, or it is compiled each time.
    """
    compiled = devices.jit_full_precision(function)
    is_on_device = [isinstance(x, jax.Array | SparseMatrix) for x in arrays]
    if all(is_on_device) or devices.is_traced((constants, arrays)):
        return compiled(constants, *arrays)
    constants = jax.device_put(constants)
    chunk_size = min(count_padded_rows(arrays[0].shape[0]), _CHUNK_ROWS)

    def compute_chunk(*chunks: HostMatrix) -> np.ndarray:
        result = compiled(constants, *(upload_rows(chunk, chunk_size) for chunk in chunks))
        return np.array(jax.device_get(result)[: chunks[0].shape[0]])

    pairs = zip(arrays, is_on_device, strict=True)
    return map_row_chunks(compute_chunk, *(jax.device_get(x) if on else x for x, on in pairs))


def map_row_chunks(function: Callable[..., np.ndarray], *arrays: Any) -> np.ndarray:
    """Apply a row-wise function of host arrays on all cores. A large result is spilled."""
    row_count = arrays[0].shape[0]

    def compute_chunk(start: int) -> np.ndarray:
        return np.asarray(function(*(x[start : start + _CHUNK_ROWS] for x in arrays)))

    first = compute_chunk(0)
    if row_count <= _CHUNK_ROWS:
        return first
    starts = range(0, row_count, _CHUNK_ROWS)
    shape = (row_count, *first.shape[1:])
    row_bytes = first.nbytes // _CHUNK_ROWS
    if not spill.is_large(row_count * row_bytes):
        result = np.empty(shape, first.dtype)
        result[:_CHUNK_ROWS] = first
        map_in_threads(
            lambda i: np.copyto(result[i : i + _CHUNK_ROWS], compute_chunk(i)), starts[1:]
        )
        return result

    def write_chunk(start: int) -> None:
        content = np.ascontiguousarray(compute_chunk(start))
        with lock:
            file.seek((start - local_starts[0]) * row_bytes)
            file.write(content.data)

    lock = threading.Lock()
    local_starts = [start for start in starts if spill.get_context().is_local(start, row_count)]
    with spill.open_local_file() as file:
        map_in_threads(write_chunk, local_starts)
        return spill.map_local_files(file, first.dtype).reshape(shape)


def map_entry_chunks(
    function: Callable[[sp.csr_array, int], Sequence[np.ndarray]], matrix: sp.csr_array
) -> Sequence[np.ndarray]:
    """Concatenate the vectors that `function` returns for each range of rows and its start."""
    if (part_count := spill.count_parts(16 * matrix.nnz)) == 1:
        return function(matrix, 0)
    splits = np.searchsorted(matrix.indptr, np.arange(1, part_count) * matrix.nnz // part_count)
    bounds = [0, *splits.tolist(), matrix.shape[0]]
    return spill.concatenate_on_disk(
        lambda i: function(matrix[bounds[i] : bounds[i + 1]], bounds[i]), part_count
    )


def map_column_chunks(
    function: Callable[[Array], Array], x: Rows, compute_key: Callable[[np.ndarray], str] | None
) -> ColumnChunks:
    """Apply a column-wise function to a matrix on the host, a few columns at a time.

    Args:
        function: Maps a chunk on the device to one of the same width.
        x: An array, or `ColumnChunks`.
        compute_key: Returns a name for a chunk that changes whenever its result would. In a
            scratch directory, a result that is stored under that name is not computed again.
            None keeps the results in memory, for those with few rows.
    """
    context = spill.get_context()
    row_count, width = x.shape
    size = spill.get_spill_threshold() // (4 * row_count) // _MIN_CHUNK_COLUMNS * _MIN_CHUNK_COLUMNS
    size = int(np.clip(size, _MIN_CHUNK_COLUMNS, _MAX_CHUNK_COLUMNS))
    if not isinstance(x, ColumnChunks):
        x = ColumnChunks(np.split(np.asarray(x), range(size, width, size), 1))

    def compute_chunk(chunk: np.ndarray) -> np.ndarray:
        return jax.device_get(function(jax.device_put(np.ascontiguousarray(chunk))))

    is_large = compute_key is not None and spill.is_large(4 * row_count * width)
    if not (compute_key and is_large and context.directory):
        spill_result = functools.partial(spill.spill_to_disk, always=is_large)
        return ColumnChunks([spill_result(compute_chunk(chunk)) for chunk in x.chunks])
    paths = [spill.get_scratch_directory() / f"{compute_key(chunk)}.npy" for chunk in x.chunks]
    for index, (chunk, path) in enumerate(zip(x.chunks, paths, strict=True)):
        if context.is_local(index, len(paths)) and not path.exists():
            _log.info("Propagating block %d of %d.", index + 1, len(paths))
            write_files({path: compute_chunk(chunk)})
    context.wait_for_processes()
    return ColumnChunks([np.asarray(np.load(path, "r")) for path in paths])
