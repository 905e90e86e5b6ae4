"""Permits for `with` blocks, which wait in their own process."""

from celery_antflow.limits.needs import Need
from tests.store.rig import HOUR, LEASE, call, calls, mutex, rate, semaphore


def test_blocks_are_granted_in_order_through_their_inbox(rig):
    processes = [rig.process() for _ in range(3)]
    for n, process in enumerate(processes):
        process.hold(f"b{n}", mutex())
    assert rig.started == ["b0"]
    rig.assert_ends_clean()
    assert rig.started == ["b0", "b1", "b2"]


def test_a_request_sent_twice_takes_one_permit(rig):
    process = rig.process()
    process.hold("twice", semaphore(2), sends=2)
    process.hold("other", semaphore(2))
    assert list(process.running) == ["twice", "other"]


def test_a_block_that_tries_once_leaves_no_trace_and_learns_when_to_come_back(rig):
    process = rig.process()
    process.hold("first", rate(2, burst=1))
    waiting = process.hold("second", rate(2, burst=1), once=True)["waiting"]
    assert (waiting["limit"], round(waiting["retry_after"])) == ("rate:r", HOUR / 2)
    assert rig.record("second") is None


def test_a_running_block_takes_its_mutex_from_a_call_that_cannot_start(rig):
    slot = Need("task", "deploy", 1)
    worker, child = rig.worker(), rig.process()
    worker.enter(call("running", slot), call("waiter", mutex(), slot), call("later", mutex()))
    assert "grant" in child.hold("block", mutex())
    worker.finish("running")
    assert not worker.running
    rig.assert_ends_clean()
    assert rig.started == ["running", "block", "waiter", "later"]


def test_a_block_waits_for_a_call_that_has_started(rig):
    worker, process = rig.worker(), rig.process()
    worker.enter(call("c", mutex()))
    assert "waiting" in process.hold("block", mutex())
    worker.finish("c", how="snooze", delay=HOUR)
    rig.advance(HOUR)
    assert not process.running


def test_an_endless_supply_of_blocks_does_not_starve_a_call(rig):
    worker, process = rig.worker(), rig.process()
    process.hold("b0", mutex())
    worker.enter(call("c", mutex()))
    for n in range(3):
        process.hold(f"b{n + 1}", mutex())
        process.finish(f"b{n}")
        rig.settle()
    assert list(worker.running) == ["c"]
    assert worker.seats == 0


def test_a_call_passed_over_twice_has_a_seat_for_one_lease(rig):
    worker, _ = seat_a_call(rig)
    rig.advance(LEASE)
    assert worker.seats == 0
    rig.assert_ends_clean()
    assert rig.started[-1] == "c"


def test_a_seated_call_is_not_lost_with_its_worker(rig):
    worker, process = seat_a_call(rig)
    process.finish(*process.running)
    worker.close()
    assert list(rig.worker().running) == ["c"]


def overtake_until_seated(worker, process, limit):
    """The block `b0` has the limit. Two more pass the waiting call, and `b2` is left holding it."""
    for n in range(2):
        process.hold(f"b{n + 1}", limit)
        process.finish(f"b{n}")
        worker.rig.settle()
    assert worker.seats == 1


def seat_a_call(rig):
    worker, process = rig.worker(), rig.process()
    process.hold("b0", mutex())
    worker.enter(call("c", mutex()))
    overtake_until_seated(worker, process, mutex())
    return worker, process


def test_a_request_from_outside_a_task_joins_the_line_like_a_call(rig):
    worker, process = rig.worker(), rig.process()
    worker.enter(*calls(2, mutex()))
    process.hold("direct", mutex(), urgent=False)
    worker.enter(call("last", mutex()))
    rig.assert_ends_clean()
    assert rig.started == ["c0", "c1", "direct", "last"]


def test_an_audit_frees_the_holds_that_a_process_has_forgotten(rig):
    worker = rig.worker()
    worker.enter(call("c", mutex("c")))
    for name in ("forgotten", "known", "newer"):
        worker.hold(name, mutex(name))
    worker.beat(audit={"upto": 2, "known": {"known": True}})
    assert [name for name in ("c", "forgotten", "known", "newer") if not rig.record(name)] == [
        "forgotten"
    ]


def test_a_seated_call_leaves_its_ordered_key_to_its_own_retry(rig):
    def ordered(call_id, **fields):
        record = call(call_id, mutex(), semaphore(1), **fields)
        record["needs"][0].update(key=True, ordered=True)
        return record

    worker, process = rig.worker(slots=1), rig.process()
    process.hold("b0", semaphore(1))
    worker.enter(ordered("first"), ordered("second", priority=-1))
    overtake_until_seated(worker, process, semaphore(1))
    process.finish("b2")
    rig.settle()
    worker.enter(ordered("retry", task_id="first", retry=True))
    rig.assert_ends_clean()
    assert rig.started[-3:] == ["first", "retry", "second"]
