"""The files of a run's directory."""

import csv
import dataclasses
import functools
import importlib.metadata
import io
import json
import logging
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from jaxgcl import methods, report
from jaxgcl.runs import directory, storage
from jaxgcl.runs.inputs import Input
from jaxgcl.runs.results import Run
from jaxgcl.serialization import atomic_write
from jaxgcl.tables.arrays import is_list, match_pattern, to_text
from jaxgcl.tables.formats.arrow_types import convert_series
from jaxgcl.training.model import Model

_PACKAGES = ("jaxgcl", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "scikit-learn")
_INTEGER = r"0|-?[1-9]\d*|True|False"
_FORMULA = r"[=+\-@\t\r].*"
_log = logging.getLogger(__name__)


def finish_run(
    out: Path | None,
    job_input: Input,
    model: Model,
    embeddings: np.ndarray,
    *,
    columns: Mapping[str, Any],
    metrics: Mapping[str, Any],
    sections: Sequence[report.Section],
    frames: Mapping[str, pd.DataFrame] | None = None,
    parquet: bool = False,
) -> Run:
    """Gather a job's results, and write them if there is a directory.

    Args:
        out: From `directory.lock_output_directory`.
        job_input: The job's input.
        model: Its model.
        embeddings: A row for each node.
        columns: What `nodes.csv` holds after the id and the type.
        metrics: What `metrics.json` holds besides what every job records.
        sections: What the report holds above the graph, the loss and the settings.
        frames: More tables to write, by name.
        parquet: Write the tables as Parquet too, the nodes with their embeddings.
    """
    graph, z = job_input.graph, np.asarray(embeddings)
    ids, types = np.arange(len(z)) if graph.ids is None else graph.ids, graph.types
    nodes = pd.DataFrame({"id": ids, **({} if types is None else {"type": types}), **columns})
    metrics = {
        "data": job_input.name,
        "synthetic": job_input.name == "synthetic data",
        **metrics,
        "method": methods.name_of(model.method),
        "settings": model.method.to_dict(),
        "input": job_input.arguments,
        "schema": model.schema and _summarize_schema(model.schema),
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _PACKAGES},
        "notes": job_input.notes,
        "losses": model.losses.tolist(),
    }
    frames = {"nodes": nodes, **(frames or {})}
    files = directory.list_result_files(frames, parquet)
    metrics["files"] = [name for name in files if name != "types.json" or types is not None]
    if model.predictor and model.predictor.target.task == "classes":
        metrics["classes"] = model.predictor.target.names.tolist()
    text = json.dumps(metrics, indent=2, default=_to_json_value) + "\n"
    run = Run(embeddings, ids, types, json.loads(text), out, sections)
    vars(run).update(model=model, nodes=nodes, predictions=frames.get("predictions"))
    if out is None:
        return run
    contents: dict[str, atomic_write.Content] = {
        "embeddings.npy": z,
        "ids.json": json.dumps(ids.tolist(), default=_to_json_value),
        directory.MODEL: storage.model_file(model),
        "report.html": report.html(
            job_input.name, model, embeddings, notes=job_input.notes, sections=sections, nodes=nodes
        ),
        directory.METRICS: text,
    }
    if types is not None:
        contents["types.json"] = json.dumps({k: x.shape[0] for k, x in graph.nodes.items()})
    for name, frame in frames.items():
        table = pa.table(
            [convert_series(values) for _, values in frame.items()], list(frame.columns)
        )
        contents[f"{name}.csv"] = functools.partial(_write_csv, table)
        if parquet:
            vectors = pa.FixedSizeListArray.from_arrays(z.ravel(), z.shape[1])
            full = table.append_column("embedding", vectors) if name == "nodes" else table
            contents[f"{name}.parquet"] = functools.partial(pyarrow.parquet.write_table, full)
    directory.write_results(out, contents)
    _log.info("Wrote %s to %s", ", ".join(sorted(contents)), out)
    return run


def read_answers(path: Path, metrics: Mapping[str, Any]) -> pd.DataFrame:
    """Read `nodes.csv` or `predictions.csv`, with ids as text and classes as they were typed."""
    header = pd.read_csv(path, nrows=0).columns
    # A run of jaxgcl 0.2 does not list its classes. Those that are all integers load as such.
    classes = metrics.get("classes") or [x[2:] for x in header if x.startswith("p_")]
    is_integer = "classes" not in metrics and all(re.fullmatch(_INTEGER, x) for x in classes)
    is_text = not is_integer and any(isinstance(x, str) for x in classes)
    dtypes = dict.fromkeys((header[0], "type", *("label", "predicted") * is_text), str)
    frame = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""])
    return frame.replace(f"^'({_FORMULA})", r"\1", regex=True)


def _write_csv(table: pa.Table, file: Any) -> None:
    def escape_formulas(values: pa.Array) -> pa.Array:
        """Stop a spreadsheet from running a cell as a formula."""
        if not (is_list(values) or values.type in (pa.string(), pa.large_string())):
            return values
        text = to_text(values)
        is_formula = match_pattern(text, _FORMULA) & ~match_pattern(text, r"-\d+(\.\d+)?")
        return pc.if_else(
            values.is_null(),
            None,
            pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text),
        )

    names = escape_formulas(pa.array(table.column_names)).to_pylist()
    csv.writer(header := io.StringIO(), lineterminator="\n").writerow(names)
    file.write(header.getvalue().encode())
    body = pa.table(
        [escape_formulas(values.combine_chunks()) for values in table.columns], table.column_names
    )
    pyarrow.csv.write_csv(body, file, pyarrow.csv.WriteOptions(include_header=False))


def _summarize_schema(schema: Any) -> dict[str, Any]:
    """Return a schema without its vocabularies."""
    nodes = {
        node_type: {"id": layout.id, "width": layout.width}
        | {"columns": layout.columns and {c.name: c.describe() for c in layout.columns.encodings}}
        for node_type, layout in schema.nodes.items()
    }
    return dataclasses.asdict(schema.replace(nodes=nodes))


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else f"<{type(value).__name__}>"
