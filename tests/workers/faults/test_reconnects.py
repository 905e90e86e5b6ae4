import contextlib

import psutil
import pytest

from tests.harness import get_all, latch, wait_until
from tests.harness.lines import reaches
from tests.harness.pools import freeze_idle_process

POOL = 6


@pytest.fixture
def broker(make_redis):
    return make_redis()


@pytest.fixture
def site(make_site, make_redis, broker):
    return make_site(
        "faults",
        antflow_send_to="broker",
        broker_url=broker.url,
        antflow_store_url=make_redis().url,
    )


@contextlib.contextmanager
def stopped(pid):
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    yield
    process.resume()


def kill_children(worker):
    children = [psutil.Process(pid) for pid in worker.child_pids()]
    for child in children:
        child.kill()
    wait_until(lambda: all(child.status() == psutil.STATUS_ZOMBIE for child in children))


def test_a_worker_reconnects_after_all_its_processes_died_together(site, broker):
    worker = site.start_worker(concurrency=POOL)
    site.wait_until_workers_answer()
    with stopped(worker.pid):
        kill_children(worker)
    results = [site.tasks.wide.delay(n, "go") for n in range(POOL)]
    site.wait_for_spans(POOL, "work")
    broker.restart()
    wait_until(lambda: worker.log.count("Connected to") > 1)
    latch().open()
    assert get_all(results) == list(range(POOL))
    assert site.tasks.early.delay(7).get(timeout=30) == 7


@pytest.mark.parametrize("has_run", [True, False])
def test_a_call_ends_whose_process_dies_unheard_as_the_broker_goes(site, broker, has_run):
    worker = site.start_worker(concurrency=1)
    site.tasks.plain.delay(0).get(timeout=30)
    (child,) = map(psutil.Process, worker.child_pids())
    inspect = freeze_idle_process(site, worker, child.pid)
    first = reaches("running", site.tasks.early.delay(0))
    assert inspect.ping()
    with stopped(worker.pid):
        broker.restart()
        if has_run:
            child.resume()
            wait_until(first.ready)
        kill_children(worker)
    assert site.tasks.early.delay(1).get(timeout=30) == 1
    assert site.spans("work").order("n") == [0, 1]
