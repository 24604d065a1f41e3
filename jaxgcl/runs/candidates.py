"""Reading which targets `recommend` may name: a list of ids, a table of them, or a column."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.preprocess.interaction_graph import InteractionGraph, to_id_array
from jaxgcl.tables import Tables, parsing
from jaxgcl.tables.formats.files import read_parts
from jaxgcl.tables.formats.parts import concatenate_parts
from jaxgcl.tables.inference.header import set_node_header
from jaxgcl.tables.nodes import list_id_candidates
from jaxgcl.tables.reading import pair_with_types
from jaxgcl.tables.table import Table, format_names

_TRUE, _FALSE = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0", "")


def read_candidates(
    candidates: Any, catalog: InteractionGraph, graph: HostGraph, reading: Mapping[str, Any]
) -> np.ndarray:
    """Return the ids that `candidates` names. `graph` or `reading` has the node tables."""
    is_path = isinstance(candidates, str | os.PathLike)
    if isinstance(candidates, str) and not Path(candidates).expanduser().exists():
        if isinstance(graph, Tables):
            sources = [parts for _, parts in graph.reading.sources.nodes]
        else:
            sources = [read_parts(x, "nodes") for _, x in pair_with_types(reading.get("nodes"))]
        return _select_by_column(candidates, sources, catalog)
    if not (is_path or isinstance(candidates, pd.DataFrame | pa.Table)):
        return to_id_array(candidates)
    is_target = functools.partial(_mark_targets, catalog)

    def set_header(part: Table) -> Table:
        first_row = part.get_rows(0, 1)[0]
        return (
            part.set_header(None, 0)
            if is_target(first_row).any()
            else part.set_header(first_row, 1)
        )

    ids = _read_ids(concatenate_parts(read_parts(candidates, "candidates"), set_header), catalog)
    return ids[ids != ""]


def _select_by_column(
    condition: str, sources: list[list[Table]], catalog: InteractionGraph
) -> np.ndarray:
    name, has_value, value = condition.partition("=")
    set_header = functools.partial(set_node_header, expected=[name])
    tables = [concatenate_parts(parts, set_header) for parts in sources]
    matches = [(table, _read_ids(table, catalog)) for table in tables if table.find_column(name)]
    if not matches:
        columns = format_names([column for table in tables for column in table.columns])
        advice = f"Their columns are {columns}." if tables else "For a column, add `nodes`."
        raise ValueError(
            f"`candidates` is {condition!r}, but no file or node column has that name. {advice}"
        )
    table, ids = max(matches, key=lambda match: _mark_targets(catalog, match[1]).sum())
    column = table.require_column(name, "`candidates`")
    cells = np.array(
        [cell.strip().casefold() for cell in table.get_text(column).to_pylist()], object
    )
    if not has_value:
        problem = f"is neither true nor false. Select a value with `candidates` '{name}=VALUE'"
        parsing.check_cells(table, column, ~np.isin(cells, _TRUE + _FALSE), problem)
        is_selected = np.isin(cells, _TRUE)
    else:  # A cell may list several values.
        pattern = re.compile(rf"(^|[|;,])\s*{re.escape(value.strip().casefold())}\s*($|[|;,])")
        is_selected = np.array([bool(pattern.search(cell)) for cell in cells], bool)
    if not (is_selected := is_selected & _mark_targets(catalog, ids)).any():
        raise ValueError(f"No target in {table.name} meets `candidates`, {condition!r}.")
    return ids[is_selected]


def _read_ids(table: Table, catalog: InteractionGraph) -> np.ndarray:
    """Return the column that holds the most distinct targets, as text."""
    columns = [
        np.array(parsing.normalize_ids(table.get_text(name)).to_pylist(), object)
        for name in list_id_candidates(table, None)
    ]
    return max(columns, key=lambda ids: _mark_targets(catalog, list(set(ids))).sum())


def _mark_targets(catalog: InteractionGraph, ids: Any) -> np.ndarray:
    rows = catalog.find_rows(catalog.get_role_type("target"), ids)
    return (rows >= 0) & catalog.targets[rows]
