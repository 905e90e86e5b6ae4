"""A pool enforces limits, or the worker does not start."""

import pytest
from celery.concurrency import get_implementation

from celery_antflow import ConfigurationError
from celery_antflow.compat import pools
from tests.harness import get_all, latch
from tests.harness.lines import parked


@pytest.mark.parametrize("name", ["prefork", "threads", "gevent", "solo"])
def test_celerys_pools_and_their_subclasses_are_known(name):
    pool = get_implementation(name)
    assert pools.kind_of(type("Mine", (pool,), {})) == pools.kind_of(pool) == name.rstrip("s")


def test_eventlet_is_refused():
    with pytest.raises(ConfigurationError, match=r"eventlet.*--pool=prefork, threads, gevent"):
        pools.kind_of(get_implementation("eventlet"))


def start_on(site, pool_class, **options):
    env = {"CELERY_CUSTOM_WORKER_POOL": f"tests.apps.custom_pools:{pool_class}"}
    return site.start_worker(pool="custom", env=env, **options)


def test_an_unknown_pool_stops_the_worker_and_names_those_that_work(make_site):
    worker = start_on(make_site("faults"), "UnknownPool", wait=False)
    assert worker.wait(timeout=90) != 0
    assert "custom_pools:UnknownPool. Use --pool=prefork" in worker.log
    assert " ready." not in worker.log


def test_a_subclass_that_returns_no_handle_runs_each_call_once(make_site):
    site = make_site("faults")
    start_on(site, "SilentPool", concurrency=3)
    first = site.tasks.early.delay(0, "go")
    site.wait_for_spans(1, "work")
    second = parked(site.tasks.early.delay(1))
    assert site.tasks.plain.delay(2).get(timeout=30) == 2
    latch().open()
    assert get_all([first, second]) == [0, 1]
    assert site.spans("work").order("n") == [0, 1] and site.spans("work").peak() == 1
    site.assert_no_leaks()
