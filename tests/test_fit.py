import functools
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import jaxgcl as gcl
from jaxgcl import training
from jaxgcl.training import memory

KEY = jax.random.key(0)
HOP = gcl.hop(width=16, batch_size=32)
FIXTURES = Path(__file__).parent / "fixtures"


class Parabola(gcl.Method):
    """Descends on x² from 1. Its loss is NaN once x is below `floor`."""

    floor: float = -9.0

    def init(self, key, data):
        return {"x": jax.numpy.ones(())}, {}

    def loss(self, params, state, key, data):
        return params["x"] ** 2 + 0 * jax.numpy.log(params["x"] - self.floor), state

    def embed(self, params, state, data):
        return data.features * params["x"]


def test_grouping_steps_changes_nothing(planted):
    model = gcl.fit(KEY, planted.graph, HOP, steps=6)
    data = HOP.prepare(model.statistics, planted.graph)
    progress, step = training.init(HOP, HOP.optimizer, KEY, data), jax.jit(training.step)
    for expected in model.losses:
        progress, loss = step(HOP, HOP.optimizer, progress, KEY, data)
        assert_allclose(loss, expected, rtol=1e-5)


def test_the_bare_loop_takes_any_optax_optimiser(graph):
    method, optimizer = Parabola(), optax.sgd(0.25)  # Each step halves x.
    run = jax.jit(functools.partial(training.run, method, optimizer))
    end, losses = run(training.init(method, optimizer, KEY, graph), KEY, graph, 3)
    assert_allclose(losses[:4], [1, 1 / 4, 1 / 16, 0])
    assert (end.step, end.params["x"]) == (3, 1 / 8)


def test_numbers_and_similar_graphs_do_not_compile_again(planted):
    method = gcl.gca(width=8, hidden=(), head_width=8)
    gcl.fit(KEY, planted.graph, method, steps=2)
    similar = gcl.datasets.planted(115, classes=3, columns=12, degree=6.5, seed=1).graph
    changed = method.replace(temperature=1, edge_rates=(0, 0.5), column_rates=(0.3, 0))
    compiled, key = [], jax.random.key(1)

    def listen(event, seconds, **details):
        compiled.extend([details] if "backend_compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        optimizer = gcl.Adam(learning_rate=0.01)
        gcl.fit(key, similar, changed, steps=300, optimizer=optimizer)
        assert not compiled
        gcl.fit(KEY, similar, changed.replace(width=4), steps=0)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_early_stopping_keeps_the_best_parameters(graph):
    model = gcl.fit(KEY, graph, Parabola(patience=3), optimizer=optax.sgd(0.1, 0.9), steps=99)
    assert len(model.losses) == model.losses.argmin() + 1 + 3 < 99
    assert_allclose(model.params["x"] ** 2, model.losses.min(), rtol=1e-6)


def test_a_nan_loss_names_its_step(graph):
    with pytest.raises(FloatingPointError, match="at step 3"):  # x is 1, 0.5, then 0.25.
        gcl.fit(KEY, graph, Parabola(floor=0.3), optimizer=optax.sgd(0.25))


def test_adam_adds_l2_to_the_gradient_and_follows_its_schedule():
    adam, x = gcl.Adam(learning_rate=0.1, l2=1e-3, warmup_steps=2, decay_steps=4), np.ones(())
    state, moves = adam.init(x), []
    for _ in range(5):
        move, state = adam.update(0 * x, state, x)
        moves.append(-move)
    assert_allclose(moves, [0.05, 0.1, 0.1, 0.05, 0], atol=1e-5)  # AdamW would move by 1e-4.


def test_fit_many_equals_separate_fits(planted):
    keys, methods = jax.random.split(KEY, 2), [HOP, HOP.replace(temperature=0.02)]
    models = gcl.fit_many(keys, planted.graph, methods, steps=5)
    for key, method, model in zip(keys, methods, models, strict=True):
        alone = gcl.fit(key, planted.graph, method, steps=5)
        assert_allclose(model.losses, alone.losses, rtol=1e-4)
        assert_allclose(model.embed(planted.graph), alone.embed(planted.graph), atol=1e-4)
    with pytest.raises(ValueError, match="real-valued"):
        gcl.fit_many(keys, planted.graph, [HOP, HOP.replace(width=8)])


def test_each_of_many_runs_stops_by_itself(graph):
    optimizers = [gcl.Adam(learning_rate=rate) for rate in (0.3, 0.01)]
    early, late = gcl.fit_many(
        [KEY] * 2, graph, Parabola(patience=2), optimizer=optimizers, steps=30
    )
    assert len(early.losses) < len(late.losses) == 30


def test_bfloat16_rounds_products_and_keeps_float32_parameters(planted):
    exact, rounded = (
        gcl.fit(KEY, planted.graph, HOP, steps=5, precision=p) for p in ("float32", "bfloat16")
    )
    assert rounded.params["kernel"].dtype == np.float32
    assert 1e-6 < np.abs(rounded.losses / exact.losses - 1).max() < 0.01
    with gcl.devices.computing("bfloat16"):
        lowered = jax.jit(gcl.losses.info_nce).lower(np.eye(3), np.eye(3)).as_text()
    assert re.search(r"dot_general.*xbf16>, tensor<\w+xbf16>\) -> tensor<\w+xf32>", lowered)


def test_resuming_ends_like_an_unbroken_run(planted, tmp_path):
    def interrupt(step, loss):
        raise KeyboardInterrupt

    options, steps = {"steps": 9, "checkpoint": tmp_path / "run"}, []
    with pytest.raises(KeyboardInterrupt):
        gcl.fit(KEY, planted.graph, HOP, **options, callback=interrupt)
    resumed = gcl.fit(KEY, planted.graph, HOP, **options, callback=lambda n, _: steps.append(n))
    unbroken = gcl.fit(KEY, planted.graph, HOP, steps=9)
    assert steps[0] == 2
    assert_array_equal(resumed.losses, unbroken.losses)
    assert_array_equal(resumed.embed(planted.graph), unbroken.embed(planted.graph))
    with pytest.raises(ValueError, match="another key"):
        gcl.fit(jax.random.key(1), planted.graph, HOP, **options)
    with pytest.raises(ValueError, match="another method"):
        gcl.fit(KEY, planted.graph, HOP.replace(temperature=1), **options)


class Noisy(Parabola):
    """Carries a key in its state, and has a parameter for each edge."""

    def init(self, key, data):
        return {"x": jax.numpy.ones(()), "edges": data.weights}, {"key": key}

    def loss(self, params, state, key, data):
        key, noise_key = jax.random.split(state["key"])
        return (params["x"] - jax.random.normal(noise_key)) ** 2, {"key": key}


def test_resuming_checks_an_optax_optimiser_and_restores_a_key(graph, tmp_path):
    def fit(rate, steps=4, **options):
        optimizer = optax.adam(optax.cosine_decay_schedule(*rate))
        return gcl.fit(KEY, graph, Noisy(), optimizer=optimizer, steps=steps, **options)

    fit((0.1, 100), 1, checkpoint=tmp_path / "run")
    for other in ((0.2, 100), (0.1, 101)):
        with pytest.raises(ValueError, match="another optimizer"):
            fit(other, checkpoint=tmp_path / "run")
    assert_array_equal(fit((0.1, 100), checkpoint=tmp_path / "run").losses, fit((0.1, 100)).losses)


def test_a_parameter_for_each_edge_and_a_key_in_the_state_are_saved_and_loaded(graph, tmp_path):
    model = gcl.fit(KEY, graph, Noisy(), steps=2)
    gcl.save(tmp_path / "model", model)
    loaded = gcl.load(tmp_path / "model", Noisy())
    assert_array_equal(loaded.params["edges"], graph.weights)
    assert loaded.state["key"] == model.state["key"] != KEY
    assert_array_equal(loaded.embed(graph), model.embed(graph))


def test_a_checkpoint_of_format_1_resumes(graph, tmp_path):
    path = shutil.copy(FIXTURES / "checkpoint-1.safetensors", tmp_path)
    method, seen = gcl.dgi(width=2), []
    with pytest.raises(ValueError, match="another graph"):
        gcl.fit(KEY, graph.replace(weights=2 * graph.weights), method, checkpoint=path)
    model = gcl.fit(
        KEY, graph, method, steps=4, checkpoint=path, callback=lambda n, _: seen.append(n)
    )
    assert seen[0] == 2
    assert_allclose(model.losses, gcl.fit(KEY, graph, method, steps=4).losses, rtol=1e-5)


def test_checkpoint_of_format_2_resumes(planted, tmp_path):
    path, steps = shutil.copy(FIXTURES / "format-2/checkpoints/gca.safetensors", tmp_path), []
    method = gcl.gca(width=4, hidden=(4,), head_width=4)
    options = {"steps": 4, "checkpoint": path, "callback": lambda step, _: steps.append(step)}
    model = gcl.fit(0, planted.graph, method, **options)
    assert steps[0] == 3
    # The losses of an uninterrupted run in the release that wrote the checkpoint.
    assert_allclose(model.losses, [5.4730926, 5.4715366, 5.4683690, 5.4726171], rtol=1e-6)


def test_each_player_moves_in_turn_by_its_own_loss(graph):
    class Game(Parabola):
        def rivals(self):
            return {"y": lambda p, state, *_: ((p["y"] - 2 * p["x"]) ** 2, state)}

        def init(self, key, data):
            return {"x": jax.numpy.ones(()), "y": jax.numpy.zeros(())}, {}

        def loss(self, params, state, key, data):
            return params["x"] * params["y"], state

    x, y, by_x, by_y = 1, 0, 0, 0
    for _ in range(3):
        y -= 0.1 * (by_y := 0.5 * by_y + 2 * (y - 2 * x))
        x -= 0.1 * (by_x := 0.5 * by_x + y)
    params = gcl.fit(KEY, graph, Game(), optimizer=optax.sgd(0.1, 0.5), steps=3).params
    assert_allclose([params["x"], params["y"]], [x, y], rtol=1e-5)


def test_a_callback_sees_the_model_and_may_stop(graph):
    def callback(step, loss, model):
        models[step] = model
        if step == 6:
            raise StopIteration

    models, options = {}, {"optimizer": optax.sgd(0.25), "callback": callback, "callback_every": 3}
    model = gcl.fit(KEY, graph, Parabola(scaling="none"), **options)
    assert {step: m.params["x"] for step, m in models.items()} == {3: 1 / 8, 6: 1 / 64}
    assert_allclose(models[3].embed(graph), graph.host_features() / 8)
    assert len(model.losses) == 6


def test_a_warm_start_keeps_the_parameters_and_the_scaling(graph):
    old = gcl.fit(KEY, graph, Parabola(), optimizer=optax.sgd(0.25), steps=2)
    larger = graph.with_features(9 * graph.host_features())
    new = gcl.fit(KEY, larger, optimizer=optax.sgd(0.25), steps=1, start=old)
    assert (old.params["x"], new.params["x"]) == (1 / 4, 1 / 8)
    assert_allclose(new.embed(graph), old.embed(graph) / 2)
    with pytest.raises(ValueError, match="model of Parabola"):
        gcl.fit(KEY, graph, gcl.gca(), start=old)


@pytest.mark.parametrize("method", [gcl.mvgrl(width=4, hops=2), gcl.bgrl(width=4, patience=2)])
def test_early_stopping_works_with_64_bits(graph, method):
    with jax.enable_x64():
        model = gcl.fit(KEY, graph, method, steps=3)
        assert np.isfinite(model.embed(graph)).all() and len(model.losses) == 3


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Only Linux limits mappings")
def test_many_shapes_do_not_pile_up_memory_mappings(monkeypatch):
    def mappings(columns):
        gcl.fit(KEY, gcl.Graph.from_edges([0], [1], np.eye(2, columns)), Parabola(), steps=1)
        return Path("/proc/self/maps").read_text().count("\n")

    jax.clear_caches()
    counts = [mappings(columns) for columns in range(1, 4)]
    each = counts[2] - counts[1]
    monkeypatch.setattr(memory, "_MAX_NEW_MAPPINGS", 2 * each)
    monkeypatch.setattr(memory, "_min_mapping_count", counts[2])
    assert max(map(mappings, range(4, 16))) < counts[2] + 8 * each


def test_a_job_too_large_is_refused_with_the_way_out(planted, monkeypatch):
    with pytest.raises(ValueError, match="Lower `width`"):
        gcl.fit(KEY, planted.graph, gcl.gca(width=2**31 - 1))
    monkeypatch.setenv("JAXGCL_MEMORY_GB", "0.0002")
    with pytest.raises(ValueError, match="'minibatch'"):
        gcl.fit(KEY, planted.graph, gcl.gca(width=8, hidden=(), head_width=8))


def test_wrong_arguments_are_explained(planted, graph):
    for arguments, message in [
        ((0.5, graph), "jax.random.key"),
        ((KEY, planted), r"\.graph"),
        ((KEY, graph, gcl.gca), r"gcl.gca\(\)"),
    ]:
        with pytest.raises(TypeError, match=message):
            gcl.fit(*arguments)
    with pytest.raises(ValueError, match="6 feature columns"):
        gcl.fit(KEY, planted.graph, HOP, steps=0).embed(graph)


def test_untrained_is_step_zero(planted):
    start = gcl.fit(KEY, planted.graph, HOP, steps=3).untrained(KEY, planted.graph)
    expected = gcl.fit(0, planted.graph, HOP, steps=0).embed(planted.graph)  # KEY's seed is 0.
    assert_array_equal(start.embed(planted.graph), expected)


def test_the_estimator_clones_and_pickles(planted):
    estimator = clone(gcl.GraphEmbedding(HOP, steps=3)).set_params(method__temperature=0.7)
    assert estimator.get_params()["method__temperature"] == 0.7
    z = estimator.fit_transform(planted.graph)
    direct = gcl.fit(KEY, planted.graph, HOP.replace(temperature=0.7), steps=3)
    assert_array_equal(z, direct.embed(planted.graph))
    assert_array_equal(pickle.loads(pickle.dumps(estimator)).transform(planted.graph), z)


def test_imports_are_lazy():
    code = (
        "import sys, jaxgcl, jaxgcl.cli; assert 'jax' not in sys.modules;"
        "jaxgcl.fit, jaxgcl.gca; assert 'pandas' not in sys.modules;"
        "[getattr(jaxgcl, name) for name in jaxgcl.__all__]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
