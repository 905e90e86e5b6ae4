"""Splits and joins in the store alone, where every order of events can be tried quickly."""

import random

import pytest

from celery_antflow import Fair
from celery_antflow.store import runs
from tests.store.conftest import (  # noqa: F401
    make_rig,
    memory_rig,
    redis_rig,
    rig,
    shared_redis,
)
from tests.store.pipeline.simulation import Simulation, stage
from tests.store.rig import HOUR


@pytest.fixture
def simulate(redis_rig, monkeypatch):  # noqa: F811
    return lambda stages, **options: Simulation(redis_rig, stages, monkeypatch, **options)


def random_stages(rng, *, forgiving=False):
    """Return up to two splits, with narrow stages before, inside and after them."""
    roles = [{}] * rng.randint(0, 2)
    for _ in range(rng.choice([1, 1, 2])):
        if roles and roles[-1].get("join") and rng.random() < 0.5:
            roles[-1] = {"join": True, "fan_out": True}
        else:
            roles.append({"fan_out": True})
        roles += [{}] * rng.choice([0, 1, 1, 2, 3]) + [{"join": True}]
    roles = roles[:-1] if rng.random() < 0.2 else roles + [{}] * rng.randint(0, 1)
    flows = [{"queue_capacity": 1}, {"pull": True}, *[{"pull": True, "reserve": True}] * 2]
    return [
        stage(
            f"s{n}",
            rng.choice([1, 1, 2, 3]),
            tasks=rng.choice([1, 1, 2]),
            task_attempts=rng.choice([1, 1, 2]),
            **(rng.choice(flows) if n else {}),
            **role,
            on_failure=print if forgiving and rng.random() < 0.4 else None,
            allow_failed_parts=forgiving and "join" in role and rng.random() < 0.4,
        )
        for n, role in enumerate(roles)
    ]


def run_at_random(simulation, rng, *, cancel_after=None):
    """End calls in any order and lose workers, until nothing moves. Checks the limits meanwhile."""
    rig, count = simulation.rig, 0  # noqa: F811
    while True:
        rig.settle()
        if not any(worker.running for worker in rig.processes):
            rig.advance(HOUR)
        if not (running := [(each, call) for each in rig.processes for call in each.running]):
            return
        for each in simulation.stages:
            assert simulation.holders("stage", each.name) <= each.workers
            assert simulation.holders("buffer", each.name) <= each.capacity
        worker, call_id = rng.choice(running)
        if rng.random() < 0.03:
            if rng.random() < 0.5:
                simulation.perform(worker, call_id)
            worker.close()
            rig.worker(slots=worker.slots)
        else:
            simulation.finish(worker, call_id)
        if (count := count + 1) == cancel_after:
            runs.stop(simulation.store, "r", "all")


def assert_ends_clean(simulation):
    stats = simulation.stats()
    assert stats.is_done, f"stuck: {stats}"
    for each in stats.stages.values():
        assert each.waiting == each.running == each.snoozed == 0
        assert each.succeeded + each.skipped + each.failed + each.cancelled == each.total
    simulation.rig.assert_ends_clean()


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_flows_finishes_through_failures_and_lost_workers(simulate, seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 2, 3, 5]) for _ in range(5)]
    chance = rng.choice([0, 0.15])
    simulation = simulate(
        random_stages(rng), parts_of=counts.__getitem__, fails=lambda _: rng.random() < chance
    )
    for _ in range(2):
        simulation.rig.worker(slots=rng.randint(1, 4))
    simulation.submit(len(counts))
    run_at_random(simulation, rng)
    while (stats := simulation.stats()).failed:
        assert stats.is_done, f"stuck: {stats}"
        chance /= 2
        simulation.retry_failed()
        run_at_random(simulation, rng)

    assert stats.succeeded == len(counts)
    joins = sum(step.role == "join" for step in simulation.steps)
    for index, count in enumerate(counts):
        assert simulation.joined[index] == [[f"{index}/{n + 1}" for n in range(count)]] * joins
    # A retry begins its stage again, so only a stage's last step is sure to succeed just once.
    last_steps = {step.stage_number: step.number for step in simulation.steps}.values()
    assert {n for (_, _, step), n in simulation.successes.items() if step in last_steps} == {1}
    assert simulation.kept_fields() == {"outcome", "payload"}
    assert_ends_clean(simulation)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_keys_and_flows_finishes_and_keeps_each_mutex_in_order(simulate, seed):
    rng = random.Random(seed)
    counts, chance = [rng.choice([0, 1, 2, 4]) for _ in range(6)], rng.choice([0, 0.1])
    policy = rng.choice([None, "wait", "wait", "skip", "latest", "replace"])
    options = {"mutex": lambda item: f"m{item % 2}", "on_conflict": policy} if policy else {}
    if not policy or rng.random() < 0.6:
        options["fair"] = Fair(lambda item: item % 3)
    simulation = simulate(
        random_stages(rng, forgiving=True),
        parts_of=counts.__getitem__,
        fails=lambda _: rng.random() < chance,
        ends_early=lambda _: rng.random() < 0.05,
        **options,
    )
    for _ in range(2):
        simulation.rig.worker(slots=rng.randint(1, 4))
    simulation.submit(len(counts))
    run_at_random(simulation, rng, cancel_after=rng.choice([None, None, rng.randint(1, 30)]))
    for key in (0, 1) if policy else ():
        steps = [index for _, index in simulation.performed if index % 2 == key]
        assert steps == sorted(steps)
    while (stats := simulation.stats()).failed:
        assert stats.is_done, f"stuck: {stats}"
        chance /= 2
        simulation.retry_failed()
        run_at_random(simulation, rng)

    assert simulation.kept_fields() <= {"outcome", "payload", "call", "resume"}
    dropped = [each["index"] for each in simulation.outcomes() if "fate" in each]
    # Of each key, the first item is never skipped, and the last is never superseded.
    assert not set(dropped) & {"skip": {0, 1}, "wait": set(range(6))}.get(policy, {4, 5})
    for key in (0, 1) if policy in ("latest", "replace") else ():
        steps = [index for _, index in simulation.performed if index % 2 == key]
        assert steps == sorted(steps)
    assert_ends_clean(simulation)


@pytest.mark.parametrize("seed", range(25))
def test_a_cancel_at_any_moment_ends_every_item(simulate, seed):
    rng = random.Random(seed)
    simulation = simulate(
        random_stages(rng), parts_of=lambda index: 2 * index, fails=lambda _: rng.random() < 0.1
    )
    simulation.rig.worker(slots=rng.randint(1, 6))
    simulation.submit(4)
    run_at_random(simulation, rng, cancel_after=rng.randint(1, 40))
    assert len(simulation.outcomes()) == 4
    if not simulation.stats().failed:
        assert simulation.kept_fields() <= {"outcome", "payload"}
    assert_ends_clean(simulation)


def finish_steps(simulation, worker, stage_number):
    """End the calls of one stage until it starts no more, and leave the others running."""
    record = simulation.rig.record
    simulation.rig.settle()
    while found := [c for c in worker.running if record(c)["item"]["stage"] == stage_number]:
        simulation.finish(worker, found[0])
        simulation.rig.settle()


def test_the_item_keeps_its_place_until_its_last_part_has_left(rig, monkeypatch):  # noqa: F811
    stages = [stage("split", 1, fan_out=True), stage("read", 2, queue_capacity=1)]
    simulation = Simulation(rig, stages, monkeypatch, parts_of=lambda _: 5)
    worker = rig.worker(slots=10)
    simulation.submit(2)

    def items_split_after(parts_read):
        for _ in range(parts_read):
            simulation.finish(worker, next(iter(worker.running)))
        finish_steps(simulation, worker, 1)
        return simulation.stats().stages["split"].succeeded

    # Two parts are being read, and one is in the buffer.
    assert [items_split_after(count) for count in (0, 1, 1)] == [1, 1, 2]
    read = simulation.stats().stages["read"]
    assert (read.succeeded, read.running, read.waiting, read.total) == (2, 2, 6, 10)
    simulation.finish_all()
    assert_ends_clean(simulation)


def test_a_slow_join_holds_the_earlier_stages_back(simulate):
    stages = [stage("split", 1, fan_out=True), stage("read", 1, pull=True)]
    simulation = simulate([*stages, stage("bind", 1, join=True, pull=True)], parts_of=lambda _: 2)
    worker = simulation.rig.worker(slots=10)
    simulation.submit(10)
    for _ in range(10):
        finish_steps(simulation, worker, 1)
        finish_steps(simulation, worker, 2)
    # One item is in each stage.
    assert simulation.stats().stages["split"].succeeded == 3
    simulation.finish_all()
    assert_ends_clean(simulation)


@pytest.mark.parametrize("reserving", ["read", "bind"])
def test_an_item_is_split_only_once_a_reserved_place_is_free(simulate, reserving):
    flows = {name: {"pull": True, "reserve": name == reserving} for name in ("read", "bind")}
    stages = [stage("split", 5, fan_out=True), stage("read", 2, **flows["read"])]
    stages.append(stage("bind", 2, join=True, **flows["bind"]))
    simulation = simulate(stages, parts_of=lambda _: 3)
    worker = simulation.rig.worker(slots=10)
    simulation.submit(10)
    finish_steps(simulation, worker, 1)
    assert simulation.stats().stages["split"].succeeded == 2
    simulation.finish_all()
    assert_ends_clean(simulation)


def test_no_script_does_more_work_for_more_parts(simulate):
    """Filling a wide buffer, a cancel and the deletion of parts each take many scripts."""
    stages = [stage("split", 1, fan_out=True), stage("read", 1, queue_capacity=1000)]
    simulation = simulate(stages, parts_of=lambda _: 2000)
    worker, client = simulation.rig.worker(), simulation.store.client
    simulation.submit(1)
    simulation.rig.settle()
    for _ in range(2):
        simulation.finish(worker, next(iter(worker.running)))
    assert simulation.holders("buffer", "read") < 100
    simulation.rig.settle()
    assert simulation.holders("buffer", "read") == 1000

    runs.stop(simulation.store, "r", "all")
    assert simulation.holders("buffer", "read") > 900
    simulation.rig.settle()
    simulation.finish(worker, next(iter(worker.running)))
    assert client.hlen(simulation.store.key("run-items:r")) > 10
    simulation.rig.settle()
    assert simulation.kept_fields() == {"outcome"}
    assert_ends_clean(simulation)


def test_an_item_ends_though_a_part_has_lost_its_record(simulate):
    stages = [stage("split", 1, fan_out=True), stage("read", 2), stage("save", 1, join=True)]
    simulation = simulate(stages, parts_of=lambda index: 2)
    store, worker = simulation.store, simulation.rig.worker(slots=1)
    simulation.submit(1)
    while not store.client.hlen(store.key("parts")):
        simulation.rig.settle()
        simulation.finish(worker, *worker.running)
    parts = [part.decode() for part in store.client.hkeys(store.key("parts"))]
    store.client.hdel(store.key("calls"), next(it for it in parts if it not in worker.running))
    worker.beat()
    simulation.finish_all()
    assert [outcome["state"] for outcome in simulation.outcomes()] == ["failed"]
