"""Policies that are each right alone must be right together. The specification covers every pair;
these are the cases that are worth reading."""

import pytest

from celery_antflow.store.records import tag
from tests.store.rig import BEAT, HOUR, call, calls, mutex, rate, semaphore
from tests.store.test_fair import sends
from tests.store.test_merging import send, unique


def latest(call_id, **fields):
    return call(call_id, mutex(), on_conflict="latest", **fields)


def test_an_older_call_on_a_busy_queue_never_runs_after_a_newer_one(rig):
    busy, idle = rig.worker(slots=0, routes=["busy"]), rig.worker(routes=["idle"])
    busy.enter(latest("1", route="busy"))
    idle.enter(latest("2", route="idle"))
    rig.advance(HOUR)
    busy.slots = 1
    rig.assert_ends_clean()
    assert rig.started == ["1", "2"]


def test_a_rejected_call_runs_again_only_until_a_newer_one_waits(rig):
    worker = rig.worker()
    worker.enter(latest("1"))
    worker.finish("1", how="reject")
    worker.enter(latest("2"))
    worker.finish("1", how="reject")
    rig.assert_ends_clean()
    assert (rig.started, rig.fates) == (["1", "1", "2"], {"1": "superseded"})


def test_a_newer_call_supersedes_one_whose_queue_has_no_worker(rig):
    rig.worker().enter(latest("1", route="nobody"), latest("2"))
    assert (rig.started, rig.fates) == (["2"], {"1": "superseded"})


@pytest.mark.parametrize("newer_comes", ["before the retry", "while it sleeps"])
def test_a_newer_call_supersedes_a_retry(rig, newer_comes):
    worker = rig.worker()
    records = [latest("2"), latest("1-retry", task_id="1", retry=True, delay=HOUR)]
    worker.enter(latest("1"))
    worker.enter(*(records if newer_comes == "before the retry" else reversed(records)))
    rig.finish_all()
    rig.advance(2 * HOUR)
    rig.assert_ends_clean()
    assert (rig.started, rig.fates) == (["1", "2"], {"1-retry": "superseded"})


def test_a_replacing_call_starts_only_once_the_running_one_has_stopped(rig):
    worker = rig.worker()
    worker.enter(call("1", mutex(), on_conflict="replace"))
    assert worker.enter(call("2", mutex(), on_conflict="replace"))["stop"] == ["1"]
    assert rig.started == ["1"]
    worker.finish("1", how="drop", fate="superseded")
    assert (rig.started, rig.fates) == (["1", "2"], {"1": "superseded"})


def test_a_retry_of_low_priority_ends_before_its_keys_next_call_starts(rig):
    worker = rig.worker()
    worker.enter(unique("a", rule="started", priority=5))
    send(rig, unique("b", rule="started"))
    send(rig, unique("a-retry", rule="started", retry=True, task_id="a", priority=5))
    rig.assert_ends_clean()
    assert rig.started == ["a", "a-retry", "b"]


@pytest.mark.parametrize("newcomer", [{"priority": -1}, {"fair": {"key": "b", "weight": 1}}])
def test_snoozing_pollers_do_not_keep_a_throttle_to_themselves(rig, newcomer):
    throttle, worker = rate(10, burst=1), rig.worker(slots=20)
    worker.enter(*sends("pollers", 10, throttle))
    for turn in range(40):
        if turn == 30:
            worker.enter(call("newcomer", throttle, **newcomer))
        worker.finish(*set(worker.running) - {"newcomer"}, how="snooze", delay=1000)
        rig.advance(HOUR // 10)
    assert rig.started.index("newcomer") <= 33


def test_no_number_of_blocked_calls_hides_one_that_can_run(redis_rig):
    rig, worker = redis_rig, redis_rig.worker(slots=1000)

    def commands_beside(keys):
        for key in keys:
            worker.enter(*calls(2, semaphore(1, key=str(key), per_worker=True), prefix=f"{key}-"))
        rig.settle()
        rig.store.client.config_resetstat()
        worker.enter(call(f"beside {keys}"))
        assert f"beside {keys}" in worker.running
        return rig.store.client.info("stats")["total_commands_processed"]

    assert commands_beside(range(10)) == commands_beside(range(10, 300))
    rig.assert_ends_clean()
    assert len(rig.started) == 602


def test_nothing_starts_under_a_paused_limit_not_even_its_snoozing_holder(rig):
    worker = rig.worker()
    worker.enter(*calls(2, mutex()))
    worker.finish("c0", how="snooze", delay=1000)
    rig.override("mutex:m", paused=True)
    rig.advance(HOUR)
    assert rig.started == ["c0"]
    rig.override("mutex:m", paused=False)
    rig.assert_ends_clean()
    assert rig.started == ["c0", "c0", "c1"]


@pytest.mark.parametrize("scope", [{}, {"per_worker": True}])
def test_heavy_calls_wait_out_an_operators_size_and_light_ones_go_on(rig, scope):
    worker = rig.worker()
    rig.override("semaphore:s", size=4, lasts=HOUR)
    worker.enter(*calls(2, semaphore(10, cost=6, **scope)), call("light", semaphore(10, **scope)))
    rig.finish_all()
    assert (rig.started, rig.fates) == (["light"], {})
    rig.advance(HOUR)
    rig.assert_ends_clean()
    assert rig.started == ["light", "c0", "c1"]


def test_a_lease_that_is_closed_counts_no_crash_however_many_calls_it_had(redis_rig):
    rig, worker = redis_rig, redis_rig.worker(slots=60)
    worker.enter(*calls(60, acks_late=True))
    worker.close()
    heir = rig.worker(slots=60)
    rig.settle()
    assert [grant.get("deliveries") for grant in heir.running.values()] == [None] * 60


def test_evicting_every_key_with_a_ttl_changes_no_result(redis_rig):
    rig, worker = redis_rig, redis_rig.worker(slots=10)
    once = call("once", copy_window=HOUR)
    worker.enter(*calls(5, rate(5)), once, call("stranded", route="nobody"))
    worker.enter(unique("remembered", merge={"period": HOUR}))
    rig.finish_all()
    rig.tidy()
    client = rig.store.client
    client.delete("none", *(key for key in client.scan_iter() if client.pttl(key) > 0))

    assert worker.enter(call("sixth", rate(5)), once)["entered"] == [True, False]
    assert not worker.running
    assert send(rig, unique("repeat", merge={"period": HOUR})) == "remembered"
    assert list(rig.worker(routes=["nobody"]).running) == ["stranded"]


def busy_store(rig):
    """Fill every kind of key. Return a worker that is alive, beside one that has died."""
    dead, worker = rig.worker(slots=1), rig.worker(slots=2)
    dead.enter(call("lost", mutex("dead"), acks_late=True))
    dead.die()
    gpu = semaphore(1, "gpu", per_worker=True)
    worker.enter(*calls(3, mutex(), copy_window=HOUR), call("other", mutex(), route="other"))
    worker.enter(*calls(3, gpu, prefix="gpu"), *sends("a", 3, semaphore(2)), latest("latest"))
    worker.enter(call("later", delay=HOUR), call("gone", tags=[tag("task", "gone")]))
    rig.override("semaphore:unused", size=3)
    rig.advance(BEAT)
    return worker


@pytest.mark.parametrize("harm", ["missing", "garbled"])
@pytest.mark.slow
def test_any_one_missing_or_damaged_key_harms_only_its_owner(make_rig, shared_redis, harm):
    client = shared_redis.client

    def start():
        client.flushall()
        rig = make_rig(shared_redis.url)
        worker = busy_store(rig)
        return rig, worker, sorted(client.keys())

    for number in range(len(start()[2])):
        rig, worker, keys = start()
        client.delete(keys[number])
        if harm == "garbled":
            client.set(keys[number], "{")
        if ":inbox:" in keys[number] or keys[number].endswith(":messages"):
            continue  # A worker reads these itself, and the rig insists that they are whole.
        worker.finish(*worker.running)
        if worker.is_lost:
            worker.die()
        newcomer = rig.worker(routes=["new"])
        for _ in range(8):
            rig.advance(BEAT)
        newcomer.enter(*calls(2, mutex("new"), prefix="new", route="new"))
        rig.finish_all()
        assert {"new0", "new1"} <= set(rig.started), keys[number]
        assert not newcomer.is_lost, keys[number]


def test_a_dead_workers_missing_record_is_reported_and_its_calls_come_back(rig):
    dead, peer = rig.worker(), rig.worker()
    dead.enter(call("c", mutex(), acks_late=True))
    dead.die()
    rig.store.client.delete(rig.store.key(f"lease:{dead.name}"))
    reports = []
    for _ in range(6):
        rig.now += BEAT
        reports += peer.beat().get("damage", [])
    rig.assert_ends_clean()
    assert reports == [f"The store's record of the lease {dead.name} was missing or damaged."]
    assert rig.started == ["c", "c"]


def test_a_limit_that_has_lost_its_record_is_still_not_passed(rig):
    worker = rig.worker()
    worker.enter(*calls(2, mutex()))
    rig.store.client.delete(rig.store.key("limit:mutex:m"))
    worker.enter(call("c2", mutex()))
    assert rig.started == ["c0"]
    rig.assert_ends_clean()
    assert rig.started == ["c0", "c1", "c2"]


def test_a_call_whose_key_a_block_has_used_still_goes_before_a_more_urgent_rival(rig):
    worker, process = rig.worker(slots=0), rig.process()
    worker.enter(latest("1", priority=9), latest("2", priority=-9))
    process.hold("block", mutex())
    worker.slots = 1
    rig.settle()
    rig.assert_ends_clean()
    assert rig.started == ["block", "1", "2"]


def test_a_busy_queue_lends_nothing_to_itself(rig):
    worker = rig.worker(slots=0)
    worker.enter(*calls(2, mutex()), latest("least urgent", priority=9))
    rig.advance(HOUR)
    worker.slots = 1
    rig.assert_ends_clean()
    assert rig.started == ["c0", "c1", "least urgent"]
