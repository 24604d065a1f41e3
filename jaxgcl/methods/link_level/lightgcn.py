"""LightGCN (He et al. 2020): a vector for each node, averaged over hops, under the BPR loss."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgcl.graph.propagation import apply_operator, normalize_adjacency
from jaxgcl.losses.masking import masked_mean
from jaxgcl.methods.base import Embeddings, Params, Scalar, State
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.methods.link_level.inputs import LinkInputs
from jaxgcl.optimizers import Adam
from jaxgcl.settings import Size, Weight


class Triples(NamedTuple):
    """Edges, each with a random target. `real` is false where that is linked to the source too."""

    sources: Int[Array, " batch"]
    positives: Int[Array, " batch"]
    negatives: Int[Array, " batch"]
    real: Bool[Array, " batch"]


class LightGCN(LinkMethod):
    """The mean of `S^k E` for k from 0 to `hops`, where S has no self-loops. It uses no features.

    The paper trains for about 1,000 epochs, of `edges / batch_size` steps each.

    Attributes:
        hops: The number of layers.
        batch_size: The edges in one step.
        l2: The weight of half the squared length of the batch's own vectors.
    """

    width: Size = 64
    hops: Size = 3
    batch_size: Size = 2048
    l2: Weight = 1e-4

    steps: ClassVar[int] = 10_000
    optimizer: ClassVar[Adam] = Adam(learning_rate=1e-3)

    def init(self, key: PRNGKeyArray, data: LinkInputs) -> tuple[Params, State]:
        return {"vectors": 0.1 * data.draw_vectors(key, self.width)}, {}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: LinkInputs
    ) -> tuple[Scalar, State]:
        batch = self.triples(key, data)
        return self.ranking_loss(self.encode(params, data), params["vectors"], batch), state

    def embed(self, params: Params, state: State, data: LinkInputs) -> Embeddings:
        return data.select_rows(self.encode(params, data))

    def encode(self, params: Params, data: LinkInputs) -> Float[Array, "nodes width"]:
        """Return a row for each node of the catalog."""
        return self._average_hops(params, data, first_hop=0)

    def _average_hops(self, params: Params, data: LinkInputs, first_hop: int) -> Array:
        operator = normalize_adjacency(data.adjacency, self_loops=False)
        weights = (jnp.arange(self.hops + 1) >= first_hop) / (self.hops + 1 - first_hop)
        return apply_operator(operator, data.pad_vectors(params["vectors"]), self.hops, weights)

    def triples(self, key: PRNGKeyArray, data: LinkInputs) -> Triples:
        """Draw a batch of edges, and for each one a target that has some edge."""
        links, keys, shape = data.links, jax.random.split(key), (self.batch_size,)
        entries = jax.random.randint(keys[0], shape, 0, jnp.count_nonzero(links.values))
        draws = jax.random.randint(keys[1], shape, 0, jnp.count_nonzero(data.targets.degrees))
        sources, negatives = links.rows[entries], data.targets.rows[draws]

        def bisect_span(_: int, span: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = span[0] + (span[1] - span[0]) // 2
            row, column = links.rows[middle], links.columns[middle]
            before = (row < sources) | (row == sources) & (column < negatives)
            return jnp.where(before, middle + 1, span[0]), jnp.where(before, span[1], middle)

        span = jnp.zeros_like(entries), jnp.full_like(entries, len(links.rows) - 1)
        match = jax.lax.fori_loop(0, len(links.rows).bit_length(), bisect_span, span)[1]
        linked = (links.rows[match] == sources) & (links.columns[match] == negatives)
        real = ~(linked & (links.values[match] > 0)) & (sources != negatives)
        return Triples(sources, links.columns[entries], negatives, real)

    def ranking_loss(self, z: Array, penalised: Array, batch: Triples) -> Scalar:
        """Average `softplus(z_u · z_j - z_u · z_i)` and the penalty over a batch."""
        u, i, j = (z[rows] for rows in batch[:3])
        squares = sum(jnp.sum(penalised[rows] ** 2, 1) for rows in batch[:3])
        terms = jax.nn.softplus(jnp.sum(u * (j - i), 1)) + self.l2 * squares / 2
        return masked_mean(terms, batch.real)
