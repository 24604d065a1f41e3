"""The one conversion from each Arrow type to a type that can be an id or a feature.

Those are text, numbers, dates and times, lists of these, and sparse vectors.
"""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from jaxgcl.tables.arrays import TEXT, Values, factorize, get_chunks, is_date, is_numeric, to_mask
from jaxgcl.tables.table import Table, deduplicate_names

_MAX_BINARY_ID_BYTES = 256
_TEXT_TYPES = pa.string(), TEXT, pa.string_view(), pa.null()
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_SPARSE_FIELDS = "size", "indices", "values"
pa.array(pd.PeriodIndex([], freq="D"))  # Makes pandas register its types, so that files keep them.


def convert_frame(frame: pd.DataFrame, name: str) -> Table:
    """Convert a DataFrame, with its index unless that is the default one."""
    index = frame.index
    if index.name is not None or not index.equals(pd.RangeIndex(len(index))):
        frame = frame.reset_index(drop=index.name in frame.columns, allow_duplicates=True)
    columns = [convert_series(series) for _, series in frame.items()]
    return convert_table(pa.table(columns, list(map(str, frame.columns))), name)


def convert_series(series: pd.Series) -> Values:
    """Convert a pandas column, as text if it has no single Arrow type."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError:
        return pa.array(series.map(str).where(series.notna(), None), TEXT, from_pandas=True)


def convert_table(table: pa.Table, name: str) -> Table:
    """Convert each column, or record its type as skipped. Rows of nulls are dropped."""
    columns, skipped_types = [], {}
    for field, original in zip(table.column_names, table.columns, strict=True):
        field = re.sub(r"^__index_level_0__$", "index", field.strip())
        for column, values in _flatten_structs(field, original):
            try:
                columns.append((column, _convert_values(values)))
            except TypeError, pa.ArrowInvalid, pa.ArrowNotImplementedError:
                skipped_types[column] = str(values.type)
    if not columns:
        raise ValueError(f"{name} has no column of a supported type, only {skipped_types}.")
    line_numbers = np.arange(1, len(table) + 1)
    result = Table(deduplicate_names(columns), line_numbers, (name,), skipped_types=skipped_types)
    if not all(values.null_count for _, values in columns):
        return result
    return result.select_rows(np.any([to_mask(values.is_valid()) for _, values in columns], 0))


def _list_fields(dtype: pa.DataType) -> list[str]:
    """List a struct's fields, unless one has no validity bitmap. Flattening that aborts Arrow."""
    fields = dtype.fields if types.is_struct(dtype) else []
    is_safe = not any(types.is_union(x.type) or types.is_run_end_encoded(x.type) for x in fields)
    return [field.name for field in fields] * is_safe


def _flatten_structs(name: str, values: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    fields = _list_fields(values.type)
    if not fields or {"indices", "values"} <= set(fields):
        yield name, values
        return
    for field, child in zip(fields, values.flatten(), strict=True):
        yield from _flatten_structs(f"{name}.{field}", child)


def _convert_values(values: pa.ChunkedArray) -> Values:
    """Convert a column, or raise `TypeError`."""
    dtype = values.type
    if dtype in _TEXT_TYPES:
        return pc.utf8_trim_whitespace(values.cast(TEXT))
    if types.is_floating(dtype):
        values = values.cast(pa.float32()) if dtype == pa.float16() else values
        is_nan = pc.is_nan(values)
        return pc.if_else(is_nan, None, values) if pc.any(is_nan).as_py() else values
    if types.is_timestamp(dtype):
        return values.cast(pa.timestamp(dtype.unit))  # In UTC.
    if is_numeric(values) or is_date(values) or types.is_time(dtype):
        return values
    if types.is_duration(dtype):
        units_per_day = np.timedelta64(1, "D") / np.timedelta64(1, dtype.unit)
        return pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), units_per_day)
    if types.is_decimal(dtype):
        values = values.cast(pa.decimal256(76, dtype.scale))
        for integer_type in (pa.int64(), pa.decimal256(76)):
            with contextlib.suppress(pa.ArrowInvalid):
                integers = values.cast(integer_type)
                return integers if is_numeric(integers) else integers.cast(TEXT)
        return values.cast(pa.float64())
    if isinstance(dtype, pa.BaseExtensionType):
        return _convert_extension(values)
    if types.is_dictionary(dtype):
        return _convert_values(_map_chunks(pa.DictionaryArray.dictionary_decode, values))
    if types.is_run_end_encoded(dtype):
        return _convert_values(pc.run_end_decode(values))
    if isinstance(dtype, _LIST_TYPES):
        return _map_chunks(_convert_lists, values)
    if {"indices", "values"} <= set(_list_fields(dtype)):
        return _map_chunks(_convert_sparse_vectors, values)
    if types.is_nested(dtype) or types.is_interval(dtype):
        raise TypeError(dtype)
    values = values.cast(pa.large_binary())
    if (pc.max(pc.binary_length(values)).as_py() or 0) > _MAX_BINARY_ID_BYTES:
        raise TypeError(dtype)
    return _format_distinct(_format_bytes, values)


def _convert_extension(values: pa.ChunkedArray) -> Values:
    storage = values.cast(values.type.storage_type)
    match values.type.extension_name:
        case "arrow.uuid":
            return _format_distinct(lambda content: str(uuid.UUID(bytes=content)), storage)
        case "pandas.period":
            return pa.chunked_array([convert_series(values.to_pandas().dt.start_time)])
        case "pandas.interval":
            return pa.chunked_array([pa.array(values.to_pandas().astype("str"), TEXT)])
    if types.is_struct(storage.type):
        raise TypeError(values.type)
    return _convert_values(storage)


def _convert_lists(lists: pa.Array) -> pa.Array:
    items = lists.flatten()
    while len(_list_fields(items.type)) == 1:  # Parquet's wrappers.
        items = items.flatten()[0]
    if types.is_nested(items.type):
        raise TypeError(items.type)
    items = items.cast(pa.float64()) if types.is_decimal(items.type) else items
    items = _convert_values(pa.chunked_array([items]))
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    offsets = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
    return pa.LargeListArray.from_arrays(offsets, items.combine_chunks(), mask=lists.is_null())


def _convert_sparse_vectors(vectors: pa.StructArray) -> pa.Array:
    """Return a struct of `_SPARSE_FIELDS`. A dense row has null indices."""
    fields = dict(zip(vectors.type.names, vectors.flatten(), strict=True))
    sizes = fields.get("size", pa.nulls(len(vectors))).cast(pa.int64())
    indices = fields["indices"].cast(pa.large_list(pa.int64()))
    numbers = fields["values"].cast(pa.large_list(pa.float64()))
    children = [sizes, indices, numbers]
    return pa.StructArray.from_arrays(children, _SPARSE_FIELDS, mask=vectors.is_null())


def _format_bytes(content: bytes) -> str:
    """Return the text that `content` encodes, or else its hexadecimal digits."""
    text = content.decode(errors="surrogateescape")
    return text if text.isprintable() and text == text.strip() else f"0x{content.hex()}"


def _format_distinct(format_value: Callable[[bytes], str], values: Values) -> Values:
    codes, distinct = factorize(values)
    texts = [None if value is None else format_value(value) for value in distinct.to_pylist()]
    return pa.chunked_array([pa.array(texts, TEXT).take(codes)])


def _map_chunks(function: Callable[[pa.Array], pa.Array], values: pa.ChunkedArray) -> Values:
    return pa.chunked_array(list(map(function, get_chunks(values))))
