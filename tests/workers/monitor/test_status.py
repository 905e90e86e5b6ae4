import asyncio
from datetime import datetime, timedelta, timezone

import pytest

from celery_antflow import astatus, control, status
from celery_antflow.limits import reasons
from celery_antflow.limits.needs import Need
from tests.harness import wait_until
from tests.workers.monitor.parking import Gate, mutex, semaphore


@pytest.mark.parametrize(
    ("need", "message", "reason"),
    [
        (mutex("deploy-prod"), "Waiting for mutex deploy-prod", "BlockedOnMutex"),
        (mutex(r"a\[b]@{c}"), r"Waiting for mutex a\[b]@{c}", "BlockedOnMutex"),
        (
            Need("task", "shop.deploy", 3, cost=3),
            "Waiting for concurrency slot (limit: 3)",
            "BlockedOnConcurrency",
        ),
        (
            semaphore("tenant", 2, "acme", cost=2),
            "Waiting for semaphore tenant[acme] (limit: 2)",
            "BlockedOnConcurrency",
        ),
        (
            semaphore("user", 1_000_000, "ann@example.com", cost=1_000_000),
            "Waiting for semaphore user[ann@example.com] (limit: 1000000)",
            "BlockedOnConcurrency",
        ),
        (
            Need("rate", "openai-requests", 1, per=3600),
            "Waiting for rate limit openai-requests",
            "BlockedOnRate",
        ),
        (
            Need("stage", "batches/upload", 2, cost=2),
            "Waiting for stage upload (workers: 2)",
            "BlockedOnStage",
        ),
    ],
)
def test_a_waiter_says_what_it_waits_for(app, gate, need, message, reason):
    gate.enter("ab", need, slots=2)
    waiter = status("b", app=app)
    assert (waiter.state, waiter.message, waiter.position) == ("pending", message, 1)
    assert reasons.event_reason(waiter.limit) == reason


def test_the_message_follows_an_operators_pause_and_size(app, gate, run):
    gate.enter("abc", semaphore("tenant", 2, "acme"), slots=2)
    control.set_limit("semaphore:tenant", 1, app=app)
    control.pause("semaphore:tenant", app=app)
    paused = "Waiting for semaphore tenant[acme] (limit: 1), which is paused"
    assert status("c", app=app).message == paused
    assert paused in run("why", "c").stdout
    control.resume("semaphore:tenant", app=app)
    assert status("c", app=app).message == "Waiting for semaphore tenant[acme] (limit: 1)"


@pytest.mark.parametrize("per_worker", [False, True])
def test_a_pause_is_the_reason_also_for_a_call_that_lacked_only_a_worker(app, gate, per_worker):
    gate.enter("a", semaphore("gpu", 2, per_worker=per_worker))
    control.pause("semaphore:gpu", app=app)
    assert status("a", app=app).message == "Waiting for semaphore gpu (limit: 2), which is paused"
    control.resume("semaphore:gpu", app=app)
    assert status("a", app=app).message == "Waiting for a worker on queue celery"


def test_status_follows_a_call_from_arrival_to_its_end(app, gate):
    assert status("a", app=app) is None
    gate.enter("a", mutex("m"))
    ready = status("a", app=app)
    assert (ready.state, ready.message) == ("pending", "Waiting for a worker on queue celery")
    assert abs(datetime.now(timezone.utc) - ready.since) < timedelta(minutes=1)

    gate.claim()
    running = status("a", app=app)
    assert (running.state, running.message) == ("running", "Running on w1@test")
    assert (running.position, running.holds, running.worker) == (None, ("mutex:m",), "w1@test")

    gate.leave("a", "snooze", delay=0)
    gate.claim()
    gate.leave("a", "snooze", delay=3_600_000)
    snoozed = status("a", app=app)
    wakes = snoozed.since + timedelta(hours=1)
    assert (snoozed.state, snoozed.holds) == ("snoozed", ("mutex:m",))
    assert snoozed.message.startswith(f"Snoozed until {wakes:%Y-%m-%d %H}")

    gate.enter("b", mutex("n"), slots=1)
    gate.leave("b")
    assert status("b", app=app) is None


def test_a_call_says_that_it_waits_out_an_operators_size(app, gate, run):
    gate.enter("ab", semaphore("db", 10, cost=6), slots=2)
    control.set_limit("semaphore:db", 4, duration=300, app=app)
    gate.leave("a")
    gate.enter("c", semaphore("db", 10))
    assert gate.claim() == ["c"]
    assert status("b", app=app).message == (
        "Waiting for semaphore db (limit: 4); its cost of 6 is above the size that an operator set"
    )
    assert "Calls that fit go first, until that size" in run("why", "b").stdout
    control.reset_limit("semaphore:db", app=app)
    assert gate.claim() == ["b"]


def test_a_running_calls_age_counts_from_its_start(app, gate):
    gate.enter("ab", mutex("m"), slots=1)
    waiting = wait_until(lambda: (call := status("b", app=app)).elapsed > 0.005 and call)
    gate.leave("a")
    gate.claim()
    assert status("b", app=app).since > waiting.since


def test_status_can_be_awaited(app, gate):
    gate.enter("ab", mutex("m"), slots=1)
    assert asyncio.run(astatus("b", app=app)).message == "Waiting for mutex m"


def test_position_counts_priority_before_arrival(app, gate):
    gate.enter("abc", mutex("m"), priority=5)
    gate.enter("d", mutex("m"), priority=0)
    assert [status(task_id, app=app).position for task_id in "dbc"] == [1, 2, 3]


def test_a_retry_that_overlaps_its_last_try_is_the_one_reported(app, gate):
    gate.enter("a", mutex("m"), slots=1)
    gate.enter("a", mutex("m"), id="another-delivery")
    assert status("a", app=app).message == "Waiting for mutex m"


def test_a_per_worker_semaphore_is_blamed_only_when_every_worker_is_out_of_it(app, gate):
    gate.enter("ab", semaphore("gpu", 1, per_worker=True), slots=2)
    assert status("b", app=app).message == "Waiting for semaphore gpu (limit: 1)"
    Gate(app, "w2@test")
    assert status("b", app=app).message == "Waiting for a worker on queue celery"
