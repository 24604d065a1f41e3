"""The contract that every method keeps, and what is particular to some."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import scipy.sparse as sp
from numpy.linalg import matrix_power
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl import training
from tests import formulas

KEY = jax.random.key(0)
SMALL = {
    "width": 16,
    "hidden": (16,),
    "head_width": 8,
    "neighbours": 5,
    "long_hops": 3,
    "layers": 2,
}


def small(name, **settings):
    method = gcl.methods.named(name)()
    return method.replace(**{k: v for k, v in SMALL.items() if k in method.to_dict()} | settings)


def union(count, **options):
    """Separate graphs of ten nodes, whose features depend on their class."""
    rng = np.random.default_rng(0)
    parts = [(rng.integers(10, size=(2, 15)), rng.normal(i % 3, 1, (10, 6))) for i in range(count)]
    edges = np.hstack([e + 10 * i for i, (e, _) in enumerate(parts)])
    graph = gcl.Graph.from_edges(*edges, np.vstack([x for _, x in parts]), **options)
    return gcl.interop.with_membership(graph, np.arange(10 * count) // 10)


CASES = {name: small(name) for name in gcl.methods.BY_NAME} | {
    "graphmae": small("graphmae", heads=2, hidden=()),
    "gca, sampled": small("gca", training="sampled", sample_size=32, centrality="pagerank"),
    "gca, minibatch": small("gca", training="minibatch", batch_size=32, fanouts=(3, 2)),
    "graphmae, minibatch": small(
        "graphmae", training="minibatch", batch_size=32, encoder="gcn", hidden=()
    ),
    "asp, random views": small("asp", dropout_by="entry", dropout=0.2, edge_rates=(0.1, 0.2)),
    "asp, minibatch": small("asp", training="minibatch", sample_size=32, variant="heterophilous"),
}


@pytest.mark.parametrize("case", CASES)
def test_contract(case, tmp_path):
    def fit(key, graph, steps=60, **options):
        optimizer = gcl.Adam(learning_rate=3e-3)
        return gcl.fit(key, graph, CASES[case], steps=steps, optimizer=optimizer, **options)

    graph = union(11)
    model = fit(KEY, graph)
    z = model.embed(graph)
    assert len(z) == (11 if isinstance(model.method, gcl.methods.WholeGraphs) else 110)
    assert model.losses[-10:].mean() < model.losses[:10].mean()

    fit(KEY, graph, 7, checkpoint=tmp_path / "run", checkpoint_seconds=0)
    seen = []
    resumed = fit(KEY, graph, checkpoint=tmp_path / "run", callback=lambda n, _: seen.append(n))
    assert seen[0] == 8
    assert_array_equal(resumed.embed(graph), z)
    assert not np.allclose(fit(jax.random.key(1), graph).embed(graph), z)

    wider = union(11, pad_to=150)
    assert_allclose(fit(KEY, wider).losses[:5], model.losses[:5], rtol=1e-4, atol=1e-5)
    assert_allclose(model.embed(wider), z, rtol=1e-4, atol=1e-4)

    gcl.save(tmp_path / "model", model)
    loaded = gcl.load(tmp_path / "model")
    assert loaded.method == model.method
    assert_array_equal(loaded.embed(union(11)), z)

    grown = loaded.embed(union(12))
    assert len(grown) > len(z)
    if not case.startswith("asp"):  # There, new nodes become old nodes' attribute neighbours.
        assert_allclose(grown[: len(z)], z, rtol=1e-4, atol=1e-4)

    job = model.method, gcl.Adam(learning_rate=3e-3)
    data = model.method.prepare(model.statistics, graph)
    first = fit(KEY, graph, 0)
    start = jax.eval_shape(training.init, *job, KEY, data)
    if case in gcl.methods.BY_NAME:  # A step is a gradient, here under `jit` and `vmap`.

        def step(key, scale):
            moved = jax.tree.map(lambda x: scale * x + (1 - scale) / 10, first.params)
            begun = training.begin(*job, moved, first.state)
            return training.step(*job, begun, key, data)[1]

        same, other = jax.jit(jax.vmap(step))(jax.numpy.stack([KEY] * 2), np.array([1, -0.5]))
        assert_allclose(same, model.losses[0], rtol=1e-4, atol=1e-5)
        assert np.isfinite(other) and other != same

        def loss(scale):
            params = optax.tree.scale(scale, first.params)
            return model.method.loss(params, first.state, KEY, data)[0]

        jax.eval_shape(jax.jacfwd(loss), 1.0)  # No part allows only reverse mode.
    export = jax.export.export(jax.jit(training.run), platforms=["tpu", "cuda"])
    assert "callback" not in export(*job, start, KEY, data, 1).mlir_module()


@pytest.mark.parametrize("encoder", ["mlp", "sgc", "graphsage", "gin", "gat"])
def test_any_encoder_trains_in_a_two_view_method(encoder):
    model = gcl.fit(KEY, union(11), small("cca_ssg", encoder=encoder), steps=20)
    assert model.losses[-5:].mean() < model.losses[:5].mean()


@pytest.mark.parametrize("method", [small("hop"), small("gca"), small("asp")], ids=type)
def test_awkward_graphs_give_finite_embeddings(method):
    rng = np.random.default_rng(0)
    edges, x = rng.integers(20, size=(2, 40)), rng.normal(size=(30, 4))
    graphs = [
        gcl.Graph.from_edges([], [], x),
        gcl.Graph.from_edges(*edges, x * [1e-20, 1e20, 0, 1]),
        gcl.Graph.from_edges(*edges, x * 0),
        gcl.Graph.from_edges(*edges, x, rng.lognormal(9, 3, 40)),
        gcl.Graph.from_edges(*edges, num_nodes=30),
        gcl.Graph.from_edges([], [], x[:1]),
    ]
    for graph in graphs:
        z = gcl.fit(KEY, graph, method, steps=3).embed(graph)
        assert z.shape == (graph.num_nodes, 16)
        assert np.isfinite(z).all()


@pytest.mark.parametrize("homophily", [0.8, 0.1])
def test_the_default_stays_near_the_best_baseline_whether_neighbours_are_alike_or_not(homophily):
    data = gcl.datasets.planted(3000, homophily=homophily, columns=64, noise=3)

    def accuracy(z):
        return gcl.evaluate.linear_probe(z, data.labels, data.splits[:3]).accuracy.mean()

    best = max(accuracy(z) for _, z in gcl.evaluate.baselines(data.graph))
    assert accuracy(gcl.fit(KEY, data.graph, steps=50).embed(data.graph)) > best - 2


def test_the_default_ignores_the_unit_of_weights_and_how_features_are_stored():
    x, edges = sp.random_array((60, 30), density=0.1, rng=0), np.arange(120).reshape(2, 60) % 57
    weights = np.linspace(1, 3, 60)
    graphs = [
        gcl.Graph.from_edges(*edges, x, weights),
        gcl.Graph.from_edges(*edges[::-1], x.toarray(), 1e-6 * weights),
    ]
    a, b = (gcl.fit(KEY, g, small("hop"), steps=5).embed(g) for g in graphs)
    assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "precomputed", "centred"),
    list(itertools.product(["homophilous", "heterophilous"], [True, False], [True, False])),
)
def test_asp_matches_the_papers_equations(graph, variant, precomputed, centred):
    weights, edge_rate = (0.5, 2, 3), 0 if precomputed else 1e-9
    method = small("asp", variant=variant, scaling="none", dropout=0, loss_weights=weights)
    model = gcl.fit(KEY, graph, method.replace(edge_rates=(edge_rate, 0), centred=centred), steps=0)
    data = model.method.prepare(model.statistics, graph)
    assert (data.propagated is not None) == precomputed

    x, s = graph.host_features(), formulas.operator(graph)
    near = np.argsort(9 * np.eye(30) - formulas.unit(x) @ formulas.unit(x).T)[:, :5]
    a = (near[:, :, None] == np.arange(30)).any(1)
    s_f = formulas.normalised(a | a.T)
    local, far = (s @ s, s) if variant == "homophilous" else (np.eye(30), s_f)
    x = (x - x.mean(0)) / (x - x.mean(0)).std() if centred else x

    def views(theta):
        a, o, g = (np.c_[x, np.ones(30)] @ t for t in theta)
        return local @ a, local @ a + s_f @ a, local @ o, matrix_power(far, 3) @ g

    def total(theta):
        h = views(theta)
        return np.dot(
            weights, [formulas.asp_loss(h[i], h[j], 1) for i, j in [(0, 1), (2, 3), (0, 2)]]
        )

    def stacked(params):
        return np.stack([params[name] for name in ("attribute", "plain", "structure")])

    loss = jax.jit(jax.value_and_grad(model.method.loss, has_aux=True))
    (value, _), gradient = loss(model.params, {}, KEY, data)
    assert_allclose(value, total(stacked(model.params)), rtol=1e-5)
    formulas.assert_gradient(total, stacked(model.params), stacked(gradient))
    assert_allclose(model.embed(graph), sum(views(stacked(model.params))[1:]), atol=1e-5)


def test_plain_asp_does_not_train_its_accuracy_away_where_columns_share_a_mean(data_folder):
    graph, labels, splits = gcl.datasets.load("amazon-photo")
    z = gcl.fit(KEY, graph, gcl.asp(width=64, sample_size=256)).embed(graph)
    assert gcl.evaluate.linear_probe(z, labels, splits[:2]).validation.mean() > 92


@pytest.mark.parametrize(("columns", "components"), [(1000, None), (10_000, 256)])
def test_asp_reduces_features_only_if_they_are_too_many_to_hold(columns, components):
    graph = gcl.Graph.from_edges([0], [1], sp.eye_array(60_000, columns))
    assert gcl.asp(variant="homophilous").configure(graph).components == components


def test_only_plain_gca_with_a_built_in_encoder_reduces_wide_features(graph):
    wide = graph.with_features(sp.random_array((30, 300), density=0.1, rng=0))
    model = gcl.fit(KEY, wide, small("gca"), steps=2)
    assert model.method.components == 256
    assert model.statistics["features"].basis.directions.shape == (300, 30)
    assert gcl.gca().configure(graph).components is None
    own, preset = gcl.gca(encoder=gcl.nn.GCN((4,))), gcl.presets.load("gca", "cora").method
    for method in (own, preset, gcl.gca(components=None)):
        assert method.configure(wide).components is None


def test_an_ablated_asp_loss_is_not_computed(graph):
    model = gcl.fit(KEY, graph, small("asp", loss_weights=(1, 0, 0)), steps=0)
    assert model.method.prepare(model.statistics, graph).losses == (0,)


@pytest.mark.parametrize(("homophily", "variant"), [(0.9, "homophilous"), (0.1, "heterophilous")])
def test_asp_chooses_its_variant_and_says_so(homophily, variant, caplog):
    graph = gcl.datasets.planted(600, homophily=homophily, noise=3).graph
    with caplog.at_level("INFO", "jaxgcl"):
        assert gcl.asp().configure(graph).variant == variant
    assert f"its {variant} variant" in caplog.text


@pytest.mark.parametrize(
    ("nodes", "expected"), [(100, "exact"), (10_000, "sampled"), (100_000, "minibatch")]
)
def test_only_plain_defaults_choose_to_sample(nodes, expected):
    graph = gcl.Graph.from_edges([0], [1], num_nodes=nodes)
    assert gcl.gca().configure(graph).training == expected
    assert gcl.presets.load("gca", "cora").method.configure(graph).training == "exact"


def test_every_preset_loads():
    pairs = [(m, d) for m in gcl.methods.BY_NAME for d in gcl.presets.available(m)]
    assert {d for _, d in pairs} <= {*gcl.datasets.NAMES, *gcl.datasets.COLLECTIONS}
    assert all(gcl.presets.load(*pair).steps > 0 for pair in pairs)
    assert len(gcl.presets.available("asp")) == 7
    photo = gcl.presets.load("grace", "amazon-photo")
    assert (photo.optimizer.learning_rate, photo.optimizer.l2) == (0.1, 1e-5)
    assert not photo.method.adaptive_edges
    with pytest.raises(ValueError, match="presets for"):
        gcl.presets.load("gca", "texas")


@pytest.mark.parametrize(
    "settings",
    [
        {"centrality": "closeness"},
        {"temperature": 0},
        {"temperature": float("nan")},
        {"edge_rates": (0.1, 1.5)},
        {"edge_rates": 0.1},
        {"width": 2.5},
        {"encoder": "resnet"},
        {"adaptive_edges": "no"},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}` is"):
        gcl.gca(**settings)


def test_a_subclass_may_change_a_default_without_its_annotation():
    class Cold(gcl.methods.GCA):
        temperature = 0.1

    assert (Cold().temperature, Cold(temperature=2).temperature) == (0.1, 2)
    assert 0.1 in jax.tree.leaves(Cold())
    with pytest.raises(ValueError, match="`temperature` is -1"):
        type("Frozen", (Cold,), {"temperature": -1})()


def test_the_shapes_in_signatures_hold():
    subprocess.run([sys.executable, "-c", "from tests import shapes; shapes.main()"], check=True)
