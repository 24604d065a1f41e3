"""Tracing for an accelerator, and emulating its rounding, on a CPU."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax.extend.core.primitives import dot_general_p

from jaxgcl import devices

# Mantissa bits of a float32 product's operands in the platform's fast format.
MANTISSA_BITS = {"gpu": 10, "tpu": 7}


@contextlib.contextmanager
def trace_for(platform, use_fused_loss=False):
    """Make the library choose its dtypes, sizes and kernels as it does on `platform`."""
    capability = 9 if platform == "gpu" else None
    tuning = devices.TUNINGS[platform]._replace(use_fused_loss=use_fused_loss)
    with (
        mock.patch.object(jax, "default_backend", lambda: platform),
        mock.patch.object(devices, "get_compute_capability", lambda: capability),
        mock.patch.dict(devices.TUNINGS, {platform: tuning}),
    ):
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


@contextlib.contextmanager
def round_products(mantissa_bits):
    """Round the operands of every product, forward or backward, that is not at "highest"."""

    def multiply(a, b, *, dimension_numbers, preferred_element_type, **_):
        a, b = (jax.lax.reduce_precision(x.astype(jnp.float32), 8, mantissa_bits) for x in (a, b))
        return jax.lax.dot_general(a, b, dimension_numbers, "highest", preferred_element_type)

    def lower(context, *operands, **params):
        if "HIGHEST" in str(params["precision"]):
            return original.rule(context, *operands, **params)
        return mlir.lower_fun(multiply, multiple_results=False)(context, *operands, **params)

    rules = mlir._platform_specific_lowerings["cpu"]
    original = rules[dot_general_p]
    with mock.patch.dict(rules):
        mlir.register_lowering(dot_general_p, lower, "cpu")
        yield


def lower_for(platform, function, *arguments):
    """Return the StableHLO text of `function`."""
    traced = jax.jit(function).trace(*arguments)
    return traced.lower(lowering_platforms=(platform.replace("gpu", "cuda"),)).as_text()
