"""Hop's blocks that come from the edges: positions, roles, and each relation's neighbors."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array

from jaxgcl.devices import is_traced, jit_full_precision
from jaxgcl.graph.host_graph import GraphLike, HostGraph
from jaxgcl.ops.linalg import l2_normalize
from jaxgcl.preprocess import Degrees, Positions, RelationMeans, Relations, balanced_walk
from jaxgcl.preprocess.homophily import HomophilyEstimate
from jaxgcl.preprocess.pca import fit_pca
from jaxgcl.preprocess.positional_encoding import (
    PositionInputs,
    check_correlation,
    detect_communities,
    impute_positions,
    load_positions,
)
from jaxgcl.preprocess.relations import (
    RelationInputs,
    Transition,
    build_position_transitions,
    index_node_types,
    load_relations,
)
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.preprocess.structural_encoding import (
    concatenate_relation_means,
    encode_degrees,
    fit_degrees,
)
from jaxgcl.serialization.records import Record

_MAX_NODES = 500_000  # Positions make a model large, so beyond this they must be asked for.
_HOP_COUNTS = (12, 36, 4)  # For each of `build_position_transitions`.


class StructureBlocks(Record, static=()):
    """The fitted transforms behind those blocks.

    Attributes:
        relations: The relations and their units.
        degrees: Each node's degrees, and those around it.
        relation_means: Its neighbors' features, by relation. Only with parallel relations.
        positions: Its position along each walk.
        block_scales: The lengths of the means, the degrees, and each scale of the positions.
    """

    relations: Relations
    degrees: Degrees
    relation_means: RelationMeans | None
    positions: Positions | None
    block_scales: tuple[float, ...]

    @classmethod
    def fit(
        cls, graph: HostGraph, z: Any, width: int, has_communities: bool | None
    ) -> StructureBlocks:
        """Fit on a graph with the components `z`, for an embedding of `width`.

        There are no positions if `has_communities` is None.
        """
        wide, narrow = (int(np.clip(width // parts, 1, 512 // parts)) for parts in (4, 16))
        relations = Relations.fit(graph)
        inputs, means, positions = load_relations(relations, graph), None, None
        degrees = fit_degrees(graph, relations, inputs, max(narrow // 2, 1))
        if relations.parallel and z.size:
            x = concatenate_relation_means(inputs, z[:, :128])[: graph.num_nodes]
            means = RelationMeans(fit_pca(x, narrow, power=1.0))
        if has_communities is not None:
            transitions = _build_transitions(relations, inputs)
            positions = Positions.fit(graph, transitions, (wide, narrow, narrow), _HOP_COUNTS)
        degree_scale, position_scale = 1.5 if relations.parallel else 0.25, 1.0
        if has_communities is False:
            degree_scale, position_scale = max(degree_scale, 1.0), 0.25
        scales = 1.4, degree_scale, *(scale * position_scale for scale in (0.6, 0.8, 0.7))
        return cls(relations, degrees, means, positions, scales)

    def refit_positions(self, graph: HostGraph) -> StructureBlocks:
        """Fit the positions of a later graph again, and align them with the old ones."""
        if (old := self.positions) is None:
            return self
        transitions = _build_transitions(self.relations, load_relations(self.relations, graph))
        old.apply(graph, transitions)  # Refuses an unrelated graph.
        new = Positions.fit(graph, transitions, [x.shape[1] for x in old.scales], _HOP_COUNTS)
        return self.replace(positions=new.turned_to(old, graph))

    def get_widths(self) -> dict[str, int]:
        """Return the number of columns in each block, in order."""
        return {
            "relations": len(self.relation_means.basis.offset) if self.relation_means else 0,
            "role": len(self.degrees.basis.offset),
            "position": sum(x.shape[1] for x in self.positions.scales) if self.positions else 0,
        }

    def apply(self, graph: GraphLike, z: Any) -> Array:
        """Return the blocks side by side, padded and on the device."""
        inputs = load_relations(self.relations, graph)
        node_types = index_node_types(graph, self.degrees.moments, inputs.fitted.edges.shape[0])
        positions = self.positions and load_positions(self.positions, graph)
        z = z[:, :128] if self.relation_means else None
        blocks, correlation = jit_full_precision(_compute_blocks)(
            self.replace(positions=None), inputs, node_types, z, positions
        )
        if self.positions and not is_traced(correlation):
            check_correlation(self.positions, float(correlation))
        return blocks


def needs_positions(
    graph: HostGraph,
    estimates: dict[str, HomophilyEstimate],
    get_communities: Callable[[], np.ndarray | None],
    smooth_sample: Callable[[], Array],
) -> bool:
    """Return whether a node type has no features, or the graph has communities that they miss.

    Args:
        graph: The graph.
        estimates: The homophily of each node type that has features.
        get_communities: Returns `find_communities(graph)`.
        smooth_sample: Returns `subsample_rows` of the smoothed components.
    """
    if len(estimates) < len(graph.nodes):
        return True
    strength = min(estimate.strength for estimate in estimates.values())
    if strength >= 1 or graph.num_nodes > _MAX_NODES or (positions := get_communities()) is None:
        return False
    regress = jit_full_precision(_compute_unexplained_variance)
    unexplained = float(regress(smooth_sample(), subsample_rows(positions)))
    if unexplained > 0.95 and min(estimate.homophily for estimate in estimates.values()) > 0.4:
        return False  # The features follow the edges, but only locally, as on a lattice.
    # Smoothed noise shows the communities too, but less clearly than its fit suggests.
    return unexplained > (0.1 if strength < 0.25 else 0.3)


def find_communities(graph: HostGraph) -> np.ndarray | None:
    """Return rough positions if the graph, or its largest parallel relation, has communities."""
    positions = detect_communities(balanced_walk(graph))
    if positions is not None or not (relations := Relations.fit(graph)).parallel:
        return positions
    largest = relations.apply(graph)[0]  # Each node is there as a receiver and as a sender.
    a = sp.block_array([[None, largest], [largest.T, None]], format="csr")
    positions = detect_communities(sp.csr_array(a / a.sum(1).clip(1e-37)[:, None]))
    return None if positions is None else np.hstack(np.split(positions, 2))


def _build_transitions(relations: Relations, inputs: RelationInputs) -> list[Transition]:
    return jit_full_precision(build_position_transitions, ("parallel",))(inputs, relations.parallel)


def _compute_unexplained_variance(x: Array, y: Array) -> Array:
    x = jnp.pad(l2_normalize(x), ((0, 0), (0, 1)), constant_values=1)
    residuals = y - x @ jnp.linalg.lstsq(x, y, 1e-6)[0]
    return residuals.var(0).sum() / y.var(0).sum()


def _compute_blocks(
    structure: StructureBlocks,
    inputs: RelationInputs,
    node_types: Array,
    z: Array | None,
    positions: PositionInputs | None,
) -> tuple[Array, Array | None]:
    relations, correlation = structure.relations, None
    degrees = l2_normalize(encode_degrees(structure.degrees, relations, inputs, node_types), 1)
    blocks = [degrees[:, :0], degrees]
    if structure.relation_means:
        means = structure.relation_means.basis.apply(concatenate_relation_means(inputs, z))
        blocks[0] = jnp.pad(means, ((0, len(degrees) - len(means)), (0, 0)))
    if positions:
        scales, correlation = impute_positions(positions, _build_transitions(relations, inputs))
        blocks += scales
    pairs = zip(structure.block_scales, blocks, strict=False)
    return jnp.hstack([scale * block for scale, block in pairs]), correlation
