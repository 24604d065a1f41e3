"""Readers for the formats in which public graphs are published."""

import codecs
import collections
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from jaxgcl.datasets.dataset import Dataset
from jaxgcl.datasets.download import fetch
from jaxgcl.evaluate.splits import Split, random_splits, splits_from_masks
from jaxgcl.graph.graph import Graph

_PARTS = ("train", "val", "test")


class _Unpickler(pickle.Unpickler):
    """Builds arrays, sparse matrices and lists, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "dtype"): np.dtype,
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("scipy", "csr_matrix"): sp.csr_matrix,
            ("collections", "defaultdict"): collections.defaultdict,
            ("__builtin__", "list"): list,
            ("builtins", "list"): list,
            ("_codecs", "encode"): lambda text, _: codecs.latin_1_encode(text)[0],
        }
        if (key := (module.split(".")[0], name)) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and may only hold arrays")
        return allowed[key]


def _unpickled(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _Unpickler(file, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"Refusing {path}: {error}. Replace it with the upstream file.") from None


def _from_lists(neighbours: dict[int, list[int]]) -> tuple[np.ndarray, np.ndarray]:
    senders = np.repeat(list(neighbours), [len(row) for row in neighbours.values()])
    return senders, np.array([node for row in neighbours.values() for node in row], int)


def planetoid(name: str, directed: bool) -> Dataset:
    """Read a citation graph with its public split."""
    allx, ally, tx, ty, y, links = (
        _unpickled(fetch("planetoid", f"ind.{name}.{part}"))
        for part in ("allx", "ally", "tx", "ty", "y", "graph")
    )
    test = np.loadtxt(fetch("planetoid", f"ind.{name}.test.index"), int)
    # Test rows are stored in another order, and CiteSeer lacks some, which stay zero.
    nodes, n = np.r_[: len(ally), test], test.max() + 1
    stored, labels = sp.vstack([allx, tx]).tocoo(), np.zeros(n, int)
    labels[nodes] = np.vstack([ally, ty]).argmax(1)
    features = sp.coo_array((stored.data, (nodes[stored.row], stored.col)), (n, stored.shape[1]))
    split = Split(np.arange(len(y)), len(y) + np.arange(500), np.sort(test))
    return Dataset(Graph.from_edges(*_from_lists(links), features, None, directed), labels, [split])


def geom_gcn(name: str, directed: bool) -> Dataset:
    """Read a WebKB or Actor graph with its ten 48/32/20 splits."""
    table = np.loadtxt(
        fetch("geom-gcn", f"new_data/{name}/out1_node_feature_label.txt"), object, skiprows=1
    )
    table = table[np.argsort(table[:, 0].astype(int))]
    rows = [list(map(int, cell.split(","))) for cell in table[:, 1]]
    if name == "film":  # Its rows list their non-zero columns.
        nodes, columns = _from_lists(dict(enumerate(rows)))
        features = sp.csr_array((np.ones(len(nodes)), (nodes, columns))) > 0
    else:
        features = sp.csr_array(np.array(rows))
    edges = np.loadtxt(fetch("geom-gcn", f"new_data/{name}/out1_graph_edges.txt"), int, skiprows=1)
    splits = []
    for i in range(10):
        with np.load(fetch("geom-gcn", f"splits/{name}_split_0.6_0.2_{i}.npz")) as file:
            splits += splits_from_masks(*(file[f"{part}_mask"] for part in _PARTS))
    graph = Graph.from_edges(edges[:, 0], edges[:, 1], features, None, directed)
    return Dataset(graph, table[:, 2].astype(int), splits)


def gnn_benchmark(name: str, directed: bool) -> Dataset:
    """Read an Amazon or Coauthor graph, with binary features and twenty random 10/10/80 splits."""
    with np.load(fetch("gnn-benchmark", f"{name}.npz")) as file:
        adjacency, counts = (
            sp.csr_array(
                (file[f"{m}_data"], file[f"{m}_indices"], file[f"{m}_indptr"]), file[f"{m}_shape"]
            )
            for m in ("adj", "attr")
        )
        labels = file["labels"]
    senders, receivers = adjacency.nonzero()
    graph = Graph.from_edges(senders, receivers, counts > 0, None, directed)
    return Dataset(graph, labels, random_splits(labels))


def heterophilous(name: str, directed: bool) -> Dataset:
    """Read a graph of Platonov et al. with its ten splits."""
    with np.load(fetch("heterophilous", f"{name}.npz")) as file:
        senders, receivers = file["edges"].T
        graph = Graph.from_edges(senders, receivers, file["node_features"], None, directed)
        splits = splits_from_masks(*(file[f"{part}_masks"].T for part in _PARTS))
        return Dataset(graph, file["node_labels"], splits)


def wiki_cs(name: str, directed: bool) -> Dataset:
    """Read Wiki-CS with its twenty splits, which share one test set."""
    content = json.loads(fetch("wiki-cs", name).read_bytes())
    edges = _from_lists(dict(enumerate(content["links"])))
    masks = (np.transpose(content[key]) for key in ("train_masks", "val_masks", "test_mask"))
    graph = Graph.from_edges(*edges, content["features"], None, directed)
    return Dataset(graph, np.array(content["labels"]), splits_from_masks(*masks))
