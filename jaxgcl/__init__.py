"""Node embeddings by graph contrastive learning, in pure JAX.

Names load on first use, so that importing the package takes no time and changes no JAX setting.
"""

lazy from . import (
    augment,
    datasets,
    devices,
    evaluate,
    interop,
    losses,
    methods,
    nn,
    preprocess,
    presets,
    report,
    runs,
    sampling,
    settings,
    tables,
    tasks,
    training,
)
lazy from .evaluate.fine_tuning import fine_tune
lazy from .graph.batching import select, union
lazy from .graph.edges import Edges
lazy from .graph.graph import Graph
lazy from .graph.heterogeneous import TypedGraph, propagate_typed, relation_means
lazy from .graph.host_graph import HostGraph
lazy from .graph.propagation import degrees, diffuse, incoming, propagate
lazy from .methods.base import Method
lazy from .methods.registry import (
    adgcl,
    asp,
    bgrl,
    cca_ssg,
    dgi,
    gca,
    grace,
    graphcl,
    graphmae,
    hop,
    infograph,
    lightgcn,
    links,
    mvgrl,
    simgcl,
)
lazy from .ops.sparse_matmul import SparseMatrix, dense
lazy from .optimizers import Adam
lazy from .runs.compare import compare
lazy from .runs.comparison import Comparison
lazy from .runs.storage import load, save
lazy from .runs.trials import Records, Trial
lazy from .tasks.recommendation.recommender import Recommender
lazy from .training.estimator import GraphEmbedding
lazy from .training.fitting import fit, fit_many
lazy from .training.model import Model

__version__ = "0.2.0"
__all__ = [
    "Adam",
    "Comparison",
    "Edges",
    "Graph",
    "GraphEmbedding",
    "HostGraph",
    "Method",
    "Model",
    "Recommender",
    "Records",
    "SparseMatrix",
    "Trial",
    "TypedGraph",
    "adgcl",
    "asp",
    "augment",
    "bgrl",
    "cca_ssg",
    "compare",
    "datasets",
    "degrees",
    "dense",
    "devices",
    "dgi",
    "diffuse",
    "evaluate",
    "fine_tune",
    "fit",
    "fit_many",
    "gca",
    "grace",
    "graphcl",
    "graphmae",
    "hop",
    "incoming",
    "infograph",
    "interop",
    "lightgcn",
    "links",
    "load",
    "losses",
    "methods",
    "mvgrl",
    "nn",
    "preprocess",
    "presets",
    "propagate",
    "propagate_typed",
    "relation_means",
    "report",
    "runs",
    "sampling",
    "save",
    "select",
    "settings",
    "simgcl",
    "tables",
    "tasks",
    "training",
    "union",
]
