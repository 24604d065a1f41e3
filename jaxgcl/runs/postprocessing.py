"""From embeddings to predictions and clusters, with their scores."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxgcl import evaluate
from jaxgcl.evaluate.metrics import CrossValidationResult
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.ops import threads
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.report import predictions, scores
from jaxgcl.report.sections import Section
from jaxgcl.runs import link_validation
from jaxgcl.runs.inputs import Input
from jaxgcl.tables import LabelRows, Tables
from jaxgcl.tasks.clustering import Clusters
from jaxgcl.tasks.prediction.folds import MIN_LABELS_TO_SCORE
from jaxgcl.tasks.prediction.predictor import Predictor, check_no_times
from jaxgcl.tasks.prediction.targets import Target, TooFewLabels
from jaxgcl.training.model import Model

_IDENTICAL = (
    "All embeddings are identical, so they tell no node from another. This method "
    "sees the same features and neighborhood at every node. Add features, or use the default "
    "method, which can embed each node's position."
)
_log = logging.getLogger(__name__)


class JobOutputs(NamedTuple):
    """The model with its predictor and clusters, and the results to write."""

    model: Model
    columns: dict[str, Any]
    metrics: dict[str, Any]
    sections: list[Section]
    frames: Mapping[str, pd.DataFrame] = {}


def check_labels(job_input: Input) -> Input:
    """Check the labels before training. Too few of them leave a job without predictions."""
    if job_input.labels is None:
        return job_input
    if not job_input.has_label_times:
        check_no_times(job_input.graph)
    try:
        target, rows, codes = Target.fit(job_input.labels, job_input.task)
    except TooFewLabels as error:
        notes = [f"{error} The embeddings are written without predictions."]
        job_input = job_input._replace(labels=None)
    else:
        warning = f"{len(rows)} labels are too few to say how good the predictions are."
        notes = [warning] * (len(rows) < MIN_LABELS_TO_SCORE)
        if target.task == "classes" and len(singletons := target.names[np.bincount(codes) == 1]):
            names = ", ".join(repr(str(name)) for name in singletons[:10]) + ", …" * (
                len(singletons) > 10
            )
            notes.append(f"A class with only one labelled node can hardly be learned: {names}.")
    for note in notes:
        _log.warning("%s", note)
    return job_input._replace(notes=(*job_input.notes, *notes))


def fit_heads(
    job_input: Input,
    model: Model,
    z: np.ndarray,
    baseline_embeddings: Mapping[str, np.ndarray],
    seed: int,
    clusters: int | None,
    options: Mapping[str, Any],
) -> JobOutputs:
    """Fit the clusters and the predictor of a new model, whose `fit` had `options`."""
    fit_clusters = functools.partial(Clusters.fit, z, job_input.graph.rows, clusters, seed)
    if job_input.labels is not None:
        return apply_heads(job_input, model, z, seed, baseline_embeddings, fit_clusters)
    outputs = apply_heads(job_input, model, z, fit_clusters=fit_clusters)
    if outputs.metrics.get("identical_embeddings"):  # A refit on other edges would hide that.
        return outputs
    links, section = link_validation.validate_links(job_input.graph, model, seed, options)
    return outputs._replace(metrics=outputs.metrics | {"links": links}, sections=[section])


def apply_heads(
    job_input: Input,
    model: Model,
    z: np.ndarray,
    seed: int = 0,
    baseline_embeddings: Mapping[str, np.ndarray] = {},
    fit_clusters: Callable[[], Clusters | None] | None = None,
) -> JobOutputs:
    """Apply a model's predictor and clusters. Labels, or `fit_clusters`, refit them first."""
    graph = job_input.graph

    def fit_predictor() -> tuple[Any, CrossValidationResult | None]:
        if job_input.labels is None:
            return model.predictor, None
        blocks = model.method.blocks(model.statistics)
        return Predictor.fit(
            graph,
            z,
            job_input.labels,
            task=job_input.task,
            blocks=blocks,
            beside=baseline_embeddings,
            seed=seed,
        )

    def run_probes() -> dict[str, Any]:
        groups = (
            ([("trained", z)], baseline_embeddings.items(), evaluate.baselines(graph))
            if job_input.splits
            else ()
        )
        return {
            name: evaluate.linear_probe(x, np.asarray(job_input.labels), job_input.splits).summary()
            for group in groups
            for name, x in group
        }

    jobs: list[Any] = [fit_predictor, run_probes, fit_clusters or (lambda: model.clusters)]
    (predictor, estimate), probes, clusters = threads.map_in_threads(operator.call, jobs, len(z))
    model = dataclasses.replace(model, predictor=predictor, clusters=clusters)
    if job_input.labels is not None:
        model = attach_label_schema(model, graph)
    columns: dict[str, Any] = {} if job_input.labels is None else {"label": job_input.labels}
    metrics: dict[str, Any] = {"scores": probes, "splits": len(job_input.splits)}
    sections = [Section("The input has drifted", note) for note in getattr(graph, "drift", ())]
    if len(z) > 1 and np.ptp(sample := subsample_rows(z), 0).max() <= 1e-4 * np.abs(sample).max():
        metrics["identical_embeddings"] = True
        sections.append(Section("The embeddings have collapsed", _IDENTICAL, summary=True))
    if job_input.splits:
        count = len(job_input.splits)
        context = f" on {job_input.name}, over {'one split' if count == 1 else f'{count} splits'}"
        sections.append(scores.probe_section(probes, context))
    frames = {}
    if isinstance(model.predictor, Predictor):
        frame = model.predictor.predict(graph, z)
        columns |= dict(frame.items())
        if (rows := job_input.label_rows) is not None:
            frames["predictions"] = build_row_frame(rows, frame.iloc[rows.nodes])
        target, ids = model.predictor.target, np.arange(len(z)) if graph.ids is None else graph.ids
        if estimate is not None:
            sections += describe_estimate(estimate, model)
            metrics = summarize_estimate(estimate, target) | (
                metrics if job_input.splits else {"splits": 0}
            )
        sections += predictions.leaders(
            pd.DataFrame({"id": ids, **columns}), target, model.predictor.rare
        )
    if model.clusters is not None:
        columns["cluster"] = model.clusters.apply(z, graph.rows)
    return JobOutputs(model, columns, metrics, sections, frames)


def attach_label_schema(model: Model, graph: HostGraph) -> Model:
    """Record in `model` how the labels and edge values of its new predictor were read."""
    if model.schema is None or not isinstance(graph, Tables):
        return model
    names = "label", "task", "labels", "edge_values", "has_dates"
    schema = model.schema.replace(**{name: getattr(graph.schema, name) for name in names})
    return dataclasses.replace(model, schema=schema)


def build_row_frame(rows: LabelRows, answers: pd.DataFrame) -> pd.DataFrame:
    """Return the content of `predictions.csv`: the rows as they were given, then `answers`."""
    labels = {} if rows.labels is None else {"label": rows.labels}
    return pd.DataFrame({**rows.columns, **labels, **{k: x.to_numpy() for k, x in answers.items()}})


def describe_estimate(estimate: CrossValidationResult, model: Model) -> list[Section]:
    """Return the report's sections on the predictor of `model`."""
    assert model.predictor is not None
    return [
        predictions.quality(estimate, model.predictor.target),
        *predictions.errors(estimate, model.predictor.target),
        predictions.grounds(estimate, model.predictor, _list_column_names(model)),
    ]


def summarize_estimate(estimate: CrossValidationResult, target: Target) -> dict[str, Any]:
    """Return what `metrics.json` says of an estimate."""
    deviation = (
        {"accuracy_std": estimate.spreads["accuracy"]} if "accuracy" in estimate.spreads else {}
    )
    return {
        "estimate": estimate.scores,
        "intervals": estimate.intervals,
        "scores": {name: row | deviation for name, row in estimate.others.items()},
        "split": estimate.split,
        "task": target.task,
        "rare_class": None if estimate.rare is None else target.names[estimate.rare],
        "evidence": estimate.shares,
    }


def _list_column_names(model: Model) -> np.ndarray | None:
    """Name the column that each feature came from."""
    if model.schema is None:
        return None
    names: list[str] = []
    for node_type, layout in model.schema.nodes.items():
        encodings = layout.columns.encodings if layout.columns else ()
        names += [column.name for column in encodings for _ in range(column.num_features)]
        names += [f"{node_type} feature {i}".strip() for i in range(layout.width * (not encodings))]
    return np.array(names, object)
