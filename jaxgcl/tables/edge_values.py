"""The other columns of edge tables, such as amounts and ratings, as numbers for a predictor."""

import contextlib
from collections.abc import Sequence

import numpy as np

from jaxgcl.tables import parsing
from jaxgcl.tables.columns import Column
from jaxgcl.tables.edges import EdgeTable
from jaxgcl.tables.inference import column_kinds
from jaxgcl.tables.inference import column_names as names
from jaxgcl.tables.schema import Options
from jaxgcl.tables.table import normalize_name

_MAX_CATEGORIES, _MAX_COLUMNS = 12, 32


def fit_edge_values(
    edge_tables: Sequence[EdgeTable], options: Options, cutoff: float | None
) -> tuple[Column, ...]:
    """Choose the columns of numbers or of few categories, from the edges up to `cutoff`."""
    encodings: dict[str, Column] = {}
    for edges in edge_tables:
        table, layout, _ = edges
        excluded = {
            layout.source,
            layout.target,
            layout.time,
            layout.relation,
            *layout.type_columns,
        }
        # Without times, weights reach the predictor as degrees, and a column of the label's name
        # is the label itself.
        excluded |= set(
            map(
                table.find_column,
                (*options.ignore, *[options.label, layout.weight] * (cutoff is None)),
            )
        )
        columns = [x for x in table.columns if x not in excluded and not names.is_code(x)]
        if columns and cutoff is not None and (times := edges.parse_times()):
            table = table.select_rows(times.values <= cutoff)
        sample = table.sample_rows()
        for name in columns if len(table) else ():
            with contextlib.suppress(ValueError):  # The column is then listed as not used.
                fitted = column_kinds.fit_columns(sample, [name], options)[0]
                for column in fitted.encodings if fitted else ():
                    is_small = column.kind == "category" and len(column.values) <= _MAX_CATEGORIES
                    if column.kind == "number" or is_small:
                        encodings.setdefault(normalize_name(name), column.replace(flagged=False))
    return tuple(encodings.values())[:_MAX_COLUMNS]


def encode_edge_values(
    edges: EdgeTable, columns: Sequence[Column], missing: Sequence[str]
) -> np.ndarray:
    """Return a row for each edge, with NaN for an empty cell or a column that its table lacks."""
    blocks, table = [], edges.table
    for column in columns:
        block = np.full((len(table), column.num_features), np.nan, np.float32)
        if (name := table.find_column(column.name)) and column.kind == "number":
            block[:, 0] = parsing.parse_numbers(table, name, column.decimal, missing, column.form)
        elif name:
            block[:] = column.apply(table, missing)[0].toarray()  # type: ignore[union-attr]
        blocks.append(block)
    return np.hstack(blocks)
