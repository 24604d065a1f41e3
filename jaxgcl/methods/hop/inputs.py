"""The arrays that Hop reads: on the device, or for a large graph on the host."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Float

from jaxgcl.devices import broadcast_floats
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph
from jaxgcl.graph.propagation import apply_operator, normalize_adjacency
from jaxgcl.methods.base import Statistics
from jaxgcl.methods.hop.block_weights import BlockWeights
from jaxgcl.ops.chunked_matrix import Matrix, jit_unless_chunked, multiply_rows, upload_matrix
from jaxgcl.ops.chunking import is_device_sized, upload_rows
from jaxgcl.ops.linalg import scale_rows
from jaxgcl.ops.sparse_matmul import SparseMatrix
from jaxgcl.preprocess import Features, PlainEdges, TypedFeatures, balanced_walk
from jaxgcl.preprocess.features import compute_components, interleave_components, stack_components
from jaxgcl.preprocess.homophily import (
    HomophilyEstimate,
    estimate_homophily,
    sample_columns,
    sample_same_type_neighbors,
)
from jaxgcl.preprocess.relations import index_node_types
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.sampling import Sampler, index_rows

# A graph with more nodes or entries trains on so many pairs. The default steps use 102,400.
_PAIR_COUNT, _MAX_ENTRIES = 2**17, 2**23


class HopInputs(NamedTuple):
    """What Hop's pure functions get. The first two are for training, and the rest for embedding.

    Attributes:
        sampler: The graph with the components Z as features, or a sample of its nodes.
        context: S Z. In a sample, each node has that of one neighbor.
        adjacency: The scaled weights. With types, the matrix of typed propagation.
        components: Z, the layer's input.
        own_components: A node's leading components, without any of its neighbors'.
        structure: The blocks that come from the edges.
        node_types: Each node's index in `weights`.
        weights: Of the blocks.
    """

    sampler: Sampler
    context: Float[Array, "nodes components"]
    adjacency: Matrix
    components: Any
    own_components: Any
    structure: Any
    node_types: Any
    weights: BlockWeights


class NodeArrays(NamedTuple):
    """A graph's adjacency and components, before anything else is fitted.

    Attributes:
        source: `adjacency` on the host, unless the graph is traced.
        adjacency: As in `HopInputs`.
        components: As in `HopInputs`.
        type_components: With types, those of each type that has features, for its own nodes.
        stacked_components: With types, the leading ones of those, in common columns.
    """

    source: sp.csr_array | None
    adjacency: Matrix
    components: Any
    type_components: dict[str, np.ndarray] | None = None
    stacked_components: Any = None

    def get_own_components(self, width: int) -> Any:
        """Return the first `width` of each node's own components."""
        return (self.components if self.type_components is None else self.stacked_components)[
            :, :width
        ]

    def estimate_homophily(self, graph: HostGraph) -> dict[str, HomophilyEstimate]:
        """Estimate the homophily of each node type that has features."""
        if self.type_components is None:
            return dict.fromkeys(
                graph.nodes, estimate_homophily(self.source, self.components, self.adjacency)
            )
        return {
            name: estimate_homophily(sample_same_type_neighbors(self.source, graph.rows[name]), z)
            for name, z in self.type_components.items()
        }

    def smooth_sample(self, width: int, hops: int) -> Array:
        """Return `subsample_rows` of `S^hops Z`, for the first `width` components."""
        rows = subsample_rows(np.arange(self.source.shape[0]))  # type: ignore[union-attr]
        return _propagate_rows(self.adjacency, self.components[:, :width], rows, hops)


def load_nodes(
    features: Features | TypedFeatures, edge_scaler: PlainEdges | None, graph: GraphLike, width: int
) -> NodeArrays:
    """Apply the fitted transforms, for an embedding of `width`. For a `Graph`, this is pure."""
    if isinstance(graph, Graph):
        if edge_scaler is None:
            raise ValueError(
                "This model was fitted on a graph with types, which a `Graph` does not hold. Call "
                "`model.method.prepare` on the `HostGraph`, and transform `model.method.embed`."
            )
        has_columns = isinstance(features, Features)
        z = features.apply(graph) if has_columns else jnp.zeros((len(graph.node_mask), 0))  # type: ignore[arg-type]
        return NodeArrays(None, edge_scaler.apply(graph), z)
    source = edge_scaler.apply(graph) if edge_scaler else balanced_walk(graph)
    column_count = max(width, min(graph.num_columns, 512))
    on_device = is_device_sized(4 * graph.num_nodes * column_count + 20 * source.nnz)
    adjacency = upload_matrix(source, on_device)
    if isinstance(features, Features):
        return NodeArrays(source, adjacency, compute_components(features, graph, upload=on_device))
    parts = features.own(graph)
    z = broadcast_floats(interleave_components(features, graph, parts, source))
    stacked = stack_components(graph, parts, min(width // 4, z.shape[1]))
    z, stacked = (upload_rows(x) if on_device else x for x in (z, stacked))
    return NodeArrays(source, adjacency, z, parts, stacked)


def build_inputs(statistics: Statistics, graph: GraphLike, width: int) -> HopInputs:
    """Compute `Hop.prepare`."""
    nodes = load_nodes(statistics["features"], statistics["edges"], graph, width)
    weights = statistics["blend"]
    blocks = statistics.get("structure")
    z = nodes.components
    structure = blocks.apply(graph, z) if blocks else z[:, :0]
    node_types = index_node_types(graph, weights.type_weights, len(z))
    if isinstance(nodes.adjacency, SparseMatrix):
        node_types, weights = jax.device_put((node_types, weights))
    else:
        structure = broadcast_floats(np.asarray(structure)[: len(z)])
        weights = jax.device_put(weights)
    z = z if z.size else structure * structure.shape[1] ** 0.5
    own_components = nodes.get_own_components(weights.gains.shape[1])
    training = _build_training_inputs(nodes._replace(components=z), graph)
    return HopInputs(*training, nodes.adjacency, z, own_components, structure, node_types, weights)


def _build_training_inputs(nodes: NodeArrays, graph: GraphLike) -> tuple[Sampler, Array]:
    source, a, z = nodes[:3]
    if source is None or (source.shape[0] <= _PAIR_COUNT and source.nnz <= _MAX_ENTRIES):
        if not isinstance(a, SparseMatrix):
            a, z = upload_matrix(source, on_device=True), upload_rows(z)
        context = _propagate_rows(a, z, None, 1)
        mask = graph.node_mask if source is None else np.arange(len(z)) < graph.num_nodes
    else:
        rng, node_count = np.random.default_rng(0), graph.num_nodes
        anchors = rng.choice(node_count, min(node_count, _PAIR_COUNT), replace=False)
        anchors = np.sort(np.resize(anchors, _PAIR_COUNT))
        context = _propagate_rows(a, z, sample_columns(source, anchors, rng), 1)
        # Without edges, a node is its own neighbor.
        a = upload_matrix(sp.csr_array((_PAIR_COUNT, _PAIR_COUNT)), on_device=True)
        z, mask = jnp.asarray(z[anchors]), np.ones(_PAIR_COUNT, bool)
    assert isinstance(a, SparseMatrix)
    training_graph = Graph(z, a.columns, a.rows, a.values, jax.device_put(mask), True, a.plan)
    pointers, order = index_rows(a)
    count = jax.device_put(mask.sum(dtype=np.int32))
    return Sampler(training_graph, count, pointers, edge_order=order), context


@functools.partial(jit_unless_chunked, static=("hops",))
def _propagate_rows(adjacency: Matrix, x: Any, rows: np.ndarray | None, hops: int) -> Array:
    """Compute the given `rows` of `S^hops x`, or all of them."""
    operator = normalize_adjacency(adjacency)
    if rows is None or (hops > 1 and isinstance(adjacency, SparseMatrix)):
        x = apply_operator(operator, x, hops)
        return x if rows is None else x[rows]
    x = apply_operator(operator, x, hops - 1) if hops > 1 else x  # The last hop needs only `rows`.
    return multiply_rows(operator.matrix, rows, x) + scale_rows(x[rows], operator.diagonal[rows])  # type: ignore[index]
