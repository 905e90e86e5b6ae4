"""What the last release's Lua has stored goes on under today's, after the migration."""

import contextlib
import itertools

import pytest

from celery_antflow.errors import StoreUpgrading
from celery_antflow.limits.needs import Need
from celery_antflow.store.migrations import migrate
from celery_antflow.store.records import need_record, tag
from tests.store import format_1
from tests.store.pipeline.simulation import Simulation, stage
from tests.store.rig import HOUR, LEASE, call, calls, mutex, rate, semaphore
from tests.store.test_blocks import seat_a_call
from tests.store.test_fair import sends
from tests.store.test_merging import debounced, send, unique

BROKER = "~0a|"


@pytest.fixture(scope="module")
def old_scripts(tmp_path_factory):
    return format_1.script_sources(tmp_path_factory.mktemp("release"))


@pytest.fixture
def rig(redis_rig):
    return redis_rig


@pytest.fixture
def as_released(rig, old_scripts, monkeypatch):
    """Within `with as_released():`, the rig runs the released Lua. Its processes then stop."""
    methods = format_1.store_methods(rig, old_scripts)

    @contextlib.contextmanager
    def released():
        with monkeypatch.context() as patch:
            for name, method in methods.items():
                patch.setattr(rig.store, name, method)
            yield
            for process in list(rig.processes):
                process.close()

    return released


def upgrade(rig, slots=4):
    assert migrate(rig.store.call, BROKER)
    assert not rig.store.client.keys("*:1:*")
    return rig.worker(slots)


def test_lines_keep_their_order_and_holders_their_permits(rig, as_released):
    with as_released():
        worker = rig.worker(slots=1)
        worker.enter(call("poller", semaphore(2)), *calls(3, mutex(), semaphore(2)))
        worker.enter(call("urgent", mutex(), priority=-1), call("late", mutex(), delay=HOUR))
        worker.enter(call("hasty", mutex(), timeout=HOUR / 4, timeout_fate="timed_out"))
        worker.slots = 0
        worker.finish("poller", how="snooze", delay=2 * HOUR)
    worker = upgrade(rig)
    worker.finish("urgent")
    assert worker.running["c0"]["slots"] == {"mutex:m": 0, "semaphore:s": 1}
    rig.advance(2 * HOUR)
    assert worker.running["poller"]["slots"] == {"semaphore:s": 0}
    rig.assert_ends_clean()
    assert rig.started == ["poller", "urgent", "c0", "poller", "c1", "c2", "late"]
    assert rig.fates == {"hasty": "timed_out"}


def test_it_waits_for_old_leases_and_takes_back_what_a_dead_worker_had(rig, as_released):
    with as_released():
        worker = rig.worker()
        worker.enter(*calls(2, mutex(), acks_late=True), call("early", semaphore(1)))
        worker.hold("block", mutex("other"))
        worker.die()
    assert not migrate(rig.store.call, BROKER)
    with pytest.raises(StoreUpgrading, match="waits for the older workers"):
        rig.worker()
    rig.processes.clear()
    rig.now += LEASE
    worker = upgrade(rig)
    assert worker.running["c0"]["deliveries"] == 1
    assert "grant" in worker.hold("new block", mutex("other"), once=True)
    worker.running.pop("new block")
    rig.assert_ends_clean()
    assert rig.fates == {"early": "lost"}
    assert rig.started[-3:] == ["c0", "new block", "c1"]


def test_keys_turns_and_tombstones_go_on(rig, as_released):
    stamp = {"sent": f"{5:016}", "sender": "web"}
    with as_released():
        worker = rig.worker()
        worker.enter(call("done", copy_window=HOUR))
        worker.enter(call("newer", mutex("l"), on_conflict="latest", **stamp))
        rig.finish_all()
        worker.slots = 0
        send(rig, unique("unique"))
        send(rig, debounced("debounced", merge={"tag": tag("merge", "other")}))
        worker.enter(*sends("a", 4, mutex()), *sends("b", 2, mutex()))
    worker = upgrade(rig, slots=0)
    assert send(rig, unique("again")) == "unique"
    assert worker.enter(call("done", copy_window=HOUR))["entered"] == [False]
    older = {**stamp, "sent": f"{4:016}"}
    worker.enter(call("older", mutex("l"), on_conflict="latest", **older))
    worker.slots = 1
    rig.finish_all()
    assert "debounced" not in rig.started
    rig.advance(HOUR)
    rig.assert_ends_clean()
    assert "".join(each[0] for each in rig.started if "-" in each) == "aababa"
    assert (rig.started[-1], rig.fates) == ("debounced", {"older": "superseded"})


def test_overrides_and_spent_rates_hold(rig, as_released):
    spent = {"needs": [need_record(rate(2, cost=2))]}
    with as_released():
        rig.override("semaphore:s", size=1, lasts=HOUR)
        assert rig.store.run("take_rates", spent)
    # With no call stored, the first block migrates the store.
    assert not rig.store.run("take_rates", spent)
    worker = rig.worker()
    worker.enter(*calls(2, semaphore(2)))
    assert list(worker.running) == ["c0"]
    rig.advance(HOUR)
    assert list(worker.running) == ["c0", "c1"]
    assert rig.store.run("take_rates", spent)


@pytest.mark.parametrize("steps_before", [0, 3, 5, 9, 14, 22])
def test_a_run_goes_on_from_any_moment(rig, as_released, monkeypatch, steps_before):
    stages = [stage("split", 2, fan_out=True), stage("read", 2), stage("save", 1, join=True)]
    simulation = Simulation(rig, stages, monkeypatch, parts_of=lambda index: 4)
    with as_released():
        worker = rig.worker(slots=2)
        simulation.submit(4)
        for _ in range(steps_before):
            rig.settle()
            simulation.finish(worker, next(iter(worker.running)))
        for call_id in list(worker.running)[:1]:
            simulation.perform(worker, call_id)
    assert migrate(rig.store.call, BROKER)
    rig.worker()
    simulation.finish_all()
    assert [outcome["state"] for outcome in simulation.outcomes()] == ["succeeded"] * 4
    assert set(simulation.successes.values()) == {1}
    assert simulation.joined == {n: [[f"{n}/{part}" for part in range(1, 5)]] for n in range(4)}
    rig.assert_ends_clean()


@pytest.mark.parametrize("count", [600, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_backlog_moves_in_short_steps_that_any_process_resumes(rig, as_released, count):
    client = rig.store.client
    with as_released():
        worker = rig.worker(slots=0)
        for start in range(0, count, 200):
            worker.enter(*(call(f"c{n}", mutex(f"m{n % 7}")) for n in range(start, start + 200)))

    # Each step is sent as by a process that knows nothing of the one before.
    commands, reply = [client.info("stats")["total_commands_processed"]], {}
    while not reply:
        reply = rig.store.call("migrate", {"broker": BROKER})
        commands.append(client.info("stats")["total_commands_processed"])
        if len(commands) == 10:
            with pytest.raises(StoreUpgrading, match="migrating right now"):
                rig.store.call("send", {})
    assert max(after - before for before, after in itertools.pairwise(commands)) < 1200
    assert client.hlen(rig.store.key("calls")) == client.hlen(rig.store.key("messages")) == count
    worker = upgrade(rig, slots=1)
    for _ in range(50):
        worker.finish(*worker.running)
    assert rig.started == [f"c{n}" for n in range(51)]


def test_dropped_seated_retried_and_unplaced_calls_go_on(rig, as_released):
    with as_released():
        worker, _ = seat_a_call(rig)
        worker.die()
        other = rig.worker(slots=0, routes=["elsewhere"])
        retry = unique("retry", merge={"retry": True})
        any_group = call("any", Need("task", "t", 1), route="*|q", any_group=True)
        other.enter(call("revoked", mutex()), retry, any_group, call("resting", delay=HOUR))
        other.die()
        rig.store.call("drop", {"tag": tag("task", "revoked")})
    rig.now += LEASE
    assert migrate(rig.store.call, BROKER)
    rig.worker(routes=["q", f"*{BROKER}q"])
    rig.advance(HOUR)
    rig.assert_ends_clean()
    assert {"c", "retry", "any", "resting"} <= set(rig.started)
    assert rig.fates == {"revoked": "revoked"}
