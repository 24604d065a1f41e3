"""Projection onto the leading singular vectors of a feature matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxgcl.devices import jit_full_precision
from jaxgcl.ops.chunking import Rows, map_rows, upload_rows
from jaxgcl.ops.linalg import (
    compute_moments,
    compute_randomized_svd,
    draw_test_matrix,
    scale_columns,
)
from jaxgcl.ops.sparse_matmul import Features
from jaxgcl.preprocess.scaling import (
    choose_storage_format,
    pool_moments,
    subsample_rows,
    upload_sample,
)
from jaxgcl.serialization.records import Record


class Basis(Record, static=()):
    """Leading directions, scaled so that centered coordinates have a mean square of 1."""

    directions: np.ndarray
    offset: np.ndarray

    @classmethod
    def fit(cls, x: Rows, components: int) -> Basis:
        """Find at most `components` directions."""
        return fit_pca(x, components)

    def sharpened(self, x: Rows, power: float = 1) -> Basis:
        """Weight each direction by a power of its deviation in `x`, which favors signal over noise.

        The coordinates of `x` then have a mean square length of 1.
        """
        deviations = self.apply(upload_sample(x)).std(0)
        return jax.device_get(_scale_by_deviation(self, deviations, power))

    def apply(self, x: Rows) -> Any:
        """Return the rows' centered coordinates."""
        return project_rows(self, choose_storage_format(x))


fit_basis = Basis.fit


def project(x: Rows, statistics: Basis | int) -> Any:
    """Return a matrix's coordinates in a fitted `Basis`, or in so many of its own components."""
    return (statistics if isinstance(statistics, Basis) else Basis.fit(x, statistics)).apply(x)


def fit_pca(
    x: Rows, max_rank: int, transform: Partial | None = None, power: float | None = None
) -> Basis:
    """Fit a `Basis` on a sample of the rows `transform(x)`. With `power`, it is `sharpened`."""
    sample = upload_sample(x if transform else choose_storage_format(subsample_rows(x)))
    rank = min(max_rank, *sample.shape)
    fit_sample = jit_full_precision(_fit_sample, ("rank",))
    return jax.device_get(
        fit_sample(sample, draw_test_matrix(sample.shape, rank), transform, power, rank)
    )


def project_rows(
    basis: Basis, x: Any, transform: Partial | None = None, upload: bool = False
) -> Any:
    """Return the coordinates of `transform(x)`. With `upload`, they stay padded on the device."""
    return map_rows(_project_chunk, (basis, transform), upload_rows(x) if upload else x)


def _project_chunk(constants: tuple[Basis, Partial | None], x: Features) -> Array:
    basis, transform = constants
    return (transform(x) if transform else x) @ basis.directions - basis.offset[None]  # type: ignore[operator]


def _fit_sample(
    x: Features, test_matrix: Array, transform: Partial | None, power: float | None, rank: int
) -> Basis:
    x = transform(x) if transform else x
    directions = compute_randomized_svd(x, test_matrix, rank)[1]
    mean, variance = compute_moments(x @ directions)
    deviation = pool_moments(mean, variance).deviation
    basis = Basis(directions / deviation, mean / deviation)
    return basis if power is None else _scale_by_deviation(basis, variance**0.5 / deviation, power)


def _scale_by_deviation(basis: Basis, deviations: Array, power: float) -> Basis:
    gains = deviations**power / jnp.maximum(jnp.linalg.norm(deviations ** (1 + power)), 1e-3)
    return Basis(scale_columns(basis.directions, gains), basis.offset * gains)  # type: ignore[arg-type]
