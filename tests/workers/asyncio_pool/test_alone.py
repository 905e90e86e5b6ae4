"""The pool without `install`, and with Django's async ORM."""

import pytest

from tests.harness import Site, get_all, latch


@pytest.fixture(scope="module")
def site():
    with Site("asyncio_alone") as site:
        site.worker = site.start_worker("--max-tasks-per-child=3", pool="asyncio", concurrency=5)
        yield site


def test_concurrency_bounds_the_calls_and_no_store_is_used(site):
    results = [site.tasks.wait.delay(n) for n in range(40)]
    site.wait_for_spans(5, "wait")
    latch().open()
    assert get_all(results) == list(range(40))
    assert site.spans("wait").peak() == 5
    assert not site.redis.client.keys("antflow:*")


def test_start_up_names_a_setting_that_has_no_effect(site):
    assert "worker_max_tasks_per_child has no effect" in site.worker.log
    assert "worker_max_memory_per_child" not in site.worker.log


def test_the_async_orm_works(site):
    texts = [f"note {n}" for n in range(20)]
    assert get_all([site.tasks.write.delay(text) for text in texts]) == [[text] for text in texts]


@pytest.mark.parametrize("other_calls", [0, 1])
def test_a_broken_database_connection_is_replaced(site, other_calls):
    for n in range(other_calls):
        site.tasks.wait.delay(n)
    site.wait_for_spans(other_calls, "wait")
    with pytest.raises(Exception, match="closed database"):
        site.tasks.break_connection.delay().get(timeout=30)
    assert site.tasks.write.delay("after").get(timeout=30) == ["after"]


def test_a_bad_number_of_threads_stops_the_worker(make_site):
    worker = make_site("plain", antflow_pool_threads=0).start_worker(pool="asyncio", wait=False)
    assert worker.wait() != 0
    assert "antflow_pool_threads must be a whole number, 1 or more, not 0" in worker.log
