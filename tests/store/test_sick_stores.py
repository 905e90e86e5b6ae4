"""A store that is full, wiped, or of another format."""

import json

import pytest

from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.records import need_record
from tests.store.rig import call, calls, mutex, rate


@pytest.fixture
def fill_store(shared_redis):
    yield lambda is_full=True: shared_redis.client.config_set("maxmemory", int(is_full))
    shared_redis.client.config_set("maxmemory", 0)


def test_a_full_store_refuses_new_calls_and_lets_those_it_has_finish(redis_rig, fill_store):
    worker = redis_rig.worker()
    worker.enter(*calls(256, mutex()))
    fill_store()
    reply = worker.enter(call("refused", mutex()))
    assert "OOM" in reply["refusal"]
    assert not reply["entered"]
    assert "lost" not in worker.beat()
    redis_rig.worker()
    redis_rig.finish_all()
    fill_store(False)
    assert worker.enter(call("refused", mutex()))["entered"] == [True]
    assert redis_rig.started == [*(f"c{n}" for n in range(256)), "refused"]


def test_a_store_that_the_broker_has_filled_still_takes_a_few_calls(redis_rig, fill_store):
    worker = redis_rig.worker()
    fill_store()
    assert worker.enter(call("c", mutex()))["entered"] == [True]
    redis_rig.assert_ends_clean()


def test_a_full_store_serves_the_blocks_of_running_tasks_alone(redis_rig, fill_store):
    outsider, child = redis_rig.process(), redis_rig.process(child="worker/1")
    outsider.hold("before", mutex())
    fill_store()
    with pytest.raises(StoreUnavailable, match="is full"):
        outsider.hold("refused", mutex("other"))
    assert redis_rig.store.run("take_rates", {"needs": [need_record(rate(1))]}) is None
    outsider.finish("before")
    assert "grant" in child.hold("in a child", mutex())
    assert "grant" in outsider.hold("in a task", rate(1), task_id="t")
    redis_rig.assert_ends_clean()


def test_a_wiped_store_tells_each_process_that_its_lease_is_lost(rig):
    worker, process = rig.worker(), rig.process()
    worker.enter(call("c", mutex()))
    rig.store.client.flushall()
    assert worker.finish("c")["lost"]
    assert worker.beat() == process.hold("b", mutex()) == {"lost": True}
    assert rig.lasting_keys() == []


def test_flushed_scripts_are_loaded_again(redis_rig, shared_redis):
    worker = redis_rig.worker()
    worker.enter(*calls(2, mutex()))
    shared_redis.client.script_flush()
    worker.finish("c0")
    assert list(worker.running) == ["c1"]


@pytest.mark.parametrize(
    "script", ["adjust_rate", "beat", "close", "exchange", "hold", "release", "take_rates"]
)
def test_a_later_format_is_named_and_left_alone(rig, script):
    meta = f"antflow:{{{rig.store.settings.namespace}}}:meta"
    rig.store.client.set(meta, json.dumps({"format": 3}))
    with pytest.raises(StoreUnavailable, match="in format 3, and this release reads format 2"):
        rig.store.run(script, {"lease": "w"})
    assert rig.lasting_keys() == [meta]
