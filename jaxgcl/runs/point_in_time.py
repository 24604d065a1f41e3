"""Jobs whose labels have times: what training may see, and the answer for each row."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from jaxgcl import methods
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.report import predictions
from jaxgcl.report.sections import Section
from jaxgcl.runs import postprocessing
from jaxgcl.runs.inputs import Input
from jaxgcl.tables import LabelRows, Tables, times
from jaxgcl.tasks.prediction.temporal import TemporalPredictor
from jaxgcl.training.model import Model

_NO_ESTIMATE = (
    "There is no estimate, since too few rows come after other rows' labels are known. Add labels "
    "for more times."
)


def restrict_training(job_input: Input, method: Any, start: Model | None) -> tuple[HostGraph, Any]:
    """Return the graph before the last label, and a method that stores nothing by node id."""
    graph, rows = job_input.graph, job_input.label_rows
    if job_input.labels is None or not job_input.has_label_times or graph.edges.times is None:
        return graph, method
    assert isinstance(graph, Tables) and rows is not None and rows.times is not None
    if start is None and isinstance(method := method or methods.DEFAULT(), methods.Hop):
        method = method.replace(positions=bool(method.positions))
    _check_inductive(method, start)
    last_time = rows.times[pd.notna(job_input.labels)].max()
    if not (earlier := _select_with_all_types(graph, last_time)).num_edges:
        first, last = (
            times.format_time(x, graph.schema.has_dates)
            for x in (np.nanmin(graph.edges.times), last_time)
        )
        row = np.argmax(rows.times == last_time) + 1
        raise ValueError(
            f"Every label comes before every edge: the last, in row {row:,}, is at {last}, and "
            f"the first edge at {first}. Check `label_time` and `time`."
        )
    return earlier, method


def apply_time_limit(job_input: Input, model: Model, at: object) -> Input:
    """Resolve the argument `at` of `embed`, and drop the labels that were not known by then."""
    graph: Any = job_input.graph
    is_temporal = isinstance(model.predictor, TemporalPredictor)
    if job_input.has_label_times and job_input.labels is None and not is_temporal:
        raise ValueError("The model was not fitted on labels with times. Set `label`, or use `at`.")
    if job_input.has_label_times and graph.edges.times is not None:
        _check_inductive(model.method, model)
    if at is None and (
        not is_temporal or job_input.has_label_times or job_input.labels is not None
    ):
        return job_input
    if not isinstance(graph, Tables) or not (is_temporal or graph.schema.has_dates is not None):
        raise ValueError("`at`, or a model of labels with times, needs tables that have times.")
    if at is None:
        time = model.predictor.find_present(graph)  # type: ignore[union-attr]
    else:
        has_dates = model.schema.has_dates if is_temporal else graph.schema.has_dates  # type: ignore[union-attr]
        time = times.parse_instant(at, has_dates)
    rows, labels = graph.label_rows, None
    if job_input.labels is not None:
        if rows is None or rows.known_times is None:
            raise ValueError(
                "With `at`, labels need times, to tell which were known. Set `label_time`."
            )
        labels = job_input.labels.copy()
        labels[rows.known_times > time] = None
        rows = rows._replace(labels=labels)
    elif is_temporal:
        rows = LabelRows(np.zeros(0, int), np.zeros(0))
    return job_input._replace(
        graph=dataclasses.replace(graph, label_rows=rows), labels=labels, at=time
    )


def select_visible(job_input: Input) -> HostGraph:
    """Return the graph as it was at `job_input.at`."""
    graph = job_input.graph
    if job_input.at is None or not isinstance(graph, Tables):
        return graph
    visible = graph.select_before(job_input.at)[0]
    if not visible.num_nodes:
        time = times.format_time(job_input.at, graph.schema.has_dates)
        raise ValueError(f"`at` is {time}, which is before every edge.")
    return visible


def answer_rows(
    job_input: Input, model: Model, z: np.ndarray, seed: int = 0
) -> postprocessing.JobOutputs:
    """Predict the label rows, or with `at` every node. Labels refit the predictor first."""
    tables, rows = job_input.graph, job_input.label_rows
    assert isinstance(tables, Tables) and rows is not None and rows.times is not None
    embed = functools.partial(model.embed, warn=False)
    metrics: dict[str, Any] = {"splits": 0}
    sections = [Section("The input has drifted", note) for note in tables.drift]
    if job_input.labels is not None:
        predictor, estimate = TemporalPredictor.fit(tables, embed, seed)
        model = postprocessing.attach_label_schema(
            dataclasses.replace(model, predictor=predictor), tables
        )
        if estimate is None:
            sections.append(Section("How good the predictions are", _NO_ESTIMATE, summary=True))
        else:
            sections += postprocessing.describe_estimate(estimate, model)
            metrics |= postprocessing.summarize_estimate(estimate, predictor.target)
    visible, indices = (
        tables.select_before(job_input.at)
        if job_input.at is not None
        else (tables, np.arange(len(z)))
    )
    columns: dict[str, Any] = {}
    frames = {}
    if isinstance(predictor := model.predictor, TemporalPredictor):  # type: ignore[assignment]
        ids, is_per_node = (
            np.asarray(tables.ids),
            tables.schema.labels and not tables.schema.labels.id,
        )
        if job_input.at is not None:
            span = tables.rows[predictor.history.node_type]
            nodes = indices[(indices >= span.start) & (indices < span.stop)]
            text = times.format_time(job_input.at, (model.schema or tables.schema).has_dates)
            rows = LabelRows(
                nodes, np.full(len(nodes), job_input.at), columns={"id": ids[nodes], "time": text}
            )
        elif is_per_node:
            rows = rows._replace(columns={"id": ids[rows.nodes], **rows.columns})
        answers = predictor.predict(tables, embed, rows.nodes, np.asarray(rows.times))
        frames["predictions"] = frame = postprocessing.build_row_frame(rows, answers)
        sections += predictions.leaders(
            frame.assign(id=ids[rows.nodes]), predictor.target, predictor.rare, "predictions.csv"
        )
        if is_per_node or job_input.at is not None:
            by_node = frame.drop(columns=list(rows.columns)).set_axis(
                np.searchsorted(indices, rows.nodes)
            )
            columns |= dict(predictor.target.expand_frame(by_node, len(z)).items())
    if model.clusters is not None:
        columns["cluster"] = model.clusters.apply(z, visible.rows)
    return postprocessing.JobOutputs(model, columns, metrics, sections, frames)


def _select_with_all_types(tables: Tables, time: float) -> Tables:
    """Return the tables before `time`. A type without a node by then gets one without features."""
    node_times = np.array(tables.node_times)
    empty = [name for name, rows in tables.rows.items() if node_times[rows].min() >= time]
    node_times[[tables.rows[name].start for name in empty]] = -np.inf
    earlier = dataclasses.replace(tables, node_times=node_times).select_before(time)[0]
    return (
        earlier.with_features({k: x * (k not in empty) for k, x in earlier.nodes.items()})
        if empty
        else earlier
    )


def _check_inductive(method: Any, model: Model | None) -> None:
    """Refuse a method that stores a vector for each node, which would carry its later edges."""
    has_positions = model is not None and "position" in model.method.blocks(model.statistics)
    if (
        has_positions
        or getattr(method, "positions", None)
        or isinstance(model.method if model else method, LinkMethod)
    ):
        raise ValueError(
            "This model stores a position or a vector for each node, which would show a row the "
            "edges after its time. For labels with times, fit the default without `positions`."
        )
