"""`Model.apply`, and the model as a pytree."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgcl as gcl
from tests.serialization.test_format_2 import EXPECTED, FIXTURES, build_graph

apply_model = jax.jit(gcl.Model.apply)


@pytest.mark.parametrize(
    "name",
    [
        *("hop-dense", "hop-sparse", "hop-bare", "hop-directed", "gca-dense", "gca-bare"),
        *("asp-sparse", "asp-dense", "graphmae-sparse", "infograph-union"),
    ],
)
def test_apply_matches_stored_embeddings(name):
    graph = build_graph(name.partition("-")[2], is_grown=True).upload()
    actual = apply_model(gcl.load(FIXTURES / f"{name}.safetensors"), graph)
    assert_allclose(actual[: len(EXPECTED[name])], EXPECTED[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["hop-typed", "links-typed"])
def test_apply_refuses_types_and_link_methods(name):
    with pytest.raises(ValueError, match=r"model\.method\.prepare"):
        gcl.load(FIXTURES / f"{name}.safetensors").apply(build_graph("typed", is_grown=True))


def test_apply_gives_nan_where_embed_refuses_unrelated_edges():
    model, graph = gcl.load(FIXTURES / "hop-bare.safetensors"), build_graph("bare", is_grown=True)
    unrelated = graph.with_edges(gcl.Edges(*np.random.default_rng(0).integers(60, size=(2, 250))))
    assert np.isnan(apply_model(model, unrelated.upload())).any(1).all()
    with pytest.raises(ValueError, match="do not follow those positions"):
        model.embed(unrelated)


def test_gradient_in_edge_weights_matches_finite_differences():
    model = gcl.load(FIXTURES / "hop-dense.safetensors")
    graph = build_graph("dense", is_grown=True).upload()

    def compute_total(weights):
        return jax.numpy.sin(model.apply(graph.replace(weights=weights))[:60]).sum()

    direction = graph.weights * np.random.default_rng(0).normal(size=graph.weights.shape)
    changed = (compute_total(graph.weights + step * direction) for step in (0.01, -0.01))
    actual = np.sum(jax.grad(compute_total)(graph.weights) * direction)
    assert_allclose(actual, np.subtract(*changed) / 0.02, rtol=1e-2)


def test_tree_map_keeps_the_order_of_types_and_relations():
    model = jax.tree.map(lambda x: x, gcl.load(FIXTURES / "hop-typed.safetensors"))
    assert_allclose(model.embed(build_graph("typed", True)), EXPECTED["hop-typed"], atol=1e-4)


def test_embeddings_are_float32_whatever_the_parameters(planted):
    encoder = gcl.nn.Functions(
        lambda *_: np.float32(1), lambda p, g: (p * g.features).astype(p.dtype)
    )
    model = gcl.fit(0, planted.graph, gcl.dgi(encoder=encoder), steps=0)
    for dtype in ("bfloat16", "float64"):
        with jax.enable_x64(dtype == "float64"):
            params = jax.tree.map(lambda x, dtype=dtype: jax.numpy.asarray(x, dtype), model.params)
            assert (
                dataclasses.replace(model, params=params).embed(planted.graph).dtype == np.float32
            )


def test_default_method_downloads_no_node_matrix_before_the_result(monkeypatch):
    planted, shapes = gcl.datasets.planted(300, columns=32, noise=0.5).graph, []
    graph = gcl.HostGraph.of(gcl.Edges(*planted.adjacency().nonzero()), planted.host_features())

    def record_shapes(convert):
        def convert_and_record(tree, *args, **kwargs):
            arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
            shapes.extend(x.shape for x in arrays if x.ndim == 2 and len(x) >= 300)
            return convert(tree, *args, **kwargs)

        return convert_and_record

    for module, name in ((np, "array"), (np, "asarray"), (jax, "device_get")):
        monkeypatch.setattr(module, name, record_shapes(getattr(module, name)))
    model = gcl.fit(0, graph, gcl.hop(width=64), steps=2)
    assert shapes == []
    model.embed(graph)
    assert shapes == [(320, 64)]
