"""Links, the method for recommendations: a node picks its hidden neighbours out of all others."""

from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgcl.graph.propagation import apply_operator, normalize_adjacency
from jaxgcl.losses.sampled import Strata, total_log_partition
from jaxgcl.methods.base import Embeddings, Params, Scalar, State
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.methods.link_level.inputs import LinkInputs, NodeSet
from jaxgcl.ops.chunking import map_rows
from jaxgcl.ops.linalg import l2_normalize, whiten
from jaxgcl.optimizers import Adam
from jaxgcl.settings import Positive, Range, Rate, Size

SignedWeight = Annotated[float, Range(-1, 1, "a number from -1 to 1")]
_OFFSET = 2.0  # The last column is this plus bias / this, so a product holds both nodes' biases.
_GROUP_SIZE = 512  # The anchors that share a sample of negatives.
_SMOOTHING_HOPS, _POWER_ITERATIONS = 8, 2
_COLD_FRACTION = (
    0.1  # The fraction of nodes that lose all their edges in a step, if there are features.
)
_VECTOR_GAIN, _KERNEL_GAIN = 30, 9  # Parameters are kept this much smaller than they are used.


class _Adam(Adam):
    """Forgets quickly, as there are few steps. A node's gradient in a large graph is tiny."""

    b1, b2, eps = 0.8, 0.99, 1e-12


class Parts(NamedTuple):
    """What an embedding is mixed from: two blocks of unit rows, and two measures of degree."""

    learned: Float[Array, "rows width"]
    smoothed: Float[Array, "rows components"]
    log_degrees: Float[Array, " rows"]  # Less their mean over the node's side. 0 without edges.
    isolated: Float[Array, " rows"]


class Links(LinkMethod):
    """InfoNCE with many positives. Each step hides some edges, and predicts them from the rest."""

    width: Size = 128
    components: Size | None = 256
    temperature: Positive = 0.12
    edge_rate: Rate = 0.5
    batch_size: Size = 32768
    negatives: Size = 1024
    content: Rate = 0.4
    popularity: SignedWeight = 0.085
    novelty: SignedWeight = 0.0

    steps: ClassVar[int] = 80
    optimizer: ClassVar[Adam] = _Adam(learning_rate=0.01)

    def init(self, key: PRNGKeyArray, data: LinkInputs) -> tuple[Params, State]:
        kernel = jnp.zeros((data.features.shape[1], self.width))
        operator = normalize_adjacency(data.adjacency, self_loops=False)

        def smooth_vectors(_: int, x: Array) -> Array:
            return whiten(apply_operator(operator, x, 2, jnp.array([0.0, 1, 1])))

        # A start near the graph's leading eigenvectors halves the steps.
        vectors = data.draw_vectors(key, self.width)
        vectors = l2_normalize(jax.lax.fori_loop(0, _POWER_ITERATIONS, smooth_vectors, vectors))
        params = {"vectors": vectors * self.width**0.5 / _VECTOR_GAIN, "kernel": kernel}
        return params, {"average": params, "count": jnp.zeros(())}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: LinkInputs
    ) -> tuple[Scalar, State]:
        keys, links = jax.random.split(key, 3), data.links
        is_edge_visible = self._sample_visible_edges(keys[0], data)
        z, visible = (
            self._encode_nodes(params, data, is_edge_visible),
            is_edge_visible[data.entries],
        )
        anchors = _sample_nodes(keys[1], data.sources, self.batch_size, 1, len(z))
        # With one sample for all anchors, a target would get all of its push in one step of forty.
        groups = -(-len(anchors.counts) // _GROUP_SIZE)
        candidates = _sample_nodes(keys[2], data.targets, self.negatives, groups, len(z))

        def group_anchors(x: Array) -> Array:
            x = jnp.pad(x, (0, -len(x) % groups))
            return x.reshape(-1, groups).T

        slot, column = anchors.slots[links.rows], candidates.slots[links.columns]
        is_drawn, group = anchors.rows[0, slot] == links.rows, slot % groups
        hidden = links.values * (is_drawn & ~visible) * anchors.counts[slot]
        hidden *= ((1 + data.degrees()) ** -0.25)[links.rows]
        hidden /= jnp.maximum(hidden.sum(), 1e-30)
        # A visible edge is no more a negative than it would be a recommendation.
        is_shown = (
            is_drawn
            & visible
            & (links.values > 0)
            & (candidates.rows[group, column] == links.columns)
        )
        rows = group_anchors(anchors.rows[0])
        excluded = (rows[..., None] == candidates.rows[:, None]) | (candidates.counts == 0)
        excluded = excluded.at[jnp.where(is_shown, group, groups), slot // groups, column].set(
            True, mode="drop"
        )
        weights = group_anchors(jax.ops.segment_sum(hidden, slot, len(anchors.counts)))
        priors = candidates.counts * jnp.sqrt(candidates.degrees)
        offsets = jnp.log(jnp.where(priors > 0, priors, 1))
        u, v = z[rows] / self.temperature, z[candidates.rows]
        positive_term = jnp.vdot(z, links.with_values(hidden) @ z) / self.temperature
        loss = total_log_partition(u, v, weights, offsets, excluded) - positive_term
        return loss, _update_average(state, params)

    def embed(self, params: Params, state: State, data: LinkInputs) -> Embeddings:
        return self.mixed(self.parts(state, data))

    def mixed(self, parts: Parts) -> Embeddings:
        """Put the parts side by side, with the weights of the settings."""
        return map_rows(_concatenate_parts, self, *parts)

    def parts(self, state: State, data: LinkInputs) -> Parts:
        """Return what `embed` mixes, so that the mix can be chosen without training again."""
        degrees, x = data.degrees(), data.features
        if x.shape[1]:
            operator = normalize_adjacency(data.adjacency)
            x = apply_operator(operator, x, _SMOOTHING_HOPS, jnp.ones(_SMOOTHING_HOPS + 1))
            x = map_rows(_normalize_sum, None, x)
        log_degrees = _center_log_degrees(degrees, (data.sources, data.targets))
        parts = (
            self._encode_nodes(state["average"], data),
            x,
            log_degrees,
            (degrees == 0).astype("f"),
        )
        return Parts(*map(data.select_rows, parts))

    def _sample_visible_edges(self, key: PRNGKeyArray, data: LinkInputs) -> Bool[Array, " edges"]:
        a, (edge_key, node_key) = data.adjacency, jax.random.split(key)
        is_visible = jax.random.uniform(edge_key, a.values.shape)[data.pairs] >= self.edge_rate
        if not data.features.size:
            return is_visible
        # Some nodes lose every edge, so that their features learn to suffice.
        is_warm = jax.random.uniform(node_key, a.shape[:1]) >= _COLD_FRACTION
        return is_visible & is_warm[a.rows] & is_warm[a.columns]

    def _encode_nodes(
        self, params: Params, data: LinkInputs, is_visible: Array | None = None
    ) -> Array:
        identity = np.eye(*params["kernel"].shape, dtype=np.float32) * self.width**0.5
        kernel = (identity + _KERNEL_GAIN * params["kernel"])[:, : None if identity.size else 1]
        projected = map_rows(_project_features, kernel, data.features)
        x = map_rows(
            _add_vectors, None, projected, data.pad_vectors(params["vectors"]), data.degrees()
        )
        a = data.adjacency
        operator = normalize_adjacency(
            a if is_visible is None else a.with_values(a.values * is_visible)
        )
        h = apply_operator(operator._replace(diagonal=None), x, 2, jnp.array([0.0, 1, 1]))
        return map_rows(_normalize_sum, None, projected, h)


def _project_features(kernel: Array, x: Array) -> Array:
    return x @ kernel


def _add_vectors(_: None, projected: Array, vectors: Array, degrees: Array) -> Array:
    # Adam moves all vectors equally far. This slows those of nodes with few edges.
    return projected + vectors * _VECTOR_GAIN * (degrees[:, None] / 64) ** 0.5


def _normalize_sum(_: None, *terms: Array) -> Array:
    return l2_normalize(sum(terms[1:], terms[0]))


def _concatenate_parts(
    method: Links, learned: Array, smoothed: Array, log_degrees: Array, isolated: Array
) -> Array:
    content = method.content if smoothed.shape[1] else 0.0
    bias = method.popularity * log_degrees + method.novelty * isolated
    blocks = (1 - content) ** 0.5 * learned, content**0.5 * smoothed
    return jnp.concatenate([*blocks, _OFFSET + bias[:, None] / _OFFSET], 1)


@jax.jit
def _center_log_degrees(degrees: Array, node_sets: tuple[NodeSet, NodeSet]) -> Array:
    result = jnp.zeros_like(degrees)
    for node_set in node_sets:
        logs, has_edges = jnp.log1p(node_set.degrees), node_set.degrees > 0
        centered = (logs - logs.sum() / jnp.maximum(has_edges.sum(), 1)) * has_edges
        result = result.at[node_set.rows].set(centered, mode="drop")
    return result


class _Sample(NamedTuple):
    rows: Int[Array, "samples slots"]  # Past the last node in an empty slot.
    degrees: Float[Array, "samples slots"]
    counts: Int[Array, " slots"]  # The nodes that a slot stands for.
    slots: Int[Array, " nodes"]  # The only slot in which a node can be drawn.


def _sample_nodes(
    key: PRNGKeyArray, node_set: NodeSet, size: int, samples: int, node_count: int
) -> _Sample:
    """Draw samples of a side's nodes that have edges, in which those with many are likelier."""
    strata = Strata.from_priorities(node_set.degrees**0.75, size)
    positions = strata.draw(key, samples)
    member_strata = strata.find_strata(jnp.arange(len(node_set.rows)))
    slots = (
        jnp.zeros(node_count, member_strata.dtype).at[node_set.rows].set(member_strata, mode="drop")
    )
    rows = jnp.where(strata.sizes > 0, node_set.rows[positions], node_count)
    return _Sample(rows, node_set.degrees[positions], strata.sizes, slots)


def _update_average(state: State, params: Params) -> State:
    """Average the parameters, with weights that grow as the step squared. It removes the noise."""
    count = state["count"] + 1
    rate = 3 / (count + 2)
    average = jax.tree.map(lambda old, new: old + rate * (new - old), state["average"], params)
    return {"average": average, "count": count}
