"""Choosing the settings of `gcl.links`, and when to stop, on held-out edges."""

import logging
from collections.abc import Callable

import numpy as np

from jaxgcl.methods.link_level.links import Links
from jaxgcl.tasks.recommendation.graph_filter import GraphFilter
from jaxgcl.tasks.recommendation.splitting import Holdout
from jaxgcl.tasks.recommendation.trainer import LinkTrainer, TuningState
from jaxgcl.tasks.recommendation.validation import ValidationRanker

_CHECK_INTERVAL, _TRIAL_STEPS, _MAX_STEPS = 20, 40, 200  # Between checks, for a trial, in all.
_MAX_CHEAP_SCORES = 10**7  # With no more scores than this in a step, temperatures are tried.
_LARGE_EDGE_COUNT, _LARGE_GRAPH_STEPS = 200_000, 100
_MIN_UNTRAINED_RATIO = 0.6  # Of the gain by untrained vectors to that by the whole score.
_MIN_GAIN_PER_EDGE = 5e-8  # The relative gain by which an interval of steps pays for its time.
_log = logging.getLogger(__name__)

type Evaluator = Callable[[TuningState], TuningState]


def tune_hyperparameters(
    trainer: LinkTrainer,
    method: Links,
    graph_filter: GraphFilter,
    holdout: Holdout,
    steps: int | None,
) -> TuningState:
    """Train on the history of `holdout`, and return the best run for its pairs.

    A setting that differs from its default was chosen by the caller, and stays. So does `steps`.
    """
    ranker = ValidationRanker(graph_filter, holdout, method)

    def evaluate_run(run: TuningState) -> TuningState:
        run = trainer.journal.record(lambda: ranker.evaluate_run(run, trainer.data))
        message = "Step %d gains %.4f by inner product, and %.4f by the weights %r"
        gains = run.embedding_gains.mean(), run.gains.mean()
        _log.debug(message, len(run.losses), *gains, run.weights)
        return run

    if ranker.is_unipartite:
        return _tune_embeddings(trainer, method, evaluate_run, steps)
    if steps is not None:
        return evaluate_run(trainer.start_run(method, steps))
    return _train_while_gaining(trainer, method, evaluate_run, len(holdout.history.pairs))


def _train_while_gaining(
    trainer: LinkTrainer, method: Links, evaluate_run: Evaluator, edge_count: int
) -> TuningState:
    """Between two types, train for as long as the delivered score improves."""
    if edge_count > _LARGE_EDGE_COUNT:
        return _train_large_graph(trainer, method, evaluate_run)
    best = evaluate_run(trainer.start_run(method, _TRIAL_STEPS))
    trainer.journal.best, min_ratio = best, 1 + _MIN_GAIN_PER_EDGE * edge_count
    while len(best.losses) < _MAX_STEPS:
        run = evaluate_run(trainer.continue_run(best, 2 * _CHECK_INTERVAL))
        z_score = _compute_z_score(run.gains, best.gains)
        is_gaining = z_score > 1 and run.gains.mean() > min_ratio * best.gains.mean()
        # Of two runs that are alike, the one with the longer average is kept.
        trainer.journal.best = best = run if z_score > -2 else best
        if not is_gaining:
            break
    return best


def _train_large_graph(trainer: LinkTrainer, method: Links, evaluate_run: Evaluator) -> TuningState:
    """Train for a fixed number of steps, or not at all. One check could not resolve their gain."""
    if method.temperature == Links.temperature:  # Many targets need a sharper softmax.
        method = method.replace(temperature=round(method.temperature / 1.5, 4))
    initial = trainer.start_run(method, 0)
    trainer.journal.best = run = evaluate_run(initial)
    if run.embedding_gains.mean() >= _MIN_UNTRAINED_RATIO * run.gains.mean():
        return evaluate_run(trainer.continue_run(initial, _LARGE_GRAPH_STEPS))
    _log.info(
        "The graph filter is far ahead of the initial vectors, so they are not trained. "
        "To train them, set `steps`."
    )
    return run


def _tune_embeddings(
    trainer: LinkTrainer, method: Links, evaluate_run: Evaluator, steps: int | None
) -> TuningState:
    """Within one type, choose the temperature and the steps by the inner product.

    It alone orders the pairs that are too far apart for the filter.
    """
    journal, data = trainer.journal, trainer.data

    def run_trial(template: Links, temperature: float) -> TuningState:
        template = template.replace(temperature=round(temperature, 4))
        return evaluate_run(trainer.start_run(template, _TRIAL_STEPS if steps is None else steps))

    def compare_runs(run: TuningState, other: TuningState) -> float:
        return _compute_z_score(run.embedding_gains, other.embedding_gains)

    # Two or three edges are usual here, and a sharp softmax learns them exactly.
    is_free = method.temperature == Links.temperature
    first = method.temperature * (2 if is_free else 1)
    journal.best = best = run_trial(method, first)
    scores = min(len(data.sources.rows), method.batch_size) * method.negatives
    if is_free and scores + 25 * len(data.pairs) <= _MAX_CHEAP_SCORES:
        for factor in (1.5, 1 / 1.5):
            for _ in range(2):
                run = run_trial(best.method, best.method.temperature * factor)
                if compare_runs(run, best) < 1:
                    break
                journal.best = best = run
            if best.method.temperature != round(first, 4):
                break
    run, best_step = best, len(best.losses)
    while steps is None and len(run.losses) < min(_MAX_STEPS, best_step + 2 * _CHECK_INTERVAL):
        run = evaluate_run(trainer.continue_run(run, _CHECK_INTERVAL))
        best_step = len(run.losses) if compare_runs(run, best) > 1 else best_step
        journal.best = best = run if compare_runs(run, best) > -1 else best
    return best


def _compute_z_score(gains: np.ndarray, other_gains: np.ndarray) -> float:
    """Return by how many standard errors `gains` are above the paired `other_gains`."""
    differences = gains - other_gains
    return float(differences.mean() / (differences.std() / len(differences) ** 0.5 + 1e-12))
