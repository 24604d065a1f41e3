"""Calling a module that somebody else wrote: it gets what the names of its parameters ask for."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxgcl.graph.graph import Graph
from jaxgcl.ops.sparse_matmul import dense

_FEATURES = {"x", "inputs", "features", "nodes"}
_ENDPOINTS, _WEIGHTS = {"senders", "edge_index"}, {"weights", "edge_weight", "graph"}
_GRAPH_ARGUMENTS: dict[str, Callable[[Graph], Any]] = {
    "graph": lambda graph: graph,
    "senders": lambda graph: graph.senders,
    "receivers": lambda graph: graph.receivers,
    "edge_index": lambda graph: jnp.stack([graph.senders, graph.receivers]),
    **dict.fromkeys(("weights", "edge_weight"), lambda graph: graph.weights),
    **dict.fromkeys(("edge_features", "edge_attr"), lambda graph: graph.edge_features),
    **dict.fromkeys(("mask", "node_mask"), lambda graph: graph.node_mask),
}


def build_arguments(
    module: Any, graph: Graph, training: bool, **extra: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the first argument of a module's call, the graph or its features, and the others."""
    names, entry = _list_parameters(module), module
    while type(entry).__name__ == "Sequential":
        entry = entry.layers[0]
    if _ENDPOINTS & {*names} and not _WEIGHTS & {*names}:
        raise ValueError(
            f"{type(module).__name__} takes edges, but not their `weights`. A dropped or padding "
            "edge has weight 0, so multiply each message by its weight."
        )
    first = dense(graph.features) if _FEATURES & {*_list_parameters(entry)[:1]} else graph
    keywords = {
        name: _GRAPH_ARGUMENTS[name](graph) for name in names[1:] if name in _GRAPH_ARGUMENTS
    }
    return first, keywords | get_mode_arguments(module, training, **extra)


def get_mode_arguments(
    function: Callable[..., Any], training: bool, **extra: Any
) -> dict[str, Any]:
    """Return those of the flags for training, and of `extra`, that a function takes."""
    offered = dict.fromkeys(("train", "training", "is_training"), training)
    offered |= dict.fromkeys(("deterministic", "inference", "use_running_average"), not training)
    return {name: x for name, x in (offered | extra).items() if name in _list_parameters(function)}


def takes_one_row(module: Any) -> bool:
    """Say whether a module asks for features and for nothing else of the graph."""
    names = _list_parameters(module)
    return names[0] in _FEATURES and not _GRAPH_ARGUMENTS.keys() & {*names}


def get_batch_norm_mask(x: Array, graph: Graph, nodes: Array, mask: Array | None) -> Array | None:
    """Return the mask for a batch norm over `x`, if that has a row for each node or each edge."""
    masks = {graph.weights.shape: graph.weights != 0, nodes.shape: nodes}
    row_mask = masks.get(x.shape[:1])
    if row_mask is None or (mask is not None and len(masks) == 1):
        return mask
    row_mask = row_mask.reshape(-1, *(1,) * (x.ndim - 1))
    return row_mask if mask is None else row_mask & mask.astype(bool)


def _list_parameters(function: Any) -> list[str]:
    return list(
        inspect.signature(function if inspect.isroutine(function) else function.__call__).parameters
    )
