import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgcl import devices, losses
from jaxgcl.ops.logsumexp import LOG_ZERO, api, reference
from tests import platforms
from tests.formulas import compute_relative_error


@contextlib.contextmanager
def select_kernel(name, monkeypatch):
    if name == "hopper":  # Pallas' interpreter runs the branch for CUDA on a CPU.

        def run_for_cuda(*arguments, default, cuda=None, **_):
            return (cuda or default)(*arguments)

        monkeypatch.setattr(jax.lax, "platform_dependent", run_for_cuda)
        interpreter = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams())
        with (
            platforms.trace_for("gpu", use_fused_loss=True),
            devices.computing("mixed"),
            interpreter,
        ):
            yield
        return
    tuning = devices.tuning()._replace(tile=32, alignment=8)
    monkeypatch.setattr(devices, "tuning", lambda: tuning)
    with platforms.trace_for("gpu"), devices.computing(name):
        yield


@pytest.mark.parametrize("side_count", [1, 2])
@pytest.mark.parametrize(
    ("kernel", "tolerance"),
    [("float32", 2e-5), ("mixed", 1e-3), ("bfloat16", 5e-3), ("hopper", 1e-3)],
)
def test_kernel_matches_reference(kernel, tolerance, side_count, monkeypatch):
    rng = np.random.default_rng(0)
    shapes, pairs = [(2, 150, 20), (1, 90, 20)][:side_count], ((0, 0), (1, 0))
    masks = tuple(rng.random(shape[:2]) < 0.8 for shape in shapes)
    rows = tuple(np.float32(rng.normal(0.5, 1, shape) / 6) for shape in shapes)
    offsets = np.float32(rng.normal(size=shapes[1][:2])) if side_count == 2 else None
    weights = np.float32(rng.normal(size=(2, shapes[-1][0], 150)))

    def differentiate(module):
        def compute_total(inputs):
            out = module.compute_log_sums(inputs[0], masks, pairs, offsets=inputs[1])
            out = jnp.where(out > LOG_ZERO / 2, out, 0)
            return jnp.sum(out * weights), out

        return jax.jit(jax.grad(compute_total, has_aux=True))

    # The larger scale needs a running maximum.
    cases = [(tuple(x * scale for x in rows), offsets) for scale in (1, 10)]
    expected = list(map(differentiate(reference), cases))
    with select_kernel(kernel, monkeypatch):
        actual = jax.device_get(list(map(differentiate(api), cases)))
    errors = jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))
    assert max(errors) < tolerance
    assert kernel == "float32" or max(errors) > 1e-5


def test_reduced_precision_gradient_matches_float64():
    rng = np.random.default_rng(0)
    mask, weights = np.arange(200) % 7 > 0, np.float32(rng.lognormal(size=200))
    center, noise = rng.normal(size=64), rng.normal(size=(2, 200, 64))
    views = [center + spread * noise for spread in (100, 1, 0.1, 3e-3, 1e-4)]
    views += [noise[0] + 0.5 * noise[::-1], noise[0, np.arange(200) % 4] + 0.03 * noise]
    cases = [(np.float32(z), t) for z in views for t in (0.01, 0.03, 0.1, 0.3, 2)]

    @jax.jit
    def compute_gradients(z, temperature):
        def compute_partition(z):
            return losses.log_partition(*z, temperature, mask, weights=weights).mean()

        gradient = jax.grad(lambda z: losses.info_nce(*z, temperature, mask))(z)
        return gradient, jax.grad(compute_partition)(z)

    with jax.enable_x64(True):
        expected = jax.device_get([compute_gradients(np.float64(z), t) for z, t in cases])
    for precision in ("mixed", "bfloat16"):  # On a GPU, their operand dtypes differ.
        with platforms.trace_for("gpu"), devices.computing(precision):
            actual = [compute_gradients(z, t) for z, t in cases]
        assert max(jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))) < 1e-2


def test_mixed_precision_has_forward_and_second_derivatives():
    u, v, direction = np.float32(np.random.default_rng(0).normal(size=(3, 40, 16)))

    def compute_derivatives(u):
        value_and_gradient = jax.value_and_grad(lambda u: 1e-4 * losses.info_nce(u, v))
        return jax.jvp(value_and_gradient, (u,), (direction,))[1]

    expected = jax.jit(compute_derivatives)(u)
    with platforms.trace_for("gpu"), devices.computing("mixed"):
        actual = jax.jit(compute_derivatives)(u)
    assert max(jax.tree.map(compute_relative_error, actual, expected)) < 1e-4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mixed_precision_keeps_the_dtype_of_its_inputs_under_x64(dtype):
    u = jax.ShapeDtypeStruct((8, 4), dtype)
    with jax.enable_x64(True), devices.computing("mixed"):
        for loss in (losses.info_nce, lambda u, v: losses.log_partition(u, v).sum()):
            assert jax.eval_shape(jax.grad(loss), u, u).dtype == dtype


def test_backward_pass_keeps_the_precision_of_the_forward_pass():
    u = np.ones((8, 4), np.float32)

    def compute_loss(u):
        with devices.computing("bfloat16"):
            return losses.info_nce(u, u + 1)

    lines = platforms.lower_for("cpu", jax.grad(compute_loss), u).splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all(line.count("xbf16>") == 2 for line in products)


def test_mixed_precision_takes_linear_memory():
    def measure_bytes(row_count):
        u = jax.ShapeDtypeStruct((row_count, 128), np.float32)
        with devices.computing("mixed"):
            compiled = jax.jit(jax.grad(losses.info_nce, (0, 1))).lower(u, u).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_bytes(170_000) < min(2e9, 4.5 * measure_bytes(42_500))


def test_vmap_over_temperatures_runs_one_branch():
    u = np.ones((8, 4), np.float32)
    batched = jax.vmap(lambda temperature: losses.info_nce(u, u, temperature))
    assert "stablehlo.case" in platforms.lower_for("cpu", batched, np.float32([0.5, 0.2]))


@pytest.mark.parametrize("width", [128, 256])
def test_hopper_kernel_lowers_for_cuda(width):
    u = jax.ShapeDtypeStruct((3, 1000, width), np.float32)
    gradient = jax.vmap(jax.grad(losses.info_nce))
    with platforms.trace_for("gpu", use_fused_loss=True), devices.computing("mixed"):
        assert platforms.lower_for("gpu", gradient, u, u).count("custom_call @mosaic_gpu") == 2
