"""The positions of a sparse matrix's entries, and an index that groups them by row."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Int

GROUP_SIZE = 8  # Entries that one fused gather sums before anything is scattered.


class Layout(NamedTuple):
    """A matrix's entries in groups, each of which adds to a single output row.

    Its shape follows from the matrix's padded shape alone. Only the first `used` groups are filled.
    """

    entries: Int[Array, "groups group_size"]  # Indices into the entries; past their end if empty.
    used: Int[Array, ""]


class Plan(NamedTuple):
    """The layouts of a matrix and of its transpose."""

    forward: Layout
    backward: Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A sparse matrix without its values."""

    rows: Int[Array, " entries"]
    columns: Int[Array, " entries"]
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    plan: Plan | None = None

    def transpose(self) -> Pattern:
        """Return the pattern of the transpose, which shares these arrays."""
        plan = self.plan and Plan(self.plan.backward, self.plan.forward)
        return Pattern(self.columns, self.rows, self.shape[::-1], plan)


def build_plan(matrix: sp.csr_array, shape: tuple[int, int], entry_count: int) -> Plan:
    """Index the entries of `matrix`, padded to `shape` and `entry_count`. Runs on the host."""
    indices = np.arange(matrix.nnz, dtype=np.int32)
    by_column = sp.csr_array((indices, matrix.indices, matrix.indptr), matrix.shape).tocsc()
    return Plan(
        build_layout(indices, matrix.indptr, shape[0], entry_count),
        build_layout(by_column.data, by_column.indptr, shape[1], entry_count),
    )


def build_layout(
    indices: np.ndarray, pointers: np.ndarray, row_count: int, entry_count: int
) -> Layout:
    """Group the entries `indices` by their rows, which start at `pointers`."""
    row_lengths = np.diff(pointers)
    group_counts = -(-row_lengths // GROUP_SIZE)
    shifts = (np.cumsum(group_counts) - group_counts) * GROUP_SIZE - pointers[:-1]
    entries = np.full((entry_count // GROUP_SIZE + row_count, GROUP_SIZE), entry_count, np.int32)
    entries.ravel()[np.repeat(shifts, row_lengths) + np.arange(len(indices))] = indices
    return Layout(entries, np.int32(group_counts.sum()))  # type: ignore[arg-type]
