"""Celery's own settings hold for limited calls. docs/production.md lists where they end."""

import celery
import pytest
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.nodenames import worker_direct

from celery_antflow import WaitTimeout, control, mutex
from tests.harness import Proxy, Site, get_all, latch, stays, wait_until
from tests.harness.lines import parked

SOFT_TIME_LIMIT = 4

SETTINGS = {
    "task_acks_on_failure_or_timeout": False,
    "task_default_exchange": "jobs",
    "task_default_priority": 6,
    "task_default_queue": "work",
    "task_default_routing_key": "work.any",
    "task_inherit_parent_priority": True,
    "task_store_errors_even_if_ignored": True,
    "task_track_started": True,
    "worker_consumer": "tests.apps.tuned:OwnConsumer",
    "worker_disable_rate_limits": True,
    "worker_lost_wait": 0.1,
    "worker_pool_putlocks": False,
    "worker_pool_restarts": True,
    "worker_prefetch_multiplier": 0,
}


@pytest.fixture(scope="module")
def site():
    with Site("tuned", **SETTINGS) as site:
        site.start_worker()
        site.wait_until_workers_answer()
        yield site
        site.assert_no_leaks()


def after_a_wait(signature, **options):
    with mutex("m"):
        return parked(signature.apply_async(**options))


def command(site, name, **arguments):
    (reply,) = site.app.control.broadcast(name, arguments, reply=True, limit=1, timeout=30)
    assert "ok" in reply[site.workers[-1].name]


def test_a_call_is_pending_while_it_waits_and_started_once_it_runs(site):
    with mutex("m"):
        result = parked(site.tasks.work.delay(0, "go"))
        assert result.state == "PENDING"
    site.wait_for_spans(1, "work")
    assert result.state == "STARTED"
    latch().open()
    assert result.get(timeout=30) == 0


def test_the_error_of_a_call_that_ignores_its_result_is_stored(site):
    with mutex("m"), pytest.raises(WaitTimeout):
        site.app.AsyncResult(site.tasks.impatient.delay().id).get(timeout=30)


def test_the_next_link_inherits_the_priority_of_a_call_that_waited(site):
    with mutex("m"):
        result = (site.tasks.work.s(0).set(priority=3) | site.tasks.priority.si()).delay()
        parked(result.parent)
    assert result.get(timeout=30) == 3


def test_the_default_priority_counts_in_a_line(site):
    with mutex("m"):
        results = [
            parked(site.tasks.work.apply_async((n,), **options))
            for n, options in enumerate([{"priority": 9}, {}, {"priority": 3}])
        ]
    get_all(results)
    assert site.spans("work").order("n") == [2, 1, 0]


def test_rate_limits_can_be_turned_off(site):
    assert get_all([after_a_wait(site.tasks.hourly.s(n)) for n in range(3)]) == [0, 1, 2]


def test_without_acks_on_failure_a_call_that_fails_does_not_run_again(site):
    with pytest.raises(KeyError):
        after_a_wait(site.tasks.fail.s(0)).get(timeout=30)
    assert site.tasks.work.delay(1).get(timeout=30) == 1
    assert site.spans("work").order("n") == [0, 1]


@pytest.mark.parametrize("task", ["hang_once", "requeued"])
def test_a_call_that_celery_would_requeue_runs_again(site, task):
    result = after_a_wait(getattr(site.tasks, task).s(task))
    # Celery records a hard time limit as a failure, even when it requeues the message.
    wait_until(lambda: site.app.backend.get_task_meta(result.id, cache=False)["result"] == task)
    assert site.spans("work").order("n") == [task, task]


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="retry_on_worker_lost is new in Celery 5.7")
def test_a_retry_after_a_lost_process_keeps_the_calls_own_limits(site):
    retries, limits = after_a_wait(site.tasks.retried.s(0), mutex="m").get(timeout=30)
    assert (retries, limits) == (1, '{"v":1,"mutex":["m"]}')


def test_the_pool_can_be_restarted_grown_and_shrunk(site):
    command(site, "pool_restart")
    results = [site.tasks.wide.delay(n) for n in range(4)]
    site.wait_for_spans(2, "work")
    command(site, "pool_grow", n=1)
    site.wait_for_spans(3, "work")
    latch().open()
    assert get_all(results) == [0, 1, 2, 3] and site.spans("work").peak() == 3
    wait_until(lambda: not site.app.control.inspect(limit=1, timeout=30).active()["w1@test"])
    command(site, "pool_shrink", n=1)
    assert site.tasks.work.delay(4).get(timeout=30) == 4


def test_the_default_rate_limit_holds_until_remote_control_lifts_it(make_site):
    site = make_site("tuned", task_default_rate_limit="1/h")
    site.start_worker(pool="threads")
    site.wait_until_workers_answer()
    with mutex("m"):
        results = [parked(site.tasks.work.delay(n)) for n in range(3)]
    assert results[0].get(timeout=30) == 0
    stays(lambda: len(site.spans("work")) == 1, 1)
    command(site, "rate_limit", task_name=site.tasks.work.name, rate_limit=0)
    assert get_all(results) == [0, 1, 2]


def test_a_call_sent_to_one_worker_waits_for_that_worker(make_site):
    site = make_site("tuned", worker_direct=True)
    _, second = site.start_workers(2, pool="threads")
    queue = worker_direct(second.name)
    with mutex("m"):
        results = [parked(site.tasks.work.apply_async((n,), queue=queue)) for n in range(6)]
    get_all(results)
    assert set(site.spans("work").order("worker")) == {second.name}


def test_a_worker_without_remote_control_that_renews_its_processes_and_limits_their_time(make_site):
    site = make_site(
        "tuned",
        task_soft_time_limit=SOFT_TIME_LIMIT,
        worker_enable_remote_control=False,
        worker_max_memory_per_child=1,
    )
    site.start_worker()
    with mutex("m"):
        quick, cancelled, slow = (
            parked(site.tasks.work.delay(*arguments)) for arguments in [(0,), (1,), (2, "never")]
        )
        assert control.cancel(cancelled.id) == "dropped"
        # The wait is no part of the time limit.
        stays(lambda: not quick.ready(), SOFT_TIME_LIMIT)
    assert quick.get(timeout=30) == 0
    with pytest.raises(SoftTimeLimitExceeded):
        slow.get(timeout=30)
    assert cancelled.state == "REVOKED" and site.spans("work").order("n") == [0, 2]


def test_without_prefetch_reduction_a_busy_worker_reconnects_at_its_full_prefetch(
    make_site, make_redis
):
    broker = make_redis()
    site = make_site(
        "tuned",
        antflow_store_url=make_redis().url,
        broker_url=broker.url,
        worker_enable_prefetch_count_reduction=False,
    )
    worker = site.start_worker(pool="threads")
    results = [site.tasks.work.delay(0, "go")]
    site.wait_for_spans(1, "work")
    broker.restart()
    wait_until(lambda: worker.log.count("Connected to") > 1)
    site.wait_until_workers_answer()
    assert site.app.control.inspect(limit=1, timeout=30).stats()[worker.name]["prefetch_count"] == 8
    results += [parked(site.tasks.work.delay(n)) for n in range(1, 12)]
    latch().open()
    assert get_all(results) == list(range(12))


def test_a_worker_that_does_not_reconnect_finishes_its_call_and_leaves_the_line(make_site, closing):
    site = make_site("tuned", broker_connection_retry=False)
    link = closing(Proxy(site.redis))
    leaving = site.start_worker(
        settings={"broker_url": link.url, "antflow_store_url": site.redis.url}
    )
    with mutex("m"):
        results = [parked(site.tasks.work.delay(0, "go")), parked(site.tasks.work.delay(1))]
    site.wait_for_spans(1, "work")
    link.cut()
    leaving.wait_for_log("Shutting down")
    latch().open()
    leaving.wait()
    staying = site.start_worker(pool="threads")
    assert get_all(results) == [0, 1]
    assert site.spans("work").order("worker") == [leaving.name, staying.name]


def test_a_call_that_succeeded_as_its_worker_died_is_not_run_again(make_site):
    site = make_site("tuned", antflow_lease=2, worker_deduplicate_successful_tasks=True)
    doomed = site.start_worker()
    with mutex("m"):
        results = [parked(site.tasks.last_words.delay(0)), parked(site.tasks.work.delay(1))]
    doomed.wait()
    site.start_worker()
    assert get_all(results) == [0, 1]
    assert site.spans("work").order("n") == [0, 1]
    site.assert_no_leaks()
