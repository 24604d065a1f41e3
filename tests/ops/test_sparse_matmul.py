import functools
import re

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import jaxgcl as gcl
from jaxgcl.ops.sparse_matmul import api, reference
from tests import platforms


@pytest.mark.parametrize("block", [3, 2**20])
@pytest.mark.parametrize("kernel", ["cpu", "gpu", "tpu", "no layout"])
def test_kernel_matches_reference(graph, kernel, block, monkeypatch):
    matrix = gcl.incoming(graph.replace(plan=None) if kernel == "no layout" else graph)
    x = np.float32(np.random.default_rng(0).normal(size=(matrix.shape[1], 5)))

    def differentiate(module):
        multiply = functools.partial(module.multiply_sparse, matrix.pattern)
        y, backward = jax.vjp(multiply, matrix.values, x, x[:, 0])
        gradients = backward(y)
        return y, gradients[0] * (matrix.values > 0), *gradients[1:]  # Padding has no gradient.

    tuning, add_product = gcl.devices.tuning()._replace(block=block), api.add_product
    monkeypatch.setattr(gcl.devices, "tuning", lambda: tuning)
    monkeypatch.setattr(api, "add_product", lambda _, *rest: add_product(kernel, *rest))
    jax.clear_caches()
    actual, expected = (jax.jit(differentiate, static_argnums=0)(m) for m in (api, reference))
    jax.clear_caches()
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-4), actual, expected)


@pytest.mark.parametrize("entry_count", [20_000, 88_648])
def test_tpu_product_gathers_at_most_two_rows_per_entry(entry_count):
    size = 19_717
    csr = sp.random_array((size, size), density=entry_count / size**2, rng=0)
    matrix, x = gcl.SparseMatrix.from_scipy(csr), jax.ShapeDtypeStruct((size, 128), np.float32)
    for operand in (matrix, matrix.T):
        with platforms.trace_for("tpu"):
            text = platforms.lower_for("tpu", lambda a, x: a @ x, operand, x)
        (gathered_shape,) = re.findall(r"stablehlo.gather.*-> tensor<(\w+)>", text)
        assert gathered_shape == f"{len(matrix.values)}x128xf32"
        assert len(matrix.values) <= 2 * entry_count
        assert re.search(r"stablehlo.scatter.*indices_are_sorted = true", text)
