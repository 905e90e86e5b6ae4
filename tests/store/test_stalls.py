"""A call whose queue has no worker must not hold up calls that could run."""

from tests.store.rig import HOUR, call, calls, mutex, semaphore


def test_a_stalled_call_gives_way_and_keeps_its_turn(rig):
    worker = rig.worker()
    worker.enter(call("stalled", mutex(), route="empty"), *calls(2, mutex()))
    rig.advance(100)
    assert list(worker.running) == ["c0"]
    rig.worker(routes=["empty"])
    rig.assert_ends_clean()
    assert rig.started == ["c0", "stalled", "c1"]


def test_ready_calls_give_way_when_their_last_worker_leaves(redis_rig):
    leaving, worker = redis_rig.worker(slots=0, routes=["other"]), redis_rig.worker(slots=200)
    leaving.enter(*calls(120, semaphore(120), route="other", prefix="stalled"))
    worker.enter(*calls(120, semaphore(120)))
    assert not worker.running
    leaving.close()
    redis_rig.advance(100)
    assert len(worker.running) == 120


def test_a_stalled_call_gives_way_when_a_waiters_queue_gets_a_worker(rig):
    last = rig.worker(slots=0, routes=["a", "b"])
    last.enter(call("a", mutex(), route="a"), call("b", mutex(), route="b"))
    last.close()
    worker = rig.worker(routes=["b"])
    rig.advance(100)
    assert list(worker.running) == ["b"]


def test_a_stalled_call_gives_way_to_a_waiter_that_holds_up_one_that_could_run(rig):
    worker = rig.worker()
    worker.enter(
        call("stalled", semaphore(1), route="empty"),
        call("between", mutex(), semaphore(1), route="empty"),
        call("runnable", mutex()),
    )
    rig.advance(100)
    assert list(worker.running) == ["runnable"]


def test_a_line_stays_as_it_is_while_nobody_in_it_could_run(rig):
    rig.worker().enter(*calls(3, mutex(), route="empty"))
    rig.advance(HOUR)
    assert [rig.record(f"c{n}")["state"] for n in range(3)] == ["ready", "waiting", "waiting"]


def test_a_snoozing_call_never_gives_way(rig):
    leaving, worker = rig.worker(routes=["other"]), rig.worker()
    leaving.enter(call("poller", mutex(), route="other"), call("waiter", mutex()))
    leaving.finish("poller", how="snooze", delay=HOUR)
    leaving.close()
    rig.advance(2 * HOUR)
    assert not worker.running
    rig.worker(routes=["other"])
    rig.assert_ends_clean()
    assert rig.started == ["poller", "poller", "waiter"]


def test_any_worker_reports_a_dropped_call_whose_queue_has_none(rig):
    rig.worker().enter(call("c", route="empty", timeout=HOUR, timeout_fate="expired"))
    rig.advance(HOUR)
    assert rig.fates == {"c": "expired"}
