"""All that is on a message holds after its call has waited in the store."""

import datetime
import subprocess
import uuid
from decimal import Decimal

import pytest
from celery import chain, chord
from celery.exceptions import (
    ChordError,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
)
from kombu.serialization import registry

from celery_antflow import status
from tests.harness import Site, get_all, latch, wait_until
from tests.harness.lines import hold, parked
from tests.harness.processes import find_program


@pytest.fixture(scope="module")
def site():
    with Site("faults", accept_content=["json", "pickle"]) as site:
        site.start_worker(queues="celery,other")
        yield site


def after_waiting(site, signature):
    holder = hold(site)
    result = parked(signature.apply_async())
    latch().open()
    holder.get(timeout=30)
    return result


def test_headers_routing_and_options_survive(site):
    moment = datetime.datetime(2031, 2, 3, 4, 5, 6, tzinfo=datetime.timezone.utc)
    headers = {"trace": "ü\n1", "when": moment, "big": 2**62 + 1, "raw": b"\x00\xff", "no": None}
    fields = ("headers", "delivery_info", "timelimit", "expires", "shadow", "stamps", "reply_to")
    signature = site.tasks.describe.s(*fields).set(
        headers=headers,
        queue="other",
        priority=3,
        time_limit=50,
        soft_time_limit=40,
        expires=moment,
        shadow="disguise",
    )
    signature.stamp(order="7")
    seen = after_waiting(site, signature).get(timeout=30)
    assert seen["headers"].items() >= headers.items()
    assert seen["delivery_info"].items() >= {"routing_key": "other", "priority": 3}.items()
    assert seen["timelimit"] == [50, 40]
    assert seen["expires"] == moment.isoformat()
    assert seen["shadow"] == "disguise"
    assert seen["stamps"] == {"order": "7"}
    assert seen["reply_to"] == site.app.thread_oid


@pytest.mark.parametrize(
    ("option", "error"),
    [("soft_time_limit", SoftTimeLimitExceeded), ("time_limit", TimeLimitExceeded)],
)
def test_a_time_limit_still_ends_the_call(site, option, error):
    result = after_waiting(site, site.tasks.early.s(1, "never").set(**{option: 0.5}))
    with pytest.raises(error):
        result.get(timeout=30)
    assert site.tasks.early.delay(2).get(timeout=30) == 2


def test_an_errback_is_called(site):
    result = after_waiting(site, site.tasks.fail.s().on_error(site.tasks.errback.s()))
    site.wait_for_spans(1, "errback", failed=result.id, error="KeyError")


@pytest.mark.parametrize("compression", [None, "gzip", "bzip2"])
@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_serializers_and_compression(site, serializer, compression):
    value = [uuid.UUID(int=7), Decimal("1.10"), b"\xff\x00", "ü" * 1000, 2**70]
    signature = site.tasks.echo.s(value).set(serializer=serializer, compression=compression)
    assert after_waiting(site, signature).get(timeout=30) == repr(value)


def test_an_expired_waiter_leaves_at_once_and_fails_its_chord_and_chain(site):
    tasks = site.tasks
    holder = hold(site)
    header = [tasks.plain.s(1), tasks.early.s(2).set(expires=2)]
    joined = chord(header)(tasks.collect.s())
    chained = chain(tasks.early.s(3).set(expires=2), tasks.plain.s()).delay()
    parked(chained.parent)
    wait_until(lambda: joined.state == "FAILURE")
    assert isinstance(joined.result, ChordError)
    wait_until(lambda: chained.state == chained.parent.state == "REVOKED")
    with pytest.raises(TaskRevokedError, match="expired"):
        chained.parent.get(timeout=30)
    wait_until(lambda: status(chained.parent.id) is None)
    latch().open()
    assert get_all([holder, tasks.early.delay(4)]) == [0, 4]
    assert site.spans("work").order("n") == [0, 4] and not site.spans("collect")
    site.assert_no_leaks()


def test_an_eta_is_waited_out_once_and_holds_no_permit(site):
    delayed = site.tasks.early.apply_async((1,), countdown=2)
    assert site.tasks.early.delay(0).get(timeout=30) == 0
    assert delayed.get(timeout=30) == 1
    assert site.spans("work").order("n") == [0, 1]


def test_a_worker_refuses_a_parked_message_in_a_format_that_it_does_not_accept(make_site):
    site = make_site("faults")
    site.start_worker(pool="solo", queues="other")
    holder = hold(site, queue="other")
    lenient = site.start_worker(settings={"accept_content": ["json", "pickle"]})
    pickled = parked(site.tasks.early.apply_async((1,), serializer="pickle"))
    lenient.stop()
    site.start_worker()
    latch().open()
    assert get_all([holder, site.tasks.early.delay(2)]) == [0, 2]
    wait_until(lambda: pickled.state == "FAILURE")
    assert "pickle" in str(pickled.result)
    assert site.spans("work").order("n") == [0, 2]
    site.assert_no_leaks()


@pytest.fixture
def signed_site(make_site, tmp_path):
    arguments = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=tests -keyout key -out cert"
    command = [find_program("openssl"), *arguments.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    # Signing switches every other serializer off, for the whole process.
    disabled = set(registry._disabled_content_types)
    yield make_site(
        "faults",
        task_serializer="auth",
        accept_content=["auth"],
        result_accept_content=["json"],
        security_key=str(tmp_path / "key"),
        security_certificate=str(tmp_path / "cert"),
        security_cert_store=str(tmp_path / "cert"),
    )
    registry._disabled_content_types.intersection_update(disabled)
    registry._set_default_serializer("json")


def test_a_signed_message_is_verified_again_after_waiting(signed_site):
    site = signed_site
    site.start_worker()
    results = [hold(site), parked(site.tasks.early.delay(1))]
    damaged = parked(site.tasks.early.delay(2))
    change_one_letter_of_the_body(site.redis, damaged.id)
    latch().open()
    assert get_all([*results, site.tasks.early.delay(3)]) == [0, 1, 3]
    wait_until(lambda: damaged.state == "FAILURE")
    assert site.spans("work").order("n") == [0, 1, 3]
    site.assert_no_leaks()


def change_one_letter_of_the_body(store, task_id):
    key = "antflow:{default}:2:messages"
    for call, stored in store.client.hgetall(key).items():
        if task_id in stored:
            letter = "B" if stored[-30] == "A" else "A"
            store.client.hset(key, call, stored[:-30] + letter + stored[-29:])
