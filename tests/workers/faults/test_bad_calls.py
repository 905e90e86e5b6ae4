"""Odd names are only ever text, and a bad call fails alone."""

import json

import pytest
from celery import Celery, uuid

from celery_antflow import ConfigurationError, status
from tests.harness import Site, get_all, latch
from tests.harness.lines import parked

ODD = [
    *("a", "A", "a ", " a", "a\n", "a\r\n", "a\x00", "a\x00b", "a:b", "a:", ":a", "a|b", "a@b"),
    *("{a}", "}{", "{default}", "{0.__class__}", "a]", "[a]", "a\\", "a\\]", "a*", "%s", "%(a)s"),
    *('"', "'); return 1 --", "a/b", "\\u0061", "\x1b[31m", "\u00e9", "e\u0301", "\u202ea", "🐜"),
    *("1", "1.0", "1e0", "null", "nil", "9007199254740993", "9007199254740992", "ü" * 512),
]


@pytest.fixture(scope="module")
def site():
    with Site("faults") as site:
        site.start_worker(pool="threads", concurrency=len(ODD) + 1)
        yield site


@pytest.mark.parametrize(
    ("task", "message"),
    [("named", "Waiting for mutex {}"), ("keyed", "Waiting for semaphore tenant[{}] (limit: 1)")],
)
def test_odd_names_and_keys_stay_distinct_and_each_is_enforced(site, task, message):
    task = getattr(site.tasks, task)
    results = [task.delay(0, name, "go") for name in ODD]
    site.wait_for_spans(len(ODD), "work")
    for name in ODD:
        results.append(parked(task.delay(1, name)))
        if name.isprintable() and not set(name) & set("[]\\@"):
            assert status(results[-1].id).message == message.format(name)
    assert len(site.spans("work")) == len(ODD)
    assert all(key.startswith("antflow:{default}:") for key in site.redis.client.keys("*:*"))
    latch().open()
    get_all(results)
    assert {spans.peak() for spans in site.spans("work").by("key").values()} == {1}
    assert not site.workers[0].problems()
    site.assert_no_leaks()


def assert_fails_alone(site, task_id, words):
    with pytest.raises(ConfigurationError, match=words):
        site.app.AsyncResult(task_id).get(timeout=30)
    assert not site.spans()
    assert site.tasks.early.delay(1).get(timeout=30) == 1
    site.assert_no_leaks()


def semaphore(**fields):
    return json.dumps({"v": 1, "semaphore": [{"name": "db", "size": 1, **fields}]})


HEADERS = {
    "not JSON": ("{", "must be JSON"),
    "a number": (7, "must be JSON"),
    "a list": (["m"], "must be JSON"),
    "deeply nested": ("[" * 100_000, "must be JSON"),
    "no version": ('{"mutex": ["m"]}', "must be JSON"),
    "a later version": ('{"v": 2}', "format 2"),
    "an unknown field": ('{"v": 1, "mutexes": ["m"]}', "mutexes"),
    "a mutex that is no text": ('{"v": 1, "mutex": [{}]}', "mutex"),
    "a lone surrogate": ('{"v": 1, "mutex": ["\\ud800"]}', "surrogate"),
    "a long name": (json.dumps({"v": 1, "mutex": ["m" * 1025]}), "1,024"),
    "33 limits": (json.dumps({"v": 1, "mutex": [f"m{n}" for n in range(33)]}), "bound is 32"),
    "a size in words": (semaphore(size="two"), "size"),
    "a negative size": (semaphore(size=-1), "size"),
    "an endless size": (semaphore(size=float("inf")), "size"),
    "a size past any float": (semaphore(size=10**400), "size"),
    "a cost of NaN": (semaphore(cost=float("nan")), "cost"),
    "a negative cost": (semaphore(cost=-1), "cost"),
    "a cost above the size": (semaphore(cost=2), "never fit"),
    "an unknown scope": (semaphore(scope="galaxy"), "scope"),
}


@pytest.mark.parametrize("case", HEADERS)
def test_a_malformed_header_from_a_sender_without_the_package(site, case):
    header, words = HEADERS[case]
    task_id, name = uuid(), site.tasks.plain.name
    # Below `send_task`, which in this process would refuse the header itself.
    with Celery(broker=site.redis.url, set_as_current=False, fixups=[]) as stranger:
        message = stranger.amqp.as_task_v2(task_id, name, (0,))
        message.headers["antflow_limits"] = header
        with stranger.producer_or_acquire() as producer:
            stranger.amqp.send_task_message(producer, name, message)
    assert_fails_alone(site, task_id, words)


@pytest.mark.parametrize(("key", "words"), [("ü" * 513, "1,024"), ("\ud800", "surrogate")])
@pytest.mark.parametrize("task", ["named", "keyed"])
def test_a_key_past_the_bounds(site, task, key, words):
    assert_fails_alone(site, getattr(site.tasks, task).delay(0, key).id, words)


def test_a_message_past_the_bound(site):
    assert_fails_alone(site, site.tasks.early.delay("x" * 2**24).id, "16,777,216")


def test_a_call_at_the_bounds_runs(site):
    mutexes = [f"{n:02}".ljust(1024, "m") for n in range(31)]
    task = site.tasks.early
    result = task.apply_async((0,), mutex=mutexes, headers={"padding": "x" * 15 * 2**20})
    assert result.get(timeout=60) == 0
    site.assert_no_leaks()
