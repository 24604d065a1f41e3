"""Graphs from users' own edge and node tables."""

from jaxgcl.tables.columns import Column, Columns
from jaxgcl.tables.label_rows import LabelRows
from jaxgcl.tables.reading import Tables, read
from jaxgcl.tables.schema import EdgeLayout, LabelLayout, NodeLayout, Schema

__all__ = [
    "Column",
    "Columns",
    "EdgeLayout",
    "LabelLayout",
    "LabelRows",
    "NodeLayout",
    "Schema",
    "Tables",
    "read",
]
