"""A coroutine on the asyncio pool is still a Celery task."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from celery import chord
from celery.exceptions import TaskRevokedError, WorkerLostError

from tests.harness import get_all, latch, wait_until
from tests.workers.asyncio_pool.conftest import LEASE, THREADS


def test_interleaved_calls_take_no_threads_and_each_has_its_own_request_and_signals(site):
    results = [site.tasks.sleeper.delay(n) for n in range(200)]
    site.wait_for_spans(200, "sleeper")
    assert psutil.Process(site.worker.pid).num_threads() < 30
    (active,) = site.app.control.inspect(timeout=30, limit=1).active().values()
    assert len(active) == 200
    latch().open()
    assert get_all(results) == [[n, each.id, each.id] for n, each in enumerate(results)]
    for signal in ("task_prerun", "task_postrun"):
        marks = site.wait_for_spans(200, signal)
        assert {(mark.told, mark.task_id) for mark in marks} == {(r.id, r.id) for r in results}
    wait_until(lambda: not site.redis.client.exists("unacked"))


def test_retry_and_autoretry(site):
    assert site.tasks.flaky.delay().get(timeout=30) == 2


def test_canvas_and_awaiting_another_task_directly(site):
    add = site.tasks.add
    canvas = chord([add.s(n, n) for n in range(5)], site.tasks.total.s()) | add.s(1)
    assert canvas.delay().get(timeout=30) == 21
    assert add.starmap([(1, 2), (3, 4)]).delay().get(timeout=30) == [3, 7]


def test_a_coroutine_waits_for_other_tasks_by_aget_or_on_a_thread(site):
    results = [site.tasks.ask_others.delay(n) for n in range(20)]
    assert get_all(results) == [[each.id, n + 1] for n, each in enumerate(results)]


def test_a_failure_runs_its_async_errback(site):
    result = site.tasks.fail.apply_async(["key"], link_error=site.tasks.errback.s())
    with pytest.raises(KeyError):
        result.get(timeout=30)
    assert site.wait_for_spans(1, "errback").order("error") == ["KeyError"]


def test_sys_exit_fails_only_its_own_call(site):
    with pytest.raises(WorkerLostError, match=r"SystemExit\(3\)"):
        site.tasks.fail.delay("exit").get(timeout=30)
    assert site.tasks.add.delay(1, 2).get(timeout=30) == 3


def test_pydantic_and_task_classes(site):
    assert site.tasks.double.delay({"count": 2}).get(timeout=30) == {"count": 4}
    assert site.tasks.greet.delay("you").get(timeout=30) == "hello you"


def test_apply_runs_the_coroutine_in_the_caller(site):
    assert site.tasks.total.apply([[1, 2]]).get() == 3
    assert site.tasks.flaky.apply().get() == 2


def test_a_plain_decorator_does_not_cost_a_thread(site):
    results = [site.tasks.decorated.delay() for _ in range(20)]
    site.wait_for_spans(20, "decorated")
    latch().open()
    assert get_all(results) == ["done"] * 20


def test_a_base_class_may_wait_for_a_mutex_around_the_coroutine(site):
    """More calls wait than there are tracer threads, and the holder needs one of those to end."""
    get_all([site.tasks.wrapped.delay() for _ in range(30)])
    assert site.spans("wrapped").peak() == 1


def test_functions_share_a_bounded_set_of_threads_and_hold_up_no_coroutine(site):
    results = [site.tasks.function.delay(n) for n in range(6)]
    site.wait_for_spans(THREADS, "function")
    assert site.tasks.add.delay(1, 2).get(timeout=30) == 3
    revoked = results.pop()
    site.app.control.revoke(revoked.id, reply=True, timeout=30, limit=1)
    latch().open()
    assert get_all(results) == list(range(5))
    with pytest.raises(TaskRevokedError):
        revoked.get(timeout=30)
    assert site.tasks.function.delay(9).get(timeout=30) == 9
    assert site.spans("function").peak() == THREADS
    assert not site.spans("function", n=5)


def test_events_tell_how_each_call_went(site):
    kinds = {}

    def note(event):
        kinds.setdefault(event.get("uuid"), []).append(event["type"])

    with site.app.connection() as connection:
        receiver = site.app.events.Receiver(connection, handlers={"*": note})
        with receiver.consumer_context(wakeup=False) as (link, *_):

            def listen():
                with contextlib.suppress(TimeoutError):
                    link.drain_events(timeout=0.1)
                return kinds

            # On Redis the subscription begins at the first read. A heartbeat shows that it has.
            wait_until(listen)
            good = site.tasks.add.delay(1, 2)
            bad = site.tasks.fail.delay("key")
            slow = site.tasks.sleeper.apply_async([0], time_limit=0.2)

            def have_ended():
                listen()
                return all(len(kinds.get(each.id, ())) >= 3 for each in (good, bad, slow))

            wait_until(have_ended, message=lambda: str(kinds))
    assert kinds[good.id] == ["task-received", "task-started", "task-succeeded"]
    assert kinds[bad.id] == kinds[slow.id] == ["task-received", "task-started", "task-failed"]


def test_a_coroutine_that_blocks_the_loop_is_named_and_keeps_its_lease(site):
    result = site.tasks.blocker.delay(LEASE + 1)
    assert result.get(timeout=30) is False
    assert f"blocker[{result.id}] has blocked the event loop" in site.worker.log
    assert "time.sleep(seconds)" in site.worker.log


def test_pollers_written_for_antflow_all_sleep_at_once_and_share_their_requests(site):
    async def main():
        return await site.tasks.pipeline.run(range(100))

    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(asyncio.run, main())
        try:
            site.wait_for_spans(100, "watching")
            latch("poll").open()
            site.wait_for_spans(5, "request")
        finally:
            latch("poll").open()
            latch().open()
    assert [result.value for result in run.result()] == list(range(100))
    assert (site.spans("watching").peak(), site.spans("request").peak()) == (100, 5)


def test_one_client_serves_all_calls(site):
    assert len(set(get_all([site.tasks.use_client.delay() for _ in range(20)]))) == 1
