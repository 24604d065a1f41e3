"""Collections of graphs in the TU format (Morris et al. 2020)."""

import io
from pathlib import Path

import numpy as np

from jaxgcl import interop
from jaxgcl.datasets.dataset import Dataset
from jaxgcl.datasets.download import fetch, sources
from jaxgcl.evaluate.splits import random_splits
from jaxgcl.graph.batching import Collection
from jaxgcl.graph.edges import Edges
from jaxgcl.serialization.atomic_write import PathLike


def read_tu(folder: PathLike, like: PathLike | None = None) -> Dataset:
    """Read a folder in the TU format as one union of graphs, with a label for each graph.

    The features of nodes and of edges are their attributes and their one-hot labels, where these
    exist. A graph's label is its class or, if the set has none, its attributes, which are floats.

    Args:
        folder: It holds `NAME_A.txt` and the files that go with it.
        like: Another such folder, whose labels fix the columns and the numbers of the classes. A
            node or edge label that it lacks gets no column, and a class gets -1.
    """
    own = _Files(folder)
    known = own if like is None else _Files(like)
    membership, ends = own.read("graph_indicator")[:, 0] - 1, own.read("A").reshape(-1, 2) - 1

    def features(kind: str, count: int) -> tuple[np.ndarray, list[list[int]]]:
        labels, words = own.read(f"{kind}_labels", count), known.vocabulary(f"{kind}_labels")
        if labels.shape[1] != len(words):
            raise ValueError(f"{folder} and {like} differ in their columns of {kind} labels.")
        one_hot = (column[:, None] == w for column, w in zip(labels.T, words, strict=True))
        return np.hstack([own.read(f"{kind}_attributes", count), *one_hot]), words

    (x, node_words), (e, edge_words) = (
        features("node", len(membership)),
        features("edge", len(ends)),
    )
    edges = Edges(ends[:, 0], ends[:, 1], features=e if e.size else None)
    host = Collection.of(edges, x, vocabulary=[*node_words, *edge_words])
    graph, count = interop.with_membership(host, membership).graph, membership[-1] + 1
    if (classes := own.read("graph_labels", count)).size:
        matches = classes[:, :1] == known.vocabulary("graph_labels")[0]
        labels = np.where(matches.any(1), matches.argmax(1), -1)
        return Dataset(graph, labels, random_splits(labels, 10, 0.8, 0.1, per_class=True))
    if not (labels := own.read("graph_attributes", count)).size:
        return Dataset(graph, np.full(count, -1), [])
    labels = labels[:, 0] if labels.shape[1] == 1 else labels
    return Dataset(graph, labels, random_splits(np.zeros(count, int), 10, 0.8, 0.1))


def named(name: str, directed: bool) -> Dataset:
    """Read a published collection. Its edges are listed both ways, so `directed` has no effect.

    One without features gets one-hot degrees, as is usual (Xu et al. 2019).
    """
    folder = f"tu/{name}"
    source = sources()[folder]
    found = {fetch(folder, file).parent for file in source.get("members", source["blobs"])}
    if len(found) > 1:
        raise ValueError(f"The folder {folder} in JAXGCL_DATA lacks some of its files.")
    if (data := read_tu(found.pop())).graph.num_columns:
        return data
    degrees = np.asarray(data.graph.adjacency().sum(0), int)
    return data._replace(graph=data.graph.with_features(np.eye(degrees.max() + 1)[degrees]))


class _Files:
    def __init__(self, folder: PathLike) -> None:
        if len(found := list(Path(folder).glob("*_A.txt"))) != 1:
            raise ValueError(f"{folder} must hold one TU data set, with a file NAME_A.txt.")
        self._stem = str(found[0]).removesuffix("A.txt")

    def read(self, part: str, rows: int | None = None) -> np.ndarray:
        """Read a table. If `rows` is given, it may be absent, and then has no columns."""
        path = Path(f"{self._stem}{part}.txt")
        if rows is not None and not path.exists():
            return np.zeros((rows, 0))
        try:
            text = path.read_text("utf-8-sig").replace(",", " ")
            table = np.loadtxt(io.StringIO(text), float if "attributes" in part else int, ndmin=2)
        except (ValueError, FileNotFoundError) as error:
            raise ValueError(f"{path} must be a table of numbers: {error}") from None
        if rows not in (None, len(table)):
            raise ValueError(f"{path} has {len(table)} rows, but needs {rows}.")
        return table

    def vocabulary(self, part: str) -> list[list[int]]:
        """List the values in each column of a table of labels."""
        exists = Path(f"{self._stem}{part}.txt").exists()
        return [np.unique(column).tolist() for column in self.read(part).T] if exists else []
