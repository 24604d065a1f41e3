"""Feature scaling, fitted on one graph and applied to others."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array

from jaxgcl.devices import jit_full_precision
from jaxgcl.ops.chunking import HostMatrix, Rows, map_rows, upload_rows
from jaxgcl.ops.linalg import compute_moments, l2_normalize, normalize_rows, scale_columns
from jaxgcl.ops.sparse_matmul import Features, SparseMatrix
from jaxgcl.serialization.records import Record

Scaling = Literal["robust", "mild", "sum", "unit", "none"]
_SAMPLE_SIZE = 50_000  # Enough rows to estimate medians and leading components.
_MAX_SPARSE_DENSITY = 0.12
_LINEAR_RANGE = 3  # The spreads from the center within which "mild" scaling is nearly linear.


class Scaler(Record, static=("scaling", "centered_count")):
    """Scales a matrix of features. Sparse features stay sparse.

    - `"robust"`: `y = asinh((x - centre) / spread)` for each column, then `y / √(1 + ‖y‖²)` for
      each row. The center is the median, or 0 if over 5% of the column is 0. The 1 keeps the length
      of a short row.
    - `"mild"`: the same, but a centered column is `3 asinh(y / 3)`, which changes only outliers.
      No column is centered in a bag of words whose rows were scaled to one length.
    - `"sum"`: each row's absolute values sum to 1, as in the papers.
    - `"unit"`: each row has length 1.
    """

    scaling: Scaling
    centre: Any = None
    spread: Any = None
    gains: Any = None  # Each column's factor after the asinh.
    centered_count: int = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self)["centered_count"] = int(np.count_nonzero(self.centre))

    @classmethod
    def fit(cls, x: HostMatrix, scaling: Scaling, *, rarity: bool = False) -> Scaler:
        """Find each column's median and its median absolute deviation. Runs on the host.

        With `rarity`, "mild" scaling also weights a bag of words by inverse document frequency.
        """
        if scaling not in ("robust", "mild"):
            return cls(scaling)
        x = choose_storage_format(x if sp.issparse(x) else np.asarray(x))
        columns = sp.csc_array(x if sp.issparse(x) else subsample_rows(x))
        row_count, counts = columns.shape[0], np.diff(columns.indptr)
        # Where zeros are common they mean "absent", and shifting them would distort rows' lengths.
        is_centered = counts > 0.95 * row_count
        is_bag_of_words = np.count_nonzero(counts[~is_centered]) > 256
        if scaling == "mild" and is_bag_of_words and _has_equal_row_norms(columns):
            is_centered[:] = False  # Centering the commonest words would expose a text's length.
        center = np.zeros(x.shape[1], np.float32)
        for j in np.flatnonzero(is_centered):
            values = columns.data[columns.indptr[j] : columns.indptr[j + 1]]
            center[j] = np.quantile(np.pad(values, (0, row_count - counts[j])), 0.5, method="lower")
        spread = _compute_nonzero_medians(abs(_subtract_row(columns, center)).tocsc())
        if scaling == "robust":
            return cls(scaling, center, spread)
        gains = np.where(is_centered, _LINEAR_RANGE, 1).astype(np.float32)
        spread *= gains
        if rarity and is_bag_of_words:
            idf = 1 + np.log((row_count + 1) / (counts[~is_centered] + 1))
            gains[~is_centered] = idf / np.sqrt(np.average(idf**2, weights=counts[~is_centered]))
        return cls(scaling, center, spread, gains)

    def apply(self, x: Rows) -> Any:
        """Scale a matrix."""
        if self.scaling == "none":
            return x
        x = center_sparse_rows(self, x)
        if isinstance(x, sp.sparray | sp.spmatrix):
            return map_rows(scale_features, self, upload_rows(x)).to_scipy()[: x.shape[0]]
        return map_rows(scale_features, self, x)


def center_sparse_rows(scaler: Scaler, x: Any) -> Any:
    """Subtract the scaler's center from a sparse `x`, which adds entries. Return any other."""
    if sp.issparse(x):
        return _subtract_row(x, scaler.centre).tocsr() if scaler.centered_count else x
    if not (isinstance(x, SparseMatrix) and scaler.centered_count):
        return x
    row_count, count = x.shape[0], scaler.centered_count
    center = jnp.asarray(scaler.centre)
    columns, is_centered = jnp.flatnonzero(center, size=count), center[x.columns] != 0
    block = jnp.broadcast_to(-center[columns], (row_count, count))
    block = block.at[x.rows, jnp.searchsorted(columns, x.columns)].add(x.values * is_centered)
    return SparseMatrix(
        jnp.concatenate([x.rows, jnp.arange(row_count).repeat(count)]),
        jnp.concatenate([x.columns, jnp.tile(columns, row_count)]),
        jnp.concatenate([x.values * ~is_centered, block.ravel()]),
        x.shape,
    )


def scale_features(scaler: Scaler, x: Features) -> Any:
    """Scale dense rows, or sparse rows from `center_sparse_rows`."""
    if scaler.centre is None:
        return x if scaler.scaling == "none" else normalize_rows(x, 2 - (scaler.scaling == "sum"))

    def compress_values(values: Array) -> Array:
        return jnp.arcsinh(jnp.clip(values, -3e38, 3e38))

    inverse_spread = 1 / jnp.clip(scaler.spread, 1e-37, 1e37)
    y: Features
    if isinstance(x, SparseMatrix):
        y = x.with_values(compress_values(x.values * inverse_spread[x.columns]))
    else:
        y = compress_values(scale_columns(x - scaler.centre[None], inverse_spread))
    return l2_normalize(y if scaler.gains is None else scale_columns(y, scaler.gains), 1)


class Centring(Record, static=()):
    """Each column's mean, and one deviation for all entries from those means."""

    mean: np.ndarray
    deviation: Any

    @classmethod
    def fit(cls, x: HostMatrix) -> Centring:
        """Measure a matrix."""
        moments = jit_full_precision(compute_moments)(upload_sample(x))
        return jax.device_get(jit_full_precision(pool_moments)(*moments))


def pool_moments(mean: Array, variance: Array) -> Centring:
    """Return the `Centring` of columns with these moments."""
    deviation = jnp.sqrt(variance.mean())
    is_constant = deviation <= 1e-5 * jnp.sqrt(jnp.max(variance + mean**2))  # Up to rounding.
    return Centring(mean, jnp.where(is_constant, 1, deviation))  # type: ignore[arg-type]


fit_scaling = Scaler.fit


def scale(x: Any, scaling: Scaling, statistics: Scaler | None = None) -> Any:
    """Scale a matrix with a fitted `Scaler`, which `jit` needs, or else by its own statistics."""
    return (statistics or Scaler.fit(x, scaling)).apply(x)


def choose_storage_format(x: Any) -> Any:
    """Store a host matrix densely or as CSR, whichever multiplies faster."""
    if sp.issparse(x):
        is_sparse = x.count_nonzero() < _MAX_SPARSE_DENSITY * x.shape[0] * x.shape[1]
        return sp.csr_array(x) if is_sparse else x.toarray()
    if not isinstance(x, np.ndarray):
        return x
    sample = x[:: len(x) // _SAMPLE_SIZE + 1]
    return sp.csr_array(x) if np.count_nonzero(sample) < _MAX_SPARSE_DENSITY * sample.size else x


def subsample_rows[X: Any](x: X) -> X:
    """Return a fixed sample of the rows of `x`, or `x` itself if it has few."""
    if x.shape[0] <= _SAMPLE_SIZE:
        return x
    return x[np.sort(np.random.default_rng(0).choice(x.shape[0], _SAMPLE_SIZE, replace=False))]


def upload_sample(x: Any) -> Features:
    """Return `subsample_rows(x)` on the device, without padding rows."""
    x = subsample_rows(x)
    return SparseMatrix.from_scipy(x) if sp.issparse(x) else jax.device_put(x)


def _compute_nonzero_medians(columns: sp.csc_array) -> np.ndarray:
    """Return the median of each column's positive entries, or 1 if it has none."""
    medians = columns.max(0).toarray().ravel()
    # A column whose entries are all equal, such as a binary one, needs no sorting.
    is_below_max = columns.data < np.repeat(medians, np.diff(columns.indptr))
    for j in np.unique(np.searchsorted(columns.indptr, np.flatnonzero(is_below_max), "right") - 1):
        medians[j] = np.median(columns.data[columns.indptr[j] : columns.indptr[j + 1]])
    return np.where(medians > 0, medians, 1).astype(np.float32)


def _has_equal_row_norms(x: sp.sparray) -> bool:
    norms = (np.asarray(powers.sum(1)) for powers in (abs(x), x * x))
    return any(np.ptp(norm[norm > 0]) < 1e-3 * norm.max() for norm in norms)


def _subtract_row(x: sp.sparray, row: np.ndarray) -> sp.sparray:
    return x - sp.csr_array(np.ones((x.shape[0], 1))) @ sp.csr_array(row[None])
