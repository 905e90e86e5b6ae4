"""A worker of either code frees the permits of a dead worker of the other."""

import pytest
from celery.exceptions import WorkerLostError

import celery_antflow
from tests.harness import get_all, latch, wait_until


@pytest.mark.parametrize(("dead", "living"), [("old", "new"), ("new", "old")])
def test_the_calls_of_a_dead_worker_run_again_or_fail(make_site, dead, living):
    site = make_site("upgrade", antflow_lease=3)
    worker = site.start_worker(pool="threads", concurrency=3, released=dead == "old")
    late = site.tasks.deploy.delay("late ack", until="go")
    early = site.tasks.plain.apply_async(["early", "early ack", "go"], mutex="other")
    site.wait_for_spans(2)
    waiter = site.tasks.migrate.delay("waiter")
    wait_until(lambda: celery_antflow.status(waiter.id))

    worker.kill()
    latch("go").open()
    site.start_worker(pool="threads", released=living == "old")
    assert get_all([site.tasks.plain.apply_async(["other", "next"], mutex="other")]) == ["next"]
    if living == "old":
        # Only today's code runs and reports the calls that today's code has entered.
        site.start_worker(pool="threads")

    assert get_all([late, waiter]) == ["late ack", "waiter"]
    with pytest.raises(WorkerLostError):
        get_all([early])
    assert site.spans("deploy-prod").order("label") == ["late ack", "late ack", "waiter"]
    site.assert_no_leaks()
