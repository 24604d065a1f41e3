"""Typed records, and their form in a file: JSON that points to named arrays, with no pickle."""

import collections
import dataclasses
import json
import pkgutil
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from jaxtyping import PyTree

from jaxgcl.serialization.safetensors_file import Arrays
from jaxgcl.serialization.stored_names import CLASS_PATHS, FIELD_NAMES

_STORED_CLASS_NAMES = {f"jaxgcl.{path}": name for name, path in CLASS_PATHS.items()}


@dataclass_transform(frozen_default=True, eq_default=False)
class Record:
    """A base class whose subclasses become frozen dataclasses that a model file can hold.

    A subclass needs an entry in `stored_names`. A new field needs a default that means what older
    files meant. With `static`, the subclass is a pytree in which those fields are not leaves.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, eq: bool = False, static: tuple[str, ...] | None = None) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=eq)
        if static is not None:
            register_pytree(cls, static)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class _StaticField:
    key: Hashable
    value: object = dataclasses.field(compare=False)


def register_pytree(cls: type, static: tuple[str, ...]) -> None:
    """Register a dataclass as a pytree. Its dictionaries keep their order, which JAX would sort.

    A `static` field that is not hashable compares by identity.
    """
    names = [field.name for field in dataclasses.fields(cls) if field.name not in static]

    def wrap_static(value: object) -> _StaticField:
        try:
            hash(value)
        except TypeError:
            return _StaticField(id(value), value)
        return _StaticField(value, value)

    def convert_mapping(value: object, source: type, target: type) -> object:
        return target(value) if type(value) is source and isinstance(value, dict) else value

    def flatten_record(record: object) -> tuple[list[Any], tuple[_StaticField, ...]]:
        values = [convert_mapping(vars(record)[n], dict, collections.OrderedDict) for n in names]
        children = list(zip(map(jax.tree_util.GetAttrKey, names), values, strict=True))
        return children, tuple(wrap_static(vars(record)[name]) for name in static)

    def unflatten_record(fields: tuple[_StaticField, ...], children: Iterable[object]) -> object:
        record: object = object.__new__(cls)
        values = [convert_mapping(child, collections.OrderedDict, dict) for child in children]
        vars(record).update(zip((*names, *static), values + [f.value for f in fields], strict=True))
        return record

    jax.tree_util.register_pytree_with_keys(cls, flatten_record, unflatten_record)  # type: ignore[arg-type]


class Leaves(dict[str, Any]):
    """The leaves, by path, of a pytree whose classes a file cannot name."""


def flatten_by_path(tree: PyTree) -> Leaves:
    """Return the leaves of a pytree, by their paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return Leaves({jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves})


def pack_value(value: Any, path: str, arrays: Arrays) -> Any:
    """Return `value` as JSON, and add its arrays to `arrays`, under the prefix `path`."""

    def pack_items(items: Iterable[tuple[object, object]]) -> dict[str, Any]:
        return {str(name): pack_value(item, f"{path}/{name}", arrays) for name, item in items}

    if value is None or isinstance(value, str | int) or type(value) is float:
        return value
    if class_name := _STORED_CLASS_NAMES.get(f"{type(value).__module__}.{type(value).__name__}"):
        stored = {name: stored for stored, name in FIELD_NAMES.get(class_name, {}).items()}
        names = [field.name for field in dataclasses.fields(value) if field.init]
        fields = pack_items((stored.get(name, name), getattr(value, name)) for name in names)
        return {"record": class_name, "fields": fields}
    if type(value) in (tuple, list):
        items = list(pack_items(enumerate(value)).values())
        return items if type(value) is tuple else {"list": items}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"dict": pack_items(value.items())}
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        if jax.tree_util.all_leaves([value]):
            raise TypeError(f"{path} is a {type(value).__name__}, which a file cannot hold.")
        return {"leaves": pack_items(flatten_by_path(value).items())}
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        arrays[path] = np.asarray(jax.random.key_data(value))  # type: ignore[arg-type]
        return {"key": path, "impl": str(jax.random.key_impl(value))}  # type: ignore[arg-type]
    if value.dtype.kind in "OUT":
        arrays[path] = np.frombuffer(json.dumps(value.tolist()).encode(), np.uint8)
        return {"objects": path}
    arrays[path] = np.asarray(value)
    return {"array": path}


def unpack_value(stored: object, arrays: Arrays) -> Any:
    """Undo `pack_value`. A pytree other than a record, tuple, list or dictionary gives `Leaves`."""

    def unpack_items(items: dict[str, object]) -> dict[str, Any]:
        return {name: unpack_value(item, arrays) for name, item in items.items()}

    match stored:
        case list():
            return tuple(unpack_value(item, arrays) for item in stored)
        case {"list": items}:
            return list(unpack_value(items, arrays))
        case {"dict": items}:
            return unpack_items(items)
        case {"leaves": items}:
            return Leaves(unpack_items(items))
        case {"record": class_name, "fields": fields}:
            record_class = pkgutil.resolve_name(f"jaxgcl.{CLASS_PATHS[class_name]}")
            names = FIELD_NAMES.get(class_name, {})
            return record_class(**{names.get(n, n): x for n, x in unpack_items(fields).items()})
        case {"key": path, "impl": impl}:
            return jax.random.wrap_key_data(jax.device_put(arrays[path]), impl=impl)
        case {"objects": path}:
            return np.array(json.loads(arrays[path].tobytes()), object)
        case {"array": path}:
            return arrays[path]
    return stored
