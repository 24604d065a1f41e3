"""The weights of Hop's blocks, from what the features and edges show without labels."""

from typing import Any

import numpy as np

from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.ops.chunking import Rows
from jaxgcl.preprocess.homophily import HomophilyEstimate
from jaxgcl.preprocess.pca import Basis, fit_pca
from jaxgcl.preprocess.relations import is_typed
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.serialization.records import Record


class NodeTypeWeights(Record, static=()):
    """The weights for one node type.

    Attributes:
        homophily_weight: From 0, where a node's own features say more than its neighbors', to 1.
        multi_hop_weight: From 0, for smoothing over one hop, to 1, for all of the method's `hops`.
        smoothed_scale: A factor on the smoothed block.
        structure_scale: The length of the blocks that come from the edges.
    """

    homophily_weight: float
    multi_hop_weight: float = 1.0
    smoothed_scale: float = 1.0
    structure_scale: float = 1.0

    @classmethod
    def from_estimate(cls, estimate: HomophilyEstimate, graph: HostGraph) -> NodeTypeWeights:
        """Favor neighbors if they are similar along most directions, and have noise to remove."""
        # Similarity along only a few directions may not concern the user's question.
        breadth = max(_compute_ramp(estimate.slope, 0.06, 0.11), 0.1)
        noise = _compute_ramp(estimate.typical, 0.5, 0.35)
        weight = min(_compute_ramp(estimate.homophily, 0.22, 0.58), breadth, noise)
        # With types, nodes of the same type are two hops away and many, so their mean says more.
        smoothed_scale = 5.0 if is_typed(graph) else 5 ** (1 - weight)
        sufficiency = weight * _compute_ramp(estimate.strength, 0.4, 0.7)  # Of the features.
        max_scale = 1.25 if is_typed(graph) or graph.directed else 0.75
        return cls(weight, 1.0, smoothed_scale, max_scale ** (1 - sufficiency) * 0.3**sufficiency)


class BlockWeights(Record, static=()):
    """What the training graph decided about the blocks that come from the features.

    Attributes:
        type_weights: The weights for each node type.
        gains: Each type's factors on the own block's columns, in full on a heterophilous graph.
        smoothed_basis: Rotates the smoothed block to its principal axes, and weights them.
    """

    type_weights: dict[str, NodeTypeWeights]
    gains: np.ndarray
    smoothed_basis: Basis | None = None

    @classmethod
    def fit(
        cls, graph: HostGraph, own_components: Any, estimates: dict[str, HomophilyEstimate]
    ) -> BlockWeights:
        """Fit on the own block's components, and the homophily of the types that have features."""
        type_weights = dict.fromkeys(graph.nodes, NodeTypeWeights(1.0, 1.0, 2.5, 2.0))
        type_weights |= {k: NodeTypeWeights.from_estimate(x, graph) for k, x in estimates.items()}
        # Weighting components by their deviations, at the same total, favors signal over noise.
        samples = (subsample_rows(own_components[rows]) for rows in graph.rows.values())
        deviations = np.stack([x.std(0) for x in samples]) + 1e-6
        total, weighted = (np.sum(deviations**p, 1, keepdims=True) + 1e-30 for p in (2, 4))
        return cls(type_weights, deviations * np.sqrt(total / weighted))

    def fit_rotation(self, smoothed: Rows, width: int) -> BlockWeights:
        """Add the basis for a smoothed block of `width` columns, given a sample of its rows."""
        power = 1.0 - min(x.homophily_weight for x in self.type_weights.values())
        return self.replace(smoothed_basis=fit_pca(smoothed, width, power=power))


def _compute_ramp(x: float, start: float, end: float) -> float:
    return float(np.clip((x - start) / (end - start), 0, 1))
