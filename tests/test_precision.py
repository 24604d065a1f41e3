"""Whole training steps in reduced precision, and the choice of a precision."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_array_equal

import jaxgcl as gcl
from jaxgcl import devices, training
from tests import platforms
from tests.formulas import compute_relative_error

KEY = jax.random.key(0)
HOP = gcl.hop(width=16)


def prepare_step(method, graph):
    method = method.configure(graph)
    data = method.prepare(method.calibrate(graph), graph)
    progress = jax.eval_shape(training.init, method, method.optimizer, KEY, data)
    return method, method.optimizer, progress, KEY, data


def test_photo_step_gradient_matches_float64_under_platform_rounding(data_folder, monkeypatch):
    graph, method = gcl.datasets.load("amazon-photo").graph, gcl.presets.load("gca", "amazon-photo")
    method, *_, data = prepare_step(method.method, graph)
    # Projections are most nearly equal at initialization, so the error is largest there.
    params, state = jax.device_get(jax.jit(method.init)(KEY, data))
    uniform = functools.partial(jax.random.uniform, dtype=np.float32)
    monkeypatch.setattr(jax.random, "uniform", uniform)  # The same views in float64.

    @jax.jit(compiler_options={"xla_backend_optimization_level": 2})
    def compute_gradient(params, data):
        return ravel_pytree(jax.grad(lambda p: method.loss(p, state, KEY, data)[0])(params))[0]

    with jax.enable_x64(True):
        expected = np.asarray(compute_gradient(jax.tree.map(np.float64, params), data))
    tuning = devices.tuning()
    monkeypatch.setattr(devices, "tuning", lambda: tuning)
    for platform, bits in platforms.MANTISSA_BITS.items():
        rounding = platforms.round_products(bits)
        with platforms.trace_for(platform), rounding, devices.computing("mixed"):
            error = compute_relative_error(compute_gradient(params, data), expected)
        assert 1e-4 < error < 1e-2


@pytest.mark.parametrize("name", ["gca", "asp"])
def test_tpu_step_has_single_pass_products_of_aligned_widths(name):
    graph = gcl.datasets.planted(1000, columns=150).graph
    with platforms.trace_for("tpu"):
        arguments = prepare_step(gcl.methods.named(name)(training="exact"), graph)
        with devices.computing("mixed"):
            text = platforms.lower_for("tpu", training.step, *arguments)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert any("bf16" in line for line in products)
    for line in products:
        assert "precision = [DEFAULT, DEFAULT]" in line and "algorithm" not in line
        assert all(int(size) % 128 == 0 for size in re.findall(r"(\d+)x", line)), line


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_gpu_step_has_only_loops_of_static_length(precision, planted, monkeypatch):
    tuning = devices.TUNINGS["gpu"]._replace(block=16)
    monkeypatch.setitem(devices.TUNINGS, "gpu", tuning)
    arguments = prepare_step(gcl.gca(), planted.graph)
    with platforms.trace_for("gpu"), devices.computing(precision):
        text = platforms.lower_for("gpu", training.step, *arguments)
    conditions = re.findall(r"cond \{\n(.*?)\n *\} do", text, re.DOTALL)
    counter = r" *%\S+ = stablehlo.constant dense<\d+>.*\n.*stablehlo.compare +LT.*\n.*return.*"
    assert conditions and all(re.fullmatch(counter, condition) for condition in conditions)


def test_resumed_run_keeps_its_stored_precision(planted, tmp_path):
    fit, path = functools.partial(gcl.fit, KEY, planted.graph, HOP), tmp_path / "run"
    fit(steps=2, precision="mixed", checkpoint=path)
    with pytest.raises(ValueError, match="another precision"):
        fit(steps=5, precision="float32", checkpoint=path)
    resumed = fit(steps=5, checkpoint=path).losses
    assert_array_equal(resumed, fit(steps=5, precision="mixed").losses)
    assert 0 < compute_relative_error(resumed, fit(steps=5).losses) < 1e-3


def test_only_a_run_that_training_collapsed_raises(planted):
    method = gcl.gca(width=8, hidden=(8,), head_width=8, scaling="sum")
    fit = functools.partial(gcl.fit, KEY, method=method, steps=60)
    for optimizer in (gcl.Adam(learning_rate=10), gcl.Adam(learning_rate=0.1, l2=1)):
        with pytest.raises(FloatingPointError, match="collapsed within 60 steps"):
            fit(planted.graph, optimizer=optimizer)
    # These stall too: one barely moves, and the other's embeddings are equal without training.
    assert np.ptp(fit(planted.graph, optimizer=gcl.Adam(learning_rate=1e-9)).losses) < 1e-2
    constant = planted.graph.with_features(np.zeros((120, 12)))
    assert not np.ptp(fit(constant).embed(constant), axis=0).any()
