"""Recommendations, and scores of pairs, by id."""

import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from jaxgcl.evaluate.ranking import PairScorer
from jaxgcl.graph.edges import Edges
from jaxgcl.graph.host_graph import GraphLike, HostGraph
from jaxgcl.methods.base import Method
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.methods.link_level.links import Links
from jaxgcl.optimizers import Adam
from jaxgcl.preprocess.interaction_graph import InteractionGraph, to_id_array
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.settings import check_count
from jaxgcl.tasks.recommendation.estimation import LinkEvaluation
from jaxgcl.tasks.recommendation.fitting import fit_links
from jaxgcl.tasks.recommendation.graph_filter import GraphFilter
from jaxgcl.tasks.recommendation.progress import open_counter
from jaxgcl.tasks.recommendation.scoring import ScoreTerms
from jaxgcl.training.loop import as_key
from jaxgcl.training.model import Model

_BLOCK_ROWS, _MAX_BLOCK_SOURCES = 2**20, 2**13  # Of one block of recommendations.
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recommender:
    """Answers by id. Make one with `fit`, or from a saved model: `Recommender(gcl.load(path))`.

    Attributes:
        model: A model of `gcl.links`, `gcl.lightgcn` or `gcl.simgcl`. It holds the known edges.
        estimate: Scores on held-out edges, beside the baselines'. Only `fit` gives them.
    """

    model: Model
    estimate: LinkEvaluation | None = None

    def __post_init__(self) -> None:
        validate_method(self.model.method)

    @classmethod
    def fit(
        cls,
        key: PRNGKeyArray | int,
        graph: GraphLike,
        method: LinkMethod | None = None,
        *,
        optimizer: Adam | None = None,
        steps: int | None = None,
        node_fraction: float = 1,
        holdout: bool = True,
        checkpoint: PathLike | None = None,
        progress: bool = True,
    ) -> Recommender:
        """Learn from a graph's edges, with any weights, ratings, times and node features.

        Some edges are held out to choose settings and when to stop, and as many to give the
        estimate: the newest ones, if edges have times. Training then goes on with all edges.

        Args:
            key: The source of all randomness, such as `jax.random.key(0)`, or its seed.
            graph: `Tables` from `gcl.tables.read`, or a `Graph`, whose ids are its rows.
            method: By default, `gcl.links()`. A setting that you change stays as you set it.
                Other methods keep all their settings, are fitted afresh on all edges, and score by
                their inner product alone.
            optimizer: By default, the method's.
            steps: The steps to take before the held-out edges are added. By default, chosen.
            node_fraction: To save memory, train on this fraction of the nodes, the best-linked.
            holdout: If false, every setting keeps its default, and there is no estimate.
            checkpoint: As for `gcl.fit`: where progress is saved, and resumed from.
            progress: Count the steps, if standard error is a terminal or this is a notebook.
        """
        check_count("steps", steps or 0, minimum=0)
        if not 0 < node_fraction <= 1:
            raise ValueError(f"`node_fraction` is {node_fraction}, but must be in (0, 1].")
        method = validate_method(method)
        optimizer = method.optimizer if optimizer is None else optimizer
        options = steps, node_fraction, holdout, checkpoint, progress
        return cls(*fit_links(as_key(key), graph, method, optimizer, *options))

    @property
    def catalog(self) -> InteractionGraph:
        """The nodes and edges that the model knows."""
        return self.model.statistics["catalog"]

    @property
    def score_weights(self) -> dict[str, float]:
        """The weight of each term of the score. Without any, the score is the inner product."""
        return dict(self.model.statistics.get("score_weights", {}))

    @functools.cached_property
    def nodes(self) -> pd.DataFrame:
        """The `id` of each row of `embeddings`, and its `type` if the graph has types."""
        names = np.array(self.catalog.type_names, object)
        types = {"type": names[self.catalog.node_types]} if any(names) else {}
        return pd.DataFrame({"id": self.catalog.ids} | types)

    @functools.cached_property
    def embeddings(self) -> np.ndarray:
        """A row for each node. The inner product of two rows is one term of their score."""
        model = self.model
        return validate_method(model.method).embedded(model.params, model.state, self.catalog)

    def top(
        self,
        ids: ArrayLike | None = None,
        k: int = 10,
        *,
        candidates: ArrayLike | None = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Recommend the k best targets that a source has no edge to, or as many as there are.

        Args:
            ids: One source's id, or several. By default, every source.
            k: The most recommendations for each.
            candidates: The ids of the only targets to recommend. Unknown ones get a warning.
            progress: Count the sources, if standard error is a terminal or this is a notebook.

        Returns:
            The columns `source`, `target`, `rank` (from 1) and `score`, in the order of `ids`.
        """
        blocks = self.top_blocks(ids, k, candidates=candidates, progress=progress)
        return pd.concat(blocks, ignore_index=True)

    def top_blocks(
        self,
        ids: ArrayLike | None = None,
        k: int = 10,
        *,
        candidates: ArrayLike | None = None,
        progress: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """Yield the rows of `top` in blocks, for a table too large to hold at once."""
        check_count("k", k)
        catalog, targets = self.catalog, find_candidates(self.catalog, candidates)
        if ids is None:
            sources = np.flatnonzero(catalog.sources)
        else:
            sources = catalog.get_role_rows(ids, "source")
        size = np.clip(_BLOCK_ROWS // min(k, len(targets)), 1, _MAX_BLOCK_SOURCES)
        with open_counter("sources ranked", len(sources), progress) as on_progress:
            for start in range(0, max(len(sources), 1), size):
                rows = sources[start : start + size]
                best = self.scorer.rank_targets(rows, targets, catalog.known, k)
                on_progress(len(rows))
                i, ranks = np.nonzero(best.targets >= 0)
                endpoints = {
                    "source": catalog.ids[rows[i]],
                    "target": catalog.ids[best.targets[i, ranks]],
                }
                yield pd.DataFrame(endpoints | {"rank": ranks + 1, "score": best.scores[i, ranks]})

    def score(self, sources: ArrayLike, targets: ArrayLike) -> np.ndarray:
        """Score pairs of ids, linked or not. One id on either side pairs with all of the other."""
        pairs = _broadcast_pairs(
            self.catalog.get_role_rows(sources, "source"),
            self.catalog.get_role_rows(targets, "target"),
        )
        return self.scorer.score_pairs(*pairs)

    def with_edges(
        self, sources: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> Recommender:
        """Add edges without training, as those of a new user. The targets must be known.

        If the model's edges have times, these count as the newest.

        Args:
            sources: Their ids, known or new. One id stands for all the edges.
            targets: Their ids.
            weights: In the training graph's unit. By default, its median.
        """
        catalog = self.catalog
        targets = self.catalog.ids[self.catalog.get_role_rows(targets, "target")]
        endpoints = _broadcast_pairs(to_id_array(sources), targets.astype(object))
        source, target = (
            catalog.type_names[catalog.get_role_type(role)] for role in ("source", "target")
        )
        node_types = np.repeat([source, target], len(endpoints[0]))
        nodes = pd.DataFrame({"type": node_types, "id": np.concatenate(endpoints)})
        rows = nodes.astype(str).groupby(["type", "id"], sort=False).ngroup().to_numpy()
        nodes = nodes.iloc[np.unique(rows, return_index=True)[1]]
        weights = None if weights is None else np.atleast_1d(weights)
        edges = Edges(rows[: len(rows) // 2], rows[len(rows) // 2 :], weights)
        counts = nodes.groupby("type", sort=False).size().to_dict()
        graph = HostGraph.of(edges, counts, ids=nodes["id"].infer_objects())
        return self.with_catalog(catalog.merge_graph(graph)[0])

    def with_graph(self, graph: GraphLike) -> Recommender:
        """Add a graph's edges and new nodes without training. New nodes bring their features."""
        return self.with_catalog(self.catalog.merge_graph(self.model.encoded(graph))[0])

    def with_catalog(self, catalog: InteractionGraph) -> Recommender:
        """Serve a catalog that has grown from the model's own."""
        statistics = self.model.statistics | {"catalog": catalog}
        return Recommender(dataclasses.replace(self.model, statistics=statistics))

    @functools.cached_property
    def scorer(self) -> PairScorer:
        """The score of two rows of `nodes`, as `evaluate.link_scores` takes it."""
        if not (weights := self.score_weights):
            return PairScorer.from_embeddings(self.embeddings)
        return ScoreTerms(GraphFilter(self.catalog)).build_scorer(self.embeddings, weights)

    def __repr__(self) -> str:
        return f"Recommender({self.catalog})"


def validate_method(method: Method | None) -> LinkMethod:
    """Return the default for None, and refuse a method whose inner product means nothing."""
    if not isinstance(method := Links() if method is None else method, LinkMethod):
        raise ValueError(
            f"{type(method).__name__} does not score pairs. Use links, lightgcn or simgcl."
        )
    return method


def find_candidates(catalog: InteractionGraph, ids: ArrayLike | None) -> np.ndarray:
    """Return the rows of the targets among `ids`, or of all targets, in ascending order."""
    if ids is None:
        return np.flatnonzero(catalog.targets)
    node_type, ids = catalog.get_role_type("target"), to_id_array(ids)
    rows, name = catalog.find_rows(node_type, ids), catalog.type_names[node_type] or "target"
    is_known = (rows >= 0) & catalog.targets[rows]
    if not is_known.any():
        example = f", such as {ids[0]!r}" if len(ids) else ""
        raise ValueError(f"No {name} is among the {len(ids):,} `candidates`{example}.")
    if len(unknown := ids[~is_known]):
        message = "%s of the `candidates`, such as %r, are no known %s, and are skipped."
        _log.warning(message, f"{len(unknown):,}", unknown[0], name)
    return np.unique(rows[is_known])


def _broadcast_pairs(sources: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    if 1 not in (len(sources), len(targets)) and len(sources) != len(targets):
        raise ValueError(f"There are {len(sources)} sources, but {len(targets)} targets.")
    return np.broadcast_arrays(sources, targets)
