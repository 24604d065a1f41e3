"""SimGCL (Yu et al. 2022): LightGCN, and InfoNCE between two views that differ only by noise."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgcl import losses
from jaxgcl.graph.propagation import apply_operator, normalize_adjacency
from jaxgcl.losses.masking import masked_mean
from jaxgcl.methods.base import Params, Scalar, State
from jaxgcl.methods.link_level.inputs import LinkInputs
from jaxgcl.methods.link_level.lightgcn import LightGCN
from jaxgcl.settings import Positive, Weight


class SimGCL(LightGCN):
    """The mean of `S^k E` for k from 1 to `hops`. In a view, each hop's rows are moved a little.

    Attributes:
        noise: The length of that move, which stays in the row's own orthant.
        contrast: The weight of InfoNCE, over the batch's sources and over its positives.
        temperature: Of that loss.
    """

    noise: Weight = 0.1
    contrast: Weight = 0.2
    temperature: Positive = 0.2

    steps: ClassVar[int] = 1000

    def init(self, key: PRNGKeyArray, data: LinkInputs) -> tuple[Params, State]:
        linked = jnp.count_nonzero(data.degrees())
        return {
            "vectors": data.draw_vectors(key, self.width) * (2 / (linked / 2 + self.width)) ** 0.5
        }, {}

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: LinkInputs
    ) -> tuple[Scalar, State]:
        key, *view_keys = jax.random.split(key, 3)
        batch, z = self.triples(key, data), self.encode(params, data)
        views = [self.encode(params, data, view_key) for view_key in view_keys]
        total = self.ranking_loss(z, z, batch)
        for drawn, node_set in ((batch.sources, data.sources), (batch.positives, data.targets)):
            rows = jnp.unique(drawn, size=min(len(drawn), len(node_set.rows)), fill_value=-1)
            is_unique = rows >= 0  # A node counts once, however often it is drawn.
            u, v = (losses.unit_rows(view[rows]) for view in views)
            log_sums = losses.log_partition(u, v, self.temperature, is_unique)
            total += self.contrast * masked_mean(
                log_sums - jnp.sum(u * v, 1) / self.temperature, is_unique
            )
        return total, state

    def encode(
        self, params: Params, data: LinkInputs, key: PRNGKeyArray | None = None
    ) -> Float[Array, "nodes width"]:
        """Return a row for each node of the catalog; with a key, in a noisy view."""
        if key is None:
            return self._average_hops(params, data, first_hop=1)
        operator = normalize_adjacency(data.adjacency, self_loops=False)
        x = data.pad_vectors(params["vectors"])
        total = jnp.zeros_like(x)
        for hop in range(self.hops):
            x = apply_operator(operator, x, 1)
            noise = losses.unit_rows(jax.random.uniform(jax.random.fold_in(key, hop), x.shape))
            x += self.noise * jnp.sign(x) * noise
            total += x
        return total / self.hops
