"""A pipeline's `fair` and `mutex`, in the store alone."""

import pytest

from celery_antflow import Fair
from tests.store.conftest import make_rig, redis_rig, shared_redis  # noqa: F401
from tests.store.pipeline.simulation import Simulation, stage


@pytest.fixture
def simulate(redis_rig, monkeypatch):  # noqa: F811
    return lambda stages, **options: Simulation(redis_rig, stages, monkeypatch, **options)


def take_steps(simulation, worker, count):
    for _ in range(count):
        simulation.rig.settle()
        if worker.running:
            simulation.finish(worker, next(iter(worker.running)))


@pytest.mark.parametrize("first_stages", [0, 1])
def test_a_small_item_passes_each_stage_within_a_round(simulate, first_stages):
    stages = [stage("fetch", 1, queue_capacity=1)] * first_stages + [
        stage("split", 2, fan_out=True, queue_capacity=2),
        stage("embed", 2, queue_capacity=5),
        stage("save", 1, join=True),
    ]
    sizes = [500]
    simulation = simulate(stages, parts_of=lambda _: sizes[0], fair=Fair(lambda item: item // 100))
    worker = simulation.rig.worker(slots=4)
    simulation.submit(20)
    take_steps(simulation, worker, 40)
    assert simulation.stats().stages["embed"].waiting > 900
    simulation.performed.clear()
    sizes[0] = 1
    simulation.submit(1, "s", first=100)
    take_steps(simulation, worker, 60)
    assert simulation.performed.count(("s", 0)) == len(simulation.steps)


def test_an_item_that_waits_for_its_mutex_holds_no_place_and_holds_up_no_other(simulate):
    simulation = simulate([stage("s", 2)], parts_of=None, mutex=lambda item: f"m{item // 5}")
    worker = simulation.rig.worker(slots=9)
    simulation.submit(6)
    simulation.rig.settle()
    assert sorted(simulation.rig.record(each)["item"]["index"] for each in worker.running) == [0, 5]
    simulation.finish_all()
    simulation.rig.assert_ends_clean()


def test_a_later_run_does_not_pass_the_end_of_a_long_backlog_at_a_mutex(simulate):
    simulation = simulate([stage("s", 50)], parts_of=None, mutex=lambda item: f"m{item}")
    simulation.submit(200)
    simulation.submit(1, "s", first=199)
    simulation.rig.worker(slots=50)
    simulation.finish_all()
    assert simulation.performed.index(("r", 199)) < simulation.performed.index(("s", 0))
    simulation.rig.assert_ends_clean()


def test_a_long_backlog_does_not_hold_up_a_run_with_other_mutexes(simulate):
    simulation = simulate([stage("s", 1)], parts_of=None, mutex=lambda item: f"m{item}")
    simulation.submit(500)
    simulation.submit(1, "s", first=500)
    client, key = simulation.store.client, simulation.store.key
    assert client.llen(key("run-backlog:r")) > 400
    assert not client.exists(key("run-backlog:s"))


def test_runs_with_mutexes_take_turns(simulate):
    simulation = simulate([stage("s", 1)], parts_of=None, mutex=lambda item: f"m{item}")
    simulation.submit(20)
    simulation.submit(1, "s", first=100)
    simulation.rig.worker()
    simulation.finish_all()
    assert simulation.performed.index(("s", 0)) <= 2


@pytest.mark.parametrize("failing", ["item", "part"])
@pytest.mark.parametrize("has_newer", [False, True])
def test_under_latest_only_the_newest_item_can_be_retried(simulate, failing, has_newer):
    stages = [stage("split", 1, fan_out=True), stage("read", 1)]
    simulation = simulate(
        stages,
        parts_of=lambda _: 2,
        fails=lambda item: ("part" in item) == (failing == "part"),
        mutex="m",
        on_conflict="latest",
    )
    simulation.rig.worker()
    simulation.submit(1)
    simulation.finish_all()
    simulation.fails = lambda _: False
    if has_newer:
        simulation.submit(1, "s")
        simulation.finish_all()
    simulation.retry_failed()
    simulation.finish_all()
    (outcome,) = simulation.outcomes()
    assert outcome.get("fate", outcome["state"]) == ("superseded" if has_newer else "succeeded")
    simulation.rig.assert_ends_clean()
