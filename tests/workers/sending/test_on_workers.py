"""Sending to the store, `unique` and `debounce`, with real workers on each kind of broker."""

import contextlib
import time
import uuid

import pytest
from celery import Celery, beat, chord, states

from celery_antflow import status
from tests.harness import RabbitMQ, Site, get_all, latch, wait_until


@pytest.fixture(scope="module", params=["redis", pytest.param("rabbitmq", marks=pytest.mark.slow)])
def site(request):
    with contextlib.ExitStack() as stack:
        settings = {"task_routes": {"tests.apps.sending.describe": {"queue": "routed"}}}
        if request.param == "rabbitmq":
            settings["broker_url"] = stack.enter_context(RabbitMQ()).url
        # A loaded machine must not look like a store that is away.
        site = stack.enter_context(Site("sending", antflow_send_timeout=30, **settings))
        site.start_workers(2, queues="celery,routed")
        site.wait_until_workers_answer()
        yield site


@pytest.fixture
def key(site):
    yield uuid.uuid4().hex
    site.reset()
    site.assert_no_leaks()


@pytest.fixture
def stranger(site):
    """Sends by name from an app that has neither the tasks' code nor `install`."""
    with Celery(set_as_current=False, fixups=[]) as app:
        app.conf.update(site.settings, result_backend=None)
        yield lambda task, *args, **options: site.app.AsyncResult(
            app.send_task(task.name, args, **options).id
        )


def reason(result):
    wait_until(lambda: result.state == states.REVOKED)
    return str(result.result)


def test_a_call_keeps_its_route_headers_and_serializer(site, key):
    options = {"headers": {"colour": "red"}, "compression": "zlib"}
    assert site.tasks.describe.apply_async([1], **options).get(timeout=30) == [1, "routed", "red"]


def test_a_countdown_is_waited_out_in_the_store(site, key):
    sent_at = time.monotonic()
    result = site.tasks.direct.apply_async([key, 1], countdown=0.5)
    assert result.get(timeout=30) == 1
    assert site.spans("work")[0].start - sent_at >= 0.49


def test_a_limit_holds_over_both_ways_of_sending(site, key):
    tasks = [site.tasks.direct, site.tasks.brokered] * 10
    assert get_all([task.delay(key, n) for n, task in enumerate(tasks)]) == list(range(20))
    assert site.spans("work").peak() == 1


def test_a_busy_fleet_still_skips_and_merges(site, key):
    busy = [site.tasks.direct.delay(f"{key}{n}", "busy", "go") for n in range(4)]
    site.wait_for_spans(4, "work")
    skipping = [site.tasks.skipping.delay(key, n) for n in range(3)]
    unique = [site.tasks.unique.delay(key, n) for n in range(3)]
    assert all("skipped" in reason(result) for result in skipping[1:])
    latch().open()
    assert get_all([*busy, skipping[0], *unique]) == ["busy"] * 4 + [0] * 4
    assert len(site.spans("work", key=key)) == 2


@pytest.mark.parametrize("how", ["succeed", "fail", "crash", "terminate", "time limit"])
def test_the_key_is_freed_however_a_run_ends(site, key, how):
    time_limit = 2 if how == "time limit" else None
    first = site.tasks.ending.apply_async([key, how], time_limit=time_limit)
    assert site.tasks.ending.apply_async([key, "other"], time_limit=time_limit).id == first.id
    site.wait_for_spans(1, "work")
    if how == "terminate":
        first.revoke(terminate=True)
    elif how != "time limit":
        latch().open()
    wait_until(first.ready)
    latch().open()
    assert site.tasks.ending.delay(key, "next").get(timeout=30) == "next"


@pytest.mark.parametrize("how", ["revoke", "expire"])
def test_the_key_is_freed_when_a_waiting_call_ends(site, key, how):
    expires = 0.2 if how == "expire" else None
    first = site.tasks.unique.apply_async([key, 1], countdown=3600, expires=expires)
    if how == "revoke":
        first.revoke()
    wait_until(lambda: first.state == states.REVOKED and not status(first.id))
    assert site.tasks.unique.delay(key, 2).get(timeout=30) == 2


def test_a_send_right_after_get_makes_a_new_call(site, key):
    assert [site.tasks.unique.delay(key, n).get(timeout=30) for n in range(20)] == list(range(20))


@pytest.mark.parametrize("how", ["retry", "snooze"])
def test_the_key_lasts_until_the_last_run(site, key, how):
    first = site.tasks.ending.delay(key, how)
    latch().open()
    wait_until(
        lambda: site.tasks.ending.delay(key, "other").id != first.id or len(site.spans()) == 2
    )
    latch("again").open()
    assert first.get(timeout=30) == how
    assert site.spans("work").order("value") == [how, how]


@pytest.mark.parametrize(("task", "winner"), [("follow_up", 1), ("debounced", 3)])
def test_sends_during_the_run_make_one_call_after_it(site, key, task, winner):
    task = getattr(site.tasks, task)
    first = task.delay(key, 0, "go")
    site.wait_for_spans(1, "work")
    later = [task.delay(key, n) for n in (1, 2, 3)]
    wait_until(lambda: status(later[0].id).limit)
    latch().open()
    assert get_all([first, *later]) == [0, winner, winner, winner]
    assert site.spans("work").order("task_id") == [first.id, later[0].id]
    assert site.spans("work").peak() == 1


@pytest.mark.parametrize("task", ["unique", "put_off"])
def test_calls_that_something_waits_for_take_turns(site, key, task):
    task, plain = getattr(site.tasks, task), site.tasks.plain
    results = [
        chord([task.s(key, n) for n in range(3)], plain.s()).delay(),
        (task.si(key, 3) | task.si(key, 4)).delay(),
        task.apply_async([key, 5], task_id=str(uuid.uuid4())),
        task.apply_async([key, 6], link=plain.s()),
        task.apply_async([key, 7], link_error=plain.si(0)),
    ]
    assert get_all(results) == [[0, 1, 2], 4, 5, 6, 7]
    assert sorted(site.spans("work").order("value")) == list(range(8))
    assert site.spans("work").peak() == 1


def test_a_duplicate_from_the_broker_names_the_call_that_stands(site, key, stranger):
    first = site.tasks.unique.delay(key, 1, "go")
    assert first.id in reason(stranger(site.tasks.unique, key, 2))
    awaited = [
        stranger(site.tasks.unique, key, 3, task_id="mine-" + key),
        stranger(site.tasks.unique, key, 4, link=site.tasks.plain.s()),
    ]
    latch().open()
    assert get_all([first, *awaited]) == [1, 3, 4]
    assert site.spans("work").peak() == 1


def test_a_debounced_send_from_the_broker_passes_on_its_arguments(site, key, stranger):
    running = site.tasks.debounced.delay(key, 0, "go")
    site.wait_for_spans(1, "work")
    first = stranger(site.tasks.debounced, key, 1)
    wait_until(lambda: status(first.id))
    assert first.id in reason(stranger(site.tasks.debounced, key, 2))
    latch().open()
    assert get_all([running, first]) == [0, 2]


def test_beat_sends_one_call_for_many_ticks(site, key):
    scheduler = beat.Scheduler(site.app, lazy=True)
    name = site.tasks.unique.name
    entry = scheduler.Entry("tick", name, schedule=1, args=(key, 1, "go"), app=site.app)
    ticks = [scheduler.apply_async(entry, scheduler.producer, advance=False) for _ in range(3)]
    scheduler.connection.release()
    latch().open()
    assert len({tick.id for tick in ticks}) == 1 and ticks[0].get(timeout=30) == 1
