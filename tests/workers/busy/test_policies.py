"""Each policy means the same when every slot is taken, or when two workers race."""

import pytest
from celery import chord

from celery_antflow import WaitTimeout, status
from tests.harness import get_all, latch, wait_until
from tests.workers.busy.helpers import occupy, priorities, wait_until_in_store


@pytest.fixture(scope="module")
def site(new_site):
    with new_site() as site:
        site.start_workers(2, concurrency=1)
        yield site


@pytest.fixture
def one_worker(open_site):
    site = open_site()
    site.start_worker(concurrency=2)
    return site


def wait_until_ready(results):
    wait_until(lambda: all(result.ready() for result in results))
    return [result.state for result in results]


def test_calls_are_seen_skipped_replaced_and_timed_out_with_no_slot_free(one_worker):
    site, tasks = one_worker, one_worker.tasks
    occupy(site, 1)
    holder = tasks.skipping.delay("holder", wait="go")
    site.wait_for_spans(1, "skipping")

    assert wait_until_ready([tasks.skipping.delay(n) for n in range(5)]) == ["REVOKED"] * 5
    with pytest.raises(WaitTimeout):
        tasks.impatient.delay().get(timeout=30)
    *older, newest = [tasks.latest.delay(n, "other") for n in range(8)]
    assert wait_until_ready(older[1:]) == ["REVOKED"] * 6
    wait_until(lambda: status(newest.id).message == "Waiting for mutex other")
    assert len(site.spans().running()) == 2

    latch().open()
    latch("slots").open()
    get_all([holder, newest])
    assert site.spans("skipping").order("n") == ["holder"]
    assert site.spans("latest").order("n") == [0, 7]
    site.assert_no_leaks()


def test_a_small_tenant_does_not_wait_for_the_backlogs_of_large_ones(one_worker):
    site, task = one_worker, one_worker.tasks.for_tenant
    results = [task.delay(who, wait="go") for who in "abc" for _ in range(40)]
    results += wait_until_in_store([task.delay("small")])
    latch().open()
    get_all(results, timeout=60)
    assert site.spans("tenant").order("who").index("small") < 12
    assert site.spans("tenant").peak() == 2


def test_priority_holds_through_a_throttle(one_worker):
    site, task = one_worker, one_worker.tasks.throttled
    low, urgent = priorities(site)
    results = [task.apply_async(("first",), {"wait": "go"}, priority=low)]
    site.wait_for_spans(1, "throttled")
    results += wait_until_in_store([task.apply_async((n,), priority=low) for n in range(8)])
    results += wait_until_in_store([task.apply_async(("urgent",), priority=urgent)])
    latch().open()
    get_all(results)
    assert site.spans("throttled").order("n") == ["first", "urgent", *range(8)]


def test_the_newest_of_a_burst_runs_last_though_two_workers_race(site):
    for burst in range(25):
        results = [site.tasks.latest.delay(n, f"key{burst}", seconds=0.01) for n in range(20)]
        assert wait_until_ready(results)[-1] == "SUCCESS"
        ran = site.spans("latest", key=f"key{burst}").order("n")
        assert ran == sorted(ran) and ran[-1] == 19


@pytest.mark.parametrize("how", ["chain", "past a plain link", "chord", "replace"])
def test_a_successor_is_not_skipped_on_account_of_the_call_that_sent_it(site, how):
    tasks = site.tasks
    for key in (f"{how} {n}" for n in range(8)):
        first, second = tasks.skipping.si("first", key), tasks.skipping.si("twin", key)
        canvas = {
            "chain": first | second,
            "past a plain link": first | tasks.plain.si() | second,
            "chord": chord([first], second),
            "replace": tasks.sends_twin.si("replace", key),
        }[how]
        assert canvas.delay().get(timeout=30) == "twin"


def test_a_call_that_a_running_task_sends_is_skipped_like_any_other(site):
    sender = site.tasks.sends_twin.delay("delay")
    wait_until(lambda: any("skipped: mutex:m was taken" in each.log for each in site.workers))
    latch().open()
    assert wait_until_ready([site.app.AsyncResult(sender.get(timeout=30))]) == ["REVOKED"]


def test_celerys_rate_limit_counts_starts_on_each_worker(site):
    holder = site.tasks.locked.delay(wait="go")
    site.wait_for_spans(1, "locked")
    results = wait_until_in_store([site.tasks.rated.delay(n) for n in range(12)])
    latch().open()
    get_all([holder, *results])
    for spans in site.spans("rated").by("worker").values():
        # The rate is 4 a second. A span begins a varying time after its call was let through.
        assert spans[-1].start - spans[0].start > (len(spans) - 1) / 4 - 0.5
    site.assert_no_leaks()
