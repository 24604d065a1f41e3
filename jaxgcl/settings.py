"""Frozen, checked records of settings, which are pytrees with their real numbers as leaves."""

import annotationlib
import dataclasses
import functools
import math
import numbers
import types
import typing
import zlib
from collections.abc import Hashable, Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

import jax
import numpy as np

__all__ = ["Count", "Positive", "Rate", "Settings", "Size", "Weight"]


class Range(NamedTuple):
    """The closed interval that a setting must lie in, and how to say so."""

    low: float
    high: float
    words: str


_cache: Any = functools.cache  # Mypy takes a dataclass itself to be unhashable.

Rate = Annotated[float, Range(0, 1, "a number from 0 to 1")]
Positive = Annotated[float, Range(1e-30, 1e30, "a positive number")]
Weight = Annotated[float, Range(0, 1e30, "a number of 0 or more")]
Size = Annotated[int, Range(1, 2**31 - 1, "a whole number of 1 or more")]
Count = Annotated[int, Range(0, 2**31 - 1, "a whole number of 0 or more")]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """A base class whose subclasses become frozen dataclasses and pytrees.

    Fields annotated as floats, or as tuples of floats, are leaves: they can be traced, mapped
    over and changed without compiling again. All other fields are static. Values are checked
    against their annotations when the record is made. A subclass may give a field a new default.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        # A dataclass would ignore a new default that does not repeat the annotation.
        annotations = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
        for base in filter(dataclasses.is_dataclass, cls.__mro__[1:]):
            annotations = {
                name: hint for name, hint in _get_hints(base).items() if name in vars(cls)
            } | annotations
        cls.__annotations__ = annotations
        dataclasses.dataclass(cls, frozen=True, kw_only=True)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __post_init__(self) -> None:
        for name, hint in _get_hints(type(self)).items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, _validate_value(value, hint))
            except ValueError:
                raise ValueError(
                    f"`{name}` is {value!r}, but must be {_describe_hint(hint)}."
                ) from None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        hints = _get_hints(type(self))
        if unknown := sorted(changes.keys() - hints.keys()):
            raise ValueError(
                f"{type(self).__name__} has no setting `{unknown[0]}`. It has {', '.join(hints)}."
            )
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings by name."""
        return {name: getattr(self, name) for name in _get_hints(type(self))}

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, Any], ...]]:
        leaves, values = _list_leaf_names(type(self)), self.to_dict()
        children = [(jax.tree_util.GetAttrKey(name), values.pop(name)) for name in leaves]
        return children, tuple((name, _to_static(value)) for name, value in values.items())

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        # Transformations pass placeholders as leaves, so the checks must not run here.
        record = object.__new__(cls)
        static = {name: x.value if isinstance(x, _ByContent) else x for name, x in static}
        record.__dict__.update(static, **dict(zip(_list_leaf_names(cls), children, strict=True)))
        return record


@dataclasses.dataclass(frozen=True)
class _ByContent:
    """A static value that holds arrays, as a module with weights does, compared by content."""

    value: Any = dataclasses.field(compare=False, repr=False)
    structure: Any = dataclasses.field(hash=False)
    leaves: tuple[Any, ...]


def _to_static(value: Any) -> Any:
    def hash_leaf(x: Any) -> Any:
        if not isinstance(x, np.ndarray | jax.Array):
            return x if isinstance(x, Hashable) else id(x)
        with jax.ensure_compile_time_eval():
            x = jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        return x.shape, zlib.crc32(np.asarray(x).tobytes())

    leaves, structure = jax.tree.flatten(value)
    is_plain = isinstance(value, Hashable) and not isinstance(value, Settings)
    if is_plain and not any(isinstance(x, np.ndarray | jax.Array) for x in leaves):
        return value
    return _ByContent(value, structure, tuple(map(hash_leaf, leaves)))


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise `ValueError` unless `value` is an integer from `minimum` that fits int32."""
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) < 2**31:
        raise ValueError(f"`{name}` is {value!r}, but must be a whole number of {minimum} or more.")


def match_name(name: str, names: Iterable[str]) -> str | None:
    """Find a name among `names`, whatever its letter case, and with `-` or `_`."""
    normalized = name.lower().replace("-", "_")
    return next(
        (candidate for candidate in names if candidate.replace("-", "_") == normalized), None
    )


@_cache
def _get_hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@_cache
def _list_leaf_names(cls: Any) -> tuple[str, ...]:
    def is_real(hint: Any) -> bool:
        origin, args = typing.get_origin(hint), typing.get_args(hint)
        return is_real(args[0]) if origin in (Annotated, tuple) else hint is float

    return tuple(name for name, hint in _get_hints(cls).items() if is_real(hint))


def _validate_value(value: Any, hint: Any) -> Any:
    """Return `value` as the type that `hint` names, or raise ValueError."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for option in args:
            try:
                return _validate_value(value, option)
            except ValueError:
                continue
    elif origin is Annotated:
        value = _validate_value(value, args[0])
        if isinstance(value, jax.core.Tracer) or args[1].low <= value <= args[1].high:
            return value
    elif origin is tuple:
        if isinstance(value, tuple | list) or np.ndim(value) == 1:
            options = args[:1] * len(value) if args[-1] is ... else args
            return tuple(_validate_value(*pair) for pair in zip(value, options, strict=True))
    elif origin is Literal:
        if isinstance(value, str) and value in args:
            return value
    elif hint in (float, int):
        if isinstance(value, jax.core.Tracer):
            return value
        number = value.item() if getattr(value, "shape", None) == () else value
        number_type = numbers.Real if hint is float else numbers.Integral
        if (
            isinstance(number, number_type)
            and not isinstance(number, bool)
            and math.isfinite(number)
        ):
            return hint(number)
    elif hint is Any or isinstance(value, origin or hint):
        return value
    raise ValueError


def _describe_hint(hint: Any) -> str:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(_describe_hint, args))
    if origin is Annotated:
        return args[1].words
    if origin is tuple:
        count = "a list of" if args[-1] is ... else len(args)
        return f"{count} values, each {_describe_hint(args[0])}"
    if origin is Literal:
        return "one of " + ", ".join(map(repr, args))
    words = {bool: "true or false", type(None): "None", Any: "of any type"}
    return words.get(hint, f"of type {hint.__name__}")
