"""What a sender puts on a message, read back from an in-memory broker."""

import pickle
import uuid

import pytest
from celery import signals, signature
from kombu.utils import json

from celery_antflow import ConfigurationError, Semaphore, limited_task, status
from celery_antflow.send.headers import DELIVERY_HEADER
from celery_antflow.tasks.limits_header import LIMITS_HEADER
from celery_antflow.tasks.plans import is_limited, plan_for

db = Semaphore("db", 10)
tenant = Semaphore("tenant", 2, key="{tenant_id}")


@pytest.fixture
def sender(new_app):
    queue = uuid.uuid4().hex
    return new_app(task_always_eager=False, task_default_queue=queue, antflow_send_to="broker")


@pytest.fixture
def report(sender):
    @sender.task(name="report")
    def report():
        pass

    return report


def received(app):
    with app.connection_for_read() as connection:
        return connection.default_channel.basic_get(app.conf.task_default_queue, no_ack=True)


def needs_in(headers):
    return plan_for(object(), (), {}, headers, "default").needs


def test_every_message_gets_a_fresh_delivery_id_and_nothing_else(sender, report):
    mine = {"trace": 1, DELIVERY_HEADER: "copied"}
    for _ in range(2):
        report.apply_async(headers=mine, mutex=None)
    first, second = received(sender), received(sender)
    assert len({first.headers[DELIVERY_HEADER], second.headers[DELIVERY_HEADER], "copied"}) == 3
    assert first.headers["trace"] == 1
    assert not is_limited(report, first.headers)
    assert mine == {"trace": 1, DELIVERY_HEADER: "copied"}


def test_the_header_keeps_its_format(sender, report):
    gpu = Semaphore("gpu", 2, scope="worker")
    report.apply_async(mutex=["{b}", 42], semaphore=[tenant.key("acme").cost(2), gpu])
    message = received(sender)
    assert json.loads(message.headers[LIMITS_HEADER]) == {
        "v": 1,
        "mutex": ["42", "{b}"],
        "semaphore": [
            {"name": "tenant", "size": 2, "cost": 2, "key": "acme"},
            {"name": "gpu", "size": 2, "cost": 1, "scope": "worker"},
        ],
    }
    assert not {"mutex", "semaphore"} & message.properties.keys()


@pytest.mark.parametrize("codec", [json, pickle])
def test_a_signature_keeps_its_limits_through_serialization(sender, report, codec):
    limit = tenant.key("acme").cost(2)
    sent = report.s().set(mutex="m", semaphore=[limit, db])
    signature(codec.loads(codec.dumps(sent)), app=sender).delay()
    needs = needs_in(received(sender).headers)
    assert needs[0].id == "mutex:m"
    assert needs[1:] == (limit.fixed_need(), db.fixed_need())


def test_beat_finds_an_unchanged_semaphore_equal():
    db.fixed_need()
    assert pickle.loads(pickle.dumps(db)) == Semaphore("db", 10) != Semaphore("db", 9)


def test_limits_can_be_typed_as_headers(sender):
    typed = {"antflow_mutex": "m", "antflow_semaphore": {"name": "db", "size": 10}}
    sender.send_task("report", headers=typed)
    assert [need.id for need in needs_in(received(sender).headers)] == ["mutex:m", "semaphore:db"]


def test_limits_that_a_database_scheduler_drops_come_back_from_the_schedule(sender):
    sender.conf.beat_schedule = {"nightly": {"task": "report", "options": {"mutex": "m"}}}
    for name in ("report", "other"):
        sender.send_task(name, headers={"periodic_task_name": "nightly"})
    assert [need.id for need in needs_in(received(sender).headers)] == ["mutex:m"]
    assert needs_in(received(sender).headers) == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mutex": ""}, "needs a name"),
        ({"mutex": True}, "needs a name"),
        ({"mutex": db}, "needs a name"),
        ({"mutex": lambda: "m"}, "needs a name"),
        ({"mutex": "\ud800"}, "lone surrogate"),
        ({"mutex": "x" * 1025}, "the bound is 1,024"),
        ({"mutex": list(range(33))}, "the bound is 32"),
        ({"semaphore": "db"}, "takes a Semaphore"),
        ({"semaphore": tenant}, r"limit.key\('acme'\)"),
        ({"semaphore": db.cost(len)}, "Use numbers here"),
        ({"semaphore": db.cost(11)}, "can never fit"),
        ({"concurrency": 2}, "concurrency= cannot be set for one call"),
        ({"headers": {LIMITS_HEADER: "m"}}, "must be JSON"),
    ],
)
def test_the_sender_refuses_a_bad_limit_and_sends_nothing(sender, report, options, message):
    with pytest.raises(ConfigurationError, match=message):
        report.apply_async(**options)
    assert received(sender) is None


@pytest.mark.parametrize("option", ["wait_timeout", "concurrency", "throttle", "on_conflict"])
def test_an_app_without_install_keeps_options_of_its_own_with_our_names(sender, new_app, option):
    bare = new_app(install=False, task_always_eager=False, task_routes={"routed": {option: 5}})
    seen = []

    def note(properties, headers, **_):
        seen.append((properties[option], [name for name in headers if "antflow" in name]))

    signals.before_task_publish.connect(note)
    try:
        bare.send_task("report", **{option: 5})
        bare.send_task("routed")
    finally:
        signals.before_task_publish.disconnect(note)
    assert seen == [(5, []), (5, [])]

    @bare.task(shared=False)
    def plain():
        return "ran"

    assert plain.apply(**{option: 5}).get() == "ran"


def test_a_sender_without_install_refuses_limits(sender, new_app):
    bare = new_app(install=False, task_always_eager=False)
    with pytest.raises(ConfigurationError, match=r"Add celery_antflow.install\(app\)"):
        bare.send_task("report", mutex="m")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (7, "must be JSON"),
        ("[" * 100_000, "must be JSON"),
        (b"\xff", "must be JSON"),
        ('{"mutex": ["m"]}', "must be JSON"),
        ('{"v": 2, "mutex": ["m"]}', "format 2.*Upgrade"),
        ('{"v": 1, "mutexes": ["m"]}', "unknown field 'mutexes'"),
        ('{"v": 1, "mutex": [null]}', "needs a name"),
        ('{"v": 1, "semaphore": [{"name": "db"}]}', "takes a Semaphore"),
        ('{"v": 1, "semaphore": [{"name": "db", "size": NaN}]}', "whole number"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_malformed_header_is_never_taken_for_no_limit(header, message):
    assert is_limited(object(), {LIMITS_HEADER: header})
    with pytest.raises(ConfigurationError, match=message):
        needs_in({LIMITS_HEADER: header})


def test_a_call_can_be_sent_to_a_store_in_memory(new_app):
    app = new_app(task_always_eager=False)

    @limited_task(app=app, unique=True)
    def sync(n): ...

    first = sync.delay(1)
    assert sync.delay(1).id == first.id and status(first.id).state == "pending"
    app.backend.mark_as_done(first.id, None)
    assert sync.delay(1).id != first.id
