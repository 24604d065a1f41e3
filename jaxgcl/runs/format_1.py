"""Opening models of format 1, whose statistics were loose arrays and whose constants were code."""

import ast
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from jaxgcl.methods import ASP, Hop
from jaxgcl.methods.base import Method, Statistics
from jaxgcl.methods.hop.block_weights import BlockWeights, NodeTypeWeights
from jaxgcl.preprocess import Basis, Centring, Features, PlainEdges, Roles, Scaler
from jaxgcl.serialization.safetensors_file import Arrays
from jaxgcl.training.model import Model
lazy from jaxgcl.tables import Column, Columns, EdgeLayout, NodeLayout, Schema


def migrate_model(path: Path, method: Method, arrays: Arrays, header: dict[str, Any]) -> Model:
    """Return the model, with all that format 1 left unsaid filled in."""
    if isinstance(method, Hop):
        method = method.replace(dropout=0.0)
    tree, count = unflatten_dict(arrays, sep="/"), header["num_columns"]
    statistics = _rebuild_statistics(method, tree.get("statistics", {}), count)
    schema = _rebuild_schema(path, header["columns"], count)
    params, state = tree.get("params", {}), tree.get("state", {})
    return Model(
        method, params, state, statistics, count, arrays["losses"], schema, 0, schema.directed
    )


def _rebuild_schema(path: Path, columns: Any, num_columns: int) -> Any:
    """Rebuild how the tables were read. Only the run's folder knows of the edges."""

    record = path.with_name("metrics.json")
    run = (
        json.loads(record.read_bytes())
        if path.name == "model.safetensors" and record.exists()
        else {}
    )
    flags, notes = run.get("input", {}), "\n".join(run.get("notes", ()))
    name, edges = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", []
    if match := re.search(
        f"Edges run from column {name} to column {name}(?:, weighted by column {name})?", notes
    ):
        source, target, weight = (text and ast.literal_eval(text) for text in match.groups())
        header = (
            flags["header"] if flags.get("header") is not None else not (source + target).isdigit()
        )
        edges = [EdgeLayout(source, target, header, weight, decimal=flags.get("decimal"))]
    id = (match := re.search(f"Column {name}: node id", notes)) and ast.literal_eval(match[1])
    encodings = tuple(
        Column(**c | {"values": tuple(c["values"])}, decimal=flags.get("decimal"))
        for c in columns or ()
    )
    # A model fitted on `tables.graph` kept no encodings, and took whatever later tables gave.
    nodes = NodeLayout(id, Columns(encodings) if encodings else None, num_columns)
    return Schema(tuple(edges), {"": nodes}, flags.get("directed"))


def _rebuild_statistics(method: Method, stored: Statistics, num_columns: int) -> Statistics:
    edges = PlainEdges(unit=None)  # Each graph's weights were divided by its own median.
    features = Features(
        None if num_columns else Roles(edges, waves=64, frequency=2.0, hops=(2, 8)),
        Scaler(method.scaling, stored.get("centre"), stored.get("spread")),
        Basis(stored["basis"], stored["offset"]) if "basis" in stored else None,
    )
    if isinstance(method, Hop):
        homophily, strength = stored["agreement"]
        weight = float(np.clip((homophily - 0.22) / (0.58 - 0.22), 0, 1))
        mix = NodeTypeWeights(
            weight,
            multi_hop_weight=weight,
            smoothed_scale=float(np.clip(strength, 0.25, 1) ** -weight),
        )
        gains = np.ones((1, min(method.width // 4, len(stored["offset"]))), np.float32)
        return {"features": features, "edges": edges, "blend": BlockWeights({"": mix}, gains)}
    if isinstance(method, ASP) and "mean" in stored:
        return {"features": features, "centring": Centring(stored["mean"], stored["deviation"])}
    return stored | {"features": features}
