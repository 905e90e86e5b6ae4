"""Every pair of a task's options either holds side by side, or is refused with the reason."""

import itertools

import pytest

from celery_antflow import (
    Batch,
    ConfigurationError,
    Debounce,
    Fair,
    RateLimit,
    Semaphore,
    Unique,
    limited_task,
)
from celery_antflow.send.calls import record_for_store
from celery_antflow.send.capture import Catcher
from celery_antflow.tasks.options import ATTRIBUTES, OPTIONS


def need(record, kind):
    return next(each for each in record["needs"] if each["id"].startswith(kind))


def calls(task):
    return task.antflow_declaration.call_limits(task.name)


#: Each way to use an option, and how the task or its call's record shows that it holds.
USES = {
    "concurrency": ({"concurrency": 3}, lambda _, r: need(r, "task")["size"] == 3),
    "mutex": ({"mutex": "m-{n}"}, lambda _, r: need(r, "mutex:m-1")),
    "mutexes": ({"mutex": ["m-{n}", "o"]}, lambda _, r: need(r, "mutex:o")),
    "semaphore": ({"semaphore": Semaphore("db", 2)}, lambda _, r: need(r, "semaphore:db")),
    "throttle": ({"throttle": RateLimit("api", 9)}, lambda _, r: need(r, "rate:api")),
    "skip": ({"on_conflict": "skip"}, lambda _, r: r["conflict"] == "skip"),
    "latest": ({"on_conflict": "latest"}, lambda _, r: r["conflict"] == "latest" and r["sent"]),
    "replace": ({"on_conflict": "replace"}, lambda _, r: r["conflict"] == "replace" and r["sent"]),
    "wait_timeout": ({"wait_timeout": 5}, lambda _, r: r["timeout"] == 5000),
    "unique": ({"unique": True}, lambda _, r: r["merge"]["rule"] == "finished"),
    "started": ({"unique": Unique(until="started")}, lambda _, r: r["merge"]["rule"] == "started"),
    "period": ({"unique": Unique(period=2)}, lambda _, r: r["merge"]["period"] == 2000),
    "debounce": ({"debounce": Debounce(1)}, lambda _, r: r["merge"]["wait"] == 1000),
    "fair": ({"fair": Fair("{n}")}, lambda _, r: r["fair"]["key"] == "1"),
    "ordered": ({"ordered": True}, lambda _, r: need(r, "mutex")["ordered"]),
    "batch": ({"batch": Batch(4, 1)}, lambda _, r: r["batch"]["size"] == 4),
    "store": ({"send_to": "store"}, lambda t, _: t.antflow_declaration.send_to == "store"),
    "broker": ({"send_to": "broker"}, lambda t, _: t.antflow_declaration.send_to == "broker"),
    "max_deliveries": ({"max_deliveries": 2}, lambda t, _: t.max_deliveries == 2),
    "on_lease_lost": ({"on_lease_lost": "stop"}, lambda t, _: t.on_lease_lost == "stop"),
    "keep_failed": ({"keep_failed": 0}, lambda t, _: t.keep_failed == 0),
    "call_concurrency": ({"call_concurrency": 2}, lambda t, _: calls(t).concurrency.size == 2),
    "call_rate": (
        {"call_rate": 2, "call_rate_period": 1, "call_rate_burst": 3},
        lambda t, _: calls(t).rate.burst == 3,
    ),
    "pydantic": ({"pydantic": True}, lambda *_: True),
}

REFUSED = {
    frozenset({one, other}): reason
    for one, others, reason in [
        ("debounce", "unique started period", "already makes one call"),
        ("ordered", "debounce", "ahead of those between"),
        ("ordered", "started", "join a waiting call"),
        ("ordered", "skip latest replace", "must run"),
        ("ordered", "broker", "either order"),
        ("ordered", "batch", "retried after a later one"),
        ("ordered", "mutexes", "exactly one mutex"),
        ("batch", "unique started period debounce", "key of its own"),
        ("batch", "skip latest replace", "drop each other"),
        ("batch", "pydantic", "against the lists"),
    ]
    for other in others.split()
}


def test_the_table_has_every_option():
    assert {name for options, _ in USES.values() for name in options} >= {*OPTIONS, *ATTRIBUTES}


@pytest.mark.parametrize("one", USES)
def test_an_option_holds_beside_every_other_or_is_refused(new_app, one):
    app = new_app(task_always_eager=False)

    def work(n): ...

    later = itertools.dropwhile(lambda name: name != one, USES)
    for other in (name for name in later if USES[name][0].keys().isdisjoint(USES[one][0])):
        options = {"mutex": "m-{n}", **USES[one][0], **USES[other][0]}
        declare = limited_task(app=app, name=other, shared=False, **options)
        if reason := REFUSED.get(frozenset({one, other})):
            with pytest.raises(ConfigurationError, match=reason):
                declare(work)
            continue
        task, catcher = declare(work), Catcher(app, app.connection_for_write())
        task.apply_async([1], producer=catcher)
        record, _ = record_for_store(app, task, catcher.captured.open(), "celery")
        assert USES[one][1](task, record) and USES[other][1](task, record), other
