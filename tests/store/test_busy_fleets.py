"""What the store does when calls enter faster than workers can start them."""

from celery_antflow.limits.needs import Need
from celery_antflow.store.protocol import exchange
from celery_antflow.store.records import route
from tests.store.rig import BEAT, call, calls, mutex, rate, semaphore


def stamped(call_id, microseconds, sender="web"):
    sent = f"{1_800_000_000_000_000 + microseconds:016d}"
    return call(call_id, mutex(), on_conflict="latest", sent=sent, sender=sender)


def test_a_reply_counts_the_calls_that_lack_only_a_slot(rig):
    reply = rig.worker(slots=1).enter(*calls(3, mutex()), *calls(4, prefix="free"))
    assert (reply["ready"], len(reply["claims"]), reply["more"]) == (5, 1, True)


def test_latest_goes_by_the_order_of_sending(rig):
    worker = rig.worker()
    worker.enter(stamped("running", 1), stamped("newest", 4), stamped("late", 3))
    rig.finish_all()
    worker.enter(stamped("later still", 2))
    rig.assert_ends_clean()
    assert rig.started == ["running", "newest"]
    assert rig.fates == {"late": "superseded", "later still": "superseded"}


def test_a_sender_whose_clock_is_far_ahead_does_not_silence_the_others(rig):
    worker = rig.worker()
    worker.enter(stamped("ahead", 300_000_000, sender="wrong"))
    rig.finish_all()
    worker.enter(stamped("on time", 1))
    assert rig.started == ["ahead", "on time"]


def test_a_successor_waits_for_its_predecessor_and_is_skipped_for_any_other_holder(rig):
    worker = rig.worker()
    worker.enter(call("first", mutex()))
    worker.enter(call("next", mutex(), on_conflict="skip", after="first"))
    worker.enter(call("stranger", mutex(), on_conflict="skip", after="someone else"))
    rig.assert_ends_clean()
    assert (rig.started, rig.fates) == (["first", "next"], {"stranger": "skipped"})


def test_a_line_goes_by_arrival_at_that_line(rig):
    worker, db = rig.worker(slots=2), semaphore(2, "db")
    for who in "abc":
        worker.enter(*calls(40, semaphore(2, key=who), db, prefix=who))
    worker.enter(call("small", semaphore(2, key="small"), db))
    rig.assert_ends_clean()
    assert rig.started.index("small") == 6


def test_an_urgent_call_overtakes_those_that_have_passed_a_throttle(rig):
    needs = (semaphore(1), rate(5))
    worker = rig.worker()
    worker.enter(*calls(9, *needs, priority=5))
    worker.enter(call("urgent", *needs))
    worker.finish("c0")
    assert rig.started == ["c0", "urgent"]


def test_queues_take_turns_or_go_as_listed(rig):
    for order, expected in [({}, "b0 u0 b1 u1 b2"), ({"as_listed": True}, "u0 u1 b0 b1 b2")]:
        worker = rig.worker(slots=0, routes=["urgent", "bulk"], subscription={"order": order})
        worker.enter(*calls(3, prefix="b", route="bulk"), *calls(2, prefix="u", route="urgent"))
        worker.slots = 1
        rig.assert_ends_clean()
        assert rig.started[-5:] == expected.split()


def test_a_permit_is_lent_to_a_waiter_that_has_a_free_worker(rig):
    busy, free = rig.worker(slots=0, routes=["busy"]), rig.worker(routes=["free"])
    busy.enter(*calls(30, mutex(), route="busy"))
    free.enter(call("can run", mutex(), route="free"))
    rig.advance(200)
    assert rig.started == ["can run"]

    busy.slots = 1
    rig.settle()
    assert rig.started == ["can run"]
    rig.assert_ends_clean()
    assert rig.started[1:] == [f"c{n}" for n in range(30)]


def test_a_reply_is_bounded_in_bytes(redis_rig):
    rig, worker = redis_rig, redis_rig.worker(slots=0)
    worker.enter(*calls(8))
    store = rig.store
    store.client.hset(store.key("messages"), mapping={f"c{n}": b"x" * 600_000 for n in range(8)})
    reply = exchange(store.run, worker.name, worker.batch + 1, {"slots": 8})
    assert (len(reply["claims"]), reply["more"]) == (2, True)


def test_endings_are_reported_behind_any_number_that_are_for_other_workers(rig):
    frozen = rig.worker(slots=0, routes=["frozen"])
    worker = rig.worker(slots=0, routes=["alive"])
    worker.enter(call("holder", mutex(), route="alive"))
    frozen.die()
    worker.enter(*calls(40, mutex(), prefix="a", route="frozen", on_conflict="skip"))
    worker.enter(*calls(40, mutex(), prefix="z", route="alive", on_conflict="skip"))
    rig.settle()
    assert sorted(rig.fates) == sorted(f"z{n}" for n in range(40))


def test_queues_that_are_not_in_use_cost_nothing(redis_rig):
    def commands_for(routes):
        worker, client = redis_rig.worker(slots=2, routes=routes), redis_rig.store.client
        before = client.info("stats")["total_commands_processed"]
        for n in range(20):
            worker.enter(*calls(3, Need("task", "t", 2), prefix=f"{n}-", route=routes[-1]))
            redis_rig.finish_all()
        spent = client.info("stats")["total_commands_processed"] - before
        worker.close()
        return spent

    assert commands_for([f"q{n}" for n in range(200)]) < 1.2 * commands_for(["only"])


def test_a_running_call_whose_record_is_lost_gives_its_permit_back(rig):
    worker = rig.worker()
    worker.enter(*calls(2, mutex()))
    rig.store.client.hdel(rig.store.key("calls"), "c0")
    worker.finish("c0")
    rig.settle()
    assert rig.started == ["c0", "c1"]


def test_only_deliveries_that_the_call_may_have_caused_are_counted(rig):
    worker = rig.worker()
    worker.enter(call("c", mutex(), acks_late=True))
    counts = []
    for how in ("redeliver", "stopped", "lost", "reject", "requeue", "snooze"):
        worker.finish("c", how=how, **({"delay": 0} if how == "snooze" else {}))
        rig.advance(1)
        counts.append(worker.running["c"].get("deliveries", 0))
    assert counts == [1, 1, 2, 2, 2, 0]


def test_a_worker_takes_only_its_own_brokers_calls(rig):
    def worker_of(broker, slots):
        everyone = route("", "", broker)
        return rig.worker(
            slots, [route("g", "q", broker), everyone], subscription={"broker": everyone}
        )

    worker_of("production", 0).enter(call("c", route=route("g", "q", "production")))
    worker_of("staging", 4)
    rig.advance(BEAT)
    assert rig.started == []
    assert list(worker_of("production", 1).running) == ["c"]
