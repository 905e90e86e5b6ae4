import types

import pytest

from celery_antflow.worker.dispatch import pacing


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


def count_rests(clock, *, gap=0.001, calls=4, runtime=0.0001, is_awaited=False):
    """Out of 1,000 exchanges."""
    pace, rests = pacing.Pacing(), 0
    for _ in range(1000):
        clock.now += gap
        pace.after_call(runtime, is_awaited=is_awaited)
        rests += pace.seconds_left > 0
        pace.before_exchange(enters=calls, leaves=0)
        clock.now += 0.001
        pace.after_exchange()
    return rests


def test_a_burst_of_brief_calls_gathers(clock):
    assert count_rests(clock) > 990


@pytest.mark.parametrize("traffic", [{"gap": 0.02}, {"runtime": 0.005}, {"is_awaited": True}])
def test_sparse_long_and_awaited_calls_are_never_held_back(clock, traffic):
    assert count_rests(clock, **traffic) == 0


def test_rests_that_gather_nothing_become_rare(clock):
    assert 0 < count_rests(clock, calls=1) < 10
