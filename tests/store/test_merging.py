"""`unique`, `debounce` and worker groups in the store, whichever way a call comes."""

import json
import random

import pytest

from celery_antflow.limits.needs import Need
from celery_antflow.store.records import tag
from tests.store.rig import HOUR, LEASE, call, message_of, mutex

KEY = Need("semaphore", "task/unique", key="k", is_merge_key=True)


def unique(call_id, *needs, rule="finished", merge=(), **fields):
    merge = {"tag": tag("merge", KEY.id), "rule": rule, **dict(merge)}
    return call(call_id, KEY, *needs, merge=merge, **fields)


def debounced(call_id, *needs, merge=(), **fields):
    return unique(call_id, *needs, rule="debounce", merge={"wait": HOUR, **dict(merge)}, **fields)


def retry_of(task_id, rule, **fields):
    return unique(f"{task_id}-retry", rule=rule, retry=True, task_id=task_id, **fields)


def send(rig, record, message=None, **fields):
    """Return the task id that the sender gets."""
    arguments = {"calls": [{**record, "copy_window": 24 * HOUR}], **fields}
    reply = rig.store.call("send", arguments, message or message_of(record["id"]))
    return (reply[record["id"]] if reply else record)["task_id"]


def message(rig, call_id):
    return rig.store.client.hget(rig.store.key("messages"), call_id)


def test_sends_join_a_unique_call_until_it_has_finished(rig):
    assert [send(rig, unique(name)) for name in "ab"] == ["a", "a"]
    worker = rig.worker()
    assert send(rig, unique("c")) == "a"
    worker.finish("a", how="snooze", delay=HOUR)
    assert send(rig, unique("d")) == "a"
    rig.advance(2 * HOUR)
    worker.finish("a")
    assert send(rig, unique("e")) == "e"
    rig.assert_ends_clean()
    assert rig.started == ["a", "a", "e"]


def test_sends_during_a_run_make_one_more_call(rig):
    worker = rig.worker()
    worker.enter(unique("a", rule="started"))
    assert [send(rig, unique(name, rule="started")) for name in "bcd"] == ["b"] * 3
    rig.settle()
    assert rig.started == ["a"]
    rig.assert_ends_clean()
    assert rig.started == ["a", "b"]


def test_a_send_does_not_join_a_call_that_is_known_to_have_ended(rig):
    rig.worker().enter(unique("a"))
    assert send(rig, unique("b"), ended="a") == "b"
    assert send(rig, unique("c")) == "b"
    rig.assert_ends_clean()


@pytest.mark.parametrize("timeout_fate", ["expired", "timed_out"])
def test_with_no_worker_a_send_does_not_join_a_call_whose_time_is_up(rig, timeout_fate):
    # More timers are due than one script runs.
    for n in range(60):
        send(rig, call(f"early{n}", delay=HOUR / 2))
    send(rig, unique("a", timeout=HOUR, timeout_fate=timeout_fate))
    rig.now += HOUR
    assert send(rig, unique("b")) == "b"
    rig.worker()
    rig.assert_ends_clean()
    assert rig.fates == {"a": timeout_fate}


def test_revoked_calls_free_the_key_before_a_worker_reports_them(rig):
    for n in range(20):
        assert send(rig, unique(f"c{n}")) == f"c{n}" == send(rig, unique("again"))
        rig.store.call("drop", {"tag": tag("task", f"c{n}")})


@pytest.mark.parametrize(("late", "standing"), [(False, "b"), (True, "a")])
def test_a_dead_workers_call_is_joined_only_if_it_will_run_again(rig, late, standing):
    worker = rig.worker()
    worker.enter(unique("a", acks_late=late))
    worker.die()
    rig.now += LEASE
    assert send(rig, unique("b")) == standing
    rig.worker()
    rig.advance(LEASE)
    rig.assert_ends_clean()
    assert rig.started == ["a", standing]


@pytest.mark.parametrize("delay", [{}, {"delay": HOUR}])
@pytest.mark.parametrize("rule", ["started", "debounce"])
def test_a_retry_goes_before_the_call_that_waits_for_its_key(rig, rule, delay):
    worker = rig.worker()
    worker.enter(unique("a", rule=rule, merge={"awaited": True}))
    send(rig, unique("b", rule=rule, merge={"wait": 1}))
    rig.advance(2)
    send(rig, retry_of("a", rule, **delay))
    assert send(rig, unique("c", rule=rule, merge={"wait": 1})) == "b"
    rig.advance(2)
    assert rig.started == ["a"]
    worker.finish("a")
    rig.advance(HOUR)
    assert rig.started == ["a", "a-retry"]
    rig.assert_ends_clean()
    assert rig.started == ["a", "a-retry", "b"]


def test_a_send_joins_a_retry_that_waits(rig):
    worker = rig.worker()
    worker.enter(unique("a"))
    send(rig, retry_of("a", "finished", delay=HOUR))
    worker.finish("a")
    assert send(rig, unique("b")) == "a"


def test_awaited_calls_take_turns_and_only_unique_ones_are_joined(rig):
    awaited = {"awaited": True}
    assert [send(rig, unique(name, merge=awaited)) for name in "ba"] == ["b", "a"]
    assert send(rig, unique("c")) == "b"
    rig.worker()
    assert rig.started == ["b"]
    rig.finish_all()
    assert [send(rig, debounced("d", merge=awaited)), send(rig, debounced("e"))] == ["d", "e"]
    rig.advance(HOUR)
    rig.assert_ends_clean()
    assert rig.started == ["b", "a", "d", "e"]


def test_a_duplicate_from_the_broker_is_dropped_once(rig):
    worker = rig.worker()
    duplicate = unique("b", copy_window=HOUR)
    worker.enter(unique("a"), duplicate)
    rig.finish_all()
    assert worker.enter(duplicate)["entered"] == [False]
    assert [(it["id"], it.get("standing")) for it in rig.grants] == [("a", None), ("b", "a")]
    assert rig.fates == {"b": "duplicate"}
    rig.assert_ends_clean()


def test_each_send_starts_the_debounce_again_and_brings_its_message_and_limits(rig):
    send(rig, debounced("first", mutex("old")))
    rig.now += HOUR - 1
    assert send(rig, debounced("later", mutex("new")), b"later, \x00 of later") == "first"
    assert message(rig, "first") == b"first, \x00 of first"
    rig.store.client.hset(rig.store.key("messages"), "first", message_of("first"))
    rig.worker()
    rig.advance(HOUR - 1)
    assert rig.started == []
    rig.advance(1)
    assert set(rig.grants[0]["slots"]) == {KEY.id, "mutex:new"}
    rig.assert_ends_clean()


def test_a_debounced_call_is_revoked_by_the_id_that_all_senders_have(rig):
    send(rig, debounced("a")), send(rig, debounced("b"))
    assert rig.store.call("drop", {"tag": tag("task", "a")})["states"] == ["snoozed"]
    assert send(rig, debounced("c")) == "c"


def test_a_steady_stream_runs_at_max_wait_and_keeps_its_place_on_a_busy_worker(rig):
    worker = rig.worker(slots=1)
    worker.enter(call("busy"))
    for n in range(8):
        assert send(rig, debounced(f"s{n}", merge={"max_wait": 2 * HOUR})) == "s0"
        send(rig, call(f"other{n}"))
        rig.advance(0.7 * HOUR)
    rig.assert_ends_clean()
    assert rig.started.index("s0") == rig.started.index("other2") + 1


def test_past_max_wait_a_send_with_other_limits_makes_a_call_of_its_own(rig):
    merge = {"max_wait": HOUR}
    send(rig, debounced("a", mutex("one"), merge=merge))
    rig.now += HOUR
    assert [send(rig, debounced(name, mutex("two"), merge=merge)) for name in "bc"] == ["b", "b"]


def test_an_expiry_counts_from_the_send_and_a_time_out_from_the_end_of_the_debounce(rig):
    rig.worker(slots=0)
    send(rig, debounced("a", timeout=HOUR / 2, timeout_fate="expired"))
    rig.advance(HOUR / 2)
    assert rig.fates == {"a": "expired"}
    send(rig, debounced("b", timeout=HOUR / 2, timeout_fate="timed_out"))
    rig.advance(1.5 * HOUR - 1)
    assert "b" not in rig.fates
    rig.advance(1)
    assert rig.fates["b"] == "timed_out"


def test_debounced_sends_take_constant_room_and_wake_nobody(redis_rig):
    rig = redis_rig
    worker = rig.worker()
    send(rig, debounced("s0000"))
    rig.settle()

    def room_after(numbers):
        for n in numbers:
            rig.now += 1
            record = debounced(f"s{n:04}", merge={"sent": f"{n:016}", "sender": "x"})
            send(rig, record, confirm_debounced=[f"s{n - 1:04}"])
        keys = rig.store.client.keys()
        return len(keys), sum(len(rig.store.client.dump(key)) for key in keys)

    (keys, size), (later_keys, later_size) = room_after(range(1, 5)), room_after(range(5, 300))
    assert later_keys == keys and later_size < size + 100
    assert not worker.read_inbox()


def test_the_copy_of_a_debounced_send_that_the_store_took_does_not_run(rig):
    worker = rig.worker()
    send(rig, debounced("a"))
    assert [send(rig, debounced("b")), send(rig, debounced("b"))] == ["a", "a"]
    rig.advance(HOUR)
    rig.finish_all()
    worker.enter(debounced("b"))
    rig.advance(HOUR)
    assert (rig.started, rig.fates) == (["a"], {"b": "duplicate"})


def test_an_older_message_from_the_broker_does_not_undo_a_newer_one(rig):
    def stamped(name, sent, sender):
        return debounced(name, mutex(name), merge={"sent": f"{sent:016}", "sender": sender})

    worker = rig.worker()
    worker.enter(stamped("c", 3, "x"), stamped("b", 2, "y"))
    rig.advance(HOUR)
    assert "mutex:c" in worker.running["c"]["slots"]
    # Another sender's clock may be behind, so its send must still get a run.
    worker.enter(stamped("a", 1, "x"), stamped("d", 1, "y"))
    rig.advance(HOUR)
    rig.assert_ends_clean()
    assert (rig.started, rig.fates) == (["c", "d"], {"a": "duplicate", "b": "duplicate"})


def test_skip_and_latest_apply_with_no_worker_up(rig):
    for n in range(3):
        send(rig, call(f"skip{n}", mutex("s"), on_conflict="skip"))
        send(rig, call(f"latest{n}", mutex("l"), on_conflict="latest"))
    rig.worker()
    rig.assert_ends_clean()
    assert rig.started == ["skip0", "latest0", "latest2"]


def test_a_confirmed_send_leaves_no_tombstone(rig):
    rig.worker()
    send(rig, call("a")), send(rig, call("b"), confirm=["a"])
    rig.finish_all()
    assert rig.store.client.zrange(rig.store.key("tombstones"), 0, -1) == [b"b"]


@pytest.mark.parametrize("is_worker_up", [True, False])
@pytest.mark.parametrize(("group", "limit"), [("default", "task:t"), ("e@u", r"task:t[e\@u]")])
def test_concurrency_counts_in_the_group_of_the_queues_workers(rig, is_worker_up, group, limit):
    def start_worker():
        return rig.worker(routes=["*|q", f"{group}|q"], subscription={"group": group})

    worker = is_worker_up and start_worker()
    for n in range(100):
        send(rig, call(f"c{n}", Need("task", "t", 2), route="*|q"))
    worker = worker or start_worker()
    rig.settle()
    assert [set(grant["slots"]) for grant in worker.running.values()] == [{limit}] * 2
    rig.assert_ends_clean()
    assert rig.started == [f"c{n}" for n in range(100)]


def test_a_fair_call_takes_a_new_turn_in_the_group_that_adopts_it(rig):
    for n in range(6):
        fair = {"key": "small" if n == 5 else "big", "weight": 1}
        send(rig, call(f"c{n}", Need("task", "t", 1), route="*|q", fair=fair))
    rig.worker(routes=["*|q", "eu|q"], subscription={"group": "eu"})
    rig.assert_ends_clean()
    assert len(rig.started) == 6 and rig.started.index("c5") <= 2 and not rig.fates


def test_each_group_gets_some_of_the_calls(redis_rig):
    rig = redis_rig
    workers = [rig.worker(routes=["*|q", f"{it}|q"], subscription={"group": it}) for it in "ab"]
    for n in range(60):
        send(rig, call(f"c{n}", Need("task", "t", 2), route="*|q"))
    rig.settle()
    assert [len(worker.running) for worker in workers] == [2, 2]


@pytest.mark.parametrize("rule", ["finished", "started", "debounce"])
@pytest.mark.parametrize("seed", range(3))
def test_in_any_history_a_key_has_one_run_at_a_time_and_every_send_gets_one(redis_rig, rule, seed):
    rig, dice = redis_rig, random.Random(seed)
    workers = [rig.worker(slots=1) for _ in range(2)]
    runs_before = {}
    merge = {"wait": HOUR / 10, "max_wait": HOUR / 4}
    for n in range(300):
        worker, action = dice.choice(workers), dice.choice(["send", "send", "other", "end", "wait"])
        if action == "send":
            standing = send(rig, unique(f"k{n:03}", rule=rule, merge=merge))
            runs_before[f"k{n:03}"] = standing, len(rig.started)
        elif action == "other":
            worker.enter(call(f"other{n}"))
        elif action == "end" and worker.running:
            worker.finish(*worker.running, how=dice.choice(["done"] * 4 + ["snooze"]), delay=1000)
        else:
            rig.advance(HOUR / 20)
        assert sum(name[0] == "k" for each in workers for name in each.running) <= 1
        stored = map(json.loads, rig.store.client.hvals(rig.store.key("calls")))
        assert sum("merge" in each for each in stored) <= (1 if rule == "finished" else 2)
    rig.advance(HOUR)
    rig.assert_ends_clean()
    for standing, count in runs_before.values():
        assert standing in rig.started[0 if rule == "finished" else count :]
