"""A table's columns, as Arrow arrays, with the file and line of each row."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxgcl.tables.arrays import Values, is_equal, is_nonempty, is_unique, to_text

PART_STRIDE = 2**40  # Added to a row's line number for each part file before its own.
TYPE_SUFFIX = re.compile(
    r"(?i):(token|string|float|double|int|long|short|byte|bool|boolean|date|datetime)(_seq|\[\])?$"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns by name. Those of a text file are "1", "2", … until its header is set.

    Attributes:
        columns: In a text file, an empty cell is "", and one that a short row lacks is null.
        line_numbers: Of each row.
        files: The name of each part file, for messages.
        has_header: Whether the columns have their names.
        separator: A text file's.
        comment: The cells of a comment just above the first row, which may be the header.
        id_ranges: For a matrix, the start and stop of the ids of its rows, and of its columns.
        partition_keys: The values that a part file's `key=value` directories give its rows.
        skipped_types: The type of each column that cannot be used, and is not in `columns`.
    """

    columns: dict[str, Values]
    line_numbers: np.ndarray
    files: Sequence[str]
    has_header: bool = True
    separator: str | None = None
    comment: Sequence[str] = ()
    id_ranges: Sequence[Sequence[int]] = ()
    partition_keys: Mapping[str, str | int | None] = dataclasses.field(default_factory=dict)
    skipped_types: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def name(self) -> str:
        """The table's name in a message."""
        return self.files[0]

    @property
    def stem(self) -> str:
        """The name without its directory and suffixes."""
        return Path(self.name.rpartition("#")[2]).name.split(".")[0]

    def locate_row(self, row: int | np.integer) -> str:
        """Return the file and line of `row`."""
        part, line = divmod(int(self.line_numbers[row]), PART_STRIDE)
        return f"{self.files[part]}, line {line}"

    def find_column(self, name: str | None) -> str | None:
        """Return the column `name`, ignoring letter case, punctuation and a type suffix."""
        if not name:
            return None
        return name if name in self.columns else self._normalized_names.get(normalize_name(name))

    def require_column(self, name: str, purpose: str) -> str:
        """Return the column that a user or a model named, or raise `ValueError`."""
        if column := self.find_column(name):
            return column
        cause = f"Its columns are {format_names(self.columns)}."
        if name in self.skipped_types:
            cause = f"The type {self.skipped_types[name]} is not supported."
        raise ValueError(f"{self.name} has no column {name!r} for {purpose}. {cause}")

    def get_text(self, column: str) -> Values:
        """Return a column as text, with "" for an empty cell."""
        return to_text(self.columns[column])

    def get_rows(self, start: int, count: int) -> list[list[str]]:
        """Return rows of a text file, without the cells that they lack."""
        columns = (values.slice(start, count).to_pylist() for values in self.columns.values())
        return [[cell for cell in row if cell is not None] for row in zip(*columns, strict=True)]

    def select_rows(self, rows: slice | np.ndarray) -> Table:
        """Return the rows of a slice or a mask."""
        selection = rows if isinstance(rows, slice) else pa.array(rows)
        columns = {
            name: values[rows] if isinstance(rows, slice) else values.filter(selection)
            for name, values in self.columns.items()
        }
        return dataclasses.replace(self, columns=columns, line_numbers=self.line_numbers[rows])

    def select_column(self, name: str) -> Table:
        """Return a table of one column."""
        return dataclasses.replace(self, columns={name: self.columns[name]})

    def sample_rows(self, count: int = 20_000) -> Table:
        """Return at most `count` random rows, in their order."""
        if len(self) <= count:
            return self
        is_sampled = np.zeros(len(self), bool)
        is_sampled[np.random.default_rng(0).choice(len(self), count, replace=False)] = True
        return self.select_rows(is_sampled)

    def set_header(self, names: Sequence[str] | None, start: int) -> Table:
        """Keep a text file's rows from `start` on, under the header `names` or none."""
        body = self.select_rows(slice(start, None))
        columns = list(body.columns.values())
        if names:
            is_header = np.ones(len(body), bool)  # It repeats where files were concatenated.
            for values, name in zip(columns, names, strict=False):
                is_header &= is_header.any() and is_equal(values, name)
            if is_header.any():
                return body.select_rows(~is_header).set_header(names, 0)
            is_extra = [is_nonempty(values) for values in columns[len(names) :]]
            if len(is_extra) == 1 and is_extra[0].all() and is_unique(columns[0]):
                names = ["", *names]  # R writes no name above its row names.
            elif np.any(is_extra):
                raise ValueError(
                    f"{body.locate_row(np.any(is_extra, 0).argmax())}, has more cells than the "
                    f"header. Put quotes around cells that hold {self.separator!r}."
                )
        pairs = zip(names or [""] * len(columns), columns, strict=False)
        named_columns = deduplicate_names(
            (name or (f"Unnamed: {index}" if names else str(index + 1)), values)
            for index, (name, values) in enumerate(pairs)
            if name or is_nonempty(values).any()
        )
        return dataclasses.replace(body, columns=named_columns, has_header=bool(names))

    def to_bytes(self) -> np.ndarray:
        """Serialize all but `line_numbers` as an Arrow stream."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:]}
        table = pa.table(self.columns, metadata={"fields": json.dumps(fields)})
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
            stream.write_table(table)
        return np.frombuffer(sink.getvalue(), np.uint8)

    @classmethod
    def from_bytes(cls, content: np.ndarray, line_numbers: np.ndarray) -> Table:
        """Undo `to_bytes`, without a copy."""
        table = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
        columns = dict(zip(table.column_names, table.columns, strict=True))
        return cls(columns, line_numbers, **json.loads(table.schema.metadata[b"fields"]))

    @functools.cached_property
    def _normalized_names(self) -> dict[str, str]:
        return {normalize_name(column): column for column in reversed(self.columns)}


def deduplicate_names(columns: Iterable[tuple[str, Values]]) -> dict[str, Values]:
    """Number a name that repeats, as pandas does: `paper`, then `paper.1`."""
    result: dict[str, Values] = {}
    counts: dict[str, int] = {}
    for name, values in columns:
        unique_name = name
        while unique_name in result:
            counts[name] = counts.get(name, 0) + 1
            unique_name = f"{name}.{counts[name]}"
        result[unique_name] = values
    return result


@functools.lru_cache(2**14)
def normalize_name(name: object) -> str:
    """Reduce a name to its letters and digits, in lower case and without a type suffix."""
    return re.sub(r"[\W_]", "", TYPE_SUFFIX.sub("", str(name)).casefold())


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """List the first `max_count` names for a message."""
    names = list(names)
    return ", ".join(map(repr, names[:max_count])) + ", …" * (len(names) > max_count)
