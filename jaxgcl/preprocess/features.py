"""From a graph's raw features to those that a method trains on."""

from typing import Any

import numpy as np
from jax.tree_util import Partial

from jaxgcl.augment import mask_rows
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, resolve_graph
from jaxgcl.ops.chunking import HostMatrix, Rows
from jaxgcl.preprocess.pca import Basis, fit_pca, project_rows
from jaxgcl.preprocess.relations import (
    balanced_walk,
    impute_from_neighbors,
    match_node_types,
    upload_transition,
)
from jaxgcl.preprocess.scaling import (
    Scaler,
    Scaling,
    center_sparse_rows,
    choose_storage_format,
    scale_features,
    subsample_rows,
)
from jaxgcl.preprocess.structural_encoding import Roles
from jaxgcl.serialization.records import Record


class Features(Record, static=()):
    """The transforms that are fitted on the training graph, and applied to any other.

    Attributes:
        roles: Replaces the features of a graph that has none.
        scaler: Scales them.
        basis: Reduces them to leading components.
    """

    roles: Roles | None
    scaler: Scaler
    basis: Basis | None = None

    @classmethod
    def fit(cls, graph: HostGraph, scaling: Scaling, components: int | None = None) -> Features:
        """Measure a graph."""
        roles = None if graph.num_columns else Roles.fit(graph)
        x = _load_raw_features(graph, roles)
        scaler = Scaler.fit(x, scaling)
        return cls(roles, scaler, None if components is None else _fit_basis(scaler, x, components))

    def scaled(self, graph: GraphLike) -> Any:
        """Return the features after scaling, before any reduction."""
        return self.scaler.apply(_load_raw_features(graph, self.roles))

    def apply(self, graph: GraphLike) -> Any:
        """Return a row for each node."""
        return self.scaled(graph) if self.basis is None else compute_components(self, graph)


def compute_components(features: Features, graph: GraphLike, upload: bool = False) -> Any:
    """Return `features.apply(graph)`. With `upload`, a host graph's stay padded on the device."""
    assert features.basis is not None
    x = _load_raw_features(graph, features.roles)
    return _project_scaled(features.scaler, features.basis, x, upload)


def transform_graph(features: Features, graph: GraphLike) -> Graph:
    """Return `graph` on the device, with `features` applied. For a traced graph, this is pure."""
    graph = resolve_graph(graph)
    if isinstance(graph, HostGraph):
        return graph.upload(features.apply(graph))
    return mask_rows(graph.replace(features=features.apply(graph)), ~graph.node_mask)


class TypedFeatures(Record, static=("share",)):
    """Each node type's leading components, in columns that no other type's take.

    In another type's columns, a node has the mean of its neighbors. The types' columns alternate,
    so that the leading ones of all come first.

    Attributes:
        parts: The transforms of each type, or None for a type without features.
        share: The maximum number of columns for one type.
    """

    parts: dict[str, tuple[Scaler, Basis] | None]
    share: int

    @classmethod
    def fit(cls, graph: HostGraph, scaling: Scaling, components: int) -> TypedFeatures:
        """Measure a graph. The `components` are divided among its types."""
        matrices = {name: x for name, x in graph.nodes.items() if x.shape[1]}
        parts: dict[str, Any] = dict.fromkeys(graph.nodes)
        max_width = max(components // max(len(matrices), 1), 1)
        for name, x in matrices.items():
            scaler = Scaler.fit(x, scaling, rarity=True)
            parts[name] = scaler, _fit_basis(scaler, x, max(max_width, components // 4))
        return cls(parts, max_width)

    def own(self, graph: HostGraph) -> dict[str, np.ndarray]:
        """Return the components of each type that has features, for its own nodes."""
        components, parts = {}, match_node_types(graph, self.parts)
        for (name, x), part in zip(graph.nodes.items(), parts, strict=True):
            if x.shape[1] != (expected := len(part[1].directions) if part else 0):
                raise ValueError(
                    f"The nodes of type {name!r} have {x.shape[1]} feature columns, "
                    f"but the model was fitted on {expected}."
                )
            if part:
                components[name] = _project_scaled(*part, choose_storage_format(x))
        return components

    def apply(self, graph: HostGraph) -> np.ndarray:
        """Return a row for each node."""
        return interleave_components(self, graph, self.own(graph), balanced_walk(graph))

    def stacked(self, graph: HostGraph, width: int) -> np.ndarray:
        """Return only each node's own components, in columns that all types have in common."""
        return stack_components(graph, self.own(graph), width)


def stack_components(graph: HostGraph, components: dict[str, np.ndarray], width: int) -> np.ndarray:
    """Compute `TypedFeatures.stacked` from the components of each type."""
    z = np.zeros((graph.num_nodes, width), np.float32)
    for name, x in components.items():
        z[graph.rows[name], : x.shape[1]] = x[:, :width]
    return z


def interleave_components(
    features: TypedFeatures,
    graph: HostGraph,
    components: dict[str, np.ndarray],
    transition: HostMatrix,
) -> np.ndarray:
    """Compute `TypedFeatures.apply` from the components of each type."""
    parts = sorted(features.parts.items())
    widths = {name: min(len(part[1].offset), features.share) for name, part in parts if part}
    ranks = np.concatenate([[], *map(np.arange, widths.values())])
    column_types = np.repeat(list(widths), list(widths.values()))[np.argsort(ranks, stable=True)]
    z = np.zeros((graph.num_nodes, len(column_types)), np.float32)
    matrix = upload_transition(transition)
    for name, x in components.items():
        columns = np.flatnonzero((column_types == name) | (len(widths) == 1))
        is_observed = np.zeros(matrix.shape[0], bool)
        is_observed[graph.rows[name]] = True
        values = np.zeros((len(is_observed), len(columns)), np.float32)
        # A type with few columns has as much weight as one with many.
        values[is_observed] = (
            x[:, : features.share] * (z.shape[1] / len(widths) / x.shape[1]) ** 0.5
        )
        z[:, columns] = np.asarray(impute_from_neighbors(matrix, values, is_observed))[: len(z)]
    return z


def _fit_basis(scaler: Scaler, x: HostMatrix, max_rank: int) -> Basis:
    sample = center_sparse_rows(scaler, choose_storage_format(subsample_rows(x)))
    return fit_pca(sample, max_rank, Partial(scale_features, scaler))


def _project_scaled(scaler: Scaler, basis: Basis, x: Rows, upload: bool = False) -> Any:
    return project_rows(
        basis, center_sparse_rows(scaler, x), Partial(scale_features, scaler), upload
    )


def _load_raw_features(graph: GraphLike, roles: Roles | None) -> Any:
    graph = resolve_graph(graph)
    if roles:
        return choose_storage_format(roles.apply(graph))
    return (
        graph.features if isinstance(graph, Graph) else choose_storage_format(graph.host_features())
    )
