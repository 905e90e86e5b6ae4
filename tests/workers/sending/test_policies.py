"""One table of cases, which must come out the same in eager mode and on workers."""

import uuid
from decimal import Decimal

import pytest
from celery import states

from celery_antflow import ConfigurationError, LeaseLost, control
from tests.harness import Site, latch, wait_until


@pytest.fixture(scope="module", params=["eager", "workers"])
def site(request):
    is_eager = request.param == "eager"
    # A loaded machine must not look like a store that is away.
    with Site("policies", task_always_eager=is_eager, antflow_send_timeout=30) as site:
        if not is_eager:
            site.start_workers(2)
        yield site


@pytest.fixture
def tick(site, request, monkeypatch):
    """`tick()` lets some time pass, which on workers it does by itself."""
    site.reset()
    if not site.app.conf.task_always_eager:
        return lambda: None
    # Celery leaves this flag set when eager calls overlap in several threads.
    monkeypatch.setattr("celery._state._task_join_will_block", False)
    antflow = request.getfixturevalue("antflow")
    return lambda: antflow.advance(0.2)


@pytest.fixture
def key(tick):
    return uuid.uuid4().hex


def outcome(result):
    # While an eager call runs in any thread, Celery takes every `get` to be inside a task.
    value = result.get(timeout=30, propagate=False, disable_sync_subtasks=False)
    if result.state == states.REVOKED:
        return "revoked"
    return type(value) if isinstance(value, Exception) else value


def runs(site):
    return site.spans("run").order("value")


# The task; what its first call sends, and then does; every run; which sends got the same id.
SENDS_FROM_A_RUN = {
    "a call never joins itself": ("unique", [1, 2], None, [0, 1], [1, 1]),
    "nor does a remembered one": ("remembered", [1], None, [0, 1], [1]),
    "its retry comes before its next run": ("unique", [1], "retry", [0, 0, 1], [1]),
    "one more call after the run": ("follow_up", [1, 2], None, [0, 1], [1, 1]),
    "a retry before the follow-up": ("follow_up", [1], "retry", [0, 0, 1], [1]),
    "the last arguments win": ("debounced", [1, 2], None, [0, 2], [1, 1]),
    "a retry before the debounced call": ("debounced", [1], "retry", [0, 0, 1], [1]),
    "nothing passes an ordered retry": ("ordered", [1, 2], "retry", [0, 0, 1, 2], [1, 2]),
    "a failure lets the next go on": ("ordered", [1, 2], "fail", [0, 1, 2], [1, 2]),
    "in order, and once": ("ordered_once", [1, 2, 1], "retry", [0, 0, 1, 2], [1, 2, 1]),
}


@pytest.mark.parametrize("case", SENDS_FROM_A_RUN)
def test_sends_from_a_running_call(site, key, tick, case):
    name, sends, then, expected, same_as = SENDS_FROM_A_RUN[case]
    first = getattr(site.tasks, name).delay(key, 0, sends, then)
    assert outcome(first) == (ValueError if then == "fail" else 0)
    wait_until(lambda: tick() or len(site.spans("run").finished()) >= len(expected))
    assert runs(site) == expected and site.spans("run").peak() == 1
    sent = site.spans("sent")
    ids = sent.order("id")
    assert first.id not in ids and [sent[ids.index(each)].value for each in ids] == same_as


def test_a_period_remembers_a_success_and_not_a_failure(site, key):
    task = site.tasks.remembered
    assert outcome(task.delay(key, 0, then="fail")) is ValueError
    first = task.delay(key, 1, then="retry")
    assert outcome(first) == 1
    repeat = task.delay(key, 2)
    assert (repeat.id, outcome(repeat), runs(site)) == (first.id, 1, [0, 1, 1])


def test_a_period_ends(site, key, tick):
    first = site.tasks.forgetful.delay(key, 0)
    assert outcome(first) == 0
    wait_until(lambda: tick() or site.tasks.forgetful.delay(key, 1).id != first.id)
    wait_until(lambda: runs(site) == [0, 1])


def test_a_debounce_keeps_different_arguments_apart(site, key):
    results = [site.tasks.unkeyed.delay(key, value) for value in ("a", b"a", "1.5", Decimal("1.5"))]
    assert list(map(outcome, results)) == ["a", b"a", "1.5", Decimal("1.5")]


@pytest.mark.parametrize("how", ["result", "control"])
def test_a_send_never_joins_a_revoked_call(site, key, how):
    def revoke(result):
        return result.revoke() if how == "result" else site.app.control.terminate(result.id)

    results = []
    for value in range(10):
        results.append(site.tasks.put_off.delay(key, value))
        revoke(results[-1])
    assert len({result.id for result in results}) == 10
    assert set(map(outcome, results)) == {"revoked"}


# The task; what the running call does; the outcomes of it and of two newer calls; every run.
CONFLICTS = {
    "latest": ("latest", "wait", [0, "revoked", 2], [0, 2]),
    "a newer call supersedes a retry": ("latest", "wait and retry", ["revoked"] * 2 + [2], [0, 2]),
    "a retry is never skipped": ("skip", "wait and retry", [0, "revoked", "revoked"], [0, 0]),
}


@pytest.mark.parametrize("case", CONFLICTS)
def test_calls_that_meet_at_a_mutex(site, key, elsewhere, case):
    name, then, outcomes, expected = CONFLICTS[case]
    task = getattr(site.tasks, name)
    first = elsewhere(task.delay, key, 0, then=then)
    site.wait_for_spans(1, "run")
    second = elsewhere(task.delay, key, 1)
    wait_until(lambda: second.done() or any(limit.waiting for limit in control.limits()))
    third = elsewhere(task.delay, key, 2)
    try:
        assert outcome(second.result(30)) == "revoked"
        if name == "skip":
            third.result(30)
    finally:
        latch().open()
    assert [outcome(sent.result(30)) for sent in (first, second, third)] == outcomes
    assert runs(site) == expected


def test_a_new_call_replaces_the_running_one(site, key, elsewhere):
    first = elsewhere(site.tasks.replace.delay, key, 0, then="wait to be replaced")
    site.wait_for_spans(1, "run")
    assert outcome(site.tasks.replace.delay(key, 1)) == 1
    # Eager mode cannot kill a call, which ends when it sees that its permit is lost.
    assert outcome(first.result(30)) == ("revoked" if site.workers else LeaseLost)
    assert runs(site) == [0, 1]


# The task; the values that are sent; their outcomes; the batches.
BATCHES = {
    "full": ("threes", [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6], [[1, 2, 3], [4, 5, 6]]),
    "the wait ends": ("brief", [1], [1], [[1]]),
    "one call fails alone": ("threes", [1, "bad", 3], [1, ValueError, 3], [[1, "bad", 3]]),
    "a wrong length": ("threes", [1, 2, "too few"], [ConfigurationError] * 3, [[1, 2, "too few"]]),
    "costs add up": ("weighed", [6, 0, 5, 2, 3], [6, 0, 5, 2, 3], [[5, 2, 3], [6, 0]]),
}


@pytest.mark.parametrize("case", BATCHES)
def test_calls_that_gather(site, key, case):
    name, values, outcomes, batches = BATCHES[case]
    results = getattr(site.tasks, name).delay_many((key, value) for value in values)
    assert list(map(outcome, results)) == outcomes
    assert sorted(runs(site)) == batches


def test_only_calls_with_one_key_share_a_batch(site, key):
    results = [site.tasks.threes.delay(f"{key}{value % 2}", value) for value in range(6)]
    assert list(map(outcome, results)) == list(range(6))
    assert sorted(runs(site)) == [[0, 2, 4], [1, 3, 5]]


def test_a_revoked_call_leaves_its_batch(site, key):
    results = [site.tasks.threes.delay(key, value) for value in range(2)]
    results[0].revoke()
    results += [site.tasks.threes.delay(key, value) for value in (2, 3)]
    assert list(map(outcome, results)) == ["revoked", 1, 2, 3] and runs(site) == [[1, 2, 3]]


def test_a_raised_error_retries_every_call(site, key):
    results = site.tasks.retried.delay_many([(key, "outage"), (key, "other")])
    assert list(map(outcome, results)) == ["outage", "other"]
    first, *retries = runs(site)
    assert first == sorted((value for batch in retries for value in batch), reverse=True)


def test_a_direct_call_is_a_batch_of_one(site, key):
    assert site.tasks.weighed(key, 0) == 0 and runs(site) == [[0]]
