"""Run by test_methods.py: traces every method while the shapes in signatures are enforced."""

import functools
import gc
import inspect
import sys
import typing

import jax
import jaxtyping

import jaxgcl as gcl
from tests.test_methods import CASES, KEY, union

PARTS = ("losses", "nn", "augment", "sampling", "ops.sparse_matmul.matrix", "graph.propagation")


def enforce(functions):
    """Check the arguments and the results that are annotated as arrays, with shared names."""
    by_code, arguments, watch = {f.__code__: f for f in functions}, {}, sys.monitoring
    hints_of = functools.cache(typing.get_type_hints)

    def start(code, offset):
        arguments[id(sys._getframe(1))] = dict(sys._getframe(1).f_locals)

    def end(code, offset, result):
        hints, values = hints_of(by_code[code]), arguments.pop(id(sys._getframe(1)))
        with jaxtyping.jaxtyped("context"):
            for name, value in (values | {"return": result}).items():
                kinds = [
                    k for k in (hints.get(name), *typing.get_args(hints.get(name))) if _is_array(k)
                ]
                if kinds and isinstance(value, jax.Array) and not isinstance(value, tuple(kinds)):
                    raise TypeError(
                        f"{code.co_qualname}: `{name}` is {jax.typeof(value)}, not {kinds}."
                    )
                checked.append(bool(kinds))

    watch.use_tool_id(watch.PROFILER_ID, "shapes")
    watch.register_callback(watch.PROFILER_ID, watch.events.PY_START, start)
    watch.register_callback(watch.PROFILER_ID, watch.events.PY_RETURN, end)
    for code in by_code:
        watch.set_local_events(
            watch.PROFILER_ID, code, watch.events.PY_START | watch.events.PY_RETURN
        )


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)


checked = []


def main():
    homes = tuple(f"jaxgcl.{part}" for part in PARTS)
    functions = filter(inspect.isfunction, gc.get_objects())
    enforce([f for f in functions if f.__globals__.get("__name__", "").startswith(homes)])
    graph = union(3)
    for method in CASES.values():
        method = method.configure(graph)
        data = method.prepare(method.calibrate(graph), graph)
        start = jax.eval_shape(gcl.training.init, method, method.optimizer, KEY, data)
        jax.eval_shape(gcl.training.step, method, method.optimizer, start, KEY, data)
        jax.eval_shape(method.embed, start.params, start.state, data)
    assert sum(checked) > 1000
    try:
        gcl.losses.masked_mean(jax.numpy.ones((3, 2), int), None)
    except TypeError:
        return
    raise AssertionError("Integers passed for floats.")
