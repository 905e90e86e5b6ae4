"""The samples that Flower keeps, and the charts and estimates that come from them."""

import time

import pytest

from celery_antflow import control, status
from celery_antflow.monitor.flower import trends
from celery_antflow.monitor.flower.history import History, Point
from celery_antflow.monitor.flower.limit_groups import limit_named
from tests.workers.monitor.parking import mutex, semaphore


@pytest.fixture
def history(app):
    return History(app)


def estimate(history, app, task_id):
    call = status(task_id, app=app)
    return trends.estimate(history, limit_named(app, call.limit), call)


def test_a_chart_has_the_last_hour_with_a_gap_where_samples_are_missing(gate, history, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    gate.enter("abcdefghij", semaphore("db", 2, "acme"), slots=2)
    history.take_sample(now - 4000)
    for task_id in "abcd":
        gate.leave(task_id)
        gate.claim()
    history.take_sample(now - 1800)
    history.take_sample(now - 1782)
    for name, of_family in (("semaphore:db[acme]", False), ("semaphore:db", True)):
        used, waiting = trends.charts(history, name, Point(1, 1), of_family=of_family)
        assert (used.highest, waiting.highest) == (2, 4)
        assert waiting.path == "M50.00 0.0h0L50.50 0.0M100.00 75.0h0"


def test_a_limit_that_a_sample_left_out_is_unknown_and_not_idle(gate, history):
    history.take_sample(1)
    gate.enter_each({f"{n}-{i}": [mutex(f"m{n}")] for n in range(100) for i in range(2)})
    gate.enter("a", mutex("quiet"))
    history.take_sample(2)
    history.watch("mutex:quiet")
    history.take_sample(3)
    assert dict(history.points("mutex:quiet", of_family=False)) == {1: (0, 0), 3: (1, 0)}


def test_an_estimate_goes_by_how_fast_the_line_has_moved(app, gate, history):
    gate.enter("abcdefghij", mutex("m"), slots=1)
    gate.enter("yz", mutex("stuck"), slots=1)
    history.take_sample(time.time() - 60)
    assert estimate(history, app, "j") is None
    for task_id in "abcd":
        gate.leave(task_id)
        gate.claim()
    history.take_sample(time.time())
    found = estimate(history, app, "j")
    assert (found.seconds, found.source) == (pytest.approx(5 * 15, rel=0.1), "recent hand-overs")
    assert estimate(history, app, "z") is None
    control.pause("mutex:m", app=app)
    assert estimate(history, app, "j") is None
