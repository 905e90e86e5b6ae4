"""Long lines, many keys, and limits that change under a backlog."""

import time

import psutil
import pytest

from tests.harness import get_all, latch, stays, wait_until

CALLS = "antflow:{default}:2:calls"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_long_line_costs_the_worker_no_memory_and_the_store_no_work(make_site, store):
    site = make_site("faults", antflow_store_url=store.url, task_ignore_result=True)
    worker = site.start_worker("--prefetch-multiplier=50")
    # A latch would give up before the line is full.
    site.tasks.early.delay(0, 600)
    site.wait_for_spans(1, "work")

    def memory_with(waiters):
        for n in range(store.client.hlen(CALLS), waiters + 1):
            site.tasks.early.delay(n)
        wait_until(lambda: store.client.hlen(CALLS) == waiters + 1, 400, interval=0.2)
        return psutil.Process(worker.pid).memory_info().rss

    before = memory_with(2000)
    assert memory_with(20_000) - before < 8 * 2**20
    assert site.tasks.plain.apply_async((1,), ignore_result=False).get(timeout=30) == 1

    commands = store.client.info("stats")["total_commands_processed"]
    time.sleep(5)
    assert store.client.info("stats")["total_commands_processed"] - commands < 5 * 20


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_one_off_keys_leave_nothing_behind(make_site, store):
    site = make_site("faults", antflow_store_url=store.url, task_ignore_result=True)
    site.start_worker("--prefetch-multiplier=50")
    for n in range(10_000):
        (site.tasks.named if n % 2 else site.tasks.keyed).delay(n, f"customer-{n}")
    wait_until(lambda: len(site.spans("work").finished()) == 10_000, 400, interval=1)
    site.stop_workers()
    site.assert_no_leaks()
    # A sender's last few calls are remembered for a while, in case it sends them again.
    keys = store.client.keys()
    assert sum(store.client.memory_usage(key, samples=0) for key in keys) < 20_000


def test_the_size_last_declared_wins_and_a_backlog_outlives_its_limit(make_site):
    site = make_site("faults")
    results = []

    def deploy(size):
        """Start a worker beside the old ones, and let it take in one call."""
        queue = f"deploy-{size}"
        worker = site.start_worker(
            pool="threads", concurrency=12, queues=["celery", queue], env={"ROLLING_LIMIT": size}
        )
        send(1, queue=queue)
        return worker

    def send(count, **options):
        for _ in range(count):
            n = len(results)
            results.append(site.tasks.rolling.apply_async((n, f"go-{n}"), **options))
        wait_until(lambda: site.redis.client.hlen(CALLS) == len(results) - len(finished()))

    def finished():
        return site.spans("work").finished()

    def settles_at(count):
        wait_until(lambda: len(site.spans("work").running()) == count)
        stays(lambda: len(site.spans("work").running()) == count, 0.3)

    def finish(count):
        running = site.spans("work").running()[:count]
        for span in running:
            latch(f"go-{span.n}").open()
        get_all([results[span.n] for span in running])

    deploy("2")
    send(19)
    settles_at(2)
    deploy("10")
    settles_at(10)
    deploy("1")
    finish(9)
    settles_at(1)
    finish(1)
    settles_at(1)

    for worker in site.workers:
        worker.stop(wait=False)
    queues = ["celery", "deploy-10", "deploy-1"]
    site.start_worker(pool="threads", queues=queues)
    for n in range(len(results)):
        latch(f"go-{n}").open()
    assert get_all(results) == list(range(22))
    assert sorted(site.spans("work").order("n")) == list(range(22))
    site.assert_no_leaks()
