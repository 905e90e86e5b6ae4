"""`pipeline.s()`: one item as a Celery chain."""

import pytest
from celery import chord

from celery_antflow import ConfigurationError, Pipeline, Stage
from tests.harness import get_all, latch, stays


def test_chains_share_places_with_runs_and_keep_them_between_tasks(site, tasks):
    steps = [tasks.step.s(name="in", wait_for="go"), tasks.step.s(name="out")]
    pipeline = Pipeline([Stage("s", workers=1, tasks=steps)])
    chains = [pipeline.s(n).delay() for n in range(3)]
    run = pipeline.submit([10, 11])
    latch().open()
    assert get_all(chains) == [0, 1, 2] and len(run.results(timeout=30)) == 2
    spans = site.spans()
    assert spans.order() == ["in", "out"] * 5 and spans.order("n")[::2] == spans.order("n")[1::2]


def test_pull_holds_chains_back(site, tasks):
    pipeline = Pipeline(
        [Stage("upload", 2, [tasks.upload]), Stage("watch", 1, [tasks.watch], pull=True)]
    )
    chains = [pipeline.s(n).delay() for n in range(6)]
    site.wait_for_spans(3, "upload", finished=True)
    stays(lambda: len(site.spans("upload")) == 3, 0.4)
    latch().open()
    assert get_all(chains) == list(range(6))


def test_it_composes_with_the_rest_of_canvas(tasks):
    pipeline = Pipeline([Stage("a", 1, [tasks.add]), Stage("b", 1, [tasks.add.s(10)])])
    longer = tasks.add.s(0, 100) | pipeline.s() | pipeline.s() | tasks.add.s(1000)
    assert longer.delay().get(timeout=30) == 1122
    gathered = chord([pipeline.s(n) for n in range(4)])(tasks.step.s())
    assert gathered.get(timeout=30) == [11, 12, 13, 14]


def test_a_failure_reaches_the_chains_result(tasks):
    pipeline = Pipeline([Stage("a", 1, [tasks.flaky.s(1)]), Stage("b", 1, [tasks.add])])
    with pytest.raises(tasks.Refused):
        pipeline.s(0).delay().get(timeout=30)


@pytest.mark.parametrize("options", [{"task_attempts": 2}, {"retry": "per_stage"}])
def test_a_chain_does_not_fail_while_attempts_remain(tasks, options):
    steps = [tasks.add, tasks.flaky.s(1), tasks.add]
    pipeline = Pipeline([Stage("s", 1, steps, task_wait_seconds=0.3, **options)])
    assert pipeline.s(0).delay().get(timeout=30) == 2


def test_a_key_that_cannot_be_computed_fails_the_chain(tasks):
    with pytest.raises(KeyError):
        Pipeline([Stage("s", 1, [tasks.add, tasks.keyed])]).s(0).delay().get(timeout=30)


@pytest.mark.parametrize("header", ["{", "[]", '{"format":2}', 7])
def test_a_malformed_header_fails_that_call_alone(tasks, header):
    with pytest.raises(ConfigurationError, match="cannot be read"):
        tasks.add.apply_async((1,), headers={"antflow_stage": header}).get(timeout=30)
    assert tasks.add.delay(1).get(timeout=30) == 2
