"""Equinox modules as pure functions. The pair from `make_with_state` is an encoder too."""

import contextvars
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxgcl.graph.graph import Graph
from jaxgcl.nn.adapters.arguments import build_arguments, get_batch_norm_mask, takes_one_row

_graph: contextvars.ContextVar[Graph] = contextvars.ContextVar("graph")


def init(encoder: Any, key: PRNGKeyArray, graph: Graph) -> tuple[Any, Any]:
    """Return the module's own floats, and the leaves of its state."""
    params, _, state = _partition_module(encoder)
    return params, jax.tree.leaves(state) or {}


def apply(
    encoder: Any,
    params: PyTree,
    state: PyTree,
    graph: Graph,
    key: PRNGKeyArray | None,
    nodes: Array,
) -> Any:
    """Call the module, in training if there is a key. One that takes a single row is mapped."""
    training, key = key is not None, jax.random.key(0) if key is None else key
    _, rest, start = _partition_module(encoder)
    module = eqx.combine(params, rest, is_leaf=_is_index)
    module = eqx.nn.inference_mode(module, not training)
    norms = [x for x in jax.tree.leaves(module, is_leaf=_is_norm) if _is_norm(x)]
    for norm in norms:  # These are copies.
        object.__setattr__(norm, "__class__", _MaskedEquinoxBatchNorm)

    def call_module(key: PRNGKeyArray, row: Array | None = None) -> Any:
        more = {"state": jax.tree.unflatten(jax.tree.structure(start), state)} if state else {}
        first, keywords = build_arguments(module, graph, training, key=key, **more)
        result = module(first if row is None else row, **keywords)
        return (result[0], jax.tree.leaves(result[1])) if state else (result, {})

    token = _graph.set(graph)
    try:
        if not takes_one_row(module):
            return call_module(key)
        rows = build_arguments(module, graph, training)[0]
        mapped = jax.vmap(
            call_module, out_axes=(0, None), axis_name=norms[0].axis_name if norms else None
        )
        return mapped(jax.random.split(key, len(rows)), rows)
    finally:
        _graph.reset(token)


def _partition_module(encoder: Any) -> tuple[Any, Any, Any]:
    module, state = encoder if isinstance(encoder, tuple) else (encoder, eqx.nn.State(encoder))
    return *eqx.partition(module, eqx.is_inexact_array, is_leaf=_is_index), state


def _is_index(x: Any) -> bool:
    return isinstance(x, eqx.nn.StateIndex)


def _is_norm(x: Any) -> bool:
    return type(x) is eqx.nn.BatchNorm


class _MaskedEquinoxBatchNorm(eqx.nn.BatchNorm):
    """Equinox's layer has no mask, so padding rows are given the real rows' mean and variance."""

    def __call__(self, x: Array, state: Any, **keywords: Any) -> Any:  # type: ignore[override]
        graph, axis = _graph.get(), self.axis_name
        if self.inference or keywords.get("inference"):
            return super().__call__(x, state, **keywords)
        real = get_batch_norm_mask(jnp.zeros(jax.lax.axis_size(axis)), graph, graph.node_mask, None)
        if real is not None:
            i = jax.lax.axis_index(axis)
            rank = jnp.cumsum(~real) - (jnp.sum(~real) + 1) / 2
            offset = rank[i] / jnp.maximum(jnp.std(rank, where=~real | real.all()), 0.5)
            weight = real[i] / jnp.maximum(real.sum(), 1)
            mean = jax.lax.psum(weight * x, axis)
            deviation = jnp.sqrt(jax.lax.psum(weight * (x - mean) ** 2, axis) + 1e-12)
            x = jnp.where(real[i], x, mean + offset * deviation)
        return super().__call__(x, state, **keywords)
