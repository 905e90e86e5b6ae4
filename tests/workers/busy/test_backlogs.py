"""Where a backlog waits, and who gets the next free slot."""

import uuid

import pytest

from celery_antflow import control
from tests.harness import get_all, latch, stays, wait_until
from tests.workers.busy.helpers import in_store, messages_in_broker, occupy, wait_until_in_store

LATE = {"task_acks_late": True, "worker_prefetch_multiplier": 1}


def release_together(site, task, count, **options):
    """Send calls that wait in the store, and return a function that makes them all ready."""
    control.pause("semaphore:roomy")
    results = [task.apply_async((n,), options) for n in range(count)]
    wait_until_in_store(results[-1:])
    return results, lambda: control.resume("semaphore:roomy")


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_backlog_that_lacks_only_workers_stays_in_the_broker(open_site, pool):
    site = open_site(worker_prefetch_multiplier=3)
    site.start_worker(concurrency=2, pool=pool)
    results = [site.tasks.never_waits.delay(n, wait="go") for n in range(60)]
    site.wait_for_spans(2, "never_waits")
    wait_until(lambda: len(in_store(results)) >= 8)
    stays(lambda: messages_in_broker(site) >= 50, 2.5)

    # A new worker takes from the window at once: its first calls are the next in order.
    newcomer = site.start_worker(concurrency=2, pool=pool)
    assert max(site.wait_for_spans(2, "never_waits", worker=newcomer.name).order("n")) < 10
    latch().open()
    assert get_all(results) == list(range(60))
    site.assert_no_leaks()


def test_queues_take_turns(open_site):
    site, bulk, urgent = open_site(), uuid.uuid4().hex, uuid.uuid4().hex
    site.start_worker(concurrency=1, queues=[bulk, urgent])
    task = site.tasks.never_waits.s().set(queue=bulk)
    results, release = release_together(site, task, 60, wait="go")
    release()
    site.wait_for_spans(1, "never_waits")
    results += wait_until_in_store([site.tasks.locked.apply_async(("urgent",), queue=urgent)])
    latch().open()
    get_all(results)
    assert site.spans().order("n").index("urgent") <= 2


@pytest.mark.parametrize(
    "settings", [LATE, {"worker_disable_prefetch": True}], ids=["late", "none"]
)
def test_a_plain_task_does_not_wait_for_the_stores_whole_backlog(open_site, settings):
    site = open_site(**settings)
    site.start_worker(concurrency=2)
    results, release = release_together(site, site.tasks.never_waits, 60, wait="go", seconds=0.05)
    release()
    site.wait_for_spans(2, "never_waits")
    results.append(site.tasks.plain.delay("plain"))
    latch().open()
    get_all(results)
    assert site.spans().order("n").index("plain") < 20


def test_a_worker_that_claims_have_filled_takes_nothing_from_the_broker(open_site):
    site = open_site(**LATE)
    site.start_worker(concurrency=2)
    long, release = release_together(site, site.tasks.never_waits, 2, wait="go")
    release()
    site.wait_for_spans(2, "never_waits")
    short = [site.tasks.plain.delay(n) for n in range(6)]
    wait_until(lambda: messages_in_broker(site) == 6)
    idle = site.start_worker(concurrency=2)
    assert get_all(short) == list(range(6))
    assert set(site.spans("plain").order("worker")) == {idle.name}

    idle.stop()
    latch().open()
    get_all([*long, site.tasks.plain.delay()])


def test_a_permit_goes_to_the_call_that_has_a_free_worker(open_site):
    site, other = open_site(), uuid.uuid4().hex
    site.start_worker(concurrency=1, wait=False)
    site.start_worker(concurrency=1, queues=other)
    occupy(site, 1)
    [without_slot] = wait_until_in_store([site.tasks.locked.delay("without a slot")])
    assert site.tasks.locked.apply_async(("with a slot",), queue=other).get(timeout=30)
    latch("slots").open()
    without_slot.get(timeout=30)
    assert site.spans("locked").peak() == 1
    site.assert_no_leaks()


def test_a_call_keeps_its_queue_when_the_worker_stops_consuming_it(open_site, make_redis):
    store, queue = make_redis(), uuid.uuid4().hex
    site = open_site(antflow_store_url=store.url)
    worker = site.start_worker(queues=[site.app.conf.task_default_queue, queue])
    site.wait_until_workers_answer()
    store.freeze()
    results = [site.tasks.locked.apply_async((n,), queue=queue) for n in range(8)]
    wait_until(lambda: messages_in_broker(site, queue) == 0)
    assert site.app.control.cancel_consumer(queue, reply=True, limit=1, timeout=20)
    store.thaw()
    wait_until_in_store(results[-1:])

    rightful = site.start_worker(queues=queue)
    assert get_all(results) == list(range(8))
    # The first batch may have been on its way before the change.
    assert set(site.spans("locked").order("worker")[1:]) == {rightful.name}
    assert not worker.problems()


def test_plain_tasks_go_on_without_the_store_and_the_prefetch_recovers(open_site, make_redis):
    store = make_redis()
    site = open_site(
        antflow_store_url=store.url, worker_disable_prefetch=True, worker_eta_task_limit=2, **LATE
    )
    site.start_worker(concurrency=2)
    site.tasks.locked.delay().get(timeout=30)
    store.freeze()
    limited = [site.tasks.locked.delay(n) for n in range(12)]
    assert site.tasks.plain.delay("during").get(timeout=30) == "during"
    store.thaw()
    assert get_all(limited) == list(range(12))

    occupy(site, 2)
    site.tasks.plain.delay()
    wait_until(lambda: messages_in_broker(site) == 1)
    stays(lambda: messages_in_broker(site) == 1, 0.5)
