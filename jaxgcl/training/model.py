"""A fitted model."""

import dataclasses
import functools
import warnings
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxgcl import devices
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.methods.base import Method, Params, State, Statistics, compute_embeddings
from jaxgcl.ops.chunked_matrix import drop_host_arrays
from jaxgcl.serialization.records import register_pytree
from jaxgcl.training import loop, memory
from jaxgcl.training.driver import initialize_run

if TYPE_CHECKING:
    import pandas as pd

    from jaxgcl.tables import Columns, Schema
    from jaxgcl.tasks import Clusters, Predictor, TemporalPredictor


class EmbeddingsWithIds(np.ndarray):
    """Embeddings that know their rows' ids and types. Any array that is made from them does not."""

    ids: Any = None
    types: Any = None

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `fit` returns, and all that `embed` needs. It is a pytree.

    Attributes:
        method: The method, with every `"auto"` setting resolved.
        params: The trained parameters.
        state: Running statistics and moving averages.
        statistics: The scaling and whatever else was measured on the training graph.
        num_columns: The number of feature columns in the training graph.
        losses: The loss at each step.
        schema: How the graph was read, if it came from tables.
        num_edge_columns: The number of edge features in the training graph.
        directed: Whether its edges had a direction.
        predictor: What `runs.fit` learned from the labels, after the embeddings were fitted.
        clusters: The clusters that `runs.fit` found.
    """

    method: Method
    params: Params
    state: State
    statistics: Statistics
    num_columns: int
    losses: np.ndarray
    schema: Schema | None = None
    num_edge_columns: int = 0
    directed: bool | None = None
    predictor: Predictor | TemporalPredictor | None = None
    clusters: Clusters | None = None

    @classmethod
    def of(
        cls,
        method: Method,
        params: Params,
        state: State,
        statistics: Statistics,
        losses: np.ndarray,
        graph: HostGraph,
    ) -> Model:
        """Wrap a fitted method, with what it must know of its training graph."""
        edge_columns = 0 if graph.edges.features is None else graph.edges.features.shape[1]
        inputs = getattr(graph, "schema", None), edge_columns, graph.directed
        return cls(method, params, state, statistics, graph.num_columns, losses, *inputs)

    @property
    def columns(self) -> Columns | None:
        """The encodings of the node table's columns, for a graph without types."""
        return self.schema.columns if self.schema else None

    def embed(self, graph: GraphLike, *, warn: bool = True) -> np.ndarray:
        """Embed a `Graph`, or `Tables`: the training graph, a grown one, or another one.

        Args:
            graph: Tables are read again by the model's schema, if they were read otherwise.
            warn: Warn of columns that have drifted from the training tables.

        Returns:
            A float32 row for each real node, in the caller's order. If the graph has ids, the
            array has them as `ids` and `types`.
        """
        host = self.encoded(graph, warn=warn)
        z = embed_inputs(self, host, prepare_inputs(self.method, self.statistics, host))
        return attach_ids(z, graph) if isinstance(graph, HostGraph) else z

    def apply(self, graph: GraphLike) -> Float[Array, "nodes width"]:
        """Embed a `Graph` as a pure function, preprocessing included.

        It can be jitted, differentiated, mapped and exported, with the model as an argument or not.
        A union has a row for each graph, if the method embeds graphs, and then padding.

        Returns:
            A row for each node, padding included. If the model holds positions that the
            graph's edges do not follow, where `embed` raises an error, the rows are NaN.

        Raises:
            ValueError: For a model with node types or relations, or of a link method.
        """
        graph = self.encoded(graph).graph if isinstance(graph, HostGraph) else graph
        self._check_column_count(graph if isinstance(graph, Graph) else to_host_graph(graph))
        return devices.jit_full_precision(_apply_model)(self, graph)

    def width(self, graph: GraphLike) -> int:
        """Return how many columns `embed` gives a graph, without computing them."""
        data = drop_host_arrays(
            prepare_inputs(self.method, self.statistics, self.encoded(graph, warn=False))
        )
        return jax.eval_shape(self.method.embed, self.params, self.state, data).shape[1]

    def predict(self, graph: GraphLike) -> pd.DataFrame:
        """Embed a graph, and return its nodes' ids with the predictor's columns.

        A predictor of labels with times answers as of just after the last event.
        """
        if self.predictor is None:
            raise ValueError("This model has no predictor. Fit it by `gcl.runs.fit`, with a label.")
        host = self.encoded(graph)
        frame = self.predictor.predict_nodes(host, functools.partial(self.embed, warn=False))
        if host.types is not None:
            frame.insert(0, "type", host.types)
        frame.insert(0, "id", frame.index if host.ids is None else host.ids)
        return frame

    def untrained(self, key: PRNGKeyArray | int, graph: GraphLike) -> Model:
        """Return the model as it was at step 0, given the key and the graph that `fit` had."""
        data = prepare_inputs(self.method, self.statistics, self.encoded(graph, warn=False))
        return reset_model(self, key, data)

    def encoded(self, source: GraphLike, *, warn: bool = True) -> HostGraph:
        """Return a graph as the model reads it, or refuse one that it cannot read."""
        graph: Any = to_host_graph(source)
        if hasattr(graph, "schema") and self.schema:
            graph = graph.under(self.schema)
            for note in graph.drift * warn:
                warnings.warn(note, stacklevel=2)
        elif hasattr(source, "schema") and not self.num_columns:
            graph = graph.with_features({})  # The model uses no column of any table.
        elif hasattr(source, "schema") and any(x.columns for x in graph.schema.nodes.values()):
            raise ValueError(
                "The model was fitted on a bare matrix, so it cannot match a table's columns to "
                "its own. Fit it on `Tables`, or pass `tables.graph` if they are the same."
            )
        self._check_column_count(graph)
        return graph

    def _check_column_count(self, graph: GraphLike) -> None:
        if graph.num_columns != self.num_columns:
            raise ValueError(
                f"The graph has {graph.num_columns} feature columns, "
                f"but the model was fitted on {self.num_columns}."
            )

    def __repr__(self) -> str:
        return f"Model({self.method!r}, {np.shape(self.losses)[-1]} steps)"


register_pytree(
    Model, ("num_columns", "schema", "num_edge_columns", "directed", "predictor", "clusters")
)


def prepare_inputs(method: Method, statistics: Statistics, graph: HostGraph) -> PyTree:
    """Call `method.prepare` in full precision."""
    with devices.computing(), jax.transfer_guard("allow"), memory.translate_out_of_memory():
        return method.prepare(statistics, graph)


def embed_inputs(model: Model, graph: HostGraph, data: PyTree) -> np.ndarray:
    """Compute `model.embed(graph)` from `prepare_inputs`, without ids."""
    with jax.transfer_guard("allow"), memory.translate_out_of_memory():
        z = compute_embeddings(model.method, model.params, model.state, data)
    z = z[: model.method.num_rows(graph)]
    if not np.isfinite([z.min(), z.max()]).all():
        raise FloatingPointError(
            "The embeddings are not finite. Lower the learning rate, or scale the features."
        )
    return z


def attach_ids(z: np.ndarray, graph: HostGraph) -> np.ndarray:
    """Return `z` with the ids and types of `graph`, if that has one for each row."""
    if graph.ids is None or len(z) != len(graph.ids):
        return z
    result = z.view(EmbeddingsWithIds)
    result.ids, result.types = graph.ids, graph.types
    return result


def reset_model(model: Model, key: PRNGKeyArray | int, data: PyTree) -> Model:
    """Compute `model.untrained` from `prepare_inputs`."""
    method = model.method
    with devices.computing():
        initial = initialize_run(method, method.optimizer, loop.as_key(key), drop_host_arrays(data))
    return dataclasses.replace(
        model, params=initial.params, state=initial.state, losses=model.losses[:0]
    )


def _apply_model(model: Model, graph: Graph) -> Array:
    data = model.method.prepare(model.statistics, graph)
    z = model.method.embed(model.params, model.state, data)
    return z.astype(jnp.promote_types(z.dtype, jnp.float32))
