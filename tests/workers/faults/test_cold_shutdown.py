import os
import signal

import pytest

from tests.harness import get_all, latch, wait_until
from tests.harness.lines import hold, parked
from tests.harness.pools import freeze_idle_process, wait_until_active


@pytest.mark.parametrize(
    "env",
    [{"STRIKE_IN_A_JOB": "SIGQUIT"}, {"STRIKE_IN_A_JOB": "SIGTERM", "REMAP_SIGTERM": "SIGQUIT"}],
    ids=["SIGQUIT", "remapped SIGTERM"],
)
def test_a_signal_in_the_middle_of_a_job_does_not_hang_the_worker(make_site, env):
    site = make_site("cold")
    worker = site.start_worker(env=env)
    result = site.tasks.struck.delay()
    worker.wait()
    assert "Cold shutdown" in worker.log
    site.start_worker()
    assert result.get(timeout=30) == "ran"


def test_a_task_that_celery_waits_for_gets_the_permit_of_one_that_it_cancelled(make_site):
    site = make_site("cold")
    worker = site.start_worker()
    site.tasks.holder.delay()
    site.wait_for_spans(1, "holder")
    idle = site.tasks.process_id.delay().get(timeout=30)
    # Celery cancels only the jobs that it has seen a process accept.
    inspect = freeze_idle_process(site, worker, idle, active=1)
    result = site.tasks.block.delay()
    worker.wait_for_log(f"[{result.id}] received")
    assert inspect.ping()
    worker.stop_cold(wait=False)
    site.wait_for_spans(1, "holder", finished=True)
    os.kill(idle, signal.SIGCONT)
    assert result.get(timeout=30) == "ran"
    worker.wait()


@pytest.mark.parametrize(
    ("number", "sign"),
    [(signal.SIGQUIT, "Hitting Ctrl+C again"), (signal.SIGTERM, "Warm shutdown")],
    ids=["cold", "warm"],
)
def test_a_job_that_is_too_long_for_one_write_does_not_hang_a_shutdown(make_site, number, sign):
    site = make_site("cold")
    worker = site.start_worker(concurrency=1)
    site.wait_until_workers_answer()
    idle = site.tasks.process_id.delay().get(timeout=30)
    inspect = freeze_idle_process(site, worker, idle, active=0)
    result = site.tasks.measure.delay("x" * 2_000_000)
    wait_until(lambda: inspect.stats()[worker.name]["antflow"]["running"])
    worker.signal(number)
    worker.wait_for_log(sign)
    os.kill(idle, signal.SIGCONT)
    worker.wait()
    assert result.get(timeout=30) == 2_000_000
    site.assert_no_leaks()


def has_blocked_read(broker):
    clients = broker.client.client_list()
    return any(client["cmd"] == "brpop" and "b" in client["flags"] for client in clients)


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "asyncio"])
def test_a_call_that_ends_during_a_soft_shutdown_frees_its_permit_at_once(make_site, pool):
    site = make_site("faults", worker_soft_shutdown_timeout=600)
    leaving = site.start_worker(pool=pool)
    site.wait_until_workers_answer()
    holder = hold(site, site.tasks.late)
    wait_until_active(site, leaving, 1)
    leaving.stop_cold(wait=False)
    leaving.wait_for_log("Initiating Soft Shutdown")
    # Its last read of the queue would get the next message, and Celery would leave that unread.
    wait_until(lambda: not has_blocked_read(site.redis))
    staying = site.start_worker(pool="threads")
    waiter = parked(site.tasks.early.delay(1))
    latch().open()
    assert get_all([holder, waiter]) == [0, 1]
    assert leaving.alive and site.spans("work").order("worker") == [leaving.name, staying.name]


def test_a_stuck_worker_shuts_down_too_and_keeps_the_call_that_was_interrupted(make_site):
    site = make_site("cold")
    worker = site.start_worker(pool="threads", env={"STUCK_IN_KEY": "stuck"})
    site.tasks.busy.delay()
    latch("busy").wait()
    result = site.tasks.struck.delay()
    latch("stuck").wait()
    # On the threads pool, Celery's handler raises an error into whatever it has interrupted.
    worker.stop_cold(wait=False)
    worker.wait_for_log("worker: Hitting Ctrl+C again")
    latch().open()
    worker.wait()
    site.start_worker(pool="threads")
    assert result.get(timeout=30) == "ran"


def test_a_plain_acks_late_task_that_gevent_kills_goes_back_to_the_broker(make_site):
    site = make_site("cold")
    worker = site.start_worker(pool="gevent")
    result = site.tasks.busy.delay()
    latch("busy").wait()
    worker.stop_cold()
    latch().open()
    site.start_worker(pool="gevent")
    assert result.get(timeout=30) == "ran"


def test_a_solo_worker_stops_and_frees_the_permit_of_the_call_that_it_fails(make_site):
    site = make_site("cold", antflow_lease=100)
    worker = site.start_worker(pool="solo")
    holder = site.tasks.holder.delay()
    site.wait_for_spans(1, "holder")
    worker.stop_cold()
    with pytest.raises(NotImplementedError):
        holder.get(timeout=30)
    site.start_worker()
    assert site.tasks.struck.delay().get(timeout=30) == "ran"
