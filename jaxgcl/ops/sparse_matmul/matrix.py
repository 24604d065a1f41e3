"""A sparse matrix of fixed shape, as a pytree."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Float, Int

from jaxgcl.ops.padding import pad_rows, round_up_size
from jaxgcl.ops.sparse_matmul.api import multiply_sparse
from jaxgcl.ops.sparse_matmul.pattern import Layout, Pattern, Plan, build_plan

# `dataclasses.replace` passes an `InitVar`'s attribute on, so with this default the new object
# receives the old one, and can tell whether the plan that it inherits is stale.
REPLACED_OBJECT: Any = property(lambda self: self)


def discard_stale_plan(new: Any, old: Any, *index_fields: str) -> None:
    """Remove the plan of `new` if it is that of `old`, whose `index_fields` were other arrays."""
    is_inherited = old is not REPLACED_OBJECT and new.plan is old.plan
    if is_inherited and any(getattr(new, name) is not getattr(old, name) for name in index_fields):
        object.__setattr__(new, "plan", None)


def register_for_export(cls: type) -> None:
    """Let a program from `jax.export` that takes the dataclass `cls` be serialized."""

    def parse_fields(content: bytes) -> tuple[object, ...]:
        return tuple(tuple(x) if isinstance(x, list) else x for x in json.loads(content))

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxgcl.{cls.__name__}",
        serialize_auxdata=lambda fields: json.dumps(fields).encode(),
        deserialize_auxdata=parse_fields,
    )


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["rows", "columns", "values", "plan"],
    meta_fields=["shape"],
)
@dataclasses.dataclass(frozen=True)
class SparseMatrix:
    """A matrix given by its entries. Padding entries have the value 0.

    `matrix @ x` is differentiable in `values` and in `x`. The optional plan only makes it faster.
    """

    rows: Int[Array, " entries"]
    columns: Int[Array, " entries"]
    values: Float[Array, " entries"]
    shape: tuple[int, int]
    plan: Plan | None = None
    _replaced: dataclasses.InitVar[object] = REPLACED_OBJECT

    def __post_init__(self, _replaced: object) -> None:
        discard_stale_plan(self, _replaced, "rows", "columns")

    @classmethod
    def from_scipy(
        cls, matrix: sp.sparray, num_rows: int | None = None, num_entries: int | None = None
    ) -> SparseMatrix:
        """Pad a SciPy matrix to `num_rows` rows and a bucket of entries. Runs on the host."""
        csr = sp.csr_array(matrix)
        shape = (num_rows or csr.shape[0], csr.shape[1])
        size = num_entries or round_up_size(csr.nnz)
        rows = np.repeat(np.arange(csr.shape[0], dtype=np.int32), np.diff(csr.indptr))
        return jax.device_put(
            cls(
                pad_rows(rows, size, shape[0] - 1),
                pad_rows(csr.indices, size, shape[1] - 1, np.int32),
                pad_rows(csr.data, size, 0, np.float32),
                shape,
                build_plan(csr, shape, size),
            )
        )

    def to_scipy(self) -> sp.csr_array:
        """Return the non-zero entries as a SciPy matrix. Runs on the host."""
        rows, columns, values = jax.device_get((self.rows, self.columns, self.values))
        is_nonzero = values != 0
        return sp.csr_array(
            (values[is_nonzero], (rows[is_nonzero], columns[is_nonzero])), self.shape
        )

    def todense(self) -> Float[Array, "rows columns"]:
        """Return the matrix as an array."""
        return jnp.zeros(self.shape, self.values.dtype).at[self.rows, self.columns].add(self.values)

    def with_values(self, values: Float[Array, " entries"]) -> SparseMatrix:
        """Return a matrix with the same pattern and other values."""
        return dataclasses.replace(self, values=values)

    def sum_rows(self) -> Float[Array, " rows"]:
        """Return the sum of each row, in float32 or wider."""
        values = self.values.astype(jnp.promote_types(self.values.dtype, jnp.float32))
        return jax.ops.segment_sum(values, self.rows, self.shape[0])

    def scale(self, rows: Array | None, columns: Array | None = None) -> SparseMatrix:
        """Multiply each row, and each column, by its factor."""
        values = self.values if rows is None else rows[self.rows] * self.values
        return self.with_values(values if columns is None else values * columns[self.columns])

    def multiply(self, x: Array, diagonal: Array | None = None) -> Float[Array, "rows width"]:
        """Multiply this matrix, plus a diagonal one, by `x`."""
        return multiply_sparse(self.pattern, self.values, x, diagonal)

    @property
    def pattern(self) -> Pattern:
        """The matrix without its values."""
        return Pattern(self.rows, self.columns, self.shape, self.plan)

    @property
    def T(self) -> SparseMatrix:
        """The transpose, which shares this matrix's arrays."""
        return SparseMatrix(values=self.values, **vars(self.pattern.transpose()))

    def __matmul__(self, x: Float[Array, "columns width"]) -> Float[Array, "rows width"]:
        return self.multiply(x)


Features = Float[Array, "nodes columns"] | SparseMatrix
register_for_export(SparseMatrix)
jax.export.register_namedtuple_serialization(Plan, serialized_name="jaxgcl.Plan")
jax.export.register_namedtuple_serialization(Layout, serialized_name="jaxgcl.Layout")


def dense(x: Features) -> Float[Array, "nodes columns"]:
    """Return features as a dense array, however they are stored."""
    return x.todense() if isinstance(x, SparseMatrix) else x
