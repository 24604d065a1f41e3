"""The record of how a graph's tables were read."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from jaxgcl.serialization.records import Record
from jaxgcl.tables.columns import Column, Columns
from jaxgcl.tables.parsing import Decimal
from jaxgcl.tables.table import normalize_name

Task = Literal["classes", "number", "tags"]


class EdgeLayout(Record, eq=True):
    """What the columns of an edge table mean. Without a header, they are "1", "2", …

    Attributes:
        source: The column of first ends.
        target: The column of second ends.
        header: Whether the columns have names.
        weight: The column of weights.
        time: The column that says when an edge appeared.
        relation: The column that says what kind of edge it is.
        features: The columns of edge features.
        types: The two ends' node types, if they are the same in every row.
        type_columns: Or else the two columns that give them.
        decimal: The decimal mark of the weights.
        rating: The column of ratings or signs.
    """

    source: str
    target: str
    header: bool = True
    weight: str | None = None
    time: str | None = None
    relation: str | None = None
    features: tuple[str, ...] = ()
    types: tuple[str, str] = ("", "")
    type_columns: tuple[str, ...] = ()
    decimal: Decimal | None = None
    rating: str | None = None

    def describe(self) -> str:
        """Say in a sentence how the columns are used."""
        node_types = self.type_columns or self.types
        source, target = (
            f"column {name!r}" + f" (type {node_type!r})" * bool(node_type)
            for name, node_type in zip((self.source, self.target), node_types, strict=True)
        )
        uses = {"weighted": self.weight, "rated": self.rating, "dated": self.time}
        uses["of the kind given"] = self.relation
        more = "".join(f", {use} by column {name!r}" for use, name in uses.items() if name)
        return f"Edges run from {source} to {target}{more}"


class NodeLayout(Record, eq=True):
    """Where one node type's ids and features come from.

    Attributes:
        id: The node table's column of ids.
        columns: How features were encoded, unless they were a matrix or there were none.
        width: The number of features.
        usual: For a matrix, the typical lengths of its rows, as in `Column.usual`.
        foreign_keys: Each column that holds ids of another table, with that table's node type.
        time: The column that says when a row was written.
    """

    id: str | None = None
    columns: Columns | None = None
    width: int = 0
    usual: tuple[float, ...] = ()
    foreign_keys: tuple[tuple[str, str], ...] = ()
    time: str | None = None


class LabelLayout(Record, eq=True):
    """Where the rows to predict come from.

    Attributes:
        node_type: Of their nodes.
        id: The column of node ids in a table of labels, or None if labels are in the node table.
        time: The column that says when a row is predicted.
        horizon: How long after that a label is known. None means at the next label time.
    """

    node_type: str = ""
    id: str | None = None
    time: str | None = None
    horizon: float | None = None


class Schema(Record, eq=True):
    """How a graph's tables were read. A model keeps it, and reads later tables in the same way.

    Attributes:
        edges: A layout for each edge table.
        nodes: A layout for each node type. A graph without types has the one key "".
        directed: Whether edges have a direction.
        missing: More words for an empty cell.
        label: The column to predict.
        task: What that column holds.
        labels: The layout of labels that have times or a table of their own.
        edge_values: The columns of edge tables that the predictor reads.
        has_dates: Whether times are dates, as days since 1970. None if there are no times.
    """

    edges: tuple[EdgeLayout, ...]
    nodes: dict[str, NodeLayout]
    directed: bool | None = False
    missing: tuple[str, ...] = ()
    label: str | None = None
    task: Task | None = None
    labels: LabelLayout | None = None
    edge_values: tuple[Column, ...] = ()
    has_dates: bool | None = None

    @property
    def has_foreign_keys(self) -> bool:
        """Whether the edges are foreign keys between the node tables."""
        return any(layout.foreign_keys for layout in self.nodes.values())

    @property
    def columns(self) -> Columns | None:
        """The encodings of a graph without types."""
        return self.nodes[""].columns if "" in self.nodes else None


def name_key_relation(child_type: str, column: str, parent_type: str) -> str:
    """Return the name of the relation that a foreign key gives."""
    return f"{child_type}-{normalize_name(column)}-{parent_type}"


class Options(NamedTuple):
    """The user's arguments. `read` explains each."""

    label: str | None = None
    id: str | None = None
    source: str | None = None
    target: str | None = None
    weight: str | None = None
    time: str | None = None
    relation: str | None = None
    rating: str | None = None
    edge_features: Sequence[str] = ()
    ignore: Sequence[str] = ()
    kinds: Mapping[str, str] = {}
    missing: Sequence[str] = ()
    task: Task | None = None
    typed: bool | None = None
    directed: bool | None = None
    label_time: str | None = None
    horizon: object = None
    group: str | None = None
    foreign_keys: Mapping[str, str] = {}
    header: bool | None = None
    decimal: Decimal | None = None
    columns: Columns | None = None
