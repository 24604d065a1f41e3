"""Fitting a method for links: tune it on some edges, score it on others, then use them all."""

import logging

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxgcl import devices
from jaxgcl.graph.host_graph import GraphLike, to_host_graph
from jaxgcl.methods.base import compute_embeddings
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.methods.link_level.inputs import LinkInputs
from jaxgcl.methods.link_level.links import Links
from jaxgcl.ops import spill
from jaxgcl.optimizers import Adam
from jaxgcl.preprocess.interaction_graph import InteractionGraph
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.tasks.recommendation.estimation import LinkEvaluation, estimate_scores
from jaxgcl.tasks.recommendation.graph_filter import GraphFilter
from jaxgcl.tasks.recommendation.progress import open_counter
from jaxgcl.tasks.recommendation.scoring import ScoreWeights, get_default_weights
from jaxgcl.tasks.recommendation.splitting import Holdout, PairSplit, split_pairs
from jaxgcl.tasks.recommendation.trainer import Journal, JournalFile, LinkTrainer, TuningState
from jaxgcl.tasks.recommendation.tuning import tune_hyperparameters
from jaxgcl.training import memory
from jaxgcl.training.checkpoints import RunIdentity
from jaxgcl.training.model import Model

_MIN_EDGES_TO_SCORE, _MIN_EDGES_TO_TUNE = 2, 50  # The fewest held-out edges for each.
_MEMORY_FACTOR = 4  # With its estimate, training takes up to this many times its least memory.
_FINAL_STEP_FACTOR = 2  # Times the steps so far and the held-out fraction, on all edges.
_log = logging.getLogger(__name__)


def fit_links(
    key: PRNGKeyArray,
    graph: GraphLike,
    method: LinkMethod,
    optimizer: Adam,
    steps: int | None,
    node_fraction: float,
    holdout: bool,
    checkpoint: PathLike | None,
    progress: bool,
) -> tuple[Model, LinkEvaluation | None]:
    """Return a model of all the edges, and an estimate of its scores, if there are enough edges."""
    host = to_host_graph(graph)
    memory.free_old_programs()
    if not isinstance(method, Links):
        memory.check_sizes(method, host)
    catalog = full_catalog = method.calibrate(host)["catalog"]
    is_trained = _select_training_nodes(method, catalog, node_fraction)
    if not is_trained.all():
        catalog = full_catalog.take(np.flatnonzero(is_trained))
        full_catalog = full_catalog.take(np.argsort(~is_trained, stable=True))
        _log.info("Training sees only the best-linked nodes: %s.", catalog)
    memory.check_sizes(method, host if is_trained.all() else host.take(np.flatnonzero(is_trained)))
    key_data, journal_file = np.asarray(jax.random.key_data(key)), None
    if checkpoint is not None:
        identity = RunIdentity(method, optimizer, key_data, host, "float32", None)
        inputs = {"`steps`": steps, "`node_fraction`": node_fraction, "`holdout`": holdout}
        journal_file = JournalFile(checkpoint, identity, inputs | {"edge table": catalog.table})
    split = split_pairs(catalog, np.random.default_rng(key_data)) if holdout else None
    if split and _count_pairs(split.test) < _MIN_EDGES_TO_SCORE:
        _log.info("The graph has too few edges to hold any out, so there are no scores.")
        split = None
    with devices.computing(), open_counter("steps", None, progress) as on_progress:
        data = LinkInputs.from_graph(catalog)
        trainer = LinkTrainer(key, optimizer, data, Journal(journal_file, data), on_progress)
        run, weights, estimate = None, None, None
        if split:
            run, weights, estimate = _fit_and_score(trainer, method, split, steps)
            estimate = estimate._replace(share=float(is_trained.mean()))
        if run and split and isinstance(method, Links):  # Its vectors already fit most edges.
            fraction = 1 - len(split.tuning.history.pairs) / len(catalog.pairs)
            run = trainer.continue_run(run, int(_FINAL_STEP_FACTOR * fraction * len(run.losses)))
        else:
            run = trainer.start_run(method, method.steps if steps is None else steps)
            weights = get_default_weights(method, GraphFilter(catalog))
        trainer.journal.save(force=True)
    statistics = {"catalog": full_catalog} | ({"score_weights": weights} if weights else {})
    parts = run.progress.params, run.progress.state, statistics, np.array(run.losses, np.float32)
    return Model.of(run.method, *parts, host), estimate


def _fit_and_score(
    full_trainer: LinkTrainer, method: LinkMethod, split: PairSplit, steps: int | None
) -> tuple[TuningState, ScoreWeights | None, LinkEvaluation]:
    """Train without the held-out pairs. Return the run, the score's weights and the estimate."""

    def prepare_history(history: InteractionGraph) -> tuple[LinkTrainer, GraphFilter]:
        data = LinkInputs.from_graph(history, template=full_trainer.data)
        return full_trainer._replace(data=data), GraphFilter(history)

    if isinstance(method, Links) and _count_pairs(split.tuning) >= _MIN_EDGES_TO_TUNE:
        trainer, graph_filter = prepare_history(split.tuning.history)
        run = tune_hyperparameters(trainer, method, graph_filter, split.tuning, steps)
        weights = run.weights
        if split.strategy != "random":  # The latest edges are the best evidence for the next.
            trainer, graph_filter = prepare_history(split.test.history)
    else:
        trainer, graph_filter = prepare_history(split.test.history)
        run = trainer.start_run(method, method.steps if steps is None else steps)
        weights = get_default_weights(method, graph_filter)
    trainer.journal.best = run
    z = compute_embeddings(run.method, run.progress.params, run.progress.state, trainer.data)
    z = z[: len(graph_filter.graph.ids)]
    estimate, weights = estimate_scores(z, weights, graph_filter, split)
    return run, weights, estimate


def _count_pairs(holdout: Holdout) -> int:
    return holdout.truth.nnz // (1 + holdout.history.is_unipartite)


def _select_training_nodes(
    method: LinkMethod, catalog: InteractionGraph, node_fraction: float
) -> np.ndarray:
    """Mark the best-linked `node_fraction` of each type of node, or refuse if they cannot fit.

    The others get their embeddings from their neighbors, as new nodes do.
    """
    node_count, edge_count = len(catalog.ids), len(catalog.pairs)
    if not isinstance(method, Links):
        if node_fraction < 1:
            raise ValueError(f"`node_fraction` is {node_fraction}, but only `links` takes one.")
        return np.ones(node_count, bool)
    degrees = np.diff(catalog.adjacency().indptr)
    groups = 2 * catalog.node_types + catalog.sources
    ranks, rng = np.zeros(node_count), np.random.default_rng(0)
    for group in np.unique(groups):
        members = rng.permutation(np.flatnonzero(groups == group))
        members = members[np.argsort(-degrees[members], stable=True)]
        ranks[members] = np.arange(len(members)) / len(members)
    # For each edge, the lowest fraction that holds it.
    fractions = np.sort(ranks[subsample_rows(catalog.pairs)].max(1))
    edge_counts = edge_count * np.linspace(0, 1, len(fractions))
    limit = spill.get_device_memory()
    is_too_large = (
        _MEMORY_FACTOR * method.training_bytes(node_count * fractions, edge_counts) > limit
    )
    if (is_too_large & (fractions < node_fraction)).any():
        raise ValueError(
            f"Training on these {node_count:,} nodes may need more than the device's "
            f"{limit / 1e9:.3g} GB of memory. Lower `width`, or train on the best-linked nodes "
            f"with `node_fraction` at {0.95 * fractions[is_too_large.argmax()]:.2g} or less."
        )
    return ranks < node_fraction
