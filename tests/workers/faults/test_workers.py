"""Workers that shut down cold, grow their pool, take broadcasts, or run on a strange Celery."""

import pytest

from celery_antflow import control, mutex
from tests.harness import get_all, latch, wait_until
from tests.harness.lines import hold, line_up, parked


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_cold_shutdown_puts_an_acks_late_call_back_at_the_front(make_site, pool):
    site = make_site("faults", antflow_lease=100)
    worker = site.start_worker(pool=pool)
    holder = hold(site, site.tasks.late)
    site.start_worker()
    results = [holder, *line_up(site.tasks.late, [1])]
    worker.stop_cold()
    site.wait_for_spans(2, "work", n=0)
    latch().open()
    assert get_all(results) == [0, 1]
    assert site.spans("work", completed=True).order("n") == [0, 1]
    site.assert_no_leaks()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_cold_shutdown_gives_an_early_ack_call_a_final_state(make_site, pool):
    site = make_site("faults", antflow_lease=100)
    worker = site.start_worker(pool=pool)
    holder = hold(site)
    site.start_worker()
    (waiter,) = line_up(site.tasks.early, [1])
    worker.stop_cold()
    assert waiter.get(timeout=30) == 1
    wait_until(lambda: holder.state in ("FAILURE", "REVOKED"))
    assert site.spans("work").order("n") == [0, 1]
    site.assert_no_leaks()


def test_an_autoscaling_pool_grows_for_parked_calls(make_site):
    site = make_site("faults")
    site.start_worker("--autoscale=4,1")
    control.pause("task:tests.apps.faults.wide")
    results = line_up(site.tasks.wide, range(8), "go")
    control.resume("task:tests.apps.faults.wide")
    site.wait_for_spans(4, "work")
    latch().open()
    assert get_all(results) == list(range(8))
    assert site.spans("work").peak() == 4


def start_listeners(site):
    workers = site.start_workers(2, pool="threads")
    site.wait_until_workers_answer()
    return workers


def test_a_broadcast_call_runs_once_on_each_worker_within_its_limit(make_site):
    site = make_site("broadcasts")
    workers = start_listeners(site)
    for n in range(3):
        site.tasks.refresh.delay(n)
    spans = site.wait_for_spans(6, "refresh", finished=True)
    assert spans.peak() == 1
    for worker in workers:
        assert spans.where(worker=worker.name).order("n") == [0, 1, 2]
    site.assert_no_leaks()


@pytest.mark.slow
def test_broadcast_calls_that_wait_for_a_dead_worker_do_not_stay(make_site):
    site = make_site("broadcasts", antflow_lease=3)
    doomed, survivor = start_listeners(site)
    with mutex("cache"):
        site.tasks.refresh.delay(0)
        wait_until(lambda: site.redis.client.hlen("antflow:{default}:2:messages") == 2)
        doomed.kill()
    site.wait_for_spans(1, "refresh", finished=True, worker=survivor.name)
    site.assert_no_leaks()
    assert len(site.spans("refresh")) == 1


def test_a_queue_added_while_a_worker_runs_gets_its_parked_calls(make_site):
    site = make_site("faults")
    first = site.start_worker(queues="other")
    with mutex("m"):
        result = parked(site.tasks.early.apply_async((1,), queue="other"))
        first.stop()
    second = site.start_worker()
    assert site.tasks.early.delay(0).get(timeout=30) == 0
    site.app.control.add_consumer("other", destination=[second.name])
    assert result.get(timeout=30) == 1
    assert site.spans("work").order("n") == [0, 1]


@pytest.mark.parametrize(
    "internal",
    [
        "celery.worker.request:Request._announce_revoked",
        "celery.app.trace:TraceInfo.handle_error_state",
    ],
)
def test_a_worker_refuses_a_celery_that_lacks_what_it_relies_on(make_site, internal):
    site = make_site("strange_celery")
    worker = site.start_worker(env={"REMOVE": internal}, wait=False)
    assert worker.wait(60) != 0
    assert internal.rpartition(".")[2] in worker.log
    assert "celery-antflow" in worker.log and " ready." not in worker.log
