"""Converters between `Graph` and other libraries' graphs. They run on the host."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
lazy import jraph

from jaxgcl.graph import validation
from jaxgcl.graph.edges import Edges
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import HostGraph, to_host_graph
from jaxgcl.graph.validation import MatrixLike
from jaxgcl.ops.padding import pad_rows

__all__ = ["from_jraph", "from_networkx", "from_pyg", "from_scipy", "to_jraph", "with_membership"]
_log = logging.getLogger(__name__)


def from_scipy(
    adjacency: MatrixLike, features: MatrixLike | None = None, *, directed: bool = False
) -> Graph:
    """Convert a square matrix whose entry `[i, j]` is the weight of the edge from i to j."""
    coo = sp.coo_array(adjacency)
    if coo.ndim != 2 or coo.shape[0] != coo.shape[1]:
        raise ValueError(f"`adjacency` has shape {coo.shape}, but must be square.")
    return Graph.from_edges(coo.row, coo.col, features, coo.data, directed, num_nodes=coo.shape[0])


def from_networkx(
    network: Any, features: MatrixLike | None = None, *, weight: str | None = "weight"
) -> Graph:
    """Convert a NetworkX graph of any kind. Rows follow the order of `network.nodes`, the ids.

    Args:
        network: The graph.
        features: A matrix in that order, or the name of a node attribute, or None.
        weight: The edge attribute that holds weights. An edge without it weighs 1.
    """
    number = {node: i for i, node in enumerate(network.nodes)}
    if isinstance(features, str):
        rows = dict(network.nodes(data=features))
        if missing := [node for node, row in rows.items() if row is None]:
            raise ValueError(f"Node {missing[0]!r} has no attribute {features!r}.")
        features = np.stack([np.atleast_1d(row) for row in rows.values()])
    edges = list(network.edges(data=True))
    senders, receivers = ([number[edge[end]] for edge in edges] for end in range(2))
    weighted = any(weight in attributes for *_, attributes in edges)
    weights = [attributes.get(weight, 1) for *_, attributes in edges] if weighted else None
    ids = np.array(list(number) if all(type(x) is int for x in number) else list(map(str, number)))
    edge_list = Edges(senders, receivers, weights)  # type: ignore[arg-type]
    nodes = validation.validate_features(features, len(number))
    ids = ids if ids.dtype.kind == "i" else ids.astype(object)
    return HostGraph.of(edge_list, nodes, directed=network.is_directed(), ids=ids).graph


def from_pyg(data: Any, *, directed: bool = False, weighted: bool | None = None) -> Any:
    """Convert PyTorch Geometric's `Data` or `Batch` to a `Graph`, or `HeteroData` to a `HostGraph`.

    Edges come from `edge_index` or `adj_t`, and weights from `edge_weight` or that matrix.

    Args:
        data: Its `x` are the features. A `Batch` becomes a union.
        directed: Whether the two directions of an edge are distinct.
        weighted: Whether `edge_attr` holds weights, or edge features; see `from_jraph`.
    """
    if not hasattr(data, "node_types"):
        edges, x = _read_pyg_edges(data, weighted), _get_array(data, "x")
        host = HostGraph.of(edges, data.num_nodes if x is None else x, directed=directed)
        membership = _get_array(data, "batch")
        return (host if membership is None else with_membership(host, membership)).upload()
    stores = {name: data[name] for name in data.node_types}
    nodes = {n: s.num_nodes if (x := _get_array(s, "x")) is None else x for n, s in stores.items()}
    first = dict(zip(stores, np.cumsum([0, *(s.num_nodes for s in stores.values())]), strict=False))
    # `ToUndirected` mirrors each relation, which an undirected graph does by itself.
    mirrors = {(b, f"rev_{verb}", a) for a, verb, b in data.edge_types if not directed}
    edge_types = [edge_type for edge_type in data.edge_types if edge_type not in mirrors]
    parts = [_read_pyg_edges(data[edge_type], weighted) for edge_type in edge_types]
    for edge_type, part in zip(edge_types, parts, strict=True):
        for end, name in zip(part[:2], edge_type[::2], strict=False):
            validation.validate_indices("-".join(edge_type), end, stores[name].num_nodes)
    senders, receivers = (
        np.concatenate(
            [
                np.zeros(0, int),
                *(p[i] + first[k[2 * i]] for k, p in zip(edge_types, parts, strict=True)),
            ]
        )
        for i in range(2)
    )
    edges = Edges(
        senders, receivers, relations=np.repeat(np.arange(len(parts)), [len(p[0]) for p in parts])
    )
    if any(p.weights is not None for p in parts):
        weights = [np.ones(len(p[0])) if p.weights is None else p.weights for p in parts]
        edges = edges._replace(weights=np.concatenate(weights))
    if any(p.features is not None for p in parts):  # Each relation has columns of its own.
        blocks = [np.zeros((len(p[0]), 0)) if p.features is None else p.features for p in parts]
        edges = edges._replace(features=sp.block_diag(list(map(sp.coo_array, blocks))))
    return HostGraph.of(edges, nodes, directed=directed, relations=list(map("-".join, edge_types)))


def from_jraph(
    graphs: Any, *, directed: bool = False, padded: bool = False, weighted: bool | None = None
) -> Graph:
    """Convert a `GraphsTuple`. A batch becomes one union, whose `membership` tells them apart.

    Args:
        graphs: Its `nodes` are the features.
        directed: Whether the two directions of an edge are distinct.
        padded: It came from `jraph.pad_with_graphs`. A tuple does not record that.
        weighted: Whether `edges` holds weights, or edge features. By default, one number for each
            edge is its weight, unless these look like codes: whole numbers among which is 0, or a
            column of integers. Negative numbers are features too.
    """

    graphs = jax.device_get(jraph.unpad_with_graphs(graphs) if padded else graphs)
    if isinstance(graphs.nodes, dict):
        raise ValueError(f"`nodes` holds {list(graphs.nodes)}. Join them into one matrix first.")
    if not isinstance(edge_values := graphs.edges, dict):
        weights, columns = _split_edge_values(edge_values, weighted)
    else:
        others = [np.c_[x] for name, x in sorted(edge_values.items()) if name != "weights"]
        weights = edge_values.get("weights")
        columns = np.hstack(others) if others else None
    ends, count = (graphs.senders, graphs.receivers), int(graphs.n_node.sum())
    senders, receivers = ([], []) if graphs.senders is None else ends
    graph = Graph.from_edges(
        senders, receivers, graphs.nodes, weights, directed, num_nodes=count, edge_features=columns
    )
    return with_membership(graph, np.repeat(np.arange(len(graphs.n_node)), graphs.n_node))


def to_jraph(graph: Graph | HostGraph) -> Any:
    """Return an unpadded `GraphsTuple`, with dense features as `nodes` and weights as `edges`.

    With edge features, `edges` is a dictionary of `"weights"` and `"features"`.
    """

    host = to_host_graph(graph)
    x, edges = host.host_features(), host.cleaned.adjacency.tocoo(copy=True)
    membership = np.zeros(x.shape[0], int) if host.membership is None else host.membership
    n_node, values = np.bincount(membership), edges.data
    if host.edges.features is not None:
        values = {"weights": values, "features": host.edges.features_between(*edges.coords)}
    return jraph.GraphsTuple(
        nodes=x.toarray() if sp.issparse(x) else x,  # type: ignore[union-attr]
        edges=values,
        senders=edges.row,
        receivers=edges.col,
        globals=None,
        n_node=n_node,
        n_edge=np.bincount(membership[edges.row], minlength=len(n_node)),
    )


def with_membership[G: (Graph, HostGraph)](graph: G, membership: Any) -> G:
    """Mark a graph as a union of separate graphs, given each node's graph in rising order."""
    membership = np.asarray(membership)
    if len(membership) != graph.num_nodes or (np.diff(membership, prepend=0) < 0).any():
        raise ValueError("`membership` must give each node's graph, from 0 and in rising order.")
    edges = graph.adjacency().tocoo()
    if (bad := np.flatnonzero(membership[edges.row] != membership[edges.col])).size:
        i, j = edges.row[bad[0]], edges.col[bad[0]]
        raise ValueError(f"An edge joins nodes {i} and {j}, which are in different graphs.")
    if isinstance(graph, Graph):
        membership = jax.device_put(pad_rows(membership, len(graph.node_mask), -1, np.int32))
    return dataclasses.replace(graph, membership=membership)


def _split_edge_values(values: Any, weighted: bool | None) -> tuple[Any, Any]:
    if values is None or not np.size(values):
        return None, None
    values = values.toarray() if sp.issparse(values) else np.asarray(values)
    single = values.size == len(values)
    if weighted and not single:
        raise ValueError(f"`weighted` needs one number for each edge, not shape {values.shape}.")
    if weighted is None and single:
        is_integer = values.dtype.kind != "f" or (values % 1 == 0).all()
        codes = (is_integer and not values.all()) or (values.dtype.kind != "f" and values.ndim > 1)
        weighted = not codes and not (values < 0).any()
        _log.info(
            "The edges' numbers are %s; see `weighted`.", "weights" if weighted else "features"
        )
    return (values.ravel(), None) if weighted else (None, values.reshape(len(values), -1))


def _read_pyg_edges(store: Any, weighted: bool | None) -> Edges:
    ends, weights, more = (_get_array(store, x) for x in ("edge_index", "edge_weight", "edge_attr"))
    if ends is None and (matrix := getattr(store, "adj_t", None)) is not None:
        (*ends, values) = _list_entries(matrix)
        ends = ends[::-1]
        if values is not None and values.ndim > 1:
            more = values
        elif weights is None and values is not None and (values != 1).any():
            weights = values
            more = None if np.array_equal(values, np.ravel(more)) else more
    edge_values, columns = _split_edge_values(more, weights is None and weighted)
    senders, receivers = np.zeros((2, 0), int) if ends is None else ends
    return Edges(senders, receivers, edge_values if weights is None else weights, columns)


def _get_array(store: Any, name: str) -> Any:
    """Return a tensor as a NumPy array or, if it is sparse, as a SciPy one."""
    if (tensor := getattr(store, name, None)) is None:
        return None
    if "sparse" not in str(getattr(tensor, "layout", "")):
        return _to_numpy(tensor)
    *coordinates, values = _list_entries(tensor)
    return sp.coo_array((values, coordinates), tensor.shape)


def _to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if "bfloat16" in str(getattr(tensor, "dtype", "")) else tensor).numpy()


def _list_entries(matrix: Any) -> list[Any]:
    """Return the rows, columns and values of a sparse tensor, or of a `SparseTensor`."""
    if hasattr(matrix, "coo"):
        return [None if x is None else _to_numpy(x) for x in matrix.coo()]
    matrix = matrix.detach().cpu().to_sparse_coo().coalesce()
    return [*matrix.indices().numpy(), _to_numpy(matrix.values())]
