"""Labels, and their division into training, validation and test nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd


class Split(NamedTuple):
    """Three disjoint sets of node indices."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def encode_labels(labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Number the classes from 0, with -1 for a node without a label. Returns codes and classes.

    A negative integer, NaN, None and the empty string all mean "no label".
    """
    y = np.asarray(labels)
    if y.ndim != 1:
        raise ValueError(f"`labels` has shape {y.shape}, but must hold one class for each node.")
    if y.dtype.kind in "biuf":
        is_labeled = y >= 0
    else:
        is_labeled = ~pd.isna(y)
        is_labeled[is_labeled] = y[is_labeled] != ""
    codes = np.full(len(y), -1)
    classes, codes[is_labeled] = np.unique(y[is_labeled], return_inverse=True)
    return codes, classes


def random_splits(
    labels: ArrayLike,
    count: int = 20,
    train: float = 0.1,
    validation: float = 0.1,
    *,
    per_class: bool = False,
    seed: int = 0,
) -> list[Split]:
    """Divide the labelled nodes at random, `count` times. The rest of them are test nodes.

    With `per_class`, the fractions hold within each class, and every class has a training node.
    """
    if not (train > 0 and validation > 0 and train + validation < 1):
        raise ValueError(
            f"`train` and `validation` are {train} and {validation}. "
            "They must be positive shares that leave some nodes for testing."
        )
    codes, classes = encode_labels(labels)
    groups = [codes == c for c in range(len(classes))] if per_class else [codes >= 0]

    def divide_nodes(rng: np.random.Generator, nodes: np.ndarray) -> list[np.ndarray]:
        sizes = [max(int(fraction * len(nodes) + 1e-9), 1) for fraction in (train, validation)]
        return np.split(rng.permutation(nodes), np.cumsum(sizes))

    def draw_split(rng: np.random.Generator) -> Split:
        parts = [divide_nodes(rng, np.flatnonzero(group)) for group in groups]
        return Split(*map(np.concatenate, zip(*parts, strict=True)))

    return [draw_split(np.random.default_rng(seed + i)) for i in range(count)]


def splits_from_masks(train: ArrayLike, validation: ArrayLike, test: ArrayLike) -> list[Split]:
    """Convert boolean masks of shape `[nodes]` or, with a column per split, `[nodes, splits]`."""
    masks = (np.asarray(mask, bool) for mask in (train, validation, test))
    columns = np.broadcast_arrays(*(mask.reshape(len(mask), -1) for mask in masks))
    return [Split(*map(np.flatnonzero, s)) for s in zip(*(c.T for c in columns), strict=True)]


def validate_splits(splits: Sequence[Any], codes: np.ndarray) -> list[Split]:
    """Accept one split or many, of numbers or masks, and leave out the unlabelled nodes."""
    single = len(splits) == 3 and (hasattr(splits[0], "dtype") or np.isscalar(splits[0][0]))
    result = []
    for split in [splits] if single else splits:
        parts = [np.asarray(part) for part in split]
        for parsed in splits_from_masks(*parts) if parts[0].dtype == bool else [Split(*parts)]:
            all_nodes = np.concatenate(parsed)
            if ((all_nodes < 0) | (all_nodes >= len(codes))).any():
                raise ValueError(f"A split names a node outside 0 to {len(codes) - 1}.")
            if len(np.unique(all_nodes)) < len(all_nodes):
                raise ValueError("A split holds a node twice. Its three sets must not overlap.")
            result.append(Split(*(p[codes[p.astype(int)] >= 0].astype(int) for p in parsed)))
    if not result or not all(len(part) for split in result for part in split):
        raise ValueError("Each split needs labelled training, validation and test nodes.")
    return result
