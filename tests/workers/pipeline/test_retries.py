"""Celery's retries, a stage's attempts, and `retry_failed`."""

import pytest
from celery.exceptions import WorkerLostError

from celery_antflow import ConfigurationError, Pipeline, Stage
from tests.harness import latch, wait_until


def one_stage(*steps, **options):
    return Pipeline([Stage("s", workers=1, tasks=steps, task_wait_seconds=0.05, **options)])


def test_an_item_keeps_its_place_through_celerys_retries(site, tasks):
    results = one_stage(tasks.retrying.s(2), tasks.add).run([0, 1])
    assert [result.value for result in results] == [1, 2]
    assert site.spans("retrying").order("n") == [0, 0, 0, 1, 1, 1]
    assert site.spans("retrying").order("retries") == [0, 1, 2, 0, 1, 2]


def test_an_async_task_keeps_its_place_through_a_retry(site, tasks):
    assert [result.value for result in one_stage(tasks.retrying_async).run([0, 1])] == [0, 1]
    assert site.spans("retrying").order("n") == [0, 0, 1, 1]


def test_an_item_counts_as_snoozed_until_its_retry(tasks):
    run = one_stage(tasks.retrying.s(1, countdown=600)).submit([0])
    wait_until(lambda: run.stats().stages["s"].snoozed == 1)
    run.cancel()


def test_a_failed_task_is_not_run_again_by_default(site, tasks):
    (result,) = one_stage(tasks.flaky.s(1)).run([0])
    assert not result.is_success and len(site.spans("flaky")) == 1


def test_task_attempts_repeat_only_the_failed_task_in_its_place(site, tasks):
    results = one_stage(tasks.step, tasks.flaky.s(2), task_attempts=3).run([0, 1])
    assert [result.value for result in results] == [0, 1]
    assert site.spans("step").order("n") == [0, 1]
    assert site.spans("flaky").order("n") == [0, 0, 0, 1, 1, 1]
    first, second, *_ = site.spans("flaky")
    assert second.start - first.end >= 0.05


def test_each_task_has_its_own_attempts_and_they_run_out(site, tasks):
    pipeline = one_stage(
        tasks.misbehave.s(0), tasks.flaky.s(1), tasks.retrying.s(99), task_attempts=2
    )
    (result,) = pipeline.run([0])
    assert isinstance(result.error, tasks.Refused)
    assert site.spans("retrying").order("retries") == [0, 1, 2, 2]


def test_an_errback_is_called_only_when_the_attempts_are_spent(site, tasks):
    step = tasks.flaky.s(99).set(link_error=[tasks.note.si("errback")])
    one_stage(step, task_attempts=3).run([0])
    (errback,) = site.wait_for_spans(1, "note")
    assert errback.start > site.spans("flaky")[2].start


@pytest.mark.parametrize("how", ["die", "hang"])
def test_attempts_cover_a_lost_process_and_a_time_limit(site, tasks, how):
    step = tasks.misbehave.s(1).set(time_limit=2)
    (result,) = one_stage(step, task_attempts=2, queue="forked").run([how])
    assert result.value == how


def test_attempts_that_all_lose_their_process_run_out(site, tasks):
    (result,) = one_stage(tasks.misbehave, task_attempts=2, queue="forked").run(["die"])
    assert isinstance(result.error, WorkerLostError) and len(site.spans("misbehave")) == 2


@pytest.mark.parametrize(("failures", "value"), [(2, 11), (3, None)])
def test_stage_attempts_repeat_the_stage_from_its_input(site, tasks, failures, value):
    steps = [tasks.step, tasks.add.s(10), tasks.flaky.s(failures)]
    pipeline = Pipeline(
        [
            Stage("before", workers=1, tasks=[tasks.step.s(name="before"), tasks.add]),
            Stage("s", workers=1, tasks=steps, retry="per_stage", task_wait_seconds=0),
        ]
    )
    first, _ = pipeline.run([0, 100])
    assert first.value == value
    assert site.spans("before").order("n") == [0, 100]
    assert site.spans("step").order("n") == [1, 1, 1, 101, 101, 101]


def test_retry_failed_resumes_from_the_failed_stages_input(site, tasks):
    pipeline = Pipeline(
        [
            Stage("before", workers=2, tasks=[tasks.step.s(name="before"), tasks.add.s(10)]),
            Stage("s", 2, [tasks.step, tasks.flaky.s(1, only=11)], pull=True, reserve=True),
        ],
        on_complete=tasks.note.s(),
    )
    run = pipeline.submit(range(3))
    assert [result.value for result in run.results(timeout=30)] == [10, None, 12]
    site.wait_for_spans(1, "note")

    assert pipeline.attach(run.id).retry_failed() == 1
    assert [(each.item, each.value) for each in run.results(timeout=30)] == [
        (0, 10),
        (1, 11),
        (2, 12),
    ]
    assert len(site.spans("before")) == 3 and len(site.spans("step", n=11)) == 2
    assert (run.stats().succeeded, run.stats().failed, run.failures()) == (3, 0, [])
    assert site.wait_for_spans(2, "note").order("value") == [run.id, run.id]
    assert run.retry_failed() == 0


def test_retry_failed_goes_through_more_than_a_page(site, tasks):
    stages = [Stage("s", workers=20, tasks=[tasks.flaky.s(1)])]
    run = Pipeline(stages, on_complete=tasks.note).submit(range(130))
    run.results(timeout=60)
    assert [failure.index for failure in run.failures()] == list(range(130))
    assert run.retry_failed() == 130
    assert [result.value for result in run.results(timeout=60)] == list(range(130))
    site.assert_no_leaks()
    assert len(site.spans("note")) == 2


def test_retry_failed_runs_a_revoked_step_under_a_new_id(site, tasks):
    run = one_stage(tasks.watch).submit([0])
    site.app.control.revoke(site.wait_for_spans(1, "watching")[0].task_id)
    assert not run.results(timeout=30)[0].is_success
    latch().open()
    run.retry_failed()
    assert run.results(timeout=30)[0].is_success


def test_retry_failed_refuses_a_pipeline_whose_stages_have_changed(tasks):
    run = Pipeline([Stage("old", 1, [tasks.flaky.s(1)])], name="p").submit([0])
    run.results(timeout=30)
    with pytest.raises(ConfigurationError, match="have changed"):
        Pipeline([Stage("new", 1, [tasks.add])], name="p").attach(run.id).retry_failed()
