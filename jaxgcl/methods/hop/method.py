"""Hop, the default method: a node's features learn to predict what lies one hop away."""

import functools
import logging
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxgcl import augment, losses
from jaxgcl.devices import shard_rows
from jaxgcl.graph.host_graph import GraphLike, HostGraph, resolve_graph, to_host_graph
from jaxgcl.graph.propagation import (
    apply_operator,
    compute_pagerank_coefficients,
    normalize_adjacency,
)
from jaxgcl.methods.base import (
    Embeddings,
    MemoryEstimate,
    Method,
    Params,
    Scalar,
    State,
    Statistics,
)
from jaxgcl.methods.hop.block_weights import BlockWeights
from jaxgcl.methods.hop.inputs import HopInputs, build_inputs, load_nodes
from jaxgcl.methods.hop.structure import StructureBlocks, find_communities, needs_positions
from jaxgcl.ops.chunking import map_rows
from jaxgcl.ops.linalg import l2_normalize
from jaxgcl.optimizers import Adam
from jaxgcl.preprocess import PlainEdges, TypedFeatures
from jaxgcl.preprocess.relations import is_typed
from jaxgcl.preprocess.scaling import Scaling
from jaxgcl.settings import Positive, Rate, Size, Weight

_MIN_STRUCTURE_WIDTH = 8  # A narrower embedding cannot hold the blocks that come from the edges.
_log = logging.getLogger(__name__)


class Hop(Method):
    """Contrast a node's features with the neighborhood of one of its neighbors.

    The embedding has named blocks, so that a classifier can weight them: the learned layer diffused
    over the graph, the leading components smoothed and as they are, and, where the graph calls for
    them, each relation's neighbors, a role and a position.

    Attributes:
        temperature: Of the InfoNCE loss.
        batch_size: The nodes in one step.
        dropout: The rate of dropout on the layer's inputs.
        hops: Of the smoothed block. The learned block's diffusion takes one more.
        teleport: The restart probability of that diffusion.
        smoothed_weight: The length of the smoothed and one-hop blocks. The learned one has 1.
        own_weights: The own block's length on a heterophilous graph, and on a homophilous one.
        positions: Whether to store each node's position, which ties the model to its graph. By
            default, where nodes have no features, or weak ones and the graph has communities.
    """

    width: Size = 512
    scaling: Scaling = "mild"
    components: Size = 512
    temperature: Positive = 0.4
    batch_size: Size = 512
    dropout: Rate = 0.25
    hops: Size = 3
    teleport: Rate = 0.25
    smoothed_weight: Weight = 0.4
    own_weights: tuple[Weight, Weight] = (2.5, 0.1)
    positions: bool | None = None

    steps: ClassVar[int] = 200
    optimizer: ClassVar[Adam] = Adam(learning_rate=1.5e-3)
    can_collapse: ClassVar[bool] = False  # Some blocks of the embedding are not trained.

    def calibrate(self, graph: HostGraph) -> Statistics:
        graph, use_positions = to_host_graph(graph), self.positions
        is_wide = self.width >= _MIN_STRUCTURE_WIDTH
        if use_positions and not is_wide:
            raise ValueError(
                f"`width` is {self.width}, but positions need {_MIN_STRUCTURE_WIDTH} or more."
            )
        # The separate graphs of a union have no position relative to each other.
        if use_positions is None and not (is_wide and graph.membership is None):
            use_positions = False
        if is_typed(graph) if graph.num_columns else use_positions is not False:
            features = TypedFeatures.fit(graph, self.scaling, self.components)
        else:
            features = super().calibrate(graph)["features"]
        edge_scaler = None if is_typed(graph) else PlainEdges.fit(graph)
        nodes = load_nodes(features, edge_scaler, graph, self.width)
        estimates = nodes.estimate_homophily(graph)
        own_width = min(self.width // 4, nodes.components.shape[1])
        smooth_sample = functools.cache(
            functools.partial(nodes.smooth_sample, own_width, self.hops)
        )
        get_communities = functools.cache(functools.partial(find_communities, graph))
        if use_positions is None and (
            use_positions := needs_positions(graph, estimates, get_communities, smooth_sample)
        ):
            _log.info("The model keeps each node's position, so it suits this graph as it grows.")
        structure, free_width = None, self.width
        if use_positions or (is_wide and (graph.directed or is_typed(graph))):
            has_communities = get_communities() is not None if use_positions else None
            structure = StructureBlocks.fit(graph, nodes.components, self.width, has_communities)
            free_width -= sum(structure.get_widths().values())
            own_width = min(own_width, (free_width - 1) // 2)
        weights = BlockWeights.fit(graph, nodes.get_own_components(own_width), estimates)
        if own_width:
            smoothed_width = int(np.clip((free_width - own_width) // 6, 1, own_width))
            weights = weights.fit_rotation(smooth_sample()[:, :own_width], smoothed_width)
        return {
            "features": features,
            "edges": edge_scaler,
            "blend": weights,
            "structure": structure,
        }

    def recalibrate(self, statistics: Statistics, graph: HostGraph) -> Statistics:
        structure = statistics.get("structure")
        return statistics | {
            "structure": structure and structure.refit_positions(to_host_graph(graph))
        }

    def prepare(self, statistics: Statistics, graph: GraphLike) -> HopInputs:
        return build_inputs(statistics, resolve_graph(graph), self.width)

    def needs(self, graph: HostGraph) -> MemoryEstimate:
        node_count, entry_count = graph.num_nodes, graph.cleaned.adjacency.nnz
        column_count = min(graph.num_columns, self.components) + 3 * self.width
        host = 3 * 4 * 16 * node_count  # Three chunks of columns.
        if self.positions or graph.directed or is_typed(graph) or not graph.num_columns:
            host += 4 * node_count * min(self.width, 512) + 50 * entry_count  # `StructureBlocks`.
        return MemoryEstimate(host=host, arrays=4 * node_count * column_count + 18 * entry_count)

    def init(self, key: PRNGKeyArray, data: HopInputs) -> tuple[Params, State]:
        input_width, own_width = data.context.shape[1], data.weights.gains.shape[1]
        fixed_width = (
            own_width + self._count_smoothed_columns(data.weights) + data.structure.shape[1]
        )
        kernel = jax.random.uniform(key, (input_width, self.width - fixed_width), minval=-1)
        return {"kernel": kernel * (3 / input_width) ** 0.5, "bias": jnp.zeros(kernel.shape[1])}, {}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: HopInputs
    ) -> tuple[Scalar, State]:
        batch_key, dropout_key, key = jax.random.split(key, 3)
        batch = data.sampler.nodes(batch_key, self.batch_size)
        context = shard_rows(data.context[data.sampler.neighbours(key, jnp.asarray(batch.anchors))])
        # With the views on the second axis, padding does not change the real rows' dropout.
        inputs = jnp.stack([batch.select(data.sampler.graph.features), context], 1)  # type: ignore[arg-type]
        u, v = _apply_layer(
            params, augment.dropout(dropout_key, inputs, self.dropout).swapaxes(0, 1)
        )
        return losses.info_nce(u, v, self.temperature, batch.mask), state

    def embed(self, params: Params, state: State, data: HopInputs) -> Embeddings:
        operator = normalize_adjacency(data.adjacency)
        own_width = data.weights.gains.shape[1]
        pagerank = compute_pagerank_coefficients(self.teleport, self.hops + 1)
        encoded = map_rows(_encode_rows, params, data.components)
        blocks = [apply_operator(operator, encoded, self.hops + 1, pagerank)]
        if own_width:
            blocks.append(apply_operator(operator, data.components[:, :own_width], 1))
            blocks.append(apply_operator(operator, blocks[-1], self.hops - 1))
        arrays = data.node_types, data.own_components, data.structure, *blocks
        return map_rows(_concatenate_blocks, (self, data.weights), *arrays)

    def blocks(self, statistics: Statistics) -> dict[str, slice]:
        weights, structure = statistics["blend"], statistics.get("structure")
        widths = {"smoothed": self._count_smoothed_columns(weights), "own": weights.gains.shape[1]}
        widths |= structure.get_widths() if structure else {}
        widths = {"learned": self.width - sum(widths.values())} | widths
        stops = np.cumsum(list(widths.values())).tolist()
        ranges = zip(widths.items(), stops, strict=True)
        return {name: slice(stop - width, stop) for (name, width), stop in ranges if width}

    def _count_smoothed_columns(self, weights: BlockWeights) -> int:
        """Count the columns of the smoothed block, which ends with some of S Z."""
        own_width, basis = weights.gains.shape[1], weights.smoothed_basis
        return (len(basis.offset) if basis else own_width) + min(self.width // 64, own_width)


def _apply_layer(params: Params, z: Array) -> Array:
    return jax.nn.elu(z @ params["kernel"] + jax.lax.broadcast_to_rank(params["bias"], z.ndim))


def _encode_rows(params: Params, z: Array) -> Array:
    return l2_normalize(_apply_layer(params, z))


def _concatenate_blocks(
    constants: tuple[Hop, BlockWeights],
    node_types: Array,
    own: Array,
    structure: Array,
    learned: Array,
    *smoothed: Any,
) -> Array:
    method, weights = constants
    table = jnp.array([jax.tree.leaves(x) for x in weights.type_weights.values()], jnp.float32)
    homophily, multi_hop_weight, smoothed_scale, structure_scale = table[node_types].T[:, :, None]
    blocks = [l2_normalize(learned)]
    if smoothed:
        one_hop, multi_hop = smoothed
        x = (1 - multi_hop_weight) * one_hop + multi_hop_weight * multi_hop
        x = weights.smoothed_basis.apply(x) if weights.smoothed_basis else x
        own_scale = method.own_weights[0] ** (1 - homophily) * method.own_weights[1] ** homophily
        blocks += [
            method.smoothed_weight * smoothed_scale * l2_normalize(x, 1),
            method.smoothed_weight * l2_normalize(one_hop[:, : method.width // 64], 1),
            own_scale * l2_normalize(own * (weights.gains ** (1 - table[:, :1]))[node_types], 1),
        ]
    return jnp.concatenate([*blocks, structure_scale * structure], 1)
