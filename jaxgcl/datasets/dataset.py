"""A graph together with what training must not see."""

from typing import NamedTuple

import numpy as np

from jaxgcl.evaluate.splits import Split
from jaxgcl.graph.graph import Graph


class Dataset(NamedTuple):
    """A graph, a class for each node (or, in a union, for each graph), and the usual splits."""

    graph: Graph
    labels: np.ndarray
    splits: list[Split]
