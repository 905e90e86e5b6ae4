from datetime import timedelta

import pytest

from celery_antflow import ConfigurationError, control, status
from celery_antflow.apps import store_for
from celery_antflow.limits.needs import Need
from celery_antflow.settings import Settings
from celery_antflow.store.overview import catch_up
from tests.harness import wait_until
from tests.harness.leaks import leaked_keys
from tests.workers.monitor.parking import mutex, semaphore


def test_an_operators_size_beats_the_codes_until_it_is_reset(app, gate):
    gate.enter("abcde", semaphore("db", 1), slots=5)
    control.set_limit("semaphore:db", 3, app=app)
    assert gate.claim() == ["b", "c"]

    gate.enter("f", semaphore("db", 5))
    assert gate.claim() == []
    assert status("f", app=app).message == "Waiting for semaphore db (limit: 3)"

    assert control.reset_limit("semaphore:db", app=app) is True
    assert gate.claim() == ["d", "e"]
    assert control.reset_limit("semaphore:db", app=app) is False


def test_lowering_a_limit_lets_holders_finish(app, gate):
    gate.enter("abc", semaphore("db", 2), slots=3)
    control.set_limit("semaphore:db", 1, app=app)
    gate.leave("a")
    assert gate.claim() == []
    gate.leave("b")
    assert gate.claim() == ["c"]


def test_a_size_for_a_family_covers_its_keys_and_a_keys_own_wins(app, gate):
    gate.enter("abc", semaphore("tenant", 1, "acme"))
    gate.enter("def", semaphore("tenant", 1, "ann@example.com"))
    control.set_limit("semaphore:tenant[ann@example.com]", 3, app=app)
    control.set_limit("semaphore:tenant", 2, app=app)
    assert sorted(gate.claim() + gate.claim()) == list("abdef")


def test_a_size_with_a_duration_runs_out_and_its_line_follows(app, gate):
    control.set_limit("semaphore:db", 0, duration=timedelta(hours=1), app=app)
    gate.enter("a", semaphore("db", 1))
    assert gate.claim() == []
    assert control.limits(app=app)[0].override_until is not None
    control.set_limit("semaphore:db", 0, duration=0.05, app=app)
    assert wait_until(gate.claim) == ["a"]
    assert control.limits(app=app)[0].override is None


def test_a_pause_holds_back_calls_that_had_their_permits_and_keeps_the_size(app, gate):
    gate.enter("abc", semaphore("db", 1))
    control.set_limit("semaphore:db", 2, app=app)
    assert control.pause("semaphore:db", app=app) is True
    assert control.pause("semaphore:db", app=app) is False
    assert gate.claim() == []
    assert control.resume("semaphore:db", app=app) is True
    assert gate.claim() == ["a", "b"]


def test_a_rate_can_be_raised(app, gate):
    gate.enter("abc", Need("rate", "api", 1, per=3600), slots=3)
    control.set_limit("rate:api", 3, app=app)
    assert gate.claim() == ["b", "c"]


def test_undone_changes_leave_no_keys(app):
    control.set_limit("semaphore:db", 2, duration=3600, app=app)
    control.pause("semaphore:db", app=app)
    control.reset_limit("semaphore:db", app=app)
    control.resume("semaphore:db", app=app)
    assert control.limits(app=app) == []
    catch_up(store_for(app), timers=True)  # as any worker would
    assert leaked_keys(Settings.from_app(app), leases_held=False) == []


def test_a_long_purge_spares_the_holder_and_later_arrivals(app, gate):
    gate.enter([f"old-{n}" for n in range(201)], mutex("m"), slots=1)
    assert control.purge("mutex:m", dry_run=True, app=app) == 200
    assert control.limits(app=app)[0].waiting == 200
    assert control.purge("mutex:m", app=app) == 200
    gate.enter(["new"], mutex("m"))
    wait_until(lambda: gate.exchange() and control.limits(app=app)[0].waiting == 1)
    assert [call.task_id for call in control.list("mutex:m", app=app)] == ["old-0", "new"]


def test_cancel_takes_a_waiter_out_of_its_line_with_no_worker_running(app, gate):
    gate.enter("abc", mutex("m"), slots=1)
    assert control.cancel("b", app=app) == "dropped"
    assert status("b", app=app).message == "Dropped (revoked); a worker has yet to report it"
    assert status("c", app=app).position == 1
    assert control.cancel("a", app=app) == "running"
    assert control.cancel("nobody", app=app) == "unknown"


@pytest.mark.parametrize(
    ("limit", "size", "duration", "complaint"),
    [
        ("db", 1, None, "not a limit"),
        ("semaphore:db", -1, None, "from 0 to"),
        ("semaphore:db", float("nan"), None, "from 0 to"),
        ("semaphore:db", "2", None, "from 0 to"),
        ("semaphore:db", 1.5, None, "whole number"),
        ("mutex:m", 2, None, "one holder at most"),
        ("semaphore:db", 1, 0, "above 0"),
        ("semaphore:db", 1, float("inf"), "ten years"),
    ],
)
def test_a_bad_size_is_refused_and_changes_nothing(app, limit, size, duration, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        control.set_limit(limit, size, duration=duration, app=app)
    assert control.limits(app=app) == []
