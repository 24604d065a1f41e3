"""The nodes nearest to one, by id. Only NumPy is imported, so that a query starts at once."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

_BLOCK_ENTRIES = 2**18  # A block stays in the cache between its two passes.


def similar(embeddings: Any, id: object, top: int = 10, *, type: str | None = None) -> pd.DataFrame:
    """Return the nodes most like one, with their `id` and cosine `similarity`, the nearest first.

    Args:
        embeddings: From `model.embed(tables)`, which know their ids, or a DataFrame indexed by id.
        id: The node. In a typed graph, `"user:7"` says which 7 is meant.
        top: How many to return.
        type: The type of the nodes to return. By default, the node's own.
    """

    ids, types = getattr(embeddings, "ids", None), getattr(embeddings, "types", None)
    if isinstance(embeddings, pd.DataFrame):
        index = embeddings.index
        ids = index.get_level_values(-1)
        types = index.get_level_values(0) if index.nlevels > 1 else None
    elif ids is None:
        raise ValueError(
            f"These embeddings have no ids to find {id!r} among. Pass what `model.embed(tables)` "
            "returned, or a DataFrame indexed by id."
        )
    return pd.DataFrame(find_similar(np.asarray(embeddings), ids, types, id, top, type))


def find_similar(
    embeddings: np.ndarray,
    ids: ArrayLike,
    types: ArrayLike | None,
    id: object,
    top: int,
    type: str | None,
) -> dict[str, Any]:
    """Compute the columns of `similar`."""
    ids, types = np.asarray(ids), None if types is None else np.asarray(types)
    row, allowed = _find_row(ids, types, id), None
    if types is not None:
        allowed = types == (type or types[row])
    if type and (allowed is None or not allowed.any()):
        raise ValueError(f"There is no node type {type!r}.")
    rows, similarities = find_nearest_rows(embeddings, row, top, allowed)
    type_column = {} if types is None else {"type": types[rows]}
    return {"id": ids[rows], **type_column, "similarity": similarities}


def find_nearest_rows(
    z: np.ndarray, row: int, top: int, allowed: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `top` other rows nearest to one, and their cosines. Ties go to the lower row."""
    if not 0 <= row < len(z) or top < 1:
        raise ValueError(
            f"The row must be from 0 to {len(z) - 1} and the count positive: {row}, {top}."
        )
    query = z[row] / (np.linalg.norm(z[row]) or 1)
    size = max(_BLOCK_ENTRIES // z.shape[1], 1)
    blocks = (z[i : i + size] for i in range(0, len(z), size))
    cosines = np.concatenate(
        [np.vecdot(b, query) / np.sqrt(np.vecdot(b, b) + 1e-30) for b in blocks]
    )
    rows = np.flatnonzero((np.arange(len(z)) != row) & (True if allowed is None else allowed))
    if len(rows) > top:
        rows = rows[cosines[rows] >= np.partition(cosines[rows], -top)[-top]]
    rows = rows[np.argsort(-cosines[rows], stable=True)[:top]]
    return rows, cosines[rows]


def _find_row(ids: np.ndarray, types: np.ndarray | None, id: object) -> int:
    def match_id(text: str) -> np.ndarray:
        is_integer = text.removeprefix("-").isdecimal() and str(int(text)) == text
        return np.flatnonzero((ids == text) | (ids == int(text) if is_integer else False))

    matches, (node_type, _, rest) = match_id(str(id)), str(id).partition(":")
    if not len(matches) and types is not None:
        matches = (candidates := match_id(rest))[types[candidates] == node_type]
    if not len(matches):
        raise ValueError(f"There is no node with the id {id!r}.")
    if len(matches) > 1:
        spellings = (
            ""
            if types is None
            else " or ".join(f"'{node_type}:{id}'" for node_type in types[matches])
        )
        raise ValueError(
            f"Several nodes have the id {id!r}." + f" Ask for {spellings}." * bool(spellings)
        )
    return int(matches[0])
