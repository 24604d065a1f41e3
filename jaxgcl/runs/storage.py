"""Model files: safetensors with a JSON header, and no pickle."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgcl import methods
from jaxgcl.graph.edges import Edges
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.methods.base import Method
from jaxgcl.ops.chunked_matrix import drop_host_arrays
from jaxgcl.runs import format_1
from jaxgcl.serialization import atomic_write, records, safetensors_file
from jaxgcl.training.model import Model, prepare_inputs


def save(path: atomic_write.PathLike, model: Model) -> None:
    """Write all that `embed` needs to one file. An existing file is replaced atomically."""
    if not isinstance(model, Model):
        raise TypeError(f"Call `save(path, model)`. The second argument is {type(model).__name__}.")
    if not jax.process_index():
        atomic_write.write_files({atomic_write.to_local_path(path): model_file(model)})


def model_file(model: Model) -> bytes:
    """Return the content of a model's file."""
    arrays: safetensors_file.Arrays = {}
    settings = model.method.to_dict()
    code_settings = [name for name, value in settings.items() if not _is_json_value(value)]
    parts = (field.name for field in dataclasses.fields(model) if field.name != "method")
    header = {
        "method": None if code_settings else methods.name_of(model.method),
        "settings": {name: value for name, value in settings.items() if name not in code_settings},
        "parts": {name: records.pack_value(getattr(model, name), name, arrays) for name in parts},
    }
    return safetensors_file.serialize_arrays("model", arrays, header)


def load(path: atomic_write.PathLike, method: Method | None = None) -> Model:
    """Read a model, of this or any earlier format. Nothing in the file is run.

    Args:
        path: A file from `save`.
        method: Needed only for your own method or encoder. The stored settings replace its own.
    """
    arrays, header = safetensors_file.read_arrays(path, "model")
    has_method = method is not None
    try:
        if method is None and header["method"] is None:
            raise ValueError(
                f"{path} was fitted with your own method or encoder, whose code a file does not "
                "hold. Load it with `gcl.load(path, method=...)`."
            )
        method = (method or methods.named(header["method"])()).replace(**header["settings"])
        if header["format_version"] == 1:
            model = format_1.migrate_model(Path(path), method, arrays, header)
        else:
            parts = {name: records.unpack_value(x, arrays) for name, x in header["parts"].items()}
            model = Model(method, **parts)
    except (KeyError, TypeError) as error:
        raise safetensors_file.CorruptFileError.from_cause(path, "model", error) from None
    leaves = jax.tree.leaves((model.params, model.state))
    flattened = any(isinstance(leaf, records.Leaves) for leaf in leaves)
    return _restructure_like_init(model, path) if has_method or flattened else model


def _is_json_value(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_json_value, value))
    return isinstance(value, str | int | float | None)


def _restructure_like_init(model: Model, path: Any) -> Model:
    """Put the arrays into the kinds of pytree that the method's `init` returns."""
    columns = np.ones((2, model.num_edge_columns)) if model.num_edge_columns else None
    edges = Edges(np.arange(2), np.arange(1, 3), features=columns)
    small = HostGraph.of(edges, np.tri(3, model.num_columns), membership=np.zeros(3, int))
    data = drop_host_arrays(prepare_inputs(model.method, model.statistics, small))
    shapes = jax.eval_shape(model.method.init, jax.random.key(0), data)
    expected = records.flatten_by_path({"params": shapes[0], "state": shapes[1]})
    trees = {"params": model.params, "state": model.state}
    stored = records.flatten_by_path(
        jax.tree.map(lambda x: dict(x) if isinstance(x, records.Leaves) else x, trees)
    )
    # A parameter may have an entry for each node or edge, and so another size than here.
    variable_sizes = {small.num_nodes, len(small.node_mask), len(small.weights)}
    for name in sorted(expected.keys() | stored.keys()):
        expected_shape, stored_shape = (
            np.shape(x[name]) if name in x else None for x in (expected, stored)
        )
        if expected_shape != stored_shape and not (
            expected_shape
            and stored_shape
            and expected_shape[0] in variable_sizes
            and expected_shape[1:] == stored_shape[1:]
        ):
            raise ValueError(f"{path} does not fit this `method`: they differ at {name}.")
    params, state = jax.tree.unflatten(jax.tree.structure(shapes), map(stored.get, expected))
    return dataclasses.replace(model, params=params, state=state)
