"""The sizes to which arrays are padded, so that similar inputs share a compiled program."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def round_up_size(size: int, *, bits: int = 2, min_size: int = 512) -> int:
    """Round `size` up to a multiple of `min_size`, or by at most one part in `2**bits`."""
    step = max(min_size, 1 << max(int(size).bit_length() - 1 - bits, 0))
    return max(-(-int(size) // step), 1) * step


def count_padded_rows(row_count: int) -> int:
    """Return the number of rows to which an array with a row for each node is padded."""
    return round_up_size(row_count, bits=5, min_size=64)


def pad_rows(x: np.ndarray, row_count: int, fill: float = 0, dtype: DTypeLike | None = None) -> Any:
    """Extend the first axis of a host array to `row_count`."""
    result = np.empty((row_count, *x.shape[1:]), dtype or x.dtype)
    result[: len(x)] = x
    result[len(x) :] = fill
    return result
