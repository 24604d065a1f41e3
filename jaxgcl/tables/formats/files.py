"""Reading a table from a file, a directory of part files, or memory."""

import bz2
import codecs
import csv
import dataclasses
import gzip
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp
lazy import pyarrow.json as arrow_json
lazy import pyarrow.orc as orc
lazy import pyarrow.parquet as parquet
lazy import python_calamine
lazy from scipy.io import mminfo, mmread

from jaxgcl.graph import validation
from jaxgcl.ops import spill
from jaxgcl.tables.formats import delimited, parts
from jaxgcl.tables.formats.arrow_types import convert_frame, convert_table
from jaxgcl.tables.table import Table, format_names, normalize_name

MAX_BYTES = 4 * 10**9  # Of text in one file, after decompression.
_BATCH_ROWS = 2**17  # The offsets of a list column have 32 bits, and start again in each batch.
_WORKBOOK = r"(?i)(.*\.(?:xls[xmb]?|ods))(?:#(.+))?"
_NETWORKX = "Convert it with `networkx.to_pandas_edgelist(networkx.{})`, and save that as CSV."
_SAVE = "Save the table as CSV or Parquet."
# Each format's name, a pattern for its suffix, one for the start of its content, and advice.
_UNSUPPORTED_FORMATS = (
    ("GraphML", r"graphml", r"(?s)(<\?xml.*)?<graphml", _NETWORKX.format("read_graphml(PATH)")),
    ("GEXF", r"gexf", r"(?s)(<\?xml.*)?<gexf", _NETWORKX.format("read_gexf(PATH)")),
    ("GML", r"gml", r"(Creator .*\s+)?graph\s*\[", _NETWORKX.format("read_gml(PATH)")),
    ("Pajek", r"paj", r"(?i)\*(vertices|network)", _NETWORKX.format("read_pajek(PATH)")),
    (
        "DOT",
        r"dot|gv",
        r"(strict )?(di)?graph[^,\n]*\s*\{",
        _NETWORKX.format("nx_pydot.read_dot(PATH)"),
    ),
    ("graph6", r"[gs]6", r">>(graph|sparse)6", _NETWORKX.format("read_graph6(PATH)")),
    ("GDF", r"gdf", r"nodedef>", "Export its edge and node tables from Gephi as CSV."),
    ("an adjacency list", r"adjlist|metis", r"(?!)", _NETWORKX.format("read_adjlist(PATH)")),
    (
        "a NetworkX edge list with its weights in dictionaries",
        r"(?!)",
        r"(?s)(.*\n)?[^\s,]+[ ,\t][^\s,]+[ ,\t]\{[^}]*'weight': ",
        "Write it with `networkx.write_weighted_edgelist`, and set `weight` to 3.",
    ),
    ("XML or HTML", r"xml|html?", r"(?i)<(\?xml|!doctype|html)", _SAVE),
    ("a pickle, which is never loaded", r"pkl|g?pickle|pth?|joblib", r"\x80[\x02-\x05]", _SAVE),
    ("an SQLite database", r"sqlite3?|db", r"SQLite format", _SAVE),
    ("HDF5, MATLAB, R or Avro data", r"h5|hdf5|mat|rds|rdata|avro", r"\x89HDF", _SAVE),
    ("a Numbers document", r"numbers", r"(?!)", _SAVE),
    ("a tar archive", r"tar|tgz", r"(?!)", "Unpack it, and name the table or the directory."),
)


def _open_only_member(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    if len(names := [n for n in archive.namelist() if not re.search(r"/$|^__MACOSX", n)]) != 1:
        raise zipfile.BadZipFile(f"it holds {len(names)} files. Unpack it, and name the table")
    return archive.open(names[0])


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_only_member,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
}


def read_parts(source: object, role: str, separator: str | None = None) -> list[Table]:
    """Read a DataFrame, an array, a file or a directory, given as the argument `role`."""
    if not isinstance(source, str | os.PathLike):
        return [_convert_object(source, f"`{role}`")]
    workbook = re.fullmatch(_WORKBOOK, os.fspath(source))
    path = require_path(workbook[1] if workbook else source)
    files = parts.list_part_files(path) if path.is_dir() else [(path, {})]

    def read_part(index: int) -> Table | None:
        file, partition_keys = files[index]
        table = _read_file(file, separator, workbook[2] if workbook else None, role)
        return None if table is None else dataclasses.replace(table, partition_keys=partition_keys)

    def serialize_part(index: int) -> list[np.ndarray]:
        if (table := read_part(index)) is None:
            return [np.zeros(0, np.uint8), np.zeros(0, int), np.zeros(2, int)]
        content = table.to_bytes()
        return [content, table.line_numbers, np.array([len(content), len(table)])]

    if spill.is_large(4 * sum(file.stat().st_size for file, _ in files)):  # Parsing expands it.
        *vectors, sizes = spill.concatenate_on_disk(serialize_part, len(files))
        ends = sizes.reshape(-1, 2).cumsum(0).T
        pairs = zip(*map(np.split, vectors, ends, strict=True), strict=True)
        tables = [Table.from_bytes(content, lines) for content, lines in pairs if len(content)]
    else:
        tables = [table for table in map(read_part, range(len(files))) if table is not None]
    if not tables:
        raise ValueError(f"{path} holds no rows.")
    return tables


def require_path(path: str | os.PathLike[str]) -> Path:
    """Return the path of a local file or directory, or raise `ValueError`."""
    if not (file := Path(path).expanduser()).exists():
        raise ValueError(f"There is no file {path}.")
    return file


def get_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, under any compression."""
    return (Path(path.stem) if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def read_bytes(path: Path) -> bytes:
    """Read a file, decompressed as its suffix says, and without a byte-order mark."""
    blocks = []
    try:
        with _DECOMPRESSORS.get(path.suffix.lower(), lambda path: path.open("rb"))(path) as file:
            while block := file.read(2**28):
                blocks.append(block)
                if sum(map(len, blocks)) > MAX_BYTES:
                    raise ValueError(f"{path} holds over {MAX_BYTES / 1e9:g} GB. Use Parquet.")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read: {error}.") from None
    return b"".join(blocks).removeprefix(codecs.BOM_UTF8)


def load_matrix(path: Path) -> np.ndarray | sp.sparray:
    """Load a `.npy` file, memory-mapped, or a SciPy `.npz` file."""
    try:
        return np.load(path, mmap_mode="r") if get_suffix(path) == ".npy" else sp.load_npz(path)
    except ValueError, EOFError, KeyError, zipfile.BadZipFile:
        raise ValueError(
            f"{path} is not a matrix of numbers from numpy.save or scipy.sparse.save_npz. "
            "It may be truncated, or hold pickled objects, which are never loaded."
        ) from None


def _read_file(path: Path, separator: str | None, sheet: str | None, role: str) -> Table | None:
    name, suffix = str(path), get_suffix(path)
    if suffix in (".npy", ".npz"):
        return _convert_object(load_matrix(path), name)
    if re.fullmatch(_WORKBOOK, path.name):
        return _read_workbook(path, sheet, role)
    try:
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, name)
        if suffix == ".orc":
            return convert_table(orc.read_table(path), name)
        if suffix in (".feather", ".arrow", ".arrows", ".ipc"):
            return _read_ipc(pa.OSFile(name), name)
        content = read_bytes(path)
        if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
            return _read_parquet(pa.BufferReader(content), name)
        if content.startswith((b"ARROW1\0\0", b"\xff" * 4)):
            return _read_ipc(pa.BufferReader(content), name)
        start = content[:2000].decode("latin-1").lstrip()
        for format_name, suffix_pattern, start_pattern, advice in _UNSUPPORTED_FORMATS:
            if re.fullmatch(suffix_pattern, suffix[1:]) or re.match(start_pattern, start):
                raise ValueError(f"{path} is {format_name}, not a table. {advice}")
        if start.lower().startswith("%%matrixmarket"):
            return _read_matrix_market(content, name)
        if start.count("\0") > len(start) / 4 or not (content.isascii() or content.decode()):
            raise UnicodeError
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\[?\s*\{\s*"', start):
            return _read_json(content, name) if start else None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except MemoryError:
        raise
    except (pa.ArrowException, json.JSONDecodeError, OSError) as error:
        raise ValueError(f"{path} is not a valid {suffix[1:] or 'table'} file: {error}") from None
    return delimited.parse_text(content.replace(b"\0", b""), name, separator)


def _read_parquet(source: Path | pa.NativeFile, name: str) -> Table:
    file = parquet.ParquetFile(source)
    batches = file.iter_batches(_BATCH_ROWS)
    return convert_table(pa.Table.from_batches(batches, file.schema_arrow), name)


def _read_ipc(file: pa.NativeFile, name: str) -> Table:
    open_reader = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
    file.seek(0)
    try:
        reader = open_reader(file)
    except TypeError:  # In pandas' own deserializer.
        raise ValueError(f"{name} has a column from `pd.cut`. Convert it to text.") from None
    return convert_table(reader.read_all(), name)


def _read_workbook(path: Path, sheet: str | None, role: str) -> Table | None:
    """Read the given `sheet`, or else the one named `role`, or else the only one with cells."""
    try:
        with python_calamine.load_workbook(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False)
                for name in workbook.sheet_names
            }
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} is not a valid workbook: {error}") from None
    names = [name for name, cells in sheets.items() if cells.height]
    matches = [name for name in names if normalize_name(name) == normalize_name(sheet or role)]
    if len(matches := matches if matches or sheet else names) != 1:
        raise ValueError(f"{path} has the sheets {format_names(names)}. Name one, as FILE#SHEET.")
    rows = sheets[matches[0]].to_python(skip_empty_area=False)
    # A sheet may have titles and comments, as text does. It stores 15 digits of a number.
    rows = [[f"{cell:.15g}" if type(cell) is float else cell for cell in row] for row in rows]
    csv.writer(text := io.StringIO()).writerows(rows)
    return delimited.parse_text(text.getvalue().encode(), str(path), ",")


def _read_json(content: bytes, name: str) -> Table:
    if not re.match(rb"\s*\{.*\}\s*\{", content[: 2**20]):
        rows = json.loads(content)
        if isinstance(rows, dict) and any(isinstance(x, list | dict) for x in rows.values()):
            raise ValueError(
                f"{name} is node-link or other nested JSON, not a list of records. "
                + _NETWORKX.format("node_link_graph(json.load(FILE))")
            )
        return convert_frame(pd.DataFrame(rows if isinstance(rows, list) else [rows]), name)
    options = arrow_json.ReadOptions(block_size=2**26)
    table = arrow_json.read_json(pa.BufferReader(content), options)
    if (schema := pa.schema(_replace_timestamps(pa.struct(table.schema)))) != table.schema:
        parse_options = arrow_json.ParseOptions(explicit_schema=schema)
        table = arrow_json.read_json(pa.BufferReader(content), options, parse_options)
    return convert_table(table, name)


def _replace_timestamps(dtype: pa.DataType) -> pa.DataType:
    """Return `dtype` with strings where Arrow inferred timestamps, which would respell an id."""
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_replace_timestamps(field.type)) for field in dtype])
    if pa.types.is_list(dtype):
        return pa.list_(_replace_timestamps(dtype.value_type))
    return pa.string() if pa.types.is_timestamp(dtype) else dtype


def _read_matrix_market(content: bytes, name: str) -> Table:
    try:
        if (entry_count := mminfo(io.BytesIO(content))[2]) > len(content):
            raise ValueError(f"it states {entry_count:,} entries, and cannot hold them")
        matrix = sp.coo_array(mmread(io.BytesIO(content), spmatrix=False))
    except ValueError as error:
        raise ValueError(f"{name} is not a valid Matrix Market file: {error}") from None
    return _convert_matrix(matrix, name, first_id=1)


def _convert_matrix(matrix: sp.coo_array, name: str, first_id: int) -> Table:
    validation.check_limit("nodes", max(matrix.shape), validation.MAX_NODES)
    names = ("source", "target") if matrix.shape[0] == matrix.shape[1] else ("row", "column")
    columns = [matrix.row + first_id, matrix.col + first_id, matrix.data.real]
    table = convert_table(pa.table(columns, [*names, "weight"]), name)
    return dataclasses.replace(table, id_ranges=[(first_id, first_id + n) for n in matrix.shape])


def _convert_object(source: Any, name: str) -> Table:
    if sp.issparse(source):
        return _convert_matrix(sp.coo_array(source), name, first_id=0)
    if isinstance(source, np.ndarray) and source.ndim == 2:
        rows = source.T if len(source) == 2 < source.shape[1] else source  # As PyG's `edge_index`.
        if rows.shape[1] != 2:
            raise ValueError(
                f"{name} has shape {source.shape}, but needs two columns, one for each end. "
                "Pass an adjacency matrix as `scipy.sparse.csr_array(matrix)`."
            )
        source = pd.DataFrame(rows, columns=["source", "target"])
    if isinstance(source, pd.DataFrame):
        return convert_frame(source, name)
    if hasattr(source, "__arrow_c_stream__"):
        return convert_table(pa.table(source), name)
    raise ValueError(
        f"{name} is a {type(source).__name__}, not a DataFrame or a path. "
        "`gcl.interop` converts the graphs of NetworkX and other libraries."
    )
