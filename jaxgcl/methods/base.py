"""What every method is: a record of settings with pure functions."""

import logging
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxgcl import devices
from jaxgcl.graph.graph import Graph
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.losses.masking import Scalar
from jaxgcl.ops.chunked_matrix import jit_unless_chunked
from jaxgcl.ops.sparse_matmul import SparseMatrix, dense
from jaxgcl.optimizers import Adam
from jaxgcl.preprocess.features import Features, transform_graph
from jaxgcl.preprocess.scaling import Scaling
from jaxgcl.settings import Settings, Size

Statistics = dict[str, Any]  # Arrays and fitted records, which the model keeps.
Params = Any  # A pytree that the optimizer trains.
State = Any  # A pytree that the loss carries from step to step, such as a moving average.
Embeddings = Float[Array, "nodes width"]
_log = logging.getLogger(__name__)


class GraphInputs(Protocol):
    """Prepared data that holds the graph for an encoder."""

    @property
    def graph(self) -> Graph: ...


class MemoryEstimate(NamedTuple):
    """Bytes of a device's memory, of the host's, and of large arrays that may go to disk."""

    device: int = 0
    host: int = 0
    arrays: int = 0


class Method(Settings):
    """The base of every method. A subclass defines `init`, `loss` and `embed`.

    `configure`, `calibrate` and `prepare` run once on the host, in this order, and get a
    `HostGraph`. The other three are pure, and run under `jit`, `grad` and `vmap`. `Model.apply`
    also traces `prepare`, with a `Graph`.

    Attributes:
        width: The width of the embedding.
        scaling: How features are scaled; see `preprocess.scale`.
        components: Reduce the scaled features to this many leading components. `"auto"` reduces
            over 256 columns to 256 where the method gains by it.
        patience: If set, stop after this many steps without a new lowest loss, and keep the
            parameters that had it.
    """

    width: Size = 256
    scaling: Scaling = "robust"
    components: Size | Literal["auto"] | None = None
    patience: Size | None = None

    steps: ClassVar[int] = 300
    optimizer: ClassVar[Adam] = Adam()
    can_collapse: ClassVar[bool] = True  # Whether training can make all embeddings parallel.

    def configure(self, graph: HostGraph) -> Self:
        """Resolve the settings that are `"auto"` for a training graph. The model keeps them."""
        return self

    def calibrate(self, graph: HostGraph) -> Statistics:
        """Measure what must carry over from the training graph to other graphs."""
        if not graph.num_columns:
            _log.info("The graph has no features, so they are derived from its structure.")
        components = self.components if isinstance(self.components, int) else None
        return {"features": Features.fit(to_host_graph(graph), self.scaling, components)}

    def recalibrate(self, statistics: Statistics, graph: HostGraph) -> Statistics:
        """Carry a model's statistics over to a refit. By default, they stay as they are."""
        return statistics

    def prepare(self, statistics: Statistics, graph: GraphLike) -> Any:
        """Build the pytree that the pure functions get as `data`. By default, the scaled graph."""
        graph = transform_graph(statistics["features"], graph)
        x = graph.features
        if not isinstance(x, SparseMatrix):
            return graph
        is_dense = len(x.values) > devices.tuning().density * x.shape[0] * x.shape[1]
        return graph.replace(features=dense(x)) if is_dense else graph

    def needs(self, graph: HostGraph) -> MemoryEstimate:
        """Estimate the minimum memory to embed a graph, so that `fit` can refuse it at once."""
        return MemoryEstimate(device=2 * 4 * graph.num_nodes * self.width)

    def init(self, key: PRNGKeyArray, data: PyTree) -> tuple[Params, State]:
        """Return the initial parameters and state."""
        raise NotImplementedError

    def loss(
        self, params: Params, state: State, key: PRNGKeyArray, data: PyTree
    ) -> tuple[Scalar, State]:
        """Return one step's loss and the next state."""
        raise NotImplementedError

    def embed(self, params: Params, state: State, data: PyTree) -> Embeddings:
        """Return the embeddings, with any padding rows last."""
        raise NotImplementedError

    def rivals(self) -> dict[str, Callable[..., tuple[Scalar, State]]]:
        """Name the entries of `params` that other players train, each with a loss like `loss`.

        In a step, each rival moves first, with its own optimizer state. `loss` trains the rest.
        """
        return {}

    def embed_batch(
        self, params: Params, state: State, key: PRNGKeyArray, data: PyTree, wanted: Array
    ) -> tuple[Array, Array, Array, State]:
        """Embed for one step of `fine_tune`, which has labels for the rows `wanted`.

        Returns:
            Some embeddings, their row indices, a mask of the real ones, and the next state.
        """
        return self.embed(params, state, data)[wanted], wanted, wanted >= 0, state

    def num_rows(self, graph: HostGraph) -> int:
        """Count the real rows of `embed`."""
        return graph.num_nodes

    def blocks(self, statistics: Statistics) -> dict[str, slice]:
        """Name the ranges of the embedding's columns that a predictor should weight separately."""
        return {"embedding": slice(None)}

    def _resolve_components(self, graph: HostGraph, is_beneficial: bool) -> int | None:
        """Resolve `components`, given whether reducing this graph's features is a gain."""
        if self.components != "auto":
            return self.components
        if not is_beneficial or graph.num_columns <= 256:
            return None
        _log.info("The features are reduced to 256 components; `components` changes that.")
        return 256


def compute_embeddings(method: Method, params: Params, state: State, data: PyTree) -> np.ndarray:
    """Call `method.embed`, compiled or in chunks, and return its rows on the host in float32."""
    z = jit_unless_chunked(call_embed)(method, params, state, data)
    return np.asarray(z, np.float32) if isinstance(z, np.ndarray) else np.array(z, np.float32)


def call_embed(method: Method, params: Params, state: State, data: PyTree) -> Embeddings:
    """Call `method.embed`. Unlike a bound method, this function can be jitted once for all."""
    return method.embed(params, state, data)
