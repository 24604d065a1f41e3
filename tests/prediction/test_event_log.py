"""Aggregates of earlier events, against their dense formula."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxgcl.tasks.prediction import event_log
from jaxgcl.tasks.prediction.event_log import Decay, EventLog

DECAYS = [Decay(), Decay(time=3), Decay(events=2, is_compressed=True)]


def make_events(seed, count):
    rng = np.random.default_rng(seed)
    values = np.where(
        rng.random((count, 20)) < np.linspace(0, 0.5, 20), np.nan, rng.normal(size=(count, 20))
    )
    events = (
        rng.integers(5, size=count),
        np.sort(rng.integers(30, size=count)).astype(float),
        values.astype("f"),
    )
    return *events, rng.integers(-1, 6, size=12), rng.integers(32, size=12).astype(float)


def compute_sums(owners, times, values, nodes, query_times):
    log = EventLog(owners, times, values.__getitem__)
    return log.compute_sums(*log.find_ranges(nodes, query_times), query_times, DECAYS)


@given(st.integers(0, 99), st.integers(0, 200), st.sampled_from([7, 2**15]))
def test_sums_match_the_dense_formula(seed, count, chunk_size):
    owners, times, values, nodes, query_times = events = make_events(seed, count)
    is_visible = (owners == nodes[:, None]) & (times < query_times[:, None])
    later_counts = is_visible[:, ::-1].cumsum(1)[:, ::-1] - 1
    ages = query_times[:, None] - times
    weights = np.stack(
        [is_visible * 0.5 ** (ages / x.time + later_counts / x.events) for x in DECAYS]
    )
    expected = (
        weights.sum(2, keepdims=True),
        weights @ np.nan_to_num([values, values, np.arcsinh(values)]),
        weights @ ~np.isnan(values),
    )
    with mock.patch.object(event_log, "_CHUNK_EVENTS", chunk_size):
        for actual, dense in zip(compute_sums(*events), expected, strict=True):
            assert_allclose(actual, dense, atol=1e-4)


@given(st.integers(0, 99), st.integers(1, 30))
def test_later_events_change_no_bit_of_a_sum(seed, time):
    *events, nodes, _ = make_events(seed, 500)
    query = nodes, np.full(len(nodes), float(time))
    earlier = (x[events[1] < time] for x in events)
    for pair in zip(compute_sums(*events, *query), compute_sums(*earlier, *query), strict=True):
        assert_array_equal(*pair)
