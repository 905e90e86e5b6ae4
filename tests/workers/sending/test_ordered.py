"""`ordered=True`: nothing lets a later call pass."""

import random

import pytest
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_antflow import ConfigurationError, StoreUnavailable, status
from celery_antflow.send import producer
from tests.harness import Proxy, get_all, latch, wait_until


def test_order_holds_through_retries_priorities_queues_and_a_killed_worker(make_site):
    site = make_site("sending", antflow_lease=3, antflow_send_timeout=30)
    task, chance = site.tasks.stubborn, random.Random(0)
    doomed = site.start_worker(pool="threads", queues="first")
    results = [task.apply_async([0, -1, 1, "go"], queue="first")]
    for dead in ("dead", "also dead"):
        task.delay(dead, 0, 99), task.delay(dead, 1)
    sent = {key: [] for key in range(5)}
    sent[0] += [-1, -1]
    for value in range(10):
        for key, values in sent.items():
            attempts = chance.choice([1, 1, 2])
            options = {
                "priority": chance.randrange(10),
                "queue": chance.choice(["celery", "other"]),
                "countdown": chance.choice([None, None, 0.2]),
            }
            results.append(task.apply_async([key, value, attempts], **options))
            values.extend([value] * attempts)
    site.wait_for_spans(1, "work")
    doomed.kill()
    latch().open()
    site.start_workers(2, pool="threads", queues="celery,other,first")
    get_all(results, timeout=60)
    ran = {key: spans.order("value") for key, spans in site.spans("work").by("key").items()}
    assert ran == {**sent, "dead": [0], "also dead": [0]}


def test_order_holds_through_a_stalled_store_and_lost_replies(
    make_site, make_redis, closing, elsewhere, caplog, monkeypatch
):
    store = make_redis()
    proxy = closing(Proxy(store))
    site = make_site("sending", antflow_store_url=proxy.url, antflow_send_timeout=0.5)
    task = site.tasks.stubborn
    site.start_worker(pool="threads", settings={"antflow_store_url": store.url})
    worker = site.workers[0]
    results = [task.delay("k", 0, 2, "go")]
    site.wait_for_spans(1, "work")
    store.freeze()
    stalled = elsewhere(lambda: task.delay("k", 1).id)
    latch().open()
    wait_until(lambda: all("ordered call waits" in log for log in (caplog.text, worker.log)))
    store.thaw()
    results.append(site.app.AsyncResult(stalled.result(30)))
    proxy.drop_replies(3, b"o-k")
    results += [task.delay("k", value) for value in (2, 3)]
    assert get_all(results) == [0, 1, 2, 3]
    assert site.spans("work").order("value") == [0, 0, 1, 2, 3]

    monkeypatch.setattr(producer, "ORDERED_PATIENCE", 0.1)
    store.freeze()
    with pytest.raises(StoreUnavailable):
        task.delay("k", 4)
    store.thaw()
    assert site.redis.client.llen("celery") == 0


@pytest.fixture
def site(make_site):
    return make_site("sending", antflow_send_timeout=30)


def test_a_call_that_waits_for_its_unique_key_keeps_its_place(site):
    task = site.tasks.ordered
    results = [task.delay("k", 0), task.apply_async(["k", 0], task_id="mine"), task.delay("k", 1)]
    assert [status(result.id).position for result in results[1:]] == [1, 2]


def test_a_call_that_cannot_go_to_the_store_is_refused(site):
    site.app.conf.task_queues = [Queue("celery"), Broadcast("everyone")]
    for message, key, options in [
        ("exactly one queue", "k", {"queue": "everyone"}),
        ("exactly one mutex", "k", {"mutex": "another"}),
        ("the bound is 1,024", "k" * 2000, {}),
        ("another broker", "k", {"connection": site.app.connection_for_write("memory://")}),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            site.tasks.ordered.apply_async([key], **options)
    assert site.redis.client.llen("celery") == 0


def test_a_countdown_on_a_quorum_queue_is_waited_out_in_the_store(site, monkeypatch):
    site.app.conf.task_queues = [Queue("hooks", Exchange("topics", type="topic"), "hooks")]
    monkeypatch.setattr("celery.app.base.detect_quorum_queues", lambda *_: (True, "hooks"))
    result = site.tasks.ordered.apply_async(["k"], queue="hooks", countdown=60)
    assert status(result.id).queue == "hooks"
