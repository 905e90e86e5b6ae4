"""Deaths, outages and messages that come twice."""

import pytest

from celery_antflow.store.records import need_record
from tests.store.rig import BEAT, HOUR, LEASE, call, calls, mutex, rate, semaphore


def test_a_dead_workers_late_calls_go_back_to_the_front_and_its_early_ones_fail(rig):
    dead, peer = rig.worker(), rig.worker()
    dead.enter(call("late", mutex(), acks_late=True), call("early", semaphore(1)))
    dead.enter(call("behind late", mutex()), call("behind early", semaphore(1)))
    dead.die()
    rig.advance(LEASE - 1)
    assert not peer.running
    rig.advance(1)
    assert set(peer.running) == {"late", "behind early"}
    assert peer.running["late"]["again"]
    assert rig.fates == {"early": "lost"}
    rig.assert_ends_clean()


def test_a_healthy_call_keeps_its_permit_through_many_leases_and_a_warm_shutdown(rig):
    stopping, peer = rig.worker(), rig.worker()
    stopping.enter(*calls(2, mutex()))
    stopping.exchange(routes=[])
    rig.advance(3 * LEASE)
    assert not peer.running
    stopping.finish("c0")
    rig.settle()
    assert list(peer.running) == ["c1"]


def test_a_worker_that_wakes_after_its_lease_cannot_free_the_next_holders_permit(rig):
    frozen, peer = rig.worker(), rig.worker()
    frozen.enter(*calls(2, mutex(), acks_late=True))
    frozen.die()
    rig.advance(LEASE)
    stale = {"id": "c0", "token": frozen.running["c0"]["token"], "how": "done"}
    assert frozen.beat() == {"lost": True}
    assert frozen.exchange(leave=[stale])["lost"]
    rig.worker().exchange(leave=[stale])
    assert rig.started == ["c0", "c0"]
    assert int(peer.running["c0"]["token"]) > int(stale["token"])


def test_after_an_outage_nobody_is_reaped_until_peers_could_have_renewed(rig):
    slow, dead, quick = rig.worker(), rig.worker(), rig.worker()
    slow.enter(call("slow", mutex("slow")))
    dead.enter(call("dead", mutex("dead")))
    slow.die()
    dead.die()
    rig.now += 3 * LEASE
    rig.advance(LEASE / 2 - 1)
    assert "lost" not in slow.beat()
    rig.processes.append(slow)
    rig.advance(1)
    assert rig.fates == {"dead": "lost"}
    assert not quick.is_lost


def test_all_the_processes_of_a_lost_machine_are_reaped_at_one_beat(redis_rig):
    rig, worker = redis_rig, redis_rig.worker()
    for n in range(150):
        process = rig.process()
        process.hold(f"b{n}", semaphore(150))
        process.die()
    worker.enter(call("all", semaphore(150, cost=150)))
    rig.advance(LEASE)
    assert list(worker.running) == ["all"]


def test_a_worker_frees_the_holds_of_its_dead_child_at_once(rig):
    worker, child = rig.worker(), rig.process(child="worker/123")
    child.hold("block", mutex())
    worker.enter(call("c", mutex()))
    child.die()
    worker.exchange(bury=["worker/123", "worker/unknown"])
    assert list(worker.running) == ["c"]
    rig.assert_ends_clean()


def test_a_dropped_call_is_reported_again_if_its_reporter_dies(rig):
    dead = rig.worker()
    dead.enter(*calls(2, mutex(), on_conflict="skip", acks_late=True))
    dead.die()
    peer = rig.worker()
    rig.grants.clear()
    rig.advance(LEASE)
    assert (rig.fates, list(peer.running)) == ({"c1": "skipped"}, ["c0"])


def test_a_batch_sent_again_gets_the_same_reply_and_changes_nothing(rig):
    worker = rig.worker()
    assert worker.enter(*calls(3, mutex()), sends=3)["entered"] == [True] * 3
    worker.finish("c0", sends=3)
    assert rig.started == ["c0", "c1"]
    rig.assert_ends_clean()


@pytest.mark.parametrize("stage", ["waiting", "running", "finished"])
def test_a_call_that_the_broker_delivers_again_runs_once(rig, stage):
    worker, record = rig.worker(), call("c", mutex(), copy_window=HOUR)
    worker.enter(call("first", mutex()), record)
    for call_id in {"waiting": [], "running": ["first"], "finished": ["first", "c"]}[stage]:
        worker.finish(call_id)
    for _ in range(2):
        assert rig.worker().enter(record)["entered"] == [False]
        worker.exchange(confirm=["c"])
        rig.finish_all()
    rig.assert_ends_clean()
    assert rig.started == ["first", "c"]


@pytest.mark.parametrize("confirms_first", [True, False])
def test_a_confirmed_ack_leaves_no_tombstone(rig, confirms_first):
    worker = rig.worker()
    worker.enter(call("c", mutex(), copy_window=HOUR))
    worker.exchange(confirm=["c"] if confirms_first else [])
    worker.finish("c")
    worker.exchange(confirm=[] if confirms_first else ["c"])
    assert not rig.store.client.exists(rig.store.key("tombstones"))


def tokens_of_one_of_each(rig):
    worker, process = rig.worker(), rig.process()
    worker.enter(call("c", mutex()))
    process.hold("b", mutex())
    rig.assert_ends_clean()
    tokens = [grant["token"] for grant in rig.grants]
    rig.grants.clear()
    spending = {"needs": [need_record(rate(99))], "token": True}
    tokens += [rig.store.run("take_rates", spending) for _ in range(2)]
    return [int(token) for token in tokens]


def test_tokens_grow_while_the_clock_stands_or_goes_back_and_after_a_wipe(rig):
    tokens = tokens_of_one_of_each(rig)
    rig.now -= BEAT
    tokens += tokens_of_one_of_each(rig)
    rig.now += BEAT + 1
    rig.store.client.flushall()
    tokens += tokens_of_one_of_each(rig)
    assert tokens == sorted(set(tokens))


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_worker_that_was_thought_dead_gets_back_the_call_that_it_still_runs(rig, acks_late):
    record = call("c", semaphore(1), acks_late=acks_late)
    away, peer = rig.worker(), rig.worker(slots=0)
    away.enter(record)
    token = away.running["c"]["token"]
    away.die()
    rig.advance(LEASE - 1)
    peer.exchange(routes=[])
    rig.advance(1)
    back = rig.worker(slots=0, routes=[])
    assert rig.record("c")["state"] != "running"

    for _ in range(2):
        assert back.exchange(reclaim=[{**record, "token": token}])["reclaimed"] == {"c": token}

    assert "grant" not in back.hold("block", semaphore(1), once=True)
