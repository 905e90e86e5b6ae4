"""Flower with no plug-in."""

import re

import pytest

from celery_antflow import control
from tests.harness import Site, get_all, latch, wait_until
from tests.workers.monitor.flowers import run_flower

WAITING = {"state": "PENDING", "result": "Waiting for mutex deploy-prod"}


@pytest.fixture(scope="module")
def site():
    with Site("monitored") as site:
        site.start_worker("-E", "--max-concurrent-executions=7", wait=False)
        site.start_worker("-E", pool="threads")
        site.workers[0].wait_ready()
        yield site


@pytest.fixture(scope="module")
def flower(site):
    with run_flower(site) as flower:
        wait_until(lambda: site.tasks.plain.delay() and flower.json("/api/tasks"), interval=0.2)
        yield flower


@pytest.fixture
def holder(site):
    result = site.tasks.deploy.delay("0", wait="holder")
    site.wait_for_spans(1, "deploy")
    yield result
    latch("holder").open()
    result.get(timeout=30)


def wait_for_none_prefetched(flower):
    def gauges():
        return re.findall(
            r"^flower_worker_prefetched_tasks.*", flower.text("/metrics"), re.MULTILINE
        )

    wait_until(lambda: {line.split()[-1] for line in gauges()} == {"0.0"}, message=gauges)


@pytest.mark.usefixtures("holder")
def test_a_waiter_is_pending_with_its_reason_then_started_then_done(site, flower):
    result = site.tasks.deploy.delay("2", wait="second")
    shown = flower.wait_for(result, **WAITING, name="shop.deploy", args="('2',)")
    assert shown["received"], "Flower's list would put it last"
    assert result.state == "PENDING"
    latch("holder").open()
    flower.wait_for(result, state="STARTED", result=None)
    latch("second").open()
    flower.wait_for(result, state="SUCCESS", result="'deployed 2'", retries=0, retried=None)


@pytest.mark.usefixtures("holder")
def test_a_call_that_fails_after_its_wait_keeps_no_reason(site, flower):
    result = site.tasks.deploy.delay("bad")
    flower.wait_for(result, **WAITING)
    latch("holder").open()
    flower.wait_for(result, state="FAILURE", result=None, exception="ValueError('no such version')")


@pytest.mark.usefixtures("holder")
def test_revoke_works_on_a_waiter(site, flower):
    result = site.tasks.deploy.delay("2")
    flower.wait_for(result, **WAITING)
    flower.text(f"/api/task/revoke/{result.id}", method="POST")
    flower.wait_for(result, state="REVOKED", result=None, started=None)
    latch("holder").open()
    site.tasks.deploy.delay("3").get(timeout=30)
    assert not site.spans("deploy", version="2")


@pytest.mark.usefixtures("holder")
def test_calls_that_never_run_show_their_true_end(site, flower):
    hurry = site.tasks.hurry.delay()
    shown = flower.wait_for(hurry, state="FAILURE", result=None, name="shop.hurry")
    assert shown["exception"].startswith("WaitTimeout(")
    flower.wait_for(site.tasks.nightly.delay(), state="REVOKED", result=None, name="shop.nightly")
    wait_for_none_prefetched(flower)


@pytest.mark.usefixtures("holder")
def test_a_limit_for_one_call_of_a_plain_task_shows_too_even_after_a_countdown(site, flower):
    result = site.tasks.plain.apply_async((5,), mutex="deploy-prod", countdown=0.1)
    flower.wait_for(result, **WAITING)
    latch("holder").open()
    flower.wait_for(result, state="SUCCESS", result="5")


def test_the_reason_follows_a_call_that_an_operator_moves_on(site, flower):
    control.pause("mutex:first")
    control.pause("mutex:second")
    result = site.tasks.plain.apply_async(mutex=["first", "second"])
    flower.wait_for(result, state="PENDING", result="Waiting for mutex first, which is paused")
    control.resume("mutex:first")
    flower.wait_for(result, state="PENDING", result="Waiting for mutex second, which is paused")
    control.resume("mutex:second")
    flower.wait_for(result, state="SUCCESS")


def test_a_retry_that_waits_ends_with_its_own_result(site, flower):
    result = site.tasks.flaky.delay()
    flower.wait_for(result, state="STARTED")
    other = site.tasks.deploy.delay("2", wait="other")
    flower.wait_for(other, **WAITING)
    latch("retry").open()
    flower.wait_for(result, **WAITING)
    latch("other").open()
    flower.wait_for(result, state="SUCCESS", result="'at last'", retries=1)


def test_snoozing_is_no_retry(site, flower):
    flower.wait_for(site.tasks.poll.delay(), state="SUCCESS", result="'polled'", retried=None)
    wait_for_none_prefetched(flower)


def test_quick_hand_overs_between_workers_leave_true_results_and_gauges(site, flower):
    results = [site.tasks.deploy.delay(str(n)) for n in range(100)]
    get_all(results)
    wait_for_none_prefetched(flower)
    flower.wait_for(results[-1], state="SUCCESS")
    for n in (0, 50, 99):
        flower.wait_for(results[n], state="SUCCESS", result=f"'deployed {n}'")
    assert not any("Waiting" in str(task["result"]) for task in flower.json("/api/tasks").values())


def test_a_reason_that_comes_late_does_not_replace_the_result(site, flower):
    result = site.tasks.deploy.delay("2")
    flower.wait_for(result, state="SUCCESS")
    with site.app.events.default_dispatcher(hostname="slow@test") as dispatcher:
        dispatcher.send("task-pending", uuid=result.id, result=WAITING["result"])
    flower.wait_for(result, worker="slow@test", state="SUCCESS", result="'deployed 2'")


def test_the_worker_page_shows_the_cap_and_its_use(flower):
    flower.json("/api/workers?refresh=1")
    page = " ".join(re.sub(r"<[^>]+>", " ", flower.text("/worker/w1@test")).split())
    assert re.search(r"max.concurrent.executions\W+(#x27; ?:)? ?7\b", page, re.IGNORECASE), page
    assert "running" in page.lower()


def test_a_waiter_that_was_cancelled_with_no_worker_up_ends_as_revoked(make_site):
    site = make_site("monitored")
    with run_flower(site) as flower:
        result = site.tasks.deploy.delay("2")
        assert control.cancel(result.id) == "dropped"
        # Its events are off until Flower turns them on, which is after it has reported the call.
        site.start_worker(pool="threads")
        flower.wait_for(result, state="REVOKED")
