"""Each kind of limit once, from end to end, on two real workers."""

import pytest

from celery_antflow import control, status
from tests.harness import get_all, latch, wait_until


@pytest.fixture
def tasks(celery_setup, site):
    assert celery_setup.ready()
    yield site.tasks
    site.assert_no_leaks()


def wait_until_parked(count, results):
    """Wait until exactly `count` of these calls wait in a line, and return those."""

    def parked():
        found = [it for it in results if getattr(status(it.id), "state", None) == "pending"]
        return len(found) == count and found

    return wait_until(parked)


def test_a_mutex_has_one_holder_for_each_key(tasks, site):
    results = [tasks.deploy.delay(n, env) for n in range(4) for env in ("prod", "staging")]
    site.wait_for_spans(2, "deploy")
    wait_until_parked(6, results)
    # More calls wait than there are free processes, and they hold none of them.
    assert get_all([tasks.plain.delay()]) == ["done"]
    latch().open()
    get_all(results)
    spans = site.spans("deploy")
    assert spans.peak() == 2
    assert [of_env.peak() for of_env in spans.by("env").values()] == [1, 1]


def test_a_function_limit_counts_over_all_workers(tasks, site):
    results = [tasks.export.delay(n) for n in range(8)]
    site.wait_for_spans(3, "export")
    wait_until_parked(5, results)
    latch().open()
    assert get_all(results) == list(range(8))
    assert site.spans("export").peak() == 3


def test_a_rate_admits_its_budget_and_no_more(tasks, site):
    results = [tasks.text.delay(n) for n in range(7)]
    site.wait_for_spans(4, "text", finished=True)
    for result in wait_until_parked(3, results):
        control.cancel(result.id)
    wait_until(lambda: all(result.ready() for result in results))
    assert sorted(result.state for result in results) == ["REVOKED"] * 3 + ["SUCCESS"] * 4
    assert len(site.spans("text")) == 4


def test_a_pipeline_holds_each_stage_to_its_size(tasks, site):
    run = tasks.pipeline.submit(range(6))
    site.wait_for_spans(2, "fetch")
    latch().open()
    assert [result.value for result in run.results(timeout=30)] == [0, 2, 4, 6, 8, 10]
    assert site.spans("fetch").peak() == 2


def test_a_worker_cap_counts_on_each_worker_alone(celery_setup, tasks, site):
    results = [tasks.render.delay(n) for n in range(6)]
    site.wait_for_spans(2, "render")
    latch().open()
    get_all(results)
    peaks = {name: spans.peak() for name, spans in site.spans("render").by("worker").items()}
    assert peaks == {worker.name(): 1 for worker in celery_setup.worker_cluster}


def test_a_killed_workers_call_runs_again_before_those_that_wait(celery_setup, tasks, site):
    first = tasks.settle.delay(0)
    [holder] = site.wait_for_spans(1, "settle")
    [second] = wait_until_parked(1, [tasks.settle.delay(1)])
    [victim] = [it for it in celery_setup.worker_cluster if it.name() == holder.worker]
    victim.kill()
    latch().open()
    assert get_all([first, second]) == [0, 1]
    spans = site.spans("settle")
    assert spans.order("n") == [0, 0, 1]
    assert spans.finished().peak() == 1
