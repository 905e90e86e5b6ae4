"""The store goes back to an earlier moment, as in a failover to a replica that lags."""

import pytest
from celery.exceptions import WorkerLostError

from celery_antflow import mutex, status
from tests.harness import get_all, latch, stays, wait_until
from tests.harness.lines import hold, line_up


@pytest.fixture
def site(make_site, redis_server):
    site = make_site("faults", antflow_store_url=redis_server.url, antflow_lease=100)
    site.start_worker()
    return site


def go_back_to_last_save(store):
    store.kill()
    store.start()


def test_a_permit_whose_return_was_lost_comes_back(site, redis_server):
    holder = hold(site)
    redis_server.client.save()
    latch().open()
    wait_until(lambda: status(holder.id) is None)
    go_back_to_last_save(redis_server)
    assert get_all([site.tasks.early.delay(1), holder]) == [1, 0]
    assert site.spans("work").order("n") == [0, 1]
    site.assert_no_leaks()


def test_a_call_whose_start_was_lost_is_stopped_and_starts_again(site, redis_server):
    site.tasks.late.delay(0, "first")
    site.wait_for_spans(1, "work")
    (second,) = line_up(site.tasks.late, [1], "second")
    redis_server.client.save()
    latch("first").open()
    (forgotten,) = site.wait_for_spans(1, "work", n=1)
    go_back_to_last_save(redis_server)
    site.wait_for_spans(2, "work", n=1)
    wait_until(lambda: forgotten.pid not in site.workers[0].child_pids())
    latch("second").open()
    assert second.get(timeout=30) == 1
    assert len(site.spans("work", n=1, completed=True)) == 1
    site.assert_no_leaks()


def test_a_block_whose_release_was_lost_frees_its_mutex(site, redis_server):
    # The outer block keeps this process's lease in use.
    with mutex("other"):
        with mutex("m"):
            redis_server.client.save()
        go_back_to_last_save(redis_server)
        assert site.tasks.early.delay(1).get(timeout=30) == 1


def test_after_a_wipe_each_running_call_finishes_runs_again_or_fails(make_site, redis_server):
    site = make_site("faults", antflow_store_url=redis_server.url)
    site.start_worker(concurrency=6)
    tasks = site.tasks
    finishing = [tasks.pair.delay(0, "go"), tasks.pair.delay(1, "go")]
    snoozing, again = tasks.polling.delay(2, "snooze"), tasks.late.delay(3, "go")
    failing = tasks.named.delay(4, "key", "go")
    site.wait_for_spans(5, "work")
    redis_server.client.flushall()
    latch("snooze").open()
    with pytest.raises(WorkerLostError):
        failing.get(timeout=30)
    assert snoozing.get(timeout=30) == 2
    site.wait_for_spans(2, "work", n=3)
    (third,) = line_up(tasks.pair, [5])
    stays(lambda: not site.spans("work", n=5), 0.5)
    latch().open()
    assert get_all([*finishing, again, third]) == [0, 1, 3, 5]
    assert sorted(site.spans("work", completed=True).order("n")) == [0, 1, 2, 2, 3, 5]
    site.assert_no_leaks()
