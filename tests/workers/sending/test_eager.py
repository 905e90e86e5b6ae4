"""`unique`, `debounce` and throttles in eager mode, with and without the `antflow` fixture."""

import asyncio
import hashlib
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from celery import group

from celery_antflow import (
    Batch,
    ConfigurationError,
    Debounce,
    RateLimit,
    Unique,
    WaitTimeout,
    control,
    limited_task,
    rate_limit,
)
from celery_antflow.apps import store_for
from celery_antflow.store import clock
from celery_antflow.tasks.plans import plan_for
from tests.harness import wait_until

HOUR = 3600


@dataclass
class Named:
    """Like a model, whose text does not show its id."""

    id: int

    def __str__(self):
        return "Ana"


@pytest.fixture
def app(new_app):
    return new_app(task_eager_propagates=True)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def render(app, runs):
    @limited_task(app=app, debounce=Debounce(HOUR, key="{doc}", max_wait=timedelta(hours=3)))
    def render(doc, revision):
        runs.append((doc, revision))
        return revision

    return render


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"unique": 3}, "key of Unique must be text"),
        (lambda: {"unique": ""}, "key of Unique must be text"),
        (lambda: {"unique": "{other}"}, "unique key of sync .* no such argument"),
        (lambda: {"unique": Unique(until="done")}, "must be 'finished' or 'started'"),
        (lambda: {"unique": Unique(period=0)}, "period of Unique must be a number above 0"),
        (lambda: {"unique": Unique(until="started", period=1)}, "both until='started' and period="),
        (lambda: {"batch": 64}, r"must be a Batch, such as Batch\(64"),
        (lambda: {"batch": Batch(0, 1)}, "size of Batch must be a whole number"),
        (lambda: {"batch": Batch(2, -1)}, "max_wait of Batch must be a number, 0 or more"),
        (lambda: {"batch": Batch(2, 1, key="{other}")}, "key of Batch on sync .* no such argument"),
        (lambda: {"ordered": True}, "exactly one mutex"),
        (lambda: {"ordered": "{repo}"}, "The key goes in mutex="),
        (lambda: {"keep_failed": "a week"}, "keep_failed of sync must be a number"),
        (lambda: {"on_lease_lost": "kill"}, "must be 'stop' or 'continue'"),
        (lambda: {"debounce": 5}, r"must be a Debounce, such as Debounce\(5"),
        (lambda: {"debounce": Debounce(0)}, "seconds of Debounce must be a number above 0"),
        (lambda: {"debounce": Debounce(5, max_wait=1)}, "less than its seconds"),
        (lambda: {"debounce": Debounce(5), "unique": True}, "both unique= and debounce="),
    ],
)
def test_a_bad_option_fails_at_import(app, options, message):
    def sync(repo): ...

    with pytest.raises(ConfigurationError, match=message):
        limited_task(app=app, **options())(sync)


@pytest.mark.parametrize(
    ("option", "meant"), [("uniqe", "unique"), ("unique_on", "unique"), ("debounse", "debounce")]
)
def test_a_near_miss_gets_a_warning(app, option, meant):
    with pytest.warns(UserWarning, match=f"Did you mean {meant}="):
        limited_task(app=app, **{option: True})(lambda: None)


def test_all_arguments_are_one_key_however_they_are_passed(app):
    @limited_task(app=app, unique=True)
    def report(shop, since=None, marker=object(), sizes=(1, 2), **filters): ...  # noqa: B008

    def key(*args, **kwargs):
        return plan_for(report, args, kwargs, {}, "default").needs[0].id

    assert key(1) == key(shop=1) == key(1, None)
    assert key(1, a=(1, 2), b={"x": 1, "y": 2}) == key(1, b={"y": 2, "x": 1}, a=[1, 2])
    different = [None, "None", True, "True", 1, "1", Decimal("1.5"), [1], [[1]], "x" * 5000]
    different += [b"1", "1.5", {1: 1}, {"1": 1}, {1}, date(2030, 1, 2), "2030-01-02"]
    different += [Named(1), Named(2), UUID(int=1), str(UUID(int=1))]
    assert len(set(map(key, different))) == len(different)
    assert key(Named(1)) == key(Named(1)) and key(1, sizes=[1, 2]) == key(1)
    # Calls that wait in the store have this key.
    plain = ascii({"filters": {"a": [1.5, None, True], "b": "é"}, "shop": 7})
    digest = hashlib.blake2b(plain.encode(), digest_size=16).hexdigest()
    assert key(7, filters={"b": "é", "a": [1.5, None, True]}).endswith(f"[{digest}]")


def test_sends_during_a_run_make_one_more_call_after_it(app, runs):
    later = []

    @limited_task(app=app, unique=Unique("all", until="started"))
    def sync(n):
        if n == 0:
            later.extend([sync.delay(1), sync.delay(2)])
        runs.append(n)
        return n

    sync.delay(0)
    assert runs == [0, 1] and [result.get() for result in later] == [1, 1]


def test_a_send_from_another_thread_joins_a_waiting_call(app, antflow, elsewhere):
    @limited_task(app=app, unique="all", mutex="m")
    def rebuild(n):
        return n

    with antflow.hold("m"):
        first = elsewhere(rebuild.delay, 1)
        wait_until(lambda: any(limit.waiting for limit in control.limits(app=app)))
        second = rebuild.delay(2)
    assert (first.result(30).id, 1) == (second.id, second.get())


def test_a_failure_frees_the_key(app, runs):
    @limited_task(app=app, unique=True)
    def fail():
        runs.append(1)
        raise ValueError

    for _ in range(2):
        with pytest.raises(ValueError):  # noqa: PT011
            fail.delay()
    assert len(runs) == 2


def test_without_the_fixture_a_debounce_does_not_wait(render, runs):
    assert [render.delay("a", n).state for n in range(2)] == ["SUCCESS"] * 2
    assert runs == [("a", 0), ("a", 1)]


def test_a_debounce_waits_for_the_fixtures_clock(antflow, render, runs):
    first, other = render.delay("a", 1), render.delay("b", 1)
    antflow.advance(0.6 * HOUR)
    second = render.delay("a", 2)
    antflow.advance(0.6 * HOUR)
    assert runs == [("b", 1)] and other.successful() and not first.ready()
    antflow.advance(0.6 * HOUR)
    assert runs == [("b", 1), ("a", 2)]
    assert (first.id, first.result, second.get()) == (second.id, 2, 2)


def test_a_steady_stream_runs_at_max_wait(antflow, render, runs):
    for revision in range(5):
        render.delay("a", revision)
        antflow.advance(0.8 * HOUR)
    assert runs == [("a", 3)]


def test_get_moves_the_clock_to_the_end_of_a_debounce(app, antflow, render):
    began = clock.monotonic(store_for(app))
    assert [result.get() for result in [render.delay("a", 1), render.delay("a", 2)]] == [2, 2]
    assert clock.monotonic(store_for(app)) - began == pytest.approx(HOUR, rel=0.1)


def test_calls_that_something_waits_for_are_never_merged(app, antflow, render, runs):
    waiting = render.delay("a", 0)
    assert group(render.s("a", 1), render.s("a", 2)).delay().get() == [1, 2]
    assert render.apply_async(["a", 3], task_id="mine").id == "mine"
    assert render.apply_async(["a", 4], None, "by-position").id == "by-position"
    render.apply_async(["a", 5], link=render.si("b", 0))
    assert render("a", 6) == 6
    assert [revision for _, revision in runs] == [1, 2, 3, 4, 5, 6]
    assert waiting.get() == 0


def test_a_batch_waits_for_the_fixtures_clock_and_is_charged_once(app, antflow, runs):
    @limited_task(app=app, batch=Batch(9, HOUR), throttle="1/d")
    async def embed(text, model="small"):
        runs.append((text, model))
        return [each.upper() for each in text]

    began = clock.monotonic(store_for(app))
    results = [embed.delay("a"), embed.delay("b", model="large")]
    antflow.advance(0.6 * HOUR)
    assert not runs
    antflow.advance(0.6 * HOUR)
    assert runs == [(["a", "b"], ["small", "large"])]
    assert [result.get() for result in results] == ["A", "B"]
    assert clock.monotonic(store_for(app)) - began < 2 * HOUR
    assert group(embed.s("c"), embed.s("d")).delay().get() == ["C", "D"]
    assert asyncio.run(embed("e")) == "E"


def test_a_throttle_moves_the_fixtures_clock(app, antflow):
    @limited_task(app=app, throttle="1/h")
    def text():
        return clock.monotonic(store_for(app))

    first, second, third = (text.delay().get() for _ in range(3))
    assert [second - first, third - second] == pytest.approx([HOUR, HOUR], rel=0.1)


def test_a_time_out_at_a_rate_comes_at_once(antflow):
    hourly = RateLimit("hourly", 1, per=HOUR)
    antflow.hold(hourly)
    with pytest.raises(WaitTimeout), rate_limit(hourly, timeout=HOUR / 2):
        pass


def test_a_throttle_in_another_thread_waits_for_advance(app, antflow, elsewhere):
    @limited_task(app=app, throttle="1/h")
    def text():
        return "sent"

    text()
    waiter = elsewhere(text)
    wait_until(lambda: any(limit.waiting for limit in control.limits(app=app)))
    antflow.advance(HOUR)
    assert waiter.result(30) == "sent"
