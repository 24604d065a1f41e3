"""Features that are given apart from the node table."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxgcl.tables.arrays import TEXT
from jaxgcl.tables.formats import files
from jaxgcl.tables.table import Table

ID_LIST_COLUMN = "features"  # What a map from nodes to feature ids becomes. Its ids are in "".


def read_features(source: Any, separator: str | None) -> Any:
    """Return a matrix, or the parts of a table. A map of feature ids becomes a table."""
    if isinstance(source, Mapping):
        return [_convert_id_lists(source.items(), "`features`")]
    if hasattr(source, "__arrow_c_stream__"):
        return files.read_parts(source, "features")
    if not isinstance(source, str | os.PathLike):
        return source if hasattr(source, "shape") else np.asarray(source)
    if (suffix := files.get_suffix(Path(source))) not in (".npy", ".npz", ".json"):
        return files.read_parts(source, "features", separator)
    path = files.require_path(source)
    if suffix != ".json":
        return files.load_matrix(path)
    try:
        pairs = json.loads(files.read_bytes(path), object_pairs_hook=tuple)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(pairs, tuple):
        raise ValueError(f"{path} must map each node id to a list of feature ids.")
    return [_convert_id_lists(pairs, str(path))]


def _convert_id_lists(pairs: Iterable[tuple[object, object]], name: str) -> Table:
    lists: dict[str, list[str]] = {}
    for key, ids in pairs:
        if (node := str(key).strip()) in lists:
            raise ValueError(f"{name} lists the node {node!r} twice.")
        if not isinstance(ids, list | set | np.ndarray) or not all(
            isinstance(i, int | str | np.integer) for i in ids
        ):
            raise ValueError(
                f"{name} must give each node a list of feature ids, whole numbers or text, but "
                f"node {node!r} has {str(ids)[:40]}. Save feature values as .npy instead."
            )
        lists[node] = list(map(str, ids))
    values = pa.array(list(lists.values()), pa.large_list(TEXT))
    columns = {"": pa.array(list(lists), TEXT), ID_LIST_COLUMN: values}
    return Table(columns, np.arange(1, len(lists) + 1), (name,))


def is_id_lists(table: Table | None) -> bool:
    """Return whether `table` came from a map of feature ids."""
    return table is not None and "" in table.columns and ID_LIST_COLUMN in table.columns
