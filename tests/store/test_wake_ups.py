"""A ready call reaches a worker that can take it, and no other worker is disturbed."""

from tests.store.rig import BEAT, HOUR, call, calls, mutex, semaphore


def woken(*workers):
    return [worker for worker in workers if worker.read_inbox() and worker.is_woken]


def test_one_ready_call_wakes_one_worker_of_its_route(rig):
    full = rig.worker(slots=0)
    peers, stranger = [rig.worker(), rig.worker()], rig.worker(routes=["other"])
    full.enter(call("c"))
    assert len(woken(*peers)) == 1
    assert not woken(full, stranger)


def test_a_call_that_its_worker_takes_wakes_nobody(rig):
    workers = [rig.worker(), rig.worker()]
    workers[0].enter(*calls(2, mutex()))
    workers[0].finish("c0")
    assert not woken(*workers)


def test_busy_workers_pass_a_wake_up_on(rig):
    busy = [rig.worker(slots=0) for _ in range(3)]
    free = rig.worker()
    busy[0].enter(call("c"))
    rig.settle()
    assert list(free.running) == ["c"]


def test_a_wake_up_that_is_lost_on_its_way_is_sent_again_at_the_next_beat(rig):
    worker, holder = rig.worker(), rig.process()
    holder.hold("block", mutex())
    worker.enter(call("c", mutex()))
    holder.finish("block")
    assert rig.store.client.delete(rig.store.key(f"inbox:{worker.name}"))
    rig.advance(BEAT)
    assert list(worker.running) == ["c"]


def test_a_wake_up_that_went_to_a_frozen_worker_goes_to_a_peer_at_the_next_beat(rig):
    frozen, peer, holder = rig.worker(), rig.worker(), rig.process()
    holder.hold("block", mutex())
    peer.enter(call("c", mutex()))
    frozen.die()
    holder.finish("block")
    rig.settle()
    assert not peer.running
    rig.advance(BEAT)
    assert list(peer.running) == ["c"]


def test_a_worker_hears_when_a_block_frees_its_own_semaphore(rig):
    gpu = semaphore(1, per_worker=True)
    worker = rig.worker()
    child = rig.process(node=worker.name)
    child.hold("block", gpu)
    worker.enter(call("c", gpu))
    rig.settle()
    assert not worker.running
    child.finish("block")
    rig.settle()
    assert list(worker.running) == ["c"]


def test_a_worker_that_stops_consuming_hands_its_wake_up_on(rig):
    leaving, peer, holder = rig.worker(), rig.worker(), rig.process()
    holder.hold("block", mutex())
    peer.enter(call("c", mutex()))
    holder.finish("block")
    assert woken(leaving, peer) == [leaving]
    leaving.exchange(routes=[])
    rig.settle()
    assert list(peer.running) == ["c"]


def test_only_one_lease_minds_the_timers_and_another_takes_over_when_it_closes(rig):
    first, second = rig.worker(), rig.worker()
    first.enter(call("c", delay=HOUR))
    assert "due" not in second.beat()
    assert first.beat()["due"] == HOUR
    first.close()
    rig.advance(HOUR)
    assert list(second.running) == ["c"]


def test_a_worker_that_stops_consuming_hands_a_dropped_call_on(rig):
    leaving, peer = rig.worker(), rig.worker(routes=["other"])
    peer.enter(call("holder", mutex(), route="other"), call("c", mutex(), on_conflict="skip"))
    leaving.exchange(routes=[])
    rig.settle()
    assert rig.fates == {"c": "skipped"}


def test_dropped_calls_behind_those_of_another_route_are_reported_at_once(rig):
    ours, theirs = rig.worker(routes=["ours"]), rig.worker(routes=["theirs"])
    theirs.enter(call("holder", mutex(), route="theirs"))
    ours.enter(*calls(40, mutex(), route="theirs", on_conflict="skip"))
    rig.now += 1
    ours.enter(call("last", mutex(), route="ours", on_conflict="skip"))
    rig.settle()
    assert len(rig.fates) == 41
