"""Limits together with the less common ways to run Celery."""

import pytest

from celery_antflow import control, mutex
from tests.harness import get_all, latch, wait_until
from tests.harness.lines import hold, line_up, parked


@pytest.mark.parametrize(
    "settings",
    [
        {"task_protocol": 1},
        {"worker_max_tasks_per_child": 1},
        {"worker_disable_prefetch": True, "worker_prefetch_multiplier": 1},
        {"broker_transport_options": {"global_keyprefix": "shop:"}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_line_drains_in_order(make_site, settings):
    site = make_site("faults", **settings)
    site.start_worker()
    results = [hold(site), *line_up(site.tasks.late, [1, 2, 3])]
    results.append(parked(site.tasks.wide.apply_async((4,), mutex="m")))
    latch().open()
    assert get_all(results) == [0, 1, 2, 3, 4]
    assert site.spans("work").order("n") == [0, 1, 2, 3, 4] and site.spans("work").peak() == 1
    site.assert_no_leaks()


def test_celerys_own_rate_limit_holds_before_the_gate(make_site):
    site = make_site("faults")
    site.start_worker(pool="threads")
    get_all([site.tasks.paced.delay(n) for n in range(2)])
    first, second = site.spans("work")
    assert second.start - first.start > 1


def test_a_parked_call_that_its_worker_does_not_know_fails_and_frees_its_permit(make_site):
    site = make_site("faults")
    new = site.start_worker()
    with mutex("m"):
        unknown, known = parked(site.tasks.added.delay(1)), parked(site.tasks.early.delay(2))
        new.stop()
        site.start_worker(env={"OLD_DEPLOY": "1"})
    assert known.get(timeout=30) == 2
    assert unknown.state == "FAILURE" and type(unknown.result).__name__ == "NotRegistered"
    site.assert_no_leaks()


def test_a_waiter_that_is_dropped_while_the_backend_is_away_still_gets_its_state(
    make_site, make_redis
):
    backend = make_redis()
    policy = {"retry_policy": {"max_retries": 1, "interval_start": 0}}
    site = make_site("faults", result_backend=backend.url, result_backend_transport_options=policy)
    worker = site.start_worker()
    with mutex("m"):
        waiter = parked(site.tasks.early.delay(1))
        backend.kill()
        control.purge("mutex:m")
        worker.wait_for_log("Could not end")
        backend.start()
        wait_until(lambda: waiter.state == "REVOKED")
    site.assert_no_leaks()
