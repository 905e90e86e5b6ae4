"""What the store keeps after a call has ended: remembered keys, and failed calls."""

import json
import uuid

import pytest

from celery_antflow.store.records import tag
from tests.store.rig import HOUR, call, calls, mutex
from tests.store.test_merging import send, unique

ERROR = json.dumps({"type": "ValueError", "message": "no"})


def remembering(call_id, **merge):
    return unique(call_id, merge={"period": HOUR, **merge})


def failed(rig):
    return [it.decode() for it in rig.store.client.zrange(rig.store.key("failed-order"), 0, -1)]


def test_a_key_is_remembered_for_its_period_from_the_sending(rig):
    rig.worker()
    send(rig, remembering("a"))
    rig.advance(HOUR // 2)
    rig.finish_all()
    assert send(rig, remembering("b")) == "a"
    rig.advance(HOUR // 2)
    assert send(rig, remembering("c")) == "c"
    rig.assert_ends_clean()
    rig.assert_forgets_all()


@pytest.mark.parametrize("how", ["fails", "is revoked"])
def test_a_call_that_does_not_succeed_frees_its_key(rig, how):
    worker = rig.worker()
    worker.enter(remembering("a"))
    if how == "fails":
        worker.finish("a", error=ERROR)
    else:
        rig.store.call("drop", {"tag": tag("task", "a")})
    assert send(rig, remembering("b")) == "b"


def test_a_send_that_wants_a_result_does_not_join_a_call_that_stored_none(rig):
    rig.worker()
    send(rig, remembering("a", ignores_result=True))
    rig.finish_all()
    assert send(rig, remembering("b", ignores_result=True)) == "a"
    assert send(rig, remembering("c")) == "c"
    rig.finish_all()
    assert send(rig, remembering("d")) == "c"


@pytest.mark.parametrize("conflict", ["latest", "replace"])
@pytest.mark.parametrize("newer_comes", ["before the failure", "after it", "never"])
def test_a_failed_call_runs_again_only_if_it_is_still_the_newest(rig, conflict, newer_comes):
    worker, key = rig.worker(), mutex("m")
    worker.enter(call("old", key, conflict=conflict))
    if newer_comes == "before the failure":
        worker.enter(call("new", key, conflict=conflict))
    worker.finish("old", error=ERROR, keep_for=100 * HOUR)
    if newer_comes == "after it":
        worker.enter(call("new", key, conflict=conflict))
    rig.finish_all()
    rig.advance(50 * HOUR)
    worker.enter(call("again", key, conflict=conflict, task_id="old", resent=True))
    rig.assert_ends_clean()
    assert rig.started == ["old", "again" if newer_comes == "never" else "new"]


def test_a_remembered_key_takes_under_300_bytes(redis_rig):
    rig, worker, count = redis_rig, redis_rig.worker(slots=50), 2000
    for start in range(0, count, 50):
        ids = [str(uuid.uuid4()) for _ in range(50)]
        worker.enter(*(remembering(it, tag=tag(start, it)) for it in ids))
    client = rig.store.client
    keys = map(rig.store.key, ["memory", "memory-expiry"])
    assert client.hlen(rig.store.key("memory")) == count
    assert sum(client.memory_usage(key, samples=0) for key in keys) < 300 * count


def test_a_failed_call_is_kept_for_its_time_and_a_success_is_not(rig):
    worker = rig.worker()
    worker.enter(*calls(2))
    worker.finish("c0")
    worker.finish("c1", error=ERROR, keep_for=HOUR)
    rig.assert_ends_clean()
    assert failed(rig) == ["c1"]
    rig.now += HOUR
    rig.tidy()
    assert rig.lasting_keys() == []


@pytest.mark.slow
def test_the_oldest_failed_calls_go_first_past_ten_thousand(redis_rig):
    rig, worker = redis_rig, redis_rig.worker(slots=50)
    for start in range(0, 10_100, 50):
        rig.now += 1
        worker.enter(*(call(f"c{n:05}") for n in range(start, start + 50)))
        worker.finish(*worker.running, error=ERROR, keep_for=HOUR)
    assert failed(rig) == [f"c{n:05}" for n in range(100, 10_100)]


def test_failed_calls_take_at_most_an_eighth_of_a_small_store(make_rig, make_redis):
    rig = make_rig(make_redis(maxmemory="16mb").url)
    worker = rig.worker()
    for n in range(30):
        rig.now += 1
        worker.enter(call(f"c{n}"))
        rig.store.client.hset(rig.store.key("messages"), f"c{n}", b"x" * 500_000)
        worker.finish(f"c{n}", error=ERROR, keep_for=HOUR)
    assert failed(rig) == ["c26", "c27", "c28", "c29"]
