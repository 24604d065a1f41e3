"""Both kernels of the pruned product against the dense formula."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from jaxgcl.ops import pruned_product


@pytest.mark.parametrize("kernel", [pruned_product._multiply_rows, pruned_product._multiply_tiles])
@pytest.mark.parametrize("k", [1, 4, 40])
@pytest.mark.parametrize("seed", range(3))
def test_kernels_match_dense_formula(kernel, k, seed, monkeypatch):
    """Small integers give exact sums and many ties. Rows of `left` can be empty."""
    monkeypatch.setattr(pruned_product, "_CHUNK_PRODUCTS", 50)
    monkeypatch.setattr(pruned_product, "_MAX_TILE_ROWS", 8)
    rng = np.random.default_rng(seed)
    left, right, excluded = (
        (rng.integers(1, 4, shape) * (rng.random(shape) < 0.2)).astype(np.float32)
        for shape in ((21, 12), (12, 30), (21, 30))
    )
    product = left @ right * (excluded == 0)
    thresholds = -np.sort(-np.pad(product, ((0, 0), (0, k))))[:, k, None]
    actual = kernel(sp.csr_array(left), sp.csr_array(right), k, sp.csr_array(excluded))
    assert_array_equal(actual.toarray(), product * (product > thresholds))
