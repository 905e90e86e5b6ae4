"""Limits beside other libraries' base classes and Celery's hooks, and with odd input."""

import uuid

import celery
import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import ConfigurationError, WaitTimeout, control, mutex, status
from tests.harness import Site, latch, stays, wait_until
from tests.harness.lines import parked


@pytest.fixture(scope="module")
def site():
    with Site("neighbours", antflow_send_to="broker") as site:
        site.start_worker(pool="threads", concurrency=3)
        site.wait_until_workers_answer()
        yield site
        site.assert_no_leaks()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("exit", "raised SystemExit"),
        ("interrupt", "raised KeyboardInterrupt"),
        ("cancel", "raised CancelledError"),
        ("requeue", "raised Reject"),
        ("ignore", "raised Ignore"),
        ("retry", "raised Retry"),
        ("snooze", "raised Snooze"),
        ("terminated", "raised Terminated"),
        ("memory", "raised MemoryError"),
        # Not "1000000 limits": the list is not read to its end.
        ("million", "takes 33 limits or more"),
    ],
)
def test_a_key_function_that_misbehaves_fails_only_its_call(site, how, words):
    with pytest.raises(ConfigurationError, match=words):
        site.tasks.badly_named.delay(how).get(timeout=30)
    assert site.tasks.work.delay(1).get(timeout=30) == 1


def test_a_cost_function_that_exits_fails_only_its_call(site):
    with pytest.raises(ConfigurationError, match=r"The cost .* raised SystemExit"):
        site.tasks.badly_priced.delay().get(timeout=30)


def test_one_name_a_million_times_is_one_mutex(site):
    assert site.tasks.badly_named.delay("repeats").get(timeout=30) == "repeats"


def test_in_a_direct_call_an_exit_is_the_callers_own(site):
    with pytest.raises(SystemExit):
        site.tasks.badly_named("exit")


needs_uuid_ids = pytest.mark.skipif(
    celery.VERSION < (5, 7), reason="Celery's own Redis backend takes only text before 5.7"
)


@needs_uuid_ids
@pytest.mark.parametrize("name", ["block", "limited_block"])
def test_a_uuid_as_task_id_works_as_its_text_does(site, name):
    task_id = uuid.uuid4()
    getattr(site.tasks, name).apply_async(task_id=task_id)
    site.wait_for_spans(1, "block")
    assert control.cancel(task_id) == "running"
    assert {call.task_id for call in control.list()} == {str(task_id)}
    latch().open()
    site.wait_for_spans(1, "block", finished=True)


@needs_uuid_ids
@pytest.mark.parametrize("spell", [str, lambda task_id: task_id], ids=["text", "uuid"])
def test_a_waiting_call_with_a_uuid_is_found_and_revoked(site, spell):
    with mutex("m"):
        revoked, cancelled, left = (
            parked(site.tasks.work.apply_async((n,), task_id=uuid.uuid4())) for n in range(3)
        )
        assert status(spell(left.id)).task_id == str(left.id)
        assert str(left.id) in str(control.why(spell(left.id)))
        site.app.control.revoke(spell(revoked.id))
        assert control.cancel(spell(cancelled.id)) == "dropped"
        wait_until(lambda: revoked.state == cancelled.state == "REVOKED")
    assert left.get(timeout=30) == 2


def test_what_a_task_received_handler_adds_to_a_request_outlasts_a_wait(site):
    with mutex("m"):
        result = parked(site.tasks.marked.delay())
    assert result.get(timeout=30) == site.workers[0].name


def handlers_of(site, result):
    site.wait_for_spans(1, "handler", call="after_return", of=result.id)
    return [(each.call, *each.got) for each in site.spans("handler", of=result.id)]


@pytest.mark.parametrize("send", ["apply_async", "apply"])
def test_a_call_that_never_starts_gets_its_tasks_handlers(site, send):
    holder = site.tasks.work.delay(0, "go")
    site.wait_for_spans(1, "work")
    skipped = getattr(site.tasks.skipping, send)((7,))
    assert handlers_of(site, skipped) == [("after_return", "REVOKED", 7)]
    latch().open()
    holder.get(timeout=30)


def test_a_call_that_times_out_gets_the_handlers_of_a_failure(site):
    with mutex("m"):
        result = site.tasks.impatient.delay(7)
        assert handlers_of(site, result) == [
            ("on_failure", "WaitTimeout", 7),
            ("after_return", "FAILURE", 7),
        ]
    with pytest.raises(WaitTimeout):
        result.get(timeout=30)


@pytest.mark.parametrize("name", ["singleton", "impatient_singleton", "once", "once_until_started"])
def test_a_base_class_frees_the_lock_of_a_call_that_never_starts(site, name):
    task = getattr(site.tasks, name)
    with mutex("m"):
        first = task.delay(7)
        with pytest.raises((TaskRevokedError, WaitTimeout)):
            first.get(timeout=30)
        wait_until(lambda: status(first.id) is None)
    # With the lock still taken, a send would raise an error or return the first call.
    assert task.delay(7).get(timeout=30) is None


def test_a_revoked_call_gets_no_handlers_as_in_celery(site):
    with mutex("m"):
        revoked = parked(site.tasks.patient.delay(1))
        revoked.revoke()
        wait_until(lambda: status(revoked.id) is None)
        purged = parked(site.tasks.patient.delay(2))
        control.purge("mutex:m")
        assert handlers_of(site, purged) == [("after_return", "REVOKED", 2)]
    assert not site.spans("handler", of=revoked.id)


def test_a_calls_own_mutex_holds_though_its_tasks_strategy_skips_the_gate(site):
    with mutex("m"):
        result = site.tasks.hasty.apply_async((1,), mutex="m")
        assert site.tasks.hasty.delay(0).get(timeout=30) == 0
        stays(lambda: not site.spans("work", n=1), 0.5)
    assert result.get(timeout=30) == 1


def test_a_batch_tasks_call_that_brings_a_mutex_fails_with_the_reason(site):
    with pytest.raises(ConfigurationError, match="is a celery-batches task"):
        site.tasks.batch.apply_async((1,), mutex="m").get(timeout=30)
    assert site.tasks.batch.delay(2).get(timeout=30) == 2
    assert site.spans("work").order("n") == [2]


def test_a_batch_task_with_limits_stops_its_worker(site):
    worker = site.start_worker(env={"LIMIT_A_BATCH": "1"}, wait=False)
    assert worker.wait(timeout=90) != 0
    assert "limited_batch is a celery-batches task, and cannot have limits" in worker.log
