"""A vector for each node that encodes its community, stored by id."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Bool, Float, Int

from jaxgcl.devices import jit_full_precision
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph
from jaxgcl.graph.propagation import to_transition_matrix
from jaxgcl.losses.masking import masked_mean
from jaxgcl.ops.linalg import compute_reciprocal, l2_normalize, scale_rows, whiten
from jaxgcl.ops.padding import count_padded_rows, pad_rows
from jaxgcl.preprocess.relations import (
    Transition,
    impute_from_neighbors,
    index_node_types,
    upload_transition,
)
from jaxgcl.serialization.records import Record

_LAZINESS = 0.2  # A lazy walk does not oscillate between the sides of a bipartite graph.
_HOPS_PER_ROUND = 4  # Between two normalizations of the rows.
_ADVICE = "Fit a model on this graph, or fit with `positions=False` for one that suits any graph."


class PositionInputs(NamedTuple):
    """The stored positions, in the order of one graph's padded rows."""

    scales: list[Float[Array, "nodes _width"]]
    is_stored: Bool[Array, " nodes"]
    was_isolated: Bool[Array, " nodes"]
    min_correlation: float


class Positions(Record, static=("ids", "lone")):
    """A vector for each node, similar for nodes that random walks join.

    Random vectors are averaged along the walk, whitened and scaled to unit length, in rounds. That
    pulls neighbors together and pushes all others apart, as a contrastive loss would. Further hops
    without whitening then leave ever larger communities. Each scale has a walk of its own.

    Attributes:
        ids: Each node type's ids as text, or its number of nodes if they are known by their rows.
        scales: The nodes' vectors at each scale.
        lone: The rows of nodes that had no edges. They are imputed once they have some.
        closeness: The correlation between neighbors, at the first scale.
    """

    ids: dict[str, Any]
    scales: tuple[np.ndarray, ...]
    lone: np.ndarray
    closeness: float

    @classmethod
    def fit(
        cls, graph: HostGraph, walks: Sequence[Any], widths: Sequence[int], steps: Sequence[int]
    ) -> Positions:
        """Compute the positions of a graph's nodes.

        Args:
            graph: The nodes.
            walks: For each scale, a matrix that averages over each node's neighbors: a sparse
                one, or that of `Relations.there_and_back`.
            widths: The columns of each scale.
            steps: Each scale's hops after the last whitening.
        """
        n, transitions = graph.num_nodes, list(map(upload_transition, walks))
        node_types = index_node_types(graph, dict(graph.nodes), n)
        scales = tuple(
            _compute_positions(transition, node_types, width, _count_rounds(n), hop_count)
            for transition, width, hop_count in zip(transitions, widths, steps, strict=False)
        )
        is_real = np.arange(len(scales[0])) < n
        correlate = jit_full_precision(_correlate_neighbors)
        correlation, has_edges = jax.device_get(correlate(transitions[0], scales[0], is_real))
        ids = {name: _get_ids(graph, rows) for name, rows in graph.rows.items()}
        stored = tuple(np.array(x)[:n] for x in scales)
        return cls(ids, stored, np.flatnonzero(~has_edges[:n]), float(correlation))

    def apply(self, graph: HostGraph, walks: Sequence[Any]) -> list[np.ndarray]:
        """Return the stored vectors of known ids, and impute the others from their neighbors.

        Raises:
            ValueError: If the graph is not the training graph, a part of it or a later state of it.
        """
        inputs = load_positions(self, graph)
        transitions = list(map(upload_transition, walks))
        scales, correlation = jit_full_precision(impute_positions)(inputs, transitions)
        check_correlation(self, float(correlation))
        return [np.array(x)[: graph.num_nodes] for x in scales]

    def turned_to(self, old: Positions, graph: HostGraph) -> Positions:
        """Rotate these positions of `graph` so that the ids of `old` move as little as possible."""
        rows = _match_rows(old, graph)

        def align_procrustes(x: np.ndarray, target: np.ndarray) -> np.ndarray:
            left, _, right = np.linalg.svd(x[rows >= 0].T @ target[rows[rows >= 0]])
            return x @ (left @ right)

        return self.replace(
            scales=tuple(map(align_procrustes, self.scales, old.scales, strict=True))
        )


def load_positions(positions: Positions, graph: GraphLike) -> PositionInputs:
    """Look up the nodes of `graph` by id. Those of a `Graph` are its row indices."""
    rows = _match_rows(positions, graph)
    if 10 * (stored_count := np.sum(rows >= 0)) < min(len(rows), len(positions.scales[0])):
        raise ValueError(
            "This model holds the position of each node in its training graph, and knows only "
            f"{stored_count:,} of this graph's {len(rows):,} ids. {_ADVICE}"
        )
    if isinstance(graph, Graph):
        is_stored = (rows >= 0) & graph.node_mask
    else:
        rows = pad_rows(rows, count_padded_rows(len(rows)), -1)
        is_stored = rows >= 0  # type: ignore[assignment]
    scales: Any = [x[rows] for x in positions.scales]
    return PositionInputs(scales, is_stored, np.isin(rows, positions.lone), positions.closeness / 4)  # type: ignore[arg-type]


def impute_positions(
    inputs: PositionInputs, transitions: Sequence[Transition]
) -> tuple[list[Array], Float[Array, ""]]:
    """Return each scale for all nodes, and the correlation of stored nodes with their neighbors.

    The scales are NaN if that correlation shows that the ids refer to other nodes.
    """
    is_stored = inputs.is_stored & ~(inputs.was_isolated & _has_edges(transitions[0]))
    correlation, _ = _correlate_neighbors(transitions[0], inputs.scales[0], is_stored)
    scales = [
        l2_normalize(impute_from_neighbors(transition, x, is_stored), 1e-12)
        for transition, x in zip(transitions, inputs.scales, strict=True)
    ]
    return [
        jnp.where(correlation < inputs.min_correlation, jnp.nan, x) for x in scales
    ], correlation


def check_correlation(positions: Positions, correlation: float) -> None:
    """Raise `ValueError` if `impute_positions` found that the graph is unrelated."""
    if correlation < positions.closeness / 4:
        raise ValueError(
            "This model holds the position of each node in its training graph, and this "
            "graph's edges do not follow those positions: their closeness is "
            f"{correlation:.2f}, and was {positions.closeness:.2f}. The same ids or row numbers "
            f"seem to mean other nodes here. {_ADVICE}"
        )


def detect_communities(transition: sp.csr_array) -> np.ndarray | None:
    """Fit rough positions without a tenth of the edges, and return them if they predict those."""
    m, n = transition.tocoo(), transition.shape[0]
    hashes = np.random.default_rng(0).integers(2**63, size=(2, n), dtype=np.uint64)
    low, high = np.minimum(m.row, m.col), np.maximum(m.row, m.col)
    is_held_out = (hashes[0, low] * hashes[1, high] >> 32) % 10 == 0  # Equal in both directions.
    training = sp.csr_array((m.data * ~is_held_out, transition.indices, transition.indptr), m.shape)
    has_edges = training.sum(1) > 0
    is_held_out &= (m.row < m.col) & has_edges[m.row] & has_edges[m.col]
    if is_held_out.sum() < 30:
        return None
    rows, columns = m.row[is_held_out], m.col[is_held_out]
    weights = m.data[is_held_out] * np.diff(transition.indptr)[rows]  # So a small relation counts.
    matrix = jax.jit(to_transition_matrix)(upload_transition(training))
    for round_count in (2, 2 + _count_rounds(n)):  # Distinct communities show early.
        x = np.asarray(_compute_positions(matrix, np.zeros(n, np.int32), 32, round_count, 12))[:n]
        mean = (x[rows] + x[columns]).mean(0) / 2
        scores = np.sum((x[rows] - mean) * (x[columns] - mean), 1) * weights / weights.mean()
        if scores.mean() > max(0.01, 3 * scores.std() / len(scores) ** 0.5):
            return x
    return None


def _count_rounds(node_count: int) -> int:
    return int(np.clip(1_000_000 // node_count, 6, 16))  # Those after the sixth gain little.


def _compute_positions(
    transition: Transition, node_types: np.ndarray, width: int, round_count: int, hop_count: int
) -> Array:
    size = transition.shape[0]
    x = np.random.default_rng(0).standard_normal((len(node_types), width), np.float32)
    run_rounds = jit_full_precision(_run_rounds, ("type_count",))
    counts = round_count, round_count + hop_count // _HOPS_PER_ROUND, int(node_types.max()) + 1
    return run_rounds(transition, pad_rows(x, size), pad_rows(node_types, size, -1), *counts)


def _run_rounds(
    transition: Transition,
    x: Array,
    node_types: Int[Array, " nodes"],
    whitened_count: int,
    round_count: int,
    type_count: int,
) -> Array:
    sizes = jax.ops.segment_sum(jnp.ones_like(x[:, 0]), node_types, type_count)

    def run_hop(_: int, x: Array) -> Array:
        return transition @ x + _LAZINESS / (1 - _LAZINESS) * x

    def run_round(index: Array, x: Array) -> Array:
        x = jax.lax.fori_loop(0, _HOPS_PER_ROUND, run_hop, x)
        means = scale_rows(jax.ops.segment_sum(x, node_types, type_count), 1 / sizes)
        x = l2_normalize(scale_rows(x - means[node_types], node_types >= 0), 1e-12)
        return jax.lax.cond(
            index < whitened_count, lambda: l2_normalize(whiten(x), 1e-12), lambda: x
        )

    # Isolated nodes all get one position.
    return jax.lax.fori_loop(0, round_count, run_round, scale_rows(x, _has_edges(transition)))


def _has_edges(transition: Transition) -> Bool[Array, " nodes"]:
    return (transition[0] if isinstance(transition, tuple) else transition).sum_rows() > 0


def _correlate_neighbors(transition: Transition, x: Array, mask: Array) -> tuple[Array, Array]:
    """Return the correlation between neighbors within `mask`, and the nodes that have any there.

    With fewer than 20 such nodes, it is NaN.
    """
    sums = transition @ scale_rows(jnp.pad(x, ((0, 0), (0, 1)), constant_values=1), mask)
    mask &= sums[:, -1] > 0
    means = scale_rows(sums[:, :-1], compute_reciprocal(sums[:, -1]))
    x -= masked_mean(x, mask)[None]
    correlation = masked_mean(x * means, mask).sum() / masked_mean(x * x, mask).sum().clip(1e-6)
    return jnp.where(mask.sum() < 20, jnp.nan, correlation), mask


def _match_rows(positions: Positions, graph: GraphLike) -> np.ndarray:
    """Return each node's row in `positions.scales`, or -1."""
    is_graph = isinstance(graph, Graph)
    result = np.full(len(graph.node_mask) if is_graph else graph.num_nodes, -1)
    start = 0
    # A graph of one type need not name it.
    is_single_type = is_graph or len(positions.ids) == len(graph.nodes) == 1  # type: ignore[union-attr]
    for name, stored_ids in positions.ids.items():
        count = stored_ids if isinstance(stored_ids, int) else len(stored_ids)
        if (rows := slice(0, len(result)) if is_single_type else graph.rows.get(name)) is not None:  # type: ignore[union-attr]
            if np.array_equal(stored_ids, ids := _get_ids(graph, rows)):
                result[rows] = np.arange(start, start + count)
            else:
                indices = {id_: row for row, id_ in enumerate(_list_ids(stored_ids), start)}
                result[rows] = [indices.get(id_, -1) for id_ in _list_ids(ids)]
        start += count
    return result


def _get_ids(graph: GraphLike, rows: slice) -> Any:
    if isinstance(graph, Graph) or graph.ids is None:
        return rows.stop - rows.start
    return np.array([str(id_) for id_ in graph.ids[rows].tolist()], object)


def _list_ids(ids: int | np.ndarray) -> list[str]:
    return list(map(str, range(ids))) if isinstance(ids, int) else ids.tolist()
