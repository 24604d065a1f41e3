"""Running any encoder as pure functions: a Linen, NNX or Equinox module, or `init` and `apply`.

Parameters are what the optimiser trains. Running statistics, and any other variables, are state.
"""

import importlib
import warnings
from typing import Any

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxgcl.graph.graph import Graph
from jaxgcl.nn.adapters.arguments import build_arguments, get_batch_norm_mask, get_mode_arguments
from jaxgcl.nn.encoders import AnyEncoder, Encoder

_DROPOUT_STREAM = 2**31 - 1  # Folded into a key, it gives another than any that `split` does.


def init(encoder: AnyEncoder, key: PRNGKeyArray, graph: Graph) -> tuple[Any, Any]:
    """Return an encoder's parameters, and its state, which is empty if it has none.

    An NNX or Equinox module starts from the weights that it was built with.
    """
    return _get_adapter(encoder).init(encoder, key, graph)


def train(
    encoder: AnyEncoder,
    params: PyTree,
    state: PyTree,
    key: PRNGKeyArray,
    graph: Graph,
    counted: Bool[Array, " nodes"] | None = None,
) -> tuple[Float[Array, "nodes width"], Any]:
    """Encode with dropout and batch statistics, and return the next state too.

    Args:
        encoder: The module.
        params: Its parameters.
        state: Its state.
        key: For dropout. It may be the key that drew this view of the graph.
        graph: Batch statistics leave out its padding.
        counted: Take batch statistics over these nodes only.
    """
    nodes = graph.node_mask if counted is None else graph.node_mask & counted
    key = jax.random.fold_in(key, _DROPOUT_STREAM)
    h, state = _get_adapter(encoder).apply(encoder, params, state, graph, key, nodes)
    return _validate_output(h, graph), state


def embed(
    encoder: AnyEncoder, params: PyTree, state: PyTree, graph: Graph
) -> Float[Array, "nodes width"]:
    """Encode without dropout, and with the running statistics."""
    h, _ = _get_adapter(encoder).apply(encoder, params, state, graph, None, graph.node_mask)
    return _validate_output(h, graph)


def output_width(encoder: AnyEncoder, graph: Graph) -> int:
    """Return the width of an encoder's rows, without running it."""
    return jax.eval_shape(lambda g: _embed_untrained(encoder, g), graph).shape[1]


def depth(encoder: AnyEncoder, like: Graph, most: int = 32) -> int | None:
    """Count the hops that an encoder looks along, or return None for over `most`.

    It runs on a path with the columns of `like`, and sees how far a NaN at its start spreads.
    """
    n, columns = most + 3, like.edge_features
    path = Graph.from_edges(
        np.arange(n - 1),
        np.arange(1, n),
        np.ones((n, like.num_columns)),
        directed=True,
        edge_features=None if columns is None else np.ones((n - 1, columns.shape[1])),
    )
    # Padding edges can touch the first node, so the NaN starts at the second.
    marked = path.replace(features=jnp.asarray(path.features).at[1].set(jnp.nan))
    with jax.debug_nans(False):
        h = jax.jit(lambda a, b: _embed_untrained(encoder, a, b))(path, marked)
    hop_count = int(np.flatnonzero(np.isnan(h[:n]).any(1)).max(initial=1)) - 1
    return hop_count if hop_count <= most else None


def _embed_untrained(encoder: AnyEncoder, graph: Graph, other: Graph | None = None) -> Array:
    return embed(encoder, *init(encoder, jax.random.key(0), graph), other or graph)


def _validate_output(h: Any, graph: Graph) -> Array:
    if getattr(h, "ndim", None) != 2 or h.shape[0] != graph.node_mask.shape[0]:
        raise ValueError(
            f"The encoder returned {jax.tree.map(jnp.shape, h)}, but must return a matrix with "
            f"a row for each of the graph's {len(graph.node_mask)} nodes, padding included."
        )
    return h


def _get_adapter(encoder: AnyEncoder) -> Any:
    if isinstance(encoder, linen.Module):
        return _LinenAdapter
    if isinstance(encoder, Encoder):
        return _FunctionsAdapter
    module = encoder[0] if isinstance(encoder, tuple) else encoder
    for base in type(module).__mro__:
        for package, adapter in (("flax.nnx", "nnx_adapter"), ("equinox", "equinox_adapter")):
            if base.__module__.startswith(package):
                return importlib.import_module(f"jaxgcl.nn.adapters.{adapter}")
    raise TypeError(
        f"The encoder is {encoder!r}, but must be a Linen, NNX or Equinox module, or "
        "`gcl.nn.Functions(init, apply)`."
    )


class _LinenAdapter:
    @staticmethod
    def init(module: linen.Module, key: PRNGKeyArray, graph: Graph) -> tuple[Any, Any]:
        first, keywords = build_arguments(module, graph, True)
        keys = {"params": key, "dropout": jax.random.fold_in(key, _DROPOUT_STREAM)}
        with _intercept_layers(graph, graph.node_mask, True):
            state = dict(module.init(keys, first, **keywords))
        return {"params": state.pop("params", {})}, state

    @staticmethod
    def apply(
        module: linen.Module,
        params: PyTree,
        state: PyTree,
        graph: Graph,
        key: PRNGKeyArray | None,
        nodes: Array,
    ) -> Any:
        training, state = key is not None, state or {}
        first, keywords = build_arguments(module, graph, training)
        # Linen falls back on the stream "params" for any other that a module names.
        keys = {"params": jax.random.key(0)}
        if key is not None:
            keys = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        with _intercept_layers(graph, nodes, training):
            mutable = list(state) if training else []
            h, new = module.apply(params | state, first, rngs=keys, mutable=mutable, **keywords)
        return h, state | dict(new)


def _intercept_layers(graph: Graph, nodes: Array, training: bool) -> Any:
    """Put Linen's dropout and batch norm in the right mode, and hide padding from the latter."""

    def intercept_call(call: Any, args: Any, keywords: Any, context: Any) -> Any:
        layer = context.module
        flags = {linen.Dropout: "deterministic", linen.BatchNorm: "use_running_average"}
        flag = next(
            (name for layer_class, name in flags.items() if isinstance(layer, layer_class)), None
        )
        if flag is None or context.method_name != "__call__" or not args:
            return call(*args, **keywords)
        x = args[0]
        stated = (*args[1:2], keywords.pop(flag, None), getattr(layer, flag))
        off = not training or any(stated)  # A layer that its author froze stays frozen.
        if isinstance(layer, linen.BatchNorm):
            keywords["mask"] = get_batch_norm_mask(x, graph, nodes, keywords.get("mask"))
        object.__setattr__(layer, flag, None)  # The flag may be given in one place only.
        try:
            return call(x, off, *args[2:], **keywords)
        finally:
            object.__setattr__(layer, flag, stated[-1])

    return linen.intercept_methods(intercept_call)


class _FunctionsAdapter:
    """What `init` returns may hold more than floats, such as an activation, indices or keys."""

    @staticmethod
    def init(encoder: Encoder, key: PRNGKeyArray, graph: Graph) -> tuple[Any, Any]:
        tree = encoder.init(key, graph)
        leaves = jax.tree.leaves(tree)
        if all(isinstance(x, float) or _has_dtype(x, jnp.inexact) for x in leaves):
            return tree, {}
        if any(_has_dtype(x, jax.dtypes.prng_key) for x in leaves) and not get_mode_arguments(
            encoder.apply, True
        ):
            warnings.warn(
                "The encoder holds random keys, and its `apply` has no parameter `train`, so any "
                "dropout stays on while embedding. Add one, or pass the module itself.",
                stacklevel=1,
            )
        params = jax.tree.map(lambda x: x if _has_dtype(x, jnp.inexact) else None, tree)
        return params, {"fixed": [x for x in leaves if _has_dtype(x, jnp.integer, jnp.bool_)]}

    @staticmethod
    def apply(
        encoder: Encoder,
        params: PyTree,
        state: PyTree,
        graph: Graph,
        key: PRNGKeyArray | None,
        nodes: Array,
    ) -> Any:
        training, key = key is not None, jax.random.key(0) if key is None else key
        if state:
            trees: list[Any] = []  # Tracing `init` again brings back what is no array.
            jax.eval_shape(lambda *at: trees.append(encoder.init(*at)), key, graph)
            leaves, structure = jax.tree.flatten(trees[0])
            floats, fixed = iter(jax.tree.leaves(params)), iter(state["fixed"])
            for i, x in enumerate(leaves):
                if _has_dtype(x, jax.dtypes.prng_key):
                    leaves[i] = jax.random.split(jax.random.fold_in(key, i), x.shape)
                elif _has_dtype(x, jnp.number, jnp.bool_):
                    leaves[i] = next(floats if _has_dtype(x, jnp.inexact) else fixed)
            params = jax.tree.unflatten(structure, leaves)
        return encoder.apply(
            params, graph, **get_mode_arguments(encoder.apply, training, key=key)
        ), state


def _has_dtype(x: Any, *dtypes: Any) -> bool:
    return hasattr(x, "dtype") and any(jnp.issubdtype(x.dtype, dtype) for dtype in dtypes)
