"""The validation of a graph's arrays, once, on the host."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from jaxgcl.ops.chunking import map_row_chunks
from jaxgcl.ops.sparse_matmul import SparseMatrix

MAX_NODES = 200_000_000
MAX_ENTRIES = 1_500_000_000  # Padded, this still fits the device's int32 indices.
_MIN_WEIGHT, _MIN_MEDIAN_WEIGHT = np.float32(1e-36), 1e-28

type MatrixLike = ArrayLike | sp.sparray | SparseMatrix


def check_limit(name: str, count: int, max_count: int) -> None:
    """Refuse a count that is past a stated limit."""
    if count > max_count:
        raise ValueError(f"The graph has {count:,} {name}, and the limit is {max_count:,}.")


def validate_features(
    value: MatrixLike | None, num_nodes: int | None, name: str = "features"
) -> Any:
    """Return a finite float32 matrix, dense or CSR. None gives one without columns."""
    if value is None:
        if num_nodes is None:
            raise ValueError("Without `features`, give the number of nodes as `num_nodes`.")
        value = np.empty((max(num_nodes, 0), 0), np.float32)
    x = _to_float32(name, value.to_scipy() if isinstance(value, SparseMatrix) else value)
    if x.ndim != 2 or (x.shape[0] == 0 and name == "features"):
        raise ValueError(f"`{name}` has shape {x.shape}. It needs one row for each node.")
    if num_nodes not in (None, x.shape[0]):
        unit = "nodes" if name == "features" else "edges"
        raise ValueError(f"`{name}` has {x.shape[0]} rows, but there are {num_nodes} {unit}.")
    check_limit("nodes", x.shape[0], MAX_NODES if name == "features" else MAX_ENTRIES)
    if sp.issparse(x):
        check_limit("feature columns", x.shape[1], MAX_NODES)
        check_limit("non-zero features", x.nnz, MAX_ENTRIES)
        x = sp.csr_array(x)
        x.sum_duplicates()
        x.eliminate_zeros()
    values = x.data if sp.issparse(x) else x
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        coo = sp.coo_array(x)
        i = np.flatnonzero(~np.isfinite(coo.data))[0]
        raise ValueError(
            f"`{name}` holds {coo.data[i]} in row {coo.row[i]}, column {coo.col[i]}. "
            "Replace it with a number that is finite in float32."
        )
    return x


def validate_indices(name: str, value: ArrayLike, num_nodes: int) -> np.ndarray:
    """Return node indices as int32. JAX would silently clamp, wrap or skip bad ones."""
    x = np.asarray(value)
    if x.ndim != 1 or (x.size and x.dtype.kind not in "iuf"):
        raise ValueError(
            f"`{name}` must list node numbers, but has shape {x.shape} and type {x.dtype}. "
            "For nodes with names, use `gcl.tables.read`."
        )
    check_limit("edges", len(x), MAX_ENTRIES)
    if x.dtype.kind != "f" and (not x.size or 0 <= x.min() <= x.max() < num_nodes):
        return x.astype(np.int32, copy=False)
    valid = (x >= 0) & (x < num_nodes)
    if not (valid := valid & (x == np.floor(x)) if x.dtype.kind == "f" else valid).all():
        raise ValueError(
            f"`{name}[{valid.argmin()}]` is {x[valid.argmin()]}, but there are {num_nodes} nodes. "
            f"Number the nodes from 0 to {num_nodes - 1}, or add the missing rows to `features`."
        )
    return x.astype(np.int32, copy=False)


def validate_weights(value: ArrayLike) -> np.ndarray:
    """Return edge weights as float32."""
    x = _to_float32("weights", value)
    if (invalid := np.flatnonzero(~np.isfinite(x) | (x < 0))).size:
        raise ValueError(
            f"`weights[{invalid[0]}]` is {np.ravel(value)[invalid[0]]}. "
            "Weights must be finite in float32 and not negative."
        )
    if x.size and x.min() < _MIN_WEIGHT:
        weights = np.asarray(value, float)
        if len(positive := weights[weights > 0]) and np.median(positive) < _MIN_MEDIAN_WEIGHT:
            raise ValueError(
                f"The median of the `weights` is {np.median(positive):.3g}, which is too small for "
                "float32. Scale them up, or take a logarithm."
            )
        x = np.where(weights > 0, np.maximum(x, _MIN_WEIGHT), x)  # Or these edges would be lost.
    if x.sum(dtype=np.float64) > 1e38:
        raise ValueError("`weights` add up to more than float32 holds. Scale them down.")
    return x


def _to_float32(name: str, x: Any) -> Any:
    x = x if sp.issparse(x) else np.asarray(x)
    try:
        if x.dtype.kind in "cmM":
            raise TypeError
        is_direct = sp.issparse(x) or x.ndim != 2 or x.dtype == np.float32
        return _cast_float32(x) if is_direct else map_row_chunks(_cast_float32, x)
    except TypeError, ValueError:
        raise ValueError(f"`{name}` must hold real numbers, but has type {x.dtype}.") from None


def _cast_float32(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return x.astype(np.float32, copy=sp.issparse(x))
