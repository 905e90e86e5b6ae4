"""Permits come back when their holder dies, and only then."""

import os
import signal

import pytest
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from tests.harness import get_all, latch, stays, wait_until
from tests.workers.gate.helpers import final_state, hold_mutex, wait_in_line
from tests.workers.test_harness import is_gone


def worker_of_holder(site):
    name = site.spans(n="holder")[0].worker
    return next(worker for worker in site.workers if worker.name == name)


@pytest.mark.parametrize("death", ["time limit", "kill", "terminate"])
def test_the_next_call_starts_when_the_holders_process_dies(make_site, death):
    # With this lease, only the pool's report can free the mutex in time.
    site = make_site("gate", antflow_lease=600)
    site.start_worker()
    holder = hold_mutex(site, time_limit=2 if death == "time limit" else None)
    pid = site.spans(n="holder")[0].pid
    waiter = site.tasks.locked.delay("next")
    if death == "kill":
        os.kill(pid, signal.SIGKILL)
    elif death == "terminate":
        holder.revoke(terminate=True, signal="SIGKILL")
    site.wait_for_spans(1, n="next")
    assert is_gone(pid)
    assert waiter.get(timeout=30) == "next"
    assert final_state(holder) == ("REVOKED" if death == "terminate" else "FAILURE")
    if death != "terminate":
        assert isinstance(holder.result, WorkerLostError if death == "kill" else TimeLimitExceeded)
    site.assert_no_leaks()


def test_when_a_worker_dies_its_early_call_fails_and_waiters_go_on(make_site):
    site = make_site("gate", antflow_lease=2)
    site.start_workers(2)
    holder = hold_mutex(site)
    waiters = [wait_in_line(site.tasks.locked.delay(n)) for n in range(3)]
    worker_of_holder(site).kill()
    assert get_all(waiters) == [0, 1, 2]
    with pytest.raises(WorkerLostError):
        holder.get(timeout=30)
    assert site.spans().order("n") == ["holder", 0, 1, 2]
    site.assert_no_leaks()


@pytest.mark.parametrize("end", ["kill", "stop_cold"])
def test_when_a_worker_dies_its_late_call_goes_back_to_the_front(make_site, end):
    site = make_site("gate", antflow_lease=2)
    site.start_workers(2)
    holder = hold_mutex(site, site.tasks.locked_late)
    waiter = wait_in_line(site.tasks.locked.delay("next"))
    getattr(worker_of_holder(site), end)()
    site.wait_for_spans(2, n="holder")
    latch("holder").open()
    assert get_all([holder, waiter]) == ["holder", "next"]
    assert site.spans().order("n") == ["holder", "holder", "next"]
    site.assert_no_leaks()


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "asyncio"])
def test_a_long_call_keeps_its_mutex_through_a_warm_shutdown(make_site, pool):
    site = make_site("gate", antflow_lease=2)
    site.start_workers(2, pool=pool)
    holder = hold_mutex(site)
    waiter = wait_in_line(site.tasks.locked.delay("next"))
    leaving = worker_of_holder(site)
    leaving.stop(wait=False)
    stays(lambda: len(site.spans()) == 1, 6)
    latch("holder").open()
    assert get_all([holder, waiter]) == ["holder", "next"]
    assert leaving.wait() == 0
    assert (site.spans().peak(), site.spans().order("lost")) == (1, [False, False])
    site.stop_workers()
    site.assert_no_leaks()


def test_a_frozen_holder_learns_of_its_loss_and_frees_nothing(make_site):
    site = make_site("gate", antflow_lease=2)
    site.start_workers(2, pool="threads")
    hold_mutex(site)
    second = wait_in_line(site.tasks.locked.delay("second", wait="second"))
    third = wait_in_line(site.tasks.locked.delay("third"))
    frozen = worker_of_holder(site)
    frozen.freeze()
    site.wait_for_spans(1, n="second")
    frozen.thaw()
    latch("holder").open()
    assert site.wait_for_spans(1, n="holder", finished=True)[0].lost is True
    frozen.wait_for_log("no longer has this process's lease")
    stays(lambda: not site.spans(n="third"), 1.5)
    latch("second").open()
    get_all([second, third])
    assert site.spans().order("token") == sorted(site.spans().order("token"))
    site.assert_no_leaks()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_that_cannot_renew_stops_its_limited_calls(make_site, make_redis, pool):
    store = make_redis()
    site = make_site("gate", antflow_lease=2, antflow_store_url=store.url)
    site.start_worker(pool=pool, concurrency=3)
    plain = site.tasks.plain.delay("plain", wait="holder")
    holder = hold_mutex(site, site.tasks.locked_late)
    first = site.spans(n="holder")[0]
    store.freeze()
    wait_until(lambda: is_gone(first.pid) or site.spans(n="holder").finished())
    store.thaw()
    site.wait_for_spans(2, n="holder")
    latch("holder").open()
    assert get_all([holder, plain]) == ["holder", "plain"]
    assert len(site.spans("plain")) == 1
    site.assert_no_leaks()
