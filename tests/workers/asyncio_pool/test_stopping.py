"""Time limits, `terminate`, shutdowns and a lost lease."""

import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from celery_antflow import status
from tests.harness import Proxy, get_all, latch, stays, wait_until


def assert_next_call_waited_for_the_clean_up(site, following):
    site.wait_for_spans(2, "door")
    latch().open()
    assert following.get(timeout=30) == "done"
    assert len(site.spans("cleaned up")) == 1
    assert (len(site.spans("door")), site.spans("door").peak()) == (2, 1)


def test_the_hard_limit_cancels_a_coroutine_and_is_not_retried(site):
    result = site.tasks.locked.apply_async(time_limit=1)
    site.wait_for_spans(1, "door")
    following = site.tasks.locked.delay()
    with pytest.raises(TimeLimitExceeded):
        result.get(timeout=30)
    assert_next_call_waited_for_the_clean_up(site, following)
    assert site.app.AsyncResult(result.id).state == "FAILURE"


def test_terminate_cancels_one_coroutine(site):
    bystander, result = site.tasks.unlimited_late.delay(), site.tasks.locked.delay()
    site.wait_for_spans(1, "door")
    following = site.tasks.locked.delay()
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(timeout=30)
    assert_next_call_waited_for_the_clean_up(site, following)
    assert site.app.AsyncResult(result.id).state == "REVOKED"
    assert bystander.get(timeout=30) == "done"


def test_a_coroutine_that_ignores_its_cancellation_is_closed(site):
    result = site.tasks.stubborn.apply_async(time_limit=1)
    site.wait_for_spans(1, "ignored it")
    latch().open()
    assert site.tasks.locked.delay().get(timeout=30) == "done"
    assert result.state == "FAILURE"
    assert site.spans("door").peak() == 1


def test_a_function_fails_at_its_hard_limit_and_keeps_its_permits_until_it_returns(site):
    result = site.tasks.locked_function.apply_async(time_limit=1)
    with pytest.raises(TimeLimitExceeded):
        result.get(timeout=30)
    following = site.tasks.locked.delay()
    wait_until(lambda: status(following.id))
    stays(lambda: len(site.spans("door")) == 1, 0.3)
    latch().open()
    assert following.get(timeout=30) == "done"
    assert site.app.AsyncResult(result.id).state == "FAILURE"


def test_a_warm_shutdown_finishes_what_runs_and_leaves_the_rest(make_site):
    site = make_site("asyncio_pool", antflow_pool_threads=1)
    worker = site.start_worker(pool="asyncio", concurrency=10)
    running = [site.tasks.function.delay(0)]
    site.wait_for_spans(1, "function")
    queued = site.tasks.function.delay(1)
    running += [site.tasks.locked.delay(), site.tasks.unlimited_late.delay()]
    site.wait_for_spans(1, "door")
    site.wait_for_spans(1, "unlimited")
    worker.stop(wait=False)
    worker.wait_for_log("Warm shutdown")
    stays(lambda: worker.alive, 2)
    latch().open()
    assert worker.wait() == 0
    assert get_all(running) == [0, "done", "done"]
    assert not worker.problems()
    site.assert_no_leaks()
    site.start_worker(pool="asyncio")
    assert queued.get(timeout=30) == 1
    assert site.spans().order().count("unlimited") == 1
    assert site.spans("function").order("n") == [0, 1]


def test_a_cold_shutdown_cancels_coroutines_and_late_acked_ones_run_again(make_site):
    site = make_site("asyncio_pool")
    worker = site.start_worker(pool="asyncio", concurrency=10)
    results = [site.tasks.locked_late.delay(), site.tasks.unlimited_late.delay()]
    site.tasks.function.delay()
    for name in ("door", "unlimited", "function"):
        site.wait_for_spans(1, name)
    worker.stop_cold()
    assert len(site.spans("cleaned up")) == 1
    latch().open()
    site.start_worker(pool="asyncio")
    # Well within the lease of 30 s, so the worker gave the mutex back as it left.
    assert get_all(results, timeout=15) == ["done", "done"]
    site.assert_no_leaks()


def test_a_lost_lease_cancels_limited_coroutines_alone(make_site, make_redis, closing):
    proxy = closing(Proxy(make_redis()))
    site = make_site("asyncio_pool", antflow_store_url=proxy.url, antflow_lease=3)
    site.start_worker(pool="asyncio", concurrency=10)
    result, bystander = site.tasks.locked.delay(), site.tasks.unlimited_late.delay()
    site.wait_for_spans(1, "door")
    site.wait_for_spans(1, "unlimited")
    proxy.cut()
    site.wait_for_spans(1, "cleaned up")
    proxy.heal()
    with pytest.raises(WorkerLostError):
        result.get(timeout=30)
    latch().open()
    assert get_all([bystander, site.tasks.locked.delay()]) == ["done", "done"]
    site.assert_no_leaks()


def test_an_ordered_retry_that_waits_for_the_store_holds_up_no_other_call(
    make_site, make_redis, closing
):
    proxy = closing(Proxy(make_redis()))
    site = make_site("asyncio_pool", antflow_store_url=proxy.url)
    worker = site.start_worker(pool="asyncio", concurrency=50)
    retried = [site.tasks.retry_in_order.delay(how) for how in ("retry", "autoretry")]
    # Enough that some share a tracer's thread with the retries.
    bystanders = [site.tasks.unlimited_late.delay() for _ in range(32)]
    site.wait_for_spans(2, "first try")
    site.wait_for_spans(32, "unlimited")
    proxy.cut()
    latch("retry").open()
    worker.wait_for_log("An ordered call waits")
    latch().open()
    assert get_all(bystanders) == ["done"] * 32
    proxy.heal()
    assert get_all(retried) == ["retried"] * 2
