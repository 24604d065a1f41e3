"""Conversions and predicates on Arrow arrays. A predicate returns a NumPy mask."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
SPARSE_VECTOR_FORMAT = r"\((?P<size>\d*),\s*\[(?P<indices>[^\]]*)\],"  # As in `(9,[0,4],[1,2])`.
_TO_FLOAT = pc.CastOptions.unsafe(pa.float64())

type Values = pa.Array | pa.ChunkedArray


def to_text(values: Values) -> Values:
    """Convert values to text, with "" for a null. A list's items are joined by `|`."""
    if pa.types.is_struct(values.type):  # A sparse vector.
        parts = (to_text(part) for part in values.flatten())
        values = pc.binary_join_element_wise(*parts, pa.scalar(" ", TEXT))
    elif is_list(values):
        values = pc.binary_join(values.cast(pa.large_list(TEXT)), pa.scalar("|", TEXT))
    elif pa.types.is_floating(values.type):  # Arrow would write a large integer as 1e+15.
        is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        integers = values.cast(pa.int64(), safe=False)
        values = pc.if_else(is_integer, integers.cast(TEXT), values.cast(TEXT))
    values = values.cast(TEXT)
    return values.fill_null("") if values.null_count else values


def to_mask(flags: Values) -> np.ndarray:
    """Convert Arrow's booleans to NumPy's, with null as false."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def combine_chunks(values: Values) -> pa.Array:
    """Return `values` as one contiguous array."""
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def get_chunks(values: Values) -> list[pa.Array]:
    """Return the contiguous arrays of `values`, of which there is at least one."""
    return getattr(values, "chunks", None) or [combine_chunks(values)]


def factorize(values: Values) -> tuple[np.ndarray, pa.Array]:
    """Return each value's code, and the distinct values in the order of their first occurrence."""
    encoded = combine_chunks(values.dictionary_encode("encode"))
    return encoded.indices.to_numpy(), encoded.dictionary


def cast_numbers(values: Values) -> np.ndarray | None:
    """Return float64 values, or None unless each is a number as a program writes it."""
    try:
        if pa.types.is_time(values.type):
            values = pc.divide(values.cast(pa.time64("ns")).cast(pa.int64()), 1000)
        pc.cast(values[:16], options=_TO_FLOAT)  # A cast does not stop at its first error.
        return pc.cast(values, options=_TO_FLOAT).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def is_list(values: Values) -> bool:
    """Return whether `values` are lists."""
    return isinstance(values.type, pa.ListType | pa.LargeListType)


def is_numeric(values: Values) -> bool:
    """Return whether `values` have a numeric type, unlike text that spells numbers."""
    predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return any(predicate(values.type) for predicate in predicates)


def is_date(values: Values) -> bool:
    """Return whether `values` have a date or timestamp type."""
    return pa.types.is_date(values.type) or pa.types.is_timestamp(values.type)


def is_unique(values: Values) -> bool:
    """Return whether no value repeats."""
    return len(pc.unique(values)) == len(values)


def is_first_occurrence(values: Values) -> np.ndarray:
    """Mark the first occurrence of each value."""
    return np.diff(np.maximum.accumulate(factorize(values)[0]), prepend=-1) > 0


def is_nonempty(text: Values) -> np.ndarray:
    """Mark the values that are neither null nor ""."""
    return to_mask(pc.binary_length(text).cast(pa.bool_()))


def is_equal(text: Values, value: str) -> np.ndarray:
    """Mark the values that equal `value`. A null equals ""."""
    return to_mask(pc.equal(text, pa.scalar(value, TEXT))) if value else ~is_nonempty(text)


def is_in(text: Values, members: Values | Sequence[str]) -> np.ndarray:
    """Mark the values that are among `members`."""
    is_arrow = isinstance(members, pa.Array | pa.ChunkedArray)
    return to_mask(pc.is_in(text, members if is_arrow else pa.array(members, TEXT)))


def match_pattern(text: Values, pattern: str) -> np.ndarray:
    """Mark the values that fully match `pattern`, in RE2's syntax."""
    return to_mask(pc.match_substring_regex(text, f"^(?s:{pattern})$"))


def compute_fraction(mask: np.ndarray) -> float:
    """Return the fraction of `mask` that is true, or 0 if it is empty."""
    return int(np.count_nonzero(mask)) / max(len(mask), 1)
