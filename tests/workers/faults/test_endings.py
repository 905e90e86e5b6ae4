"""What the store keeps and a monitor sees of a call that fails, is replaced, or is dropped."""

import os
import signal

import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import ConfigurationError, control, mutex
from tests.harness import Site, latch, stays, wait_until
from tests.harness.lines import hold, parked, reaches
from tests.workers.gate.helpers import final_state, monitor


@pytest.fixture(scope="module")
def site():
    with Site("faults") as site:
        site.start_worker("-E")
        yield site


def kept_ids():
    return {call.task_id for call in control.list(state="failed")}


@pytest.mark.parametrize(
    ("how", "is_kept"),
    [("raise", True), ("reject", True), ("retry", False), ("ignore", False), ("return", False)],
)
def test_a_call_is_kept_if_it_fails_for_good_or_is_rejected(site, how, is_kept):
    result = site.tasks.ending.delay(how)
    site.wait_for_spans(2 if how == "retry" else 1, "work")
    site.assert_no_leaks()
    assert (result.id in kept_ids()) is is_kept


def test_a_task_can_ask_that_its_failures_are_not_kept(site):
    result = site.tasks.forgettable.delay()
    assert final_state(result) == "FAILURE"
    site.assert_no_leaks()
    assert result.id not in kept_ids()


def test_errors_from_outside_the_task_are_kept_and_named_in_events(site):
    with monitor(site) as wait_for:
        killed = hold(site)
        failures = {
            "WaitTimeout": site.tasks.impatient.delay(),
            "WorkerLostError": killed,
            "TimeLimitExceeded": site.tasks.wide.apply_async((1, "never"), time_limit=0.5),
        }
        wait_for(failures["WaitTimeout"], "FAILURE")
        os.kill(site.spans("work", n=0)[0].pid, signal.SIGKILL)
        for name, result in failures.items():
            assert wait_for(result, "FAILURE").exception.startswith(f"{name}(")
        bad_key = site.tasks.keyed.delay(0, "k" * 2000)
        assert wait_for(bad_key, "FAILURE").exception.startswith("ConfigurationError(")
    wait_until(lambda: kept_ids() >= {result.id for result in failures.values()})


@pytest.mark.parametrize("name", ["plain", "wide", "late"])
def test_an_argument_that_is_nested_too_deeply_fails_its_call_at_once(site, name):
    nested = []
    for _ in range(600):
        nested = [nested]
    with pytest.raises(ConfigurationError, match="nested too deeply"):
        getattr(site.tasks, name).delay(nested).get(timeout=30)
    assert "The pool did not take" not in site.workers[0].log
    site.assert_no_leaks()


def test_a_joining_send_keeps_a_call_from_expiring_and_gets_its_result(site):
    with mutex("m"):
        first = parked(site.tasks.once.apply_async((1,), expires=1, ignore_result=True))
        joined = site.tasks.once.delay(1)
        stays(lambda: joined.state == "PENDING", 1.2)
    assert (joined.id, joined.get(timeout=30)) == (first.id, 1)


@pytest.mark.parametrize("name", ["delayed", "snoozing"])
def test_a_call_that_is_dropped_while_it_sleeps_ends_revoked(site, name):
    with monitor(site) as wait_for:
        if name == "delayed":
            result = site.tasks.stored.apply_async((1,), countdown=100)
        else:
            result = site.tasks.ending.delay("snooze")
        control.cancel(reaches("snoozed", result).id)
        assert bool(wait_for(result, "REVOKED").started) is (name == "snoozing")


def test_a_waiter_that_no_worker_has_received_shows_its_arguments(site):
    with monitor(site) as wait_for, mutex("m"):
        shown = wait_for(site.tasks.stored.delay(n=7), "PENDING")
        assert (shown.args, shown.kwargs) == ("()", "{'n': 7}")
    site.assert_no_leaks()


def test_a_call_that_was_cancelled_with_no_worker_up_ends_revoked_once_events_are_on(make_site):
    site = make_site("faults")
    result = site.tasks.stored.delay(1)
    control.cancel(result.id)
    site.start_worker()
    assert final_state(result) == "REVOKED"
    site.wait_until_workers_answer()
    with monitor(site) as wait_for:
        # Flower does this every 5 s.
        site.app.control.enable_events()
        assert wait_for(result, "REVOKED").started is None


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_replaced_call_is_revoked_and_has_stopped_before_the_new_one_starts(make_site, pool):
    site = make_site("faults")
    site.start_worker(pool=pool)
    old = (site.tasks.replacing.s(0, "never") | site.tasks.collect.s()).delay()
    site.wait_for_spans(1, "work")
    new = site.tasks.replacing.delay(1)
    site.wait_for_spans(1, "clean-up")
    stays(lambda: not site.spans("work", n=1), 0.3)
    latch("clean-up").open()
    assert new.get(timeout=30) == 1
    assert [final_state(old.parent), final_state(old)] == ["REVOKED", "REVOKED"]
    with pytest.raises(TaskRevokedError, match="superseded"):
        old.parent.get()
    site.assert_no_leaks()
    assert site.spans("work").order("n") == [0, 1] and not kept_ids()


@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_where_the_pool_cannot_kill_a_replaced_call_loses_its_permit(make_site, pool):
    site = make_site("faults")
    site.start_worker(pool=pool)
    site.tasks.yielding.delay(0)
    site.wait_for_spans(1, "work")
    assert site.tasks.yielding.delay(1).get(timeout=30) == 1
    assert site.spans("work").peak() == 1
    site.assert_no_leaks()
