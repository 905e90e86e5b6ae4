"""Hundreds of waiters cost few processes and few connections."""

import psutil
import pytest

from celery_antflow import status
from tests.harness import get_all, latch, wait_until


def store_sockets(pid, store):
    """Return the local ports of a process's connections to the store."""
    connections = psutil.Process(pid).net_connections("tcp")
    return {c.laddr.port for c in connections if c.raddr and c.raddr.port == store.port}


def most_sockets_until(condition, workers, store):
    counts = []

    def sample():
        counts.extend(len(store_sockets(worker.pid, store)) for worker in workers)
        return condition()

    wait_until(sample, timeout=100, interval=0.25)
    return max(counts)


def test_500_pollers_on_two_workers_make_five_requests_at_once(make_site, make_redis):
    store = make_redis()
    site = make_site("coroutines", antflow_store_url=store.url, worker_prefetch_multiplier=1)
    workers = site.start_workers(2, pool="threads", concurrency=250, settings={"task_acks_late": 1})
    for _ in range(500):
        site.tasks.poll.apply_async(ignore_result=True)
    latch("poll").open()
    site.wait_for_spans(500, "alive", timeout=100)
    site.wait_for_spans(5, "request")
    latch("answer").open()
    sockets = most_sockets_until(lambda: len(site.spans("alive").finished()) == 500, workers, store)
    assert site.spans("alive").peak() == 500
    assert len(site.spans("request")) == 1000
    assert site.spans("request").peak() == 5
    assert 0 < sockets < 20
    site.assert_no_leaks()


def test_500_greenlets_share_a_few_connections(make_site, make_redis):
    store = make_redis()
    site = make_site("crowds", antflow_store_url=store.url)
    worker = site.start_worker(pool="gevent", concurrency=500)
    for n in range(500):
        site.tasks.request.apply_async([n], ignore_result=True)
    site.wait_for_spans(500, "alive", timeout=100)
    site.wait_for_spans(3, "request")
    latch().open()
    sockets = most_sockets_until(
        lambda: len(site.spans("request").finished()) == 500, [worker], store
    )
    assert site.spans("request").peak() == 3
    assert 0 < sockets < 20
    assert not worker.problems()
    site.assert_no_leaks()


def test_pool_processes_do_not_use_a_connection_made_before_the_fork(make_site, make_redis):
    store = make_redis()
    site = make_site("crowds", antflow_store_url=store.url)
    worker = site.start_worker(concurrency=4)
    results = [site.tasks.request.delay(n) for n in range(100)]
    site.wait_for_spans(3, "request")
    latch().open()
    assert get_all(results) == [[f"mutex:own-{n}"] for n in range(100)]
    assert site.spans("request").peak() == 3
    own = [
        store_sockets(pid, store) - store_sockets(worker.pid, store) for pid in worker.child_pids()
    ]
    assert all(own)
    assert sum(map(len, own)) == len(set().union(*own))
    site.assert_no_leaks()


@pytest.mark.parametrize(
    ("count", "seconds"), [(100, 2), pytest.param(2000, 20, marks=pytest.mark.slow)]
)
@pytest.mark.timeout(300)
def test_snoozing_calls_need_no_process_and_outlast_their_workers(make_site, count, seconds):
    site = make_site("crowds")
    site.start_workers(2, concurrency=1)
    results = [site.tasks.watch.delay(n, seconds) for n in range(count)]
    wait_until(lambda: len({s.n for s in site.spans("snoozing")}) == count, 120, interval=0.5)
    assert len(site.spans("snoozing").by("pid")) <= 2
    site.stop_workers()
    assert None not in [status(result.id) for result in results]
    latch().open()
    site.start_workers(2, concurrency=1)
    wait_until(lambda: len(site.spans("done")) >= count, 120, interval=0.5)
    site.assert_no_leaks()
    assert sorted(site.spans("done").order("n")) == list(range(count))
    assert not any(worker.problems() for worker in site.workers)
