"""Each node's events in order of time, and their aggregates as of any time."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxgcl.devices import jit_full_precision
from jaxgcl.ops.decayed_sum import accumulate_decayed
from jaxgcl.ops.padding import round_up_size

_CHUNK_EVENTS, _CHUNK_COLUMNS = 2**15, 16
_EARLIEST = -1e15  # The time of an event that has none.
_MAX_VALUE = 1e25  # So that a sum stays finite in float32.


class Decay(NamedTuple):
    """The half-lives of an event's weight: in time, and in later events of the same node.

    With `is_compressed`, values are summed as their `arcsinh`, which a long tail does not dominate.
    """

    time: float = np.inf
    events: float = np.inf
    is_compressed: bool = False


class EventLog:
    """Events, each of which belongs to one node and has a row of values."""

    def __init__(
        self, owners: np.ndarray, times: np.ndarray, get_values: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Index the events. `get_values` maps indices in `owners` to rows, with NaN for none."""
        times = np.fmax(times, _EARLIEST)
        self._distinct_times, ranks = np.unique(times, return_inverse=True)
        keys = owners.astype(np.int64) << 32 | ranks
        self.order = np.argsort(keys, stable=True)
        self._keys, self.times, self._get_values = keys[self.order], times[self.order], get_values
        self.width = get_values(self.order[:0]).shape[1]

    def find_ranges(self, nodes: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop, in `order`, of each node's events from before its time."""
        keys, ranks = nodes.astype(np.int64) << 32, np.searchsorted(self._distinct_times, times)
        return np.searchsorted(self._keys, keys), np.searchsorted(self._keys, keys | ranks)

    def compute_ages(self, starts: np.ndarray, stops: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the ages of the latest and the first event of each range at its time, or NaN."""
        indices = np.where((stops > starts)[:, None], np.c_[stops - 1, starts], -1)
        return times[:, None] - np.append(self.times, np.nan)[indices]

    def compute_sums(
        self, starts: np.ndarray, stops: np.ndarray, times: np.ndarray, decays: Sequence[Decay]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sum each range of events as of its time, with one weight for each of `decays`.

        Returns:
            The sum of weights `[decays, ranges, 1]`, and `[decays, ranges, width]` the weighted sum
            of the values, and the weights of the events that have each value.
        """
        sums = np.zeros((len(decays), len(starts), 1 + 2 * self.width), np.float32)
        queries = np.flatnonzero(stops > starts)
        queries = queries[np.argsort(stops[queries], stable=True)]
        # Each node's events are scanned once, up to the last that a query needs.
        is_last = np.diff(starts[queries], append=-1) != 0
        segment_starts, lengths = starts[queries[is_last]], (stops - starts)[queries[is_last]]
        offsets, segments = lengths.cumsum() - lengths, is_last.cumsum() - is_last
        chunk_starts = np.flatnonzero(np.diff(offsets // _CHUNK_EVENTS, prepend=-1))
        for first, last in itertools.pairwise([*chunk_starts, len(lengths)]):
            rows = slice(*np.searchsorted(segments, [first, last]))
            indices = offsets[segments[rows]] - offsets[first] + (stops - starts)[queries[rows]] - 1
            sums[:, queries[rows]] = self._scan_segments(
                segment_starts[first:last], lengths[first:last], indices, decays
            )
        ages = times[queries] - self.times[stops[queries] - 1]
        for decayed, decay in zip(sums, decays, strict=True):
            if decay.time < np.inf:
                decayed[queries] *= np.exp2(-ages / decay.time).astype(np.float32)[:, None]
        return sums[..., :1], sums[..., 1 : 1 + self.width], sums[..., 1 + self.width :]

    def _scan_segments(
        self, starts: np.ndarray, lengths: np.ndarray, indices: np.ndarray, decays: Sequence[Decay]
    ) -> np.ndarray:
        """Return the running sums at `indices` of the concatenated ranges of events."""
        offsets = lengths.cumsum() - lengths
        events = np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths)
        values = self._get_values(self.order[events])
        has_value = ~np.isnan(values)
        values = np.where(has_value, values, 0).clip(-_MAX_VALUE, _MAX_VALUE)
        # Where a column has no empty cell, its weights are the first column's.
        partial = np.flatnonzero(~has_value.all(0))
        terms = np.hstack([np.ones((len(events), 1)), values, has_value[:, partial]], dtype="f")
        columns = np.r_[np.arange(1 + self.width), np.zeros(self.width, int)]
        columns[1 + self.width + partial] = 1 + self.width + np.arange(len(partial))
        padding = round_up_size(len(events), bits=0, min_size=4096) - len(events)
        terms = np.pad(terms, ((0, padding), (0, -terms.shape[1] % _CHUNK_COLUMNS)))
        compressed = terms.copy()
        compressed[: len(events), 1 : 1 + self.width] = np.arcsinh(values)
        blocks = [np.split(x, x.shape[1] // _CHUNK_COLUMNS, 1) for x in (terms, compressed)]
        gaps = np.diff(self.times[events], prepend=0).clip(0)
        accumulate, sums = jit_full_precision(accumulate_decayed), []
        for decay in decays:
            factors = np.pad(
                np.exp2(-gaps / decay.time - 1 / decay.events).astype("f"), (0, padding)
            )
            factors[offsets] = 0
            scans = [
                accumulate(block, factors, int(lengths.max()))
                for block in blocks[decay.is_compressed]
            ]
            sums.append(np.hstack([np.asarray(scan)[indices] for scan in scans])[:, columns])
        return np.stack(sums)
