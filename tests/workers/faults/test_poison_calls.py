"""One call that kills what runs it, or that the store cannot read, harms only itself."""

import json

import pytest
from celery import chord

from celery_antflow import AntflowError, TooManyDeliveries
from celery_antflow.apps import store_for
from tests.harness import Site, get_all, latch
from tests.workers.busy.helpers import wait_until_in_store


@pytest.fixture(scope="module")
def site():
    with Site("busy") as site:
        site.start_worker(concurrency=2)
        yield site


def test_a_call_that_kills_its_process_fails_at_the_cap_and_the_line_moves_on(site):
    tasks = site.tasks
    poison = tasks.kills_its_process.si().on_error(tasks.note_error.s())
    result = chord([poison], tasks.plain.si()).delay()
    site.wait_for_spans(1, "poison")
    assert tasks.locked.delay("next").get(timeout=60) == "next"
    with pytest.raises(TooManyDeliveries, match="was started 3 times"):
        result.get(timeout=30)
    assert len(site.spans("poison")) == 3
    assert "TooManyDeliveries" in site.wait_for_spans(1, "errback").order("error")
    site.assert_no_leaks()


def test_the_cap_needs_no_other_limit(site):
    with pytest.raises(TooManyDeliveries):
        site.tasks.kills_its_process_under_no_limit.delay().get(timeout=60)
    assert len(site.spans("poison")) == 2


def test_a_call_that_asks_to_be_requeued_is_not_counted_and_lets_others_by(site):
    rejecter = site.tasks.rejects_until_open.delay()
    site.wait_for_spans(4, "rejecter")
    assert site.tasks.locked.delay("other").get(timeout=30) == "other"
    latch().open()
    rejecter.get(timeout=30)


@pytest.mark.parametrize("damage", ["missing", "not JSON", "wrong needs"])
def test_a_call_with_a_damaged_record_fails_and_the_rest_go_on(site, damage):
    store = store_for(site.app)
    holder = site.tasks.locked.delay("holder", wait="go")
    site.wait_for_spans(1, "locked")
    [damaged] = wait_until_in_store([site.tasks.locked.delay("damaged")])
    calls = store.client.hgetall(store.key("calls"))
    [call_id] = [key for key, stored in calls.items() if damaged.id.encode() in stored]
    rest = wait_until_in_store([site.tasks.locked.delay(n) for n in range(3)])
    if damage == "missing":
        store.client.hdel(store.key("calls"), call_id)
    elif damage == "not JSON":
        store.client.hset(store.key("calls"), call_id, "{")
    else:
        record = {**json.loads(calls[call_id]), "needs": [{"id": 7}]}
        store.client.hset(store.key("calls"), call_id, json.dumps(record))
    latch().open()
    assert get_all([holder, *rest]) == ["holder", 0, 1, 2]
    with pytest.raises(AntflowError, match="is unusable"):
        damaged.get(timeout=30)
    site.assert_no_leaks()


@pytest.mark.slow
def test_a_call_that_kills_whole_workers_fails_at_the_cap_and_a_bystander_does_not(make_site):
    site = make_site("busy", antflow_lease=3)
    worker = site.start_worker(pool="threads")
    poison, bystander = site.tasks.kills_its_worker.delay(), site.tasks.bystander.delay()
    site.wait_for_spans(1, "bystander")
    latch("others have started").open()
    for _ in range(2):
        worker.wait()
        worker = site.start_worker(pool="threads", wait=False)
    with pytest.raises(TooManyDeliveries):
        poison.get(timeout=60)
    bystander.get(timeout=30)
    assert len(site.spans("poison")) == 2
