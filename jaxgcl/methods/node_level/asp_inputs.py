"""ASP's four linear representations, propagated at each step or once before training."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxgcl import augment
from jaxgcl.devices import shard_rows, tuning
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.propagation import propagate
from jaxgcl.nn.layers import multiply_aligned
from jaxgcl.ops.sparse_matmul import dense
from jaxgcl.preprocess import Centring

# Each term's weights and operator: H_o, the two terms of H_a, H_õ and H_s.
_TERMS = (("attribute", 0), ("attribute", 0), ("attribute", 1), ("plain", 0), ("structure", 2))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["graph", "attributes", "centering", "node_count", "propagated"],
    meta_fields=["hops", "long_over_graph", "losses"],
)
@dataclasses.dataclass(frozen=True)
class ASPInputs:
    """The three operators S^p, S_F and S_G^l, with the features that they act on.

    Attributes:
        graph: The graph, with scaled features.
        attributes: The attribute graph.
        centering: The features' means and deviation, if any. They are folded into
            the weights, so that sparse features stay sparse.
        node_count: The number of real nodes.
        hops: p and l.
        long_over_graph: Whether S_G is S or S_F.
        losses: Which of the three losses have a weight.
        propagated: Each operator applied to `[X, 1]`, where the column of ones carries the bias.
    """

    graph: Graph
    attributes: Graph
    centering: Centring | None
    node_count: Int[Array, ""]
    hops: tuple[int, int]
    long_over_graph: bool
    losses: tuple[int, ...]
    propagated: tuple[Float[Array, "nodes columns+1"], ...] | None = None

    def propagate_features(self) -> ASPInputs:
        """Apply the operators once, so that a step only reads the rows that it needs."""
        x = jnp.pad(dense(self.graph.features), ((0, 0), (0, 1)), constant_values=1)
        operators = self._list_operators(self.graph, self.attributes)
        propagated = tuple(
            propagate(graph, x, hops).block_until_ready() for graph, hops in operators
        )
        return dataclasses.replace(self, propagated=propagated)

    def draw_views(
        self,
        params: dict[str, Array],
        rows: Array | slice,
        key: PRNGKeyArray,
        dropout: ArrayLike,
        dropout_by: str,
        edge_rates: tuple[float, float],
    ) -> tuple[Array, Array, Array, Array]:
        """Return the given rows of H_o, H_a, H_õ and H_s, with inputs and edges dropped."""
        keys = list(jax.random.split(key, 7))
        graphs: list[Any] = [self.graph, self.attributes]
        if self.propagated is None:
            graphs = list(map(augment.drop_edges, keys[5:], graphs, edge_rates, strict=True))  # type: ignore[arg-type]
        operators = self._list_operators(*graphs)

        def draw_term(key: PRNGKeyArray, name: str, operator: int) -> Array:
            theta, source = params[name], self.graph
            if dropout_by == "column":
                factors = augment.dropout(key, jnp.ones((len(theta) - 1, 1)), dropout)
                theta *= jnp.pad(factors, ((0, 1), (0, 0)), constant_values=1)
            elif self.propagated is None:
                source = augment.drop_entries(key, source, dropout)
            return self._compute_term(
                operators, operator, source, self._fold_centering(theta), rows
            )

        h = [draw_term(key, *arguments) for key, arguments in zip(keys, _TERMS, strict=False)]
        return h[0], h[1] + h[2], h[3], h[4]

    def embed(self, params: dict[str, Array]) -> Array:
        """Return H_a + H_õ + H_s, with nothing dropped. Terms with one operator share a product."""
        sums = params["attribute"] + params["plain"], params["attribute"], params["structure"]
        thetas = tuple(map(self._fold_centering, sums))
        if self.propagated is not None:  # In blocks of rows, so that no term is held whole.
            return jax.lax.map(
                lambda rows: sum(map(jnp.matmul, rows, thetas, strict=True)),
                self.propagated,
                batch_size=tuning().block,
            )
        operators = self._list_operators(self.graph, self.attributes)
        a, b, c = (
            self._compute_term(operators, i, self.graph, theta) for i, theta in enumerate(thetas)
        )
        return a + b + c

    def _fold_centering(self, theta: Array) -> Array:
        """Return weights that do to `[X, 1]` what `theta` does to the centred features."""
        if self.centering is None:
            return theta
        mean, deviation = self.centering.mean, self.centering.deviation
        kernel = theta[:-1] / deviation
        return jnp.vstack([kernel, theta[-1] - jnp.sum(mean[:, None] * kernel, 0)])

    def _compute_term(
        self,
        operators: tuple[tuple[Graph, int], ...],
        operator: int,
        source: Graph,
        theta: Array,
        rows: Array | slice = slice(None),
    ) -> Array:
        if self.propagated is not None:
            return multiply_aligned(shard_rows(self.propagated[operator][rows]), theta)
        graph, hops = operators[operator]
        h = multiply_aligned(source.features, theta[:-1]) + theta[-1:]
        return propagate(graph, h, hops)[rows]

    def _list_operators(self, graph: Graph, attributes: Graph) -> tuple[tuple[Graph, int], ...]:
        long_range = graph if self.long_over_graph else attributes
        return (graph, self.hops[0]), (attributes, 1), (long_range, self.hops[1])
