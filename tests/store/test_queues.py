"""How many calls lack only a worker, read with and without workers."""

import pytest

from celery_antflow.store.queues import backlogs
from tests.store.rig import HOUR, LEASE, call, calls, mutex, rate, semaphore


def read(rig):
    """Return the calls and the longest wait in ms, by route."""
    found = {}
    for each in backlogs(rig.store):
        count, longest = found.get(each.route, (0, 0))
        found[each.route] = (count + each.calls, max(longest, round(each.longest_wait * 1000)))
    return found


def leave_behind(rig, *records):
    """Enter the calls through a worker that starts none of them and then stops."""
    worker = rig.worker(slots=0)
    worker.enter(*records)
    worker.close()


def test_ready_calls_count_and_those_that_wait_for_a_limit_do_not(rig):
    leave_behind(rig, *calls(3), *calls(5, semaphore(2), prefix="s", route="other"))
    rig.advance(4000)
    assert read(rig) == {"q": (3, 4000), "other": (2, 4000)}

    rig.worker(routes=("q", "other"))
    rig.finish_all()
    assert rig.store.client.exists(rig.store.key("queues")) == 0
    assert read(rig) == {}


def test_calls_that_need_a_workers_own_semaphore_all_count(rig):
    gpu, disk = (semaphore(1, name, per_worker=True) for name in ("gpu", "disk"))
    leave_behind(rig, *calls(4, gpu, prefix="g"), *calls(3, disk, prefix="d"), call("light"))
    assert read(rig)["q"][0] == 8

    worker = rig.worker()
    assert read(rig)["q"][0] == 5
    worker.finish("g0")
    rig.store.call("drop", {"tag": rig.record("g3")["tags"][0]})
    assert read(rig)["q"][0] == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"priority": 9}, {"priority": 0}),
        ({"fair": {"key": "a", "weight": 0.1}}, {"fair": {"key": "b", "weight": 1}}),
    ],
)
def test_the_longest_wait_is_found_behind_calls_that_overtook_it(rig, old, new):
    leave_behind(rig, call("old", **old))
    rig.advance(5000)
    leave_behind(rig, call("new", **new))
    assert read(rig) == {"q": (2, 5000)}


def test_a_wait_for_a_limit_is_not_a_wait_for_a_worker(rig):
    holder = rig.process()
    holder.hold("block", mutex())
    leave_behind(rig, call("c", mutex()))
    rig.advance(9000)
    holder.finish("block")
    rig.advance(1000)
    assert read(rig) == {"q": (1, 1000)}


def test_snoozes_count_from_when_they_are_due_with_no_worker_to_wake_them(rig):
    worker = rig.worker(slots=200)
    worker.enter(*calls(150))
    rig.settle()
    worker.finish("c0", how="snooze", delay=HOUR)
    worker.finish(*worker.running, how="snooze", delay=1000)
    worker.close()
    assert read(rig) == {}

    rig.advance(7000)
    assert read(rig) == {"q": (149, 6000)}
    rig.worker(slots=200)
    rig.advance(HOUR)
    rig.assert_ends_clean()
    assert len(rig.started) == 300


def test_throttled_calls_count_once_their_rate_has_room(rig):
    worker = rig.worker(slots=3)
    worker.enter(*calls(20, rate(3, burst=3)))
    worker.finish(*worker.running)
    worker.close()
    assert read(rig) == {}

    rig.advance(HOUR // 2)
    assert read(rig) == {"q": (1, pytest.approx(HOUR // 6, abs=1))}
    rig.advance(5 * HOUR)
    assert read(rig)["q"][0] == 3


def test_a_call_that_has_expired_does_not_count(rig):
    leave_behind(rig, call("c", timeout=1000, timeout_fate="expired"))
    rig.advance(2000)
    assert read(rig) == {}


def test_the_calls_of_a_dead_worker_count_once_its_lease_has_lapsed(rig):
    worker = rig.worker()
    worker.enter(*calls(3, mutex(), acks_late=True))
    worker.die()
    assert read(rig) == {}

    rig.advance(LEASE + 2000)
    assert read(rig) == {"q": (1, 2000)}
    assert rig.record("c0")["state"] == "running"


def test_the_first_call_behind_the_block_of_a_dead_process_counts(rig):
    holder = rig.process()
    holder.hold("block", mutex())
    leave_behind(rig, *calls(3, mutex()))
    holder.die()
    rig.advance(LEASE + 2000)
    assert read(rig) == {"q": (1, 2000)}


def test_a_call_that_came_back_to_the_front_hides_no_longer_wait(rig):
    worker = rig.worker(slots=1)
    worker.enter(*calls(2, acks_late=True))
    rig.advance(3000)
    worker.close()
    assert read(rig) == {"q": (2, 3000)}


def test_a_full_store_can_still_be_read(make_rig, redis_server):
    rig = make_rig(redis_server.url)
    leave_behind(rig, call("now"), call("later", delay=1000))
    rig.advance(3000)
    redis_server.client.config_set("maxmemory", 1)
    assert read(rig) == {"q": (2, 3000)}


def test_a_read_costs_the_same_however_long_the_queue_is(redis_rig):
    def commands_in_a_read():
        client = redis_rig.store.client
        read(redis_rig)  # runs the timers that the worker left
        client.config_resetstat()
        read(redis_rig)
        return client.info("stats")["total_commands_processed"]

    leave_behind(redis_rig, *calls(2))
    short = commands_in_a_read()
    leave_behind(redis_rig, *calls(500, prefix="more"))
    assert commands_in_a_read() == short
