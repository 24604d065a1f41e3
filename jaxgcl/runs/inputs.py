"""What a job is given: tables, a public graph, or a graph in memory."""

import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgcl import datasets, tables
from jaxgcl.graph.host_graph import HostGraph, to_host_graph
from jaxgcl.training.model import Model

_log = logging.getLogger(__name__)


class Input(NamedTuple):
    """A graph, with what training must not see and what the report says of it."""

    name: str
    graph: HostGraph
    labels: np.ndarray | None
    task: Any
    splits: list[Any]
    notes: tuple[str, ...]
    arguments: dict[str, Any]  # That repeat the reading, for metrics.json.
    at: float | None = None  # The time as of which every node is asked about.

    @property
    def label_rows(self) -> tables.LabelRows | None:
        """The rows to predict, if labels have times or a table of their own."""
        return getattr(self.graph, "label_rows", None)

    @property
    def has_label_times(self) -> bool:
        """Whether each row is predicted from what came before its time."""
        return self.label_rows is not None and self.label_rows.times is not None


def get_input_name(data: Any, reading: Mapping[str, Any]) -> str:
    """Return a short name for the input, before it is read."""
    edges = reading.get("edges", reading.get("nodes"))
    edges = edges[0] if isinstance(edges, list | tuple) and edges else edges
    if isinstance(edges, str | os.PathLike):
        return Path(edges).name
    return data if isinstance(data, str) else "synthetic data" if data is edges is None else "graph"


def list_output_tables(data: Any, reading: Mapping[str, Any]) -> list[str]:
    """List the tables that `fit` writes for an input."""
    has_rows = reading.get("labels") is not None or reading.get("label_time")
    return ["nodes", *["predictions"] * bool(has_rows or getattr(data, "label_rows", None))]


def list_input_files(data: Any, reading: Mapping[str, Any]) -> list[Any]:
    """List whatever may be the path of an input."""
    return [*map(reading.get, ("edges", "nodes", "features", "labels")), getattr(data, "files", ())]


def load_input(data: Any, reading: Mapping[str, Any], model: Model | None = None) -> Input:
    """Read the input, as `model` read its own, and log what was found.

    Args:
        data: A public graph's name, a `Dataset`, `Tables` or a graph. With none and no `edges`, a
            synthetic graph is used.
        reading: Or else the arguments of `tables.read`.
        model: A fitted model.
    """
    name, directed = get_input_name(data, reading), reading.get("directed")
    arguments = {"dataset": data if isinstance(data, str) else None} | dict(reading)
    if (table_arguments := [key for key in reading if key != "directed"]) and (
        data is not None or not reading.keys() & {"edges", "nodes"}
    ):
        raise ValueError(
            f"`{table_arguments[0]}` is for tables: give `edges` or `nodes`, and no data set."
        )
    if table_arguments:
        data = functools.partial(tables.read, schema=model.schema if model else None)(**reading)
    elif isinstance(data, str):
        data = datasets.load(
            data, directed=bool(model and model.directed if directed is None else directed)
        )
    elif data is None:  # Like documents, each with ten of a thousand words.
        data = datasets.planted(classes=10, columns=1000, density=0.01, noise=1, degree=6)
    graph, labels, splits = data if isinstance(data, datasets.Dataset) else (data, None, [])
    graph = model.encoded(graph, warn=False) if model else to_host_graph(graph)
    if isinstance(graph, tables.Tables):
        rows = graph.label_rows
        labels = graph.labels if rows is None or rows.times is None else rows.labels
        job_input = Input(name, graph, labels, graph.schema.task, [], graph.notes, arguments)
    else:
        description = (
            "Synthetic data, generated with planted classes" if name == "synthetic data" else name
        )
        job_input = Input(
            name, graph, labels, None, splits, (f"{description}: {graph}.",), arguments
        )
    for note in job_input.notes:
        _log.info("%s", note)
    return job_input._replace(arguments=arguments | {"directed": graph.directed})
