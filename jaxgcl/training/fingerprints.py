"""Hashes of values and of code, which stay the same from one process to the next."""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp

from jaxgcl import devices

_PACKAGE = __name__.partition(".")[0]
_SITES = ("site-packages", "dist-packages")


def hash_value(value: object) -> str:
    """Hash a value by its content: settings, arrays, and what a function has closed over."""
    return _compute_digest(value, follow=False)


def hash_code(value: object) -> str:
    """Hash the code that a value can run, yours and this package's, with the constants it reads.

    Comments and docstrings do not count, nor does the code of other installed packages.
    """
    return _compute_digest(value, follow=True)


def _compute_digest(value: object, follow: bool) -> str:
    digest, visited, stack = hashlib.sha256(), dict[int, Any](), [value]
    while stack:
        x: Any = stack.pop()
        if x is None or isinstance(x, str | bytes | int | float | complex | PurePath):
            digest.update(repr(x).encode())
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            x = devices.get_key_data(x)
            stack += [x.shape, str(x.dtype), x.dtype.kind in "OT" and x.tolist()]
            if x.dtype.kind not in "OT":
                digest.update(np.ravel(x).view(np.uint8).data)
        elif isinstance(x, tuple | frozenset) or id(x) not in visited:
            if not isinstance(x, tuple | frozenset):  # Python shares equal ones as it pleases.
                visited[id(x)] = (
                    len(visited),
                    x,
                )  # Holding it keeps its address from being used again.
            stack += _list_parts(x, follow)
        else:
            stack.append(visited[id(x)][0])
    return digest.hexdigest()[:16]


def _list_parts(x: Any, follow: bool) -> list[Any]:
    """List what a value is made of."""
    match x:
        case devices.Tuning():  # These sizes change speed alone.
            return []
        case tuple() | list():
            return [len(x), *x]
        case set() | frozenset():
            return sorted(map(hash_value, x))
        case Mapping():
            return list(x.items())
        case functools.partial():
            return [x.func, x.args, x.keywords]
        case types.MethodType():
            return [x.__func__, x.__self__]
        case types.CodeType():
            return [x.co_code, x.co_names, x.co_consts]
        case types.ModuleType():
            return [x.__name__]
        case type():
            members = [cls for cls in x.__mro__ if follow and _is_first_party(cls.__module__)]
            return [x.__qualname__, *(member for cls in members for member in _list_members(cls))]
        case property():
            return [x.fget]
        case functools.cached_property():
            return [x.func]
        case _ if isinstance(x, classmethod) or (callable(x) and hasattr(x, "__wrapped__")):
            return [x.__wrapped__, *(getattr(x, rule, None) for rule in ("fwd", "bwd", "jvp"))]
        case types.FunctionType():
            return _list_function_parts(x, follow)
        case _ if dataclasses.is_dataclass(x):
            return [type(x), *(getattr(x, f.name, None) for f in dataclasses.fields(x) if f.repr)]
        case _ if sp.issparse(x):
            return [x.shape, x.tocoo().coords, x.tocoo().data]
        case _ if not jax.tree_util.all_leaves([x]) or _is_first_party(type(x).__module__):
            return [type(x), getattr(x, "__dict__", None), jax.tree.leaves(x)]
    return [type(x).__qualname__, np.asarray(x) if hasattr(x, "__array__") else None]


def _list_function_parts(x: types.FunctionType, follow: bool) -> list[Any]:
    cells = []
    for cell in x.__closure__ or ():
        with contextlib.suppress(ValueError):  # A name that was never assigned.
            cells.append(cell.cell_contents)
    parts = [x.__qualname__, cells, x.__defaults__, x.__kwdefaults__]
    module = x.__module__ or ""
    if not _is_first_party(module) or (module.partition(".")[0] == _PACKAGE and not follow):
        return parts
    code = x.__code__
    constants = [c for c in code.co_consts if c is not None and c != x.__doc__]
    return [*parts, code.co_code, code.co_names, constants, *_iterate_globals(code, x.__globals__)]


def _iterate_globals(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the globals that some code reads, and what it reads from modules that are ours."""
    value = None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            value = namespace.get(step.argval)
            value = value.resolve() if isinstance(value, types.LazyImportType) else value
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, types.ModuleType):
            value = getattr(value, step.argval, None) if _is_first_party(value.__name__) else None
        elif step.opname != "EXTENDED_ARG":
            value = None
        if value is not None:
            yield value
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _iterate_globals(inner, namespace)


def _list_members(cls: type) -> list[tuple[str, Any]]:
    special = ("__call__", "__init__", "__matmul__")
    members = vars(cls).items()
    return [
        (name, x) for name, x in members if name in special or not name.startswith(("__", "_abc"))
    ]


def _is_first_party(module: str) -> bool:
    """Return whether a module is of this package or the user's, and not of a dependency."""
    if (top := module.partition(".")[0]) in (_PACKAGE, "__main__"):
        return True
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    installed = not {*PurePath(file).parts}.isdisjoint(_SITES)
    return top not in sys.stdlib_module_names and not installed
