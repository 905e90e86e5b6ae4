"""`Fair` in the store's lines: shares, order, and what it leaves behind."""

import itertools
import random
from collections import Counter

import pytest

from celery_antflow.store.overview import Overview
from tests.store.rig import HOUR, call, calls, mutex, rate, semaphore
from tests.store.test_merging import send

#: Where the calls wait.
LINES = {
    "no limit": (),
    "semaphore": (semaphore(1),),
    "throttle": (rate(60, burst=1),),
    "semaphore and throttle": (semaphore(2), rate(60, burst=1)),
    "wide semaphore": (semaphore(200),),
    "throttle with a burst": (rate(600, burst=100),),
    "burst and wide semaphore": (semaphore(20), rate(600, burst=100)),
    "each worker's semaphore": (semaphore(1, per_worker=True),),
}
at_each_line = pytest.mark.parametrize("needs", LINES.values(), ids=LINES)
_numbers = itertools.count()


def sends(tenant, count, *needs, weight=1, **fields):
    """Return records whose ids are the tenant's name, a dash and a number."""
    fair = {"key": tenant, "weight": weight}
    return [call(f"{tenant}-{next(_numbers)}", *needs, fair=fair, **fields) for _ in range(count)]


def enter(worker, records):
    for start in range(0, len(records), 100):
        worker.enter(*records[start : start + 100])


def serve(rig, worker, count):
    """End calls one by one until `count` more have started, and return those calls' tenants."""
    before = len(rig.started)
    worker.exchange()
    for _ in range(count * 3):
        rig.settle()
        if len(rig.started) >= before + count:
            break
        if worker.running:
            worker.finish(next(iter(worker.running)))
        else:
            rig.advance(HOUR // 60)
    return [call_id.partition("-")[0] for call_id in rig.started[before : before + count]]


@at_each_line
def test_tenants_share_by_weight_and_a_newcomer_does_not_wait_for_their_backlogs(redis_rig, needs):
    rig, worker = redis_rig, redis_rig.worker(slots=0)
    enter(worker, sends("free", 2000, *needs))
    enter(worker, sends("paid", 600, *needs, weight=3))
    enter(worker, sends("new", 1, *needs))

    rig.settle()
    worker.slots = 2
    assert "new" in serve(rig, worker, 12)
    shares = Counter(serve(rig, worker, 200))
    assert shares["paid"] == pytest.approx(150, abs=2)
    assert shares["free"] == pytest.approx(50, abs=2)


@at_each_line
def test_each_key_keeps_its_order_and_nothing_is_left_behind(rig, needs):
    worker = rig.worker(slots=1)
    records = (
        sends("a", 8, *needs) + sends("b", 8, *needs, weight=2.5) + calls(4, *needs, prefix="c-")
    )
    random.Random(1).shuffle(records)
    worker.enter(*records)

    serve(rig, worker, 19)
    for tenant in "abc":
        sent = [record["id"] for record in records if record["id"][0] == tenant]
        assert [call_id for call_id in rig.started if call_id[0] == tenant] == sent
    rig.assert_ends_clean()


def test_keys_with_one_call_each_start_in_the_order_of_arrival(rig):
    worker = rig.worker(slots=1)
    records = [record for tenant in "zyxwvu" for record in sends(tenant, 1)]
    worker.enter(*records)
    rig.assert_ends_clean()
    assert rig.started == [record["id"] for record in records]


@pytest.mark.parametrize("needs", [(), (semaphore(1),)])
def test_priority_comes_before_turns(rig, needs):
    worker = rig.worker(slots=1)
    worker.enter(*sends("a", 4, *needs, priority=5), *sends("b", 4, *needs, priority=5), slots=0)
    serve(rig, worker, 1)
    worker.enter(*sends("a", 3, *needs), *sends("c", 1, *needs))
    assert "".join(serve(rig, worker, 4)) == "acaa"


def test_an_idle_key_saves_up_no_credit(rig):
    worker = rig.worker(slots=1)
    worker.enter(*sends("busy", 60), *sends("idle", 1))
    serve(rig, worker, 30)
    rig.advance(HOUR)
    worker.enter(*sends("idle", 20))
    assert Counter(serve(rig, worker, 20)) == {"busy": 10, "idle": 10}


def test_a_key_owes_nothing_for_the_time_when_it_was_alone(rig):
    worker = rig.worker(slots=1)
    worker.enter(*sends("early", 60))
    serve(rig, worker, 30)
    worker.enter(*sends("late", 20))
    assert Counter(serve(rig, worker, 20)) == {"early": 10, "late": 10}


def test_a_head_that_cannot_start_gives_newcomers_no_credit(rig):
    worker, gpu = rig.worker(slots=2), semaphore(1, per_worker=True)
    worker.enter(*sends("stuck", 2, gpu), *sends("busy", 60))

    def next_light_call():
        worker.finish(*(call_id for call_id in worker.running if "stuck" not in call_id))
        return rig.started[-1].partition("-")[0]

    assert {next_light_call() for _ in range(30)} == {"busy"}
    worker.enter(*sends("late", 20))
    assert Counter(next_light_call() for _ in range(20)) == {"busy": 10, "late": 10}


def test_a_key_owes_nothing_for_calls_that_were_revoked(rig):
    worker = rig.worker(slots=1)
    kept, revoked = sends("a", 2), sends("a", 30)
    worker.enter(*sends("b", 40), *kept, *revoked)
    for record in revoked:
        rig.store.call("drop", {"tag": record["tags"][0]})
    worker.enter(*sends("a", 2))
    assert Counter(serve(rig, worker, 8)) == {"a": 4, "b": 4}


@pytest.mark.parametrize("needs", [(), (semaphore(1),), (semaphore(1, per_worker=True),)])
def test_a_key_whose_calls_keep_timing_out_still_gets_its_share(redis_rig, needs):
    rig, worker = redis_rig, redis_rig.worker(slots=1)
    worker.enter(*sends("patient", 60, *needs))
    started = []
    for _ in range(40):
        worker.enter(*sends("flood", 10, *needs, timeout=3500, timeout_fate="timed_out"))
        rig.advance(1000)
        started += serve(rig, worker, 1)
    assert Counter(started)["flood"] == pytest.approx(20, abs=1)
    rig.assert_ends_clean()


def test_the_store_and_the_broker_feed_one_round_of_a_queue(rig):
    routes = ["*~mark|q", "group~mark|q"]
    worker = rig.worker(slots=1, routes=routes)
    worker.enter(*sends("a", 30, route=routes[0]), *sends("b", 30, route=routes[0]))
    worker.enter(*sends("c", 30, route=routes[1]), *sends("a", 30, route=routes[1]))
    assert Counter(serve(rig, worker, 30)) == pytest.approx({"a": 10, "b": 10, "c": 10}, abs=1)


def test_a_call_that_borrows_a_permit_costs_newcomers_nothing(rig):
    shared, busy = semaphore(1), rig.worker(slots=0, routes=["busy"])
    busy.enter(*sends("a", 30, shared, route="busy"), *sends("a", 1, shared, route="free"))
    rig.worker(slots=1, routes=["free"])
    rig.advance(1000)
    assert len(rig.started) == 1
    rig.finish_all()

    busy.enter(*sends("new", 1, shared, route="busy"))
    busy.slots = 1
    assert "new" in serve(rig, busy, 5)


def test_the_newest_call_still_runs_last_under_latest(rig):
    worker = rig.worker(slots=0)
    worker.enter(*sends("old", 1, mutex(), on_conflict="latest"))
    worker.enter(*sends("new", 1, mutex(), on_conflict="latest", weight=10))
    worker.slots = 1
    assert serve(rig, worker, 2) == ["old", "new"]


@pytest.mark.parametrize("needs", [(), (semaphore(3),)])
def test_a_turn_takes_no_more_commands_among_many_keys(redis_rig, needs):
    rig, worker = redis_rig, redis_rig.worker(slots=1)

    def commands_with(tenants):
        enter(worker, [each for n in tenants for each in sends(f"t{n}", 1, *needs)])
        rig.settle()
        rig.store.client.config_resetstat()
        for n in range(10):
            worker.enter(*sends(f"{tenants}{n}", 1, *needs))
            serve(rig, worker, 1)
        return rig.store.client.info("stats")["total_commands_processed"]

    assert commands_with(range(30)) >= 0.95 * commands_with(range(30, 3000))


@pytest.mark.parametrize("learned", ["plan", "per_worker"])
def test_a_call_takes_its_turn_where_a_worker_sends_it_after_a_first_look(rig, learned):
    """A pipeline's step enters without its task's limits, and any call without `rate_limit`."""
    worker, own = rig.worker(slots=1), semaphore(1, per_worker=True)
    needs = (semaphore(1),) if learned == "plan" else (own,)
    worker.enter(*sends("a", 10, *needs))
    worker.slots = 2
    for record in sends("b", 10, *needs):
        if learned == "plan":
            worker.enter(call(record["id"], unplanned=True))
            plan = {field: record[field] for field in ("needs", "fair")}
            worker.finish(record["id"], how="plan", plan=plan)
        else:
            worker.enter(call(record["id"], fair=record["fair"]))
            worker.finish(record["id"], how="requeue", per_worker=record["per_worker"])
    assert serve(rig, worker, 10).count("b") in (4, 5)
    rig.assert_ends_clean()


def test_calls_without_fair_take_turns_as_one_key(rig):
    worker = rig.worker(slots=1)
    worker.enter(*calls(3, prefix="before-"))
    worker.enter(*sends("a", 20), *calls(20, prefix="plain-"), *sends("b", 20))
    assert serve(rig, worker, 2) == ["before", "before"]
    assert Counter(serve(rig, worker, 30)) == {"a": 10, "plain": 10, "b": 10}
    rig.assert_ends_clean()


def test_a_snoozing_call_takes_a_new_turn(rig):
    worker = rig.worker(slots=1)
    worker.enter(*sends("poll", 1), *sends("bulk", 20))
    worker.finish(*worker.running, how="snooze", delay=1000)
    serve(rig, worker, 5)
    rig.advance(1000)
    assert serve(rig, worker, 3) == ["bulk", "poll", "bulk"]
    rig.assert_ends_clean()


@pytest.mark.parametrize("needs", [(), (semaphore(2),)])
def test_the_call_of_a_dead_worker_goes_back_to_the_front(rig, needs):
    doomed = rig.worker(slots=1)
    doomed.enter(*sends("a", 30, *needs, weight=0.001, acks_late=True), slots=0)
    serve(rig, doomed, 30)
    (interrupted,) = doomed.running
    doomed.enter(*sends("b", 5, *needs), *sends("c", 5, *needs))
    doomed.close()
    rig.worker(slots=1)
    assert rig.started[-1] == interrupted and len(rig.started) == 31
    rig.assert_ends_clean()


@pytest.mark.parametrize("needs", [(), (semaphore(1),)])
def test_a_position_says_when_the_call_will_start(rig, needs):
    worker = rig.worker(slots=1)
    records = sends("a", 10, *needs) + sends("b", 10, *needs, weight=3) + sends("c", 1, *needs)
    worker.enter(*records)
    waiting = list(Overview(rig.store).calls(record["id"] for record in records))
    waiting = sorted((each for each in waiting if "ahead" in each), key=lambda each: each["ahead"])

    rig.assert_ends_clean()
    assert [each["ahead"] for each in waiting] == list(range(20))
    assert [each["id"] for each in waiting] == rig.started[1:]


def test_a_limit_shows_the_wait_of_its_oldest_call_and_not_of_its_head(rig):
    worker, old, young = rig.worker(slots=2), semaphore(1, "old"), semaphore(1, "young")
    worker.enter(*sends("slow", 20, old, weight=0.001))
    began = rig.now
    rig.advance(1000)
    worker.enter(*calls(2, young))
    rig.advance(1000)
    worker.enter(*sends("quick", 1, old))

    limits = list(Overview(rig.store).limits())
    assert [(each["id"], each["since"]) for each in limits] == [
        (old.id, began),
        (young.id, began + 1000),
    ]


def test_a_purge_drops_all_who_wait_and_nobody_who_comes_later(rig):
    worker, shared = rig.worker(slots=1), semaphore(1)
    worker.enter(*sends("a", 100, shared, weight=0.001))
    rig.store.call("drop", {"line": shared.id})
    (late,) = sends("b", 1, shared)
    worker.enter(late)

    rig.assert_ends_clean()
    assert rig.started[1:] == [late["id"]]
    assert len(rig.fates) == 99


@pytest.mark.parametrize(("size", "stranded"), [(1, 1), (3, 1), (3, 2)])
def test_turns_in_opposite_order_at_two_limits_hold_nobody_up(rig, size, stranded):
    """A call that no worker takes is first at the semaphore, and one that could run is first at the
    rate. They must not take each other's reservations back for ever."""
    needs = semaphore(size), rate(60, burst=size)
    worker = rig.worker(slots=1)
    for record in sends("small", stranded, *needs, route="nobody"):
        send(rig, record)
    worker.enter(*sends("paid", 12, *needs, weight=3))

    for _ in range(12):
        rig.finish_all()
        rig.advance(HOUR // 60 + 1000)
    assert len(rig.started) == 12
