"""A directory of part files, and the one table that they make, without a copy."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy import pyarrow.dataset as dataset

from jaxgcl.ops import spill
from jaxgcl.tables.arrays import TEXT, Values, get_chunks, is_numeric, to_text
from jaxgcl.tables.table import PART_STRIDE, Table, normalize_name

# Formats whose directories also hold deleted rows, with a pattern for their transaction logs.
_LOG_PATTERNS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}


def list_part_files(directory: Path) -> list[tuple[Path, dict[str, str | int | None]]]:
    """List the files that are not hidden, each with the keys of its `key=value` directories."""
    for name, pattern in _LOG_PATTERNS.items():
        outer_logs = (log for path in directory.resolve().parents for log in path.glob(pattern))
        if any(directory.rglob(pattern)) or any(outer_logs):
            raise ValueError(
                f"{directory} holds files of a {name} table, which may include deleted rows. "
                f"Load it with a {name} client, and pass the DataFrame or save it as Parquet."
            )
    files = []
    for file in filter(Path.is_file, sorted(directory.rglob("*"))):
        path = file.relative_to(directory)
        if not any(name[0] in "._" for name in path.parts):
            files.append((file, _parse_partition_keys(path)))
    return files


def _parse_partition_keys(path: Path) -> dict[str, str | int | None]:
    names = [name.partition("=")[0] for name in path.parent.parts if "=" in name]
    if not names:
        return {}
    partitioning = dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    keys = dataset.get_partition_keys(partitioning.parse(f"/{path.as_posix()}"))
    return {
        name: int(value) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value or "") else value
        for name, value in zip(names, map(keys.get, names), strict=True)
    }


def concatenate_parts(parts: Sequence[Table], set_header: Callable[[Table], Table]) -> Table:
    """Set the first part's header, and append the other parts' rows and the partition keys."""
    first = parts[0] if parts[0].has_header else set_header(parts[0])
    tables = [first, *(_match_header(part, first, set_header) for part in parts[1:])]
    if len(tables) == 1 and not first.partition_keys:
        return first
    purpose = f"the rows that follow {first.name}"
    columns = {
        name: _concatenate_values([t.columns[t.require_column(name, purpose)] for t in tables])
        for name in first.columns
    }
    for key in {
        key: None for table in tables for key in table.partition_keys if key not in columns
    }:
        values = [pa.repeat(table.partition_keys.get(key), len(table)) for table in tables]
        columns[key] = _concatenate_values([x if is_numeric(x) else x.cast(TEXT) for x in values])
    line_numbers = spill.concatenate_vectors(
        lambda index: tables[index].line_numbers + np.int64(index * PART_STRIDE),
        len(tables),
        byte_count=8 * sum(map(len, tables)),
    )
    files = [table.name for table in tables]
    return dataclasses.replace(first, columns=columns, line_numbers=line_numbers, files=files)


def _match_header(part: Table, first: Table, set_header: Callable[[Table], Table]) -> Table:
    """Give `part` its own header, or else that of `first`."""
    if part.has_header:
        return part
    if first.has_header:
        names = {normalize_name(name) for name in first.columns if "Unnamed: " not in name}
        for index, row in enumerate(part.get_rows(0, 10)):
            if names <= set(map(normalize_name, row)):
                return part.set_header(row, index + 1)
        if (part := set_header(part)).has_header:
            return part
    return part.set_header(list(first.columns), 0)


def _concatenate_values(parts: Sequence[Values]) -> pa.ChunkedArray:
    """Concatenate the parts of a column in a common type, or else as text."""
    typed = [x for x in parts if x.null_count < len(x)] or parts[:1]
    try:
        schemas = [pa.schema({"": x.type}) for x in typed]
        dtype = pa.unify_schemas(schemas, promote_options="permissive")[0].type
        parts = [x.cast(dtype) if x.null_count < len(x) else pa.nulls(len(x), dtype) for x in parts]
    except pa.ArrowInvalid, pa.ArrowTypeError:
        dtype, parts = TEXT, list(map(to_text, parts))
    return pa.chunked_array([chunk for x in parts for chunk in get_chunks(x)], dtype)
