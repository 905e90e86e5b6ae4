import os
import signal

import psutil

from tests.harness import get_all, latch, wait_until

POOL = 6


def kill_children_together(worker):
    """The main process hears of every death in one poll."""
    children = [psutil.Process(pid) for pid in worker.child_pids()]
    os.kill(worker.pid, signal.SIGSTOP)
    for child in children:
        child.kill()
    wait_until(lambda: all(child.status() == psutil.STATUS_ZOMBIE for child in children))
    os.kill(worker.pid, signal.SIGCONT)


def test_a_worker_reconnects_after_all_its_processes_died_together(make_site, make_redis):
    broker = make_redis()
    site = make_site("faults", broker_url=broker.url, antflow_store_url=make_redis().url)
    worker = site.start_worker(concurrency=POOL)
    site.wait_until_workers_answer()
    kill_children_together(worker)
    results = [site.tasks.wide.delay(n, "go") for n in range(POOL)]
    site.wait_for_spans(POOL, "work")
    broker.restart()
    wait_until(lambda: worker.log.count("Connected to") > 1)
    latch().open()
    assert get_all(results) == list(range(POOL))
    assert site.tasks.early.delay(7).get(timeout=30) == 7
