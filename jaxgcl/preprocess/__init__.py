"""Transforms that are fitted on a graph, and other work that is done once before training.

A NumPy or SciPy matrix, or a graph outside `jit`, gives its results on the host. A JAX array, a
`SparseMatrix` or a traced `Graph` gives them on the device, with any padding rows.
"""

from jaxgcl.preprocess.centrality_scores import centrality, column_scores, edge_scores
from jaxgcl.preprocess.features import Features, TypedFeatures
from jaxgcl.preprocess.homophily import edge_agreement
from jaxgcl.preprocess.knn_graph import Neighbours, attribute_graph, nearest_neighbours
from jaxgcl.preprocess.pca import Basis, fit_basis, project
from jaxgcl.preprocess.positional_encoding import Positions
from jaxgcl.preprocess.relations import PlainEdges, Relations, balanced_walk
from jaxgcl.preprocess.scaling import Centring, Scaler, fit_scaling, scale
from jaxgcl.preprocess.structural_encoding import Degrees, RelationMeans, Roles, structural_features

__all__ = [
    "Basis",
    "Centring",
    "Degrees",
    "Features",
    "Neighbours",
    "PlainEdges",
    "Positions",
    "RelationMeans",
    "Relations",
    "Roles",
    "Scaler",
    "TypedFeatures",
    "attribute_graph",
    "balanced_walk",
    "centrality",
    "column_scores",
    "edge_agreement",
    "edge_scores",
    "fit_basis",
    "fit_scaling",
    "nearest_neighbours",
    "project",
    "scale",
    "structural_features",
]
