"""What differs on an accelerator, checked without one."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse as sp

import jaxgcl as gcl
from jaxgcl import devices
from jaxgcl.methods.node_level import asp_inputs
from jaxgcl.preprocess import scaling


def test_only_the_device_follows_its_own_threshold_of_density(monkeypatch):
    monkeypatch.setitem(devices.TUNINGS, "cpu", devices.TUNINGS["gpu"])
    graph, method = gcl.datasets.planted(400, density=0.05).graph, gcl.Method(scaling="unit")
    assert sp.issparse(scaling.choose_storage_format(graph.host_features()))
    assert isinstance(method.prepare(method.calibrate(graph), graph).features, jax.Array)


def test_a_program_gets_its_backends_options_and_the_compiler_knows_them(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert devices.CompiledFunction(lambda x: x + 1)(1) == 2
    monkeypatch.setitem(devices._COMPILER_OPTIONS, "gpu", {"no_such_option": False})
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        devices.CompiledFunction(lambda x: x + 2)(1)


def test_bfloat16_is_refused_on_a_gpu_that_lacks_it(monkeypatch):
    card = SimpleNamespace(compute_capability="7.5", device_kind="Tesla T4")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    with pytest.raises(ValueError, match="T4 cannot"), devices.computing("bfloat16"):
        pass


@pytest.mark.parametrize(
    "name", ["info_nce", "asp_info_nce", "cca", "barlow_twins", "vicreg", "jensen_shannon_pairs"]
)
def test_a_loss_asks_for_full_float32_products_by_itself(name):
    u, rest = np.ones((4, 3), np.float32), [np.arange(4)] * name.endswith("pairs")
    gradient = jax.jit(jax.grad(lambda u: getattr(gcl.losses, name)(u, u + 1, *rest)))
    products = [x for x in gradient.lower(u).as_text().splitlines() if "dot_general" in x]
    assert products and all("HIGHEST" in line for line in products)


def test_resume_tolerates_rounding_in_prepared_data(planted, tmp_path, monkeypatch):
    def fit_with_error(error, steps):
        def propagate_with_error(*arguments):
            y = gcl.propagate(*arguments)
            return y * (1 + error * np.random.default_rng(0).normal(size=y.shape))

        monkeypatch.setattr(asp_inputs, "propagate", propagate_with_error)
        method, calls = gcl.asp(width=4, neighbours=3), []
        options = {"checkpoint": tmp_path / "run", "callback": lambda step, _: calls.append(step)}
        gcl.fit(0, planted.graph, method, steps=steps, **options)
        return calls

    fit_with_error(0, 2)
    assert fit_with_error(3e-7, 3) == [3]
    with pytest.raises(ValueError, match="another graph"):
        fit_with_error(1, 4)


def test_resume_refuses_one_changed_value_or_two_swapped_rows(planted, tmp_path):
    options = {"method": gcl.dgi(width=4), "checkpoint": tmp_path / "run"}
    gcl.fit(0, planted.graph, steps=1, **options)
    x = planted.graph.host_features()
    changed = x.copy()
    changed[-1, -1] = np.nextafter(x[-1, -1], 9)
    for features in (changed, x[[1, 0, *range(2, len(x))]]):
        with pytest.raises(ValueError, match="another graph"):
            gcl.fit(0, planted.graph.with_features(features), steps=2, **options)
