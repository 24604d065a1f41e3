"""A sparse matrix that stays on the host, and crosses to the device a chunk of entries at a time.

It has the methods of `SparseMatrix` that propagation needs, so one function serves both.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, ArrayLike, PyTree

from jaxgcl import devices
from jaxgcl.ops import spill
from jaxgcl.ops.chunking import ColumnChunks, Rows, map_column_chunks
from jaxgcl.ops.padding import count_padded_rows, pad_rows, round_up_size
from jaxgcl.ops.sparse_matmul import Pattern, Plan, SparseMatrix
from jaxgcl.ops.sparse_matmul.gather_scatter import add_product
from jaxgcl.ops.sparse_matmul.pattern import GROUP_SIZE, Layout, build_layout

_CHUNK_ENTRIES = 2**21

type Matrix = SparseMatrix | ChunkedMatrix


@dataclasses.dataclass(frozen=True, eq=False)
class ChunkedMatrix:
    """`diag(row_scale) @ source @ diag(column_scale)`."""

    source: sp.csr_array
    row_scale: np.ndarray
    column_scale: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    def sum_rows(self) -> Any:
        """Return the sum of each row."""
        return self.row_scale * (self.source @ self.column_scale)

    def scale(self, rows: ArrayLike | None, columns: ArrayLike | None = None) -> ChunkedMatrix:
        """Multiply each row, and each column, by its factor."""
        row_factors, column_factors = (np.float32(1 if x is None else x) for x in (rows, columns))  # type: ignore[arg-type]
        scales = self.row_scale * row_factors, self.column_scale * column_factors
        return ChunkedMatrix(self.source, *scales)

    def multiply(self, x: Array, diagonal: Array | None = None) -> Array:
        """Multiply this matrix, plus a diagonal one, by columns that are on the device."""
        if diagonal is None:
            total = jnp.zeros((self.shape[0], x.shape[1]), x.dtype)
        else:
            total = diagonal[:, None] * x
        for chunk in zip(*self._chunks, strict=True):
            total = _add_chunk(total, x, *jax.device_put(chunk)).block_until_ready()
        return total

    def map_columns(self, function: Callable[[Array], Array], x: Rows, *keys: Any) -> ColumnChunks:
        """Apply a column-wise `function` of this matrix and of the arrays `keys` to `x`."""

        def compute_key(chunk: np.ndarray) -> str:
            blocks = np.array_split(chunk, len(chunk) // 2**16 + 1)
            checksums = self._checksum, *map(_compute_checksum, (keys, blocks))
            return "-".join(f"{value:08x}" for value in (*checksums, *chunk.shape))

        _ = self._chunks  # All processes build these together, even one that computes no columns.
        return map_column_chunks(function, x, compute_key)

    def __matmul__(self, x: Rows) -> ColumnChunks:
        return self.map_columns(self.multiply, x)

    @functools.cached_property
    def _checksum(self) -> int:
        arrays = self.source.indptr, self.source.indices, self.source.data
        return _compute_checksum((*arrays, self.row_scale, self.column_scale))

    @functools.cached_property
    def _chunks(self) -> list[np.ndarray]:
        """The rows, columns, values, groups and group count of each chunk, in mapped files."""
        source = self.source
        size = min(_CHUNK_ENTRIES, round_up_size(source.nnz))
        starts = np.arange(0, max(source.nnz, 1), size)
        first_rows = np.searchsorted(source.indptr, starts, "right") - 1
        end_rows = np.searchsorted(source.indptr, np.minimum(starts + size, source.nnz))
        max_row_count = round_up_size(min((end_rows - first_rows).max(), size))

        def build_chunk(index: int) -> list[np.ndarray]:
            entries = slice(starts[index], starts[index] + size)
            pointers = source.indptr[
                first_rows[index] : max(end_rows[index], first_rows[index]) + 1
            ]
            pointers = np.clip(pointers - entries.start, 0, size)
            rows = np.repeat(first_rows[index] + np.arange(len(pointers) - 1), np.diff(pointers))
            columns = source.indices[entries]
            values = (
                self.row_scale.take(rows) * source.data[entries] * self.column_scale.take(columns)
            )
            layout = build_layout(np.arange(len(rows)), pointers, max_row_count, size)
            indices = (pad_rows(x, size, 0, np.int32) for x in (rows, columns))
            return [*indices, pad_rows(values, size, 0, np.float32), *map(np.ravel, layout)]

        return [
            x.reshape(len(starts), -1) for x in spill.concatenate_on_disk(build_chunk, len(starts))
        ]


def upload_matrix(matrix: sp.csr_array, on_device: bool) -> Matrix:
    """Return a square matrix padded and on the device, or else as a `ChunkedMatrix`."""
    if not on_device:
        return ChunkedMatrix(matrix, *np.ones((2, matrix.shape[0]), np.float32))
    size = count_padded_rows(matrix.shape[0])
    pointers = pad_rows(matrix.indptr, size + 1, matrix.nnz)
    return SparseMatrix.from_scipy(
        sp.csr_array((matrix.data, matrix.indices, pointers), (size, size))
    )


def multiply_rows(matrix: Matrix, rows: np.ndarray, x: Rows) -> Array:
    """Compute the given `rows` of `matrix @ x`."""
    if isinstance(matrix, SparseMatrix):
        return matrix.multiply(jnp.asarray(x))[rows]
    selected = ChunkedMatrix(matrix.source[rows], matrix.row_scale[rows], matrix.column_scale)
    return jnp.asarray(map_column_chunks(selected.multiply, x, None)[:])


def is_chunked(tree: PyTree) -> bool:
    """Return whether `tree` holds a `ChunkedMatrix`, and so cannot be an argument of `jit`."""
    return any(isinstance(leaf, ChunkedMatrix) for leaf in jax.tree.leaves(tree))


def jit_unless_chunked[**P, R](
    function: Callable[P, R], static: tuple[str, ...] = ()
) -> Callable[P, R]:
    """Compile `function` as one program, unless its arguments must be streamed."""

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_chunked((args, kwargs)):
            return devices.jit_full_precision(function, static)(*args, **kwargs)
        with devices.computing():
            return function(*args, **kwargs)

    return call_function


def drop_host_arrays[T](tree: T) -> T:
    """If `tree` is chunked, remove the rows of every array in it that is not on the device."""

    def drop_rows(x: Any) -> Any:
        if isinstance(x, ChunkedMatrix):
            return SparseMatrix(jnp.zeros(0, int), jnp.zeros(0, int), jnp.zeros(0), (0, 0))
        return np.array(x[:0]) if isinstance(x, np.ndarray) else x

    return jax.tree.map(drop_rows, tree) if is_chunked(tree) else tree


def _compute_checksum(arrays: Iterable[ArrayLike]) -> int:
    checksum = 0
    for x in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(x).data, checksum)
    return checksum


@functools.partial(jax.jit, donate_argnums=0)
def _add_chunk(
    total: Array, x: Array, rows: Array, columns: Array, values: Array, groups: Array, count: Array
) -> Array:
    layout = Layout(groups.reshape(-1, GROUP_SIZE), count[0])
    pattern = Pattern(rows, columns, (len(total), len(x)), Plan(layout, layout))
    return add_product(jax.default_backend(), pattern, values, x, total)
