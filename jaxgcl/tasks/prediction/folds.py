"""Splits of the labelled rows that resemble the predictor's use."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from jaxgcl.ops.chunking import HostMatrix, map_row_chunks

FOLD_COUNT, MIN_LABELS_TO_SCORE = 10, 20
_VALIDATION_FRACTION, _PERIOD_COUNT, _GROUP_FOLD_COUNT = 0.45, 3, 3
_MIN_TRAINING_ROWS, _MAX_COPIES = 10, 5


class Fold(NamedTuple):
    """The rows that one model learns from, as a mask, and the indices of those that it predicts."""

    is_training: np.ndarray
    validation: np.ndarray


def assign_folds(groups: np.ndarray, strata: np.ndarray, count: int = FOLD_COUNT) -> np.ndarray:
    """Return the fold of each row, given in random order. Folds get similar sizes and `strata`."""
    _, first, inverse, sizes = np.unique(groups, True, True, True)
    if len(first) < 2:
        raise ValueError("All labelled rows are in one `group`, so none is left to validate on.")
    return np.argsort(np.lexsort((first, strata[first], -sizes)))[inverse] % count


def list_folds(fold_indices: np.ndarray) -> list[Fold]:
    """List the folds of a cross-validation."""
    return [
        Fold(fold_indices != k, np.flatnonzero(fold_indices == k)) for k in np.unique(fold_indices)
    ]


def list_forward_folds(
    times: np.ndarray, known_times: np.ndarray, groups: np.ndarray | None
) -> list[Fold]:
    """Split the latest rows into periods, each predicted from the labels known at its start.

    With `groups`, a row is predicted only from the other groups' labels.
    """
    fractions = 1 - _VALIDATION_FRACTION * np.arange(_PERIOD_COUNT, 0, -1) / _PERIOD_COUNT
    starts = np.unique(np.quantile(times, fractions, method="lower"))
    starts = starts[starts > times.min()] if starts[-1] > times.min() else np.unique(times)[1:2]
    group_folds = (
        np.zeros(len(times))
        if groups is None
        else assign_folds(groups, np.zeros(len(times)), _GROUP_FOLD_COUNT)
    )
    folds = []
    for start, stop in zip(starts, [*starts[1:], np.inf], strict=False):
        for is_member in (group_folds == k for k in np.unique(group_folds)):
            is_training = (known_times <= start) & ~(is_member & (groups is not None))
            folds.append(
                Fold(is_training, np.flatnonzero(is_member & (times >= start) & (times < stop)))
            )
    return [x for x in folds if x.is_training.sum() >= _MIN_TRAINING_ROWS and len(x.validation)]


def find_duplicates(x: HostMatrix, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray | None:
    """Return a code that labelled `rows` with equal features share, or None if that is chance.

    It is chance where the features have few combinations, or where the unlabelled `other_rows`
    equal a labelled row as often: then the predictor will meet such copies in use too.
    """
    if not x.shape[1]:
        return None
    projection = np.random.default_rng(0).normal(size=x.shape[1])

    def hash_rows(indices: np.ndarray) -> np.ndarray:
        chunk = x[indices]
        return chunk @ projection if sp.issparse(chunk) else np.einsum("ij,j->i", chunk, projection)

    hashes, codes, counts = np.unique(map_row_chunks(hash_rows, rows), False, True, True)
    if not len(rows) / _MAX_COPIES <= len(hashes) < len(rows):
        return None
    has_copy = np.isin(map_row_chunks(hash_rows, other_rows), hashes)
    return (
        codes
        if np.mean(counts[codes] > 1) > 1.5 * has_copy.sum() / max(len(other_rows), 1)
        else None
    )


def merge_groups(row_count: int, *groupings: np.ndarray | None) -> np.ndarray:
    """Return codes that two rows share if a chain of any of `groupings` joins them."""
    links = sp.eye_array(row_count, format="csr")
    for codes in (x for x in groupings if x is not None):
        _, first, inverse = np.unique(codes, True, True)
        links += sp.csr_array(
            (np.ones(row_count), (np.arange(row_count), first[inverse])), links.shape
        )
    return connected_components(links, directed=False)[1]
