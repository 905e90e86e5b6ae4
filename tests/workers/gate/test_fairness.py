"""`Fair` and the queue figures on real workers, with each broker."""

import contextlib
import json
from collections import Counter

import pytest

from celery_antflow import control, status
from tests.harness import RabbitMQ, Site, latch, wait_until

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module", params=["redis", pytest.param("rabbitmq", marks=pytest.mark.slow)])
def site(request):
    """Two workers with one slot each."""
    with contextlib.ExitStack() as stack:
        is_amqp = request.param == "rabbitmq"
        settings = {"broker_url": stack.enter_context(RabbitMQ()).url} if is_amqp else {}
        site = stack.enter_context(Site("tenants", antflow_send_timeout=30, **settings))
        site.start_workers(2, concurrency=1)
        yield site


def fill_every_slot(site):
    # A busy worker may prefetch the second call, so send until each has started one.
    def is_full():
        site.tasks.occupy.delay()
        return len(site.spans("occupy")) == 2

    wait_until(is_full, interval=0.3)


def send(task, **counts):
    return [task.delay(tenant) for tenant, count in counts.items() for _ in range(count)]


def starts(site, count):
    latch().open()
    return site.wait_for_spans(count, "export", timeout=120).order("tenant")


@pytest.mark.parametrize("name", ["unlimited", "capped", "throttled"])
def test_busy_workers_are_shared_by_weight_and_a_newcomer_starts_soon(site, name):
    fill_every_slot(site)
    *_, newcomer = send(site.app.tasks[name], free=120, paid=90, new=1)
    call = status(newcomer.id)
    assert (call.fair_key, call.fair_weight, call.position <= 5) == ("new", 1, True)

    order = starts(site, 211)
    assert "new" in order[:12]
    assert Counter(order[:101])["paid"] == pytest.approx(75, abs=4)
    site.assert_no_leaks()


def test_calls_that_come_through_the_broker_take_turns_too(site):
    site.tasks.shut_the_door.delay()
    site.wait_for_spans(1, "shut")
    send(site.tasks.by_broker, free=3, paid=3)
    wait_until(lambda: control.limits()[0].waiting == 6)

    assert starts(site, 6)[:4].count("paid") == 3
    site.assert_no_leaks()


def test_a_plain_task_does_not_wait_for_a_backlog_in_the_store(site):
    fill_every_slot(site)
    send(site.tasks.unlimited, free=200)
    site.tasks.plain.delay()

    assert starts(site, 201).index("plain") < 100
    site.assert_no_leaks()


def test_a_queue_with_no_worker_shows_its_backlog_until_one_starts(site):
    task = site.tasks.capped
    sent = [task.apply_async(["free"], queue="spare") for _ in range(25)]
    site.tasks.unlimited.apply_async(["free"], queue="spare", countdown=0.2)
    wait_until(lambda: [(it.queue, it.ready) for it in control.queues()] == [("spare", 21)])
    [shown] = json.loads(site.run_celery("antflow", "queues", "--json").stdout)
    assert shown["ready"] == 21 and shown["longest_wait"] >= 0.2
    assert "under the key 'free'" in site.run_celery("antflow", "why", sent[-1].id).stdout

    worker = site.start_worker(pool="solo", queues="spare")
    site.wait_for_spans(26, "export")
    assert control.queues() == []
    worker.stop()
