from types import SimpleNamespace

import jraph
import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from jaxgcl import interop
from jaxgcl.graph.host_graph import to_host_graph
from tests.formulas import incoming


def assert_same(a, b):
    assert_array_equal(incoming(a), incoming(b))
    assert_array_equal(a.host_features(), b.host_features())


def test_scipy_and_networkx(graph):
    x = graph.host_features()
    assert_same(interop.from_scipy(graph.adjacency(), x, directed=True), graph)
    network = nx.from_scipy_sparse_array(graph.adjacency(), create_using=nx.DiGraph)
    nx.set_node_attributes(network, dict(enumerate(x)), "x")
    named = interop.from_networkx(nx.relabel_nodes(network, "n{}".format), "x")
    assert_same(named, graph)
    assert to_host_graph(named).ids[:2].tolist() == ["n0", "n1"]


def tensor(x):
    """What the converter uses of a PyTorch tensor, dense or sparse."""
    stub = SimpleNamespace(numpy=lambda: np.asarray(x), layout="torch.strided")
    stub.detach = stub.cpu = stub.to_sparse_coo = stub.coalesce = lambda: stub
    if sp.issparse(x):
        stub.layout, stub.shape, coo = "torch.sparse_csr", x.shape, x.tocoo()
        stub.values, stub.indices = lambda: tensor(coo.data), lambda: tensor(coo.coords)
    return stub


def store(num_nodes=None, **arrays):
    return SimpleNamespace(num_nodes=num_nodes, **{name: tensor(x) for name, x in arrays.items()})


def test_anything_shaped_like_pyg_data(graph):
    edges, x = graph.adjacency().tocoo(), graph.host_features()
    for data in (
        store(30, x=x, edge_index=edges.coords, edge_weight=edges.data),
        store(30, x=x, edge_index=edges.coords, edge_attr=edges.data[:, None]),
        store(30, x=x, adj_t=edges.T),
    ):
        assert_same(interop.from_pyg(data, directed=True), graph)
    data = store(30, x=x, edge_index=edges.coords, edge_attr=np.stack(edges.coords, 1))
    typed = interop.from_pyg(data, directed=True)
    assert_array_equal(typed.edge_features[: edges.nnz, 0], typed.senders[: edges.nnz])


def test_anything_shaped_like_hetero_data():
    class Hetero(dict):
        node_types = ("user", "item")
        edge_types = (
            ("user", "rates", "item"),
            ("item", "rev_rates", "user"),
            ("user", "knows", "user"),
        )

    rates = store(edge_index=[[0, 1], [2, 0]], edge_attr=[2.5, 4.0])
    stores = store(2), store(3, x=np.eye(3)), rates, None, store(edge_index=[[0], [1]])
    host = interop.from_pyg(Hetero(zip(Hetero.node_types + Hetero.edge_types, stores, strict=True)))
    assert host.types.tolist() == ["user"] * 2 + ["item"] * 3
    assert host.relations == ("user-rates-item", "user-knows-user")
    assert host.adjacency("user-rates-item").toarray()[:2, 2:].tolist() == [[0, 0, 2.5], [4, 0, 0]]
    assert host.num_edges == 3


@pytest.mark.parametrize("codes", [[[0], [1], [2]], [0.0, 1.0, 2.0], [[1], [2], [3]]])
def test_jraph_type_codes_are_edge_features_and_come_back(codes):
    ends, sizes = (np.arange(1, 4), np.arange(3)), (np.array([4]), np.array([3]))
    given = jraph.GraphsTuple(np.eye(4), np.array(codes), *ends, None, *sizes)
    for graphs in (given, interop.to_jraph(interop.from_jraph(given, directed=True))):
        graph = interop.from_jraph(graphs, directed=True)
        assert graph.weights[:4].tolist() == [1, 1, 1, 0]
        assert_array_equal(graph.edge_features[:3, 0], np.ravel(codes))
    assert interop.from_jraph(given, directed=True, weighted=True).weights.sum() == np.sum(codes)


def test_jraph_round_trip_through_a_padded_batch(graph):
    single = interop.to_jraph(graph)
    assert_same(interop.from_jraph(single, directed=True), graph)
    batch = jraph.pad_with_graphs(jraph.batch_np([single, single]), 100, 500, 5)
    union = interop.from_jraph(batch, directed=True, padded=True)
    assert union.membership[:60].tolist() == [0] * 30 + [1] * 30
    for part in jraph.unbatch_np(interop.to_jraph(union)):
        assert_same(interop.from_jraph(part, directed=True), graph)


def test_an_edge_between_two_graphs_is_refused(graph):
    with pytest.raises(ValueError, match="different graphs"):
        interop.with_membership(graph, np.arange(30) // 15)
