"""No script's work grows with a line, counted in the commands that Redis runs for it."""

import pytest

from celery_antflow.store.records import tag
from tests.store.rig import LEASE, call, calls, mutex, semaphore

MANY = 1000
MOST_COMMANDS = 1200


@pytest.fixture
def rig(redis_rig):
    return redis_rig


@pytest.fixture
def count_commands(rig, shared_redis, monkeypatch):
    """Returns a list, to which each script from then on adds its count."""

    def start():
        counts, run = [], rig.store.run

        def counted(*arguments):
            before = shared_redis.client.info("stats")["total_commands_processed"]
            reply = run(*arguments)
            counts.append(shared_redis.client.info("stats")["total_commands_processed"] - before)
            return reply

        monkeypatch.setattr(rig.store, "run", counted)
        return counts

    return start


def test_a_hand_over_costs_the_same_behind_few_waiters_and_many(rig, count_commands):
    worker = rig.worker()
    worker.enter(*calls(10, mutex()))
    worker.finish("c0")
    counts = count_commands()
    worker.finish("c1")
    worker.enter(*calls(MANY, mutex(), prefix="more"))
    worker.finish("c2")
    assert counts[0] == counts[2]


def test_raising_a_limit_goes_in_batches(rig, count_commands):
    worker = rig.worker(slots=MANY)
    worker.enter(*calls(MANY, semaphore(1)))
    counts = count_commands()
    rig.override("semaphore:s", size=MANY)
    rig.settle()
    assert rig.started == [f"c{n}" for n in range(MANY)]
    assert max(counts) < MOST_COMMANDS


def test_raising_every_key_of_a_family_goes_in_batches(rig, count_commands):
    worker = rig.worker(slots=MANY)
    rig.override("semaphore:s", size=0)
    worker.enter(*(call(f"c{n}", semaphore(1, key=str(n))) for n in range(MANY)))
    counts = count_commands()
    rig.override("semaphore:s", reset=True)
    rig.settle()
    assert len(worker.running) == MANY
    assert max(counts) < MOST_COMMANDS
    rig.assert_ends_clean()


def test_a_worker_with_many_free_slots_claims_in_batches(rig, count_commands):
    rig.worker(slots=0).enter(*calls(MANY, semaphore(MANY)))
    counts = count_commands()
    worker = rig.worker(slots=MANY)
    rig.settle()
    assert len(worker.running) == MANY
    assert max(counts) < MOST_COMMANDS


def test_reaping_goes_in_batches_that_another_worker_resumes(rig, count_commands):
    dead = rig.worker(slots=MANY)
    dead.enter(*calls(MANY, semaphore(MANY), acks_late=True))
    rig.settle()
    dead.die()
    reaper, heir = rig.process(), rig.worker(slots=MANY)
    rig.advance(LEASE - 1)
    counts = count_commands()
    rig.now += 1
    reaper.beat()
    reaper.close()
    rig.settle()
    assert len(heir.running) == MANY
    assert max(counts) < MOST_COMMANDS


@pytest.mark.parametrize("what", [{"line": "mutex:m"}, {"tag": tag("run", 1)}], ids=["line", "tag"])
def test_dropping_many_calls_goes_in_batches_and_spares_newcomers(rig, count_commands, what):
    worker = rig.worker()
    worker.enter(call("holder", mutex()), *calls(MANY, mutex(), tags=[tag("run", 1)]))
    counts = count_commands()
    rig.store.call("drop", what)
    worker.enter(*calls(3, mutex(), prefix="new", priority=-1))
    rig.settle()
    assert len(rig.fates) == MANY
    assert max(counts) < MOST_COMMANDS
    rig.assert_ends_clean()
    assert rig.started == ["holder", "new0", "new1", "new2"]


def test_a_full_per_worker_semaphore_is_not_a_reason_to_read_the_whole_list(rig, count_commands):
    gpu, worker = semaphore(1, "gpu", per_worker=True), rig.worker()
    worker.enter(*calls(MANY, gpu))
    counts = count_commands()
    worker.enter(call("light"))
    assert list(worker.running) == ["c0", "light"]
    assert max(counts) < 50


def test_a_call_that_waits_at_a_mutex_costs_at_most_36_commands(rig, count_commands):
    worker = rig.worker()
    counts = count_commands()
    for start in range(0, 96, 16):
        ids = [f"c{n}" for n in range(start, start + 16)]
        worker.enter(*(call(it, mutex(), copy_window=LEASE) for it in ids))
        worker.exchange(confirm=ids)
    rig.finish_all()
    assert len(rig.started) == 96
    assert sum(counts) / 96 <= 36


@pytest.mark.parametrize("needs", [(), (semaphore(5000),)], ids=["no limit", "a shared limit"])
def test_a_claim_costs_the_same_among_few_busy_queues_and_many(rig, count_commands, needs):
    def commands_among(count):
        routes = [f"{count}-{n}" for n in range(count)]
        order = {"order": {"by_priority": True}}
        worker = rig.worker(slots=0, routes=routes, subscription=order)
        for turn in range(max(2, 100 // count)):
            worker.enter(*(call(f"{it}/{turn}", *needs, route=it) for it in routes))
        worker.slots = 1
        rig.settle()
        before = len(counts)
        for _ in range(50):
            worker.finish(*worker.running)
        worker.die()
        return max(counts[before:])

    counts = count_commands()
    assert commands_among(10) >= commands_among(MANY) - 4
