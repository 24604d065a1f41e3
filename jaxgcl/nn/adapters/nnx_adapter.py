"""Flax NNX modules as pure functions. The user's module is never changed."""

import functools
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxgcl.graph.graph import Graph
from jaxgcl.nn.adapters.arguments import build_arguments, get_batch_norm_mask

_PARTS: Any = nnx.Param, nnx.RngKey, nnx.RngCount, ...


def init(module: Any, key: PRNGKeyArray, graph: Graph) -> tuple[Any, Any]:
    """Return the module's own parameters, and its other variables apart from random streams."""
    params, _, _, state = nnx.state(module, *_PARTS)
    return params, state or {}


def apply(
    module: Any, params: PyTree, state: PyTree, graph: Graph, key: PRNGKeyArray | None, nodes: Array
) -> Any:
    """Call a copy with these variables, which trains if there is a key."""
    training, key = key is not None, jax.random.key(0) if key is None else key
    parts: Any = nnx.split(module, *_PARTS)
    structure, _, streams, counts, *_ = parts
    keys = iter(jax.random.split(key, len(jax.tree.leaves(streams)) + 2))
    streams = jax.tree.map(lambda old: jax.random.split(next(keys), old.shape), streams)
    copy = nnx.merge(structure, params, streams, counts, state or {}, copy=True)
    for _, layer in nnx.iter_graph(copy):
        if type(layer) is nnx.BatchNorm:
            layer.__class__ = _MaskedNNXBatchNorm
            vars(layer)["counted"] = functools.partial(
                get_batch_norm_mask, graph=graph, nodes=nodes
            )
    if training:
        copy.train()
    else:
        copy.eval()
    first, keywords = build_arguments(
        copy, graph, training, key=next(keys), rngs=nnx.Rngs(next(keys))
    )
    return copy(first, **keywords), init(copy, key, graph)[1]


class _MaskedNNXBatchNorm(nnx.BatchNorm):
    """Leaves padding out of the statistics."""

    counted: Any

    def __call__(self, x: Array, *args: Any, mask: Any = None, **keywords: Any) -> Array:  # type: ignore[override]
        return super().__call__(x, *args, mask=self.counted(x, mask=mask), **keywords)
