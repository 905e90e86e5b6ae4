"""Every item ends exactly once, however its task does, and frees its places."""

import pytest
from celery import Task
from celery.exceptions import Ignore, Reject, TaskRevokedError, TimeLimitExceeded, WorkerLostError
from kombu.exceptions import EncodeError

from celery_antflow import (
    ConfigurationError,
    Pipeline,
    Stage,
    TooManyDeliveries,
    WaitTimeout,
    mutex,
)
from tests.harness import latch, wait_until


def around(task, **options):
    """A pipeline with one place everywhere, so that a place that is not freed stops it."""
    return Pipeline([Stage("middle", workers=1, tasks=[task], **options)])


def three_stages(tasks, middle, **options):
    return Pipeline(
        [
            Stage("before", workers=1, tasks=[tasks.step.s(name="before")]),
            Stage("middle", workers=1, tasks=middle, **options),
            Stage("after", workers=1, tasks=[tasks.step.s(name="after")], pull=True, reserve=True),
        ]
    )


@pytest.mark.parametrize(
    ("how", "kind"),
    [("ignore", Ignore), ("reject", Reject), ("die", WorkerLostError), ("hang", TimeLimitExceeded)],
)
def test_an_item_fails_alone_with_its_stage_and_error(site, tasks, how, kind):
    task = tasks.misbehave.s().set(time_limit=2)
    bad, good = three_stages(tasks, [task], queue="forked").run([how, "fine"])
    assert (type(bad.error), bad.stage, bad.is_success) == (kind, "middle", False)
    assert good.value == "fine"
    assert site.spans("after").order("n") == ["fine"]
    assert len(site.spans("misbehave", how=how)) == 1


@pytest.mark.skipif(not hasattr(Task, "retry_on_worker_lost"), reason="Celery 5.7 added it")
def test_a_retry_after_a_lost_process_keeps_the_items_place(site, tasks):
    once, always, never = three_stages(tasks, [tasks.dying], queue="forked").run([1, 9, 0])
    assert (once.value, type(always.error), always.stage) == (1, WorkerLostError, "middle")
    tries = site.spans("dying")
    assert (tries.order("n"), tries.order("retries")) == ([1, 1, 9, 9, 9, 0], [0, 1, 0, 1, 2, 0])
    assert site.spans("after").order("n") == [once.value, never.value]


def test_a_step_that_keeps_killing_its_process_fails_its_item_at_max_deliveries(site, tasks):
    run = three_stages(tasks, [tasks.poisoned], queue="forked", task_attempts=3).submit(range(3))
    first, poison, last = run.results(timeout=60)
    assert (first.value, last.value) == (0, 2)
    assert (type(poison.error), poison.stage) == (TooManyDeliveries, "middle")
    assert "poisoned was started 2 times" in str(poison.error)
    assert site.spans("poisoned").order("n") == [0, 1, 1, 2]

    latch("antidote").open()
    assert run.retry_failed() == 1
    assert run.results(timeout=30)[1].value == 1


def test_a_poisoned_part_fails_its_item_and_a_poisoned_chain_frees_its_place(site, tasks):
    read = Stage("read", 1, [tasks.poisoned, tasks.add], queue="forked")
    with pytest.raises(TooManyDeliveries):
        Pipeline([read], name="p").s(1).delay().get(timeout=60)
    splitting = Stage("split", 1, [tasks.count_to], fan_out=True)
    poison, fine = Pipeline([splitting, read], name="p").run([3, 1])
    assert (type(poison.error), poison.stage, fine.value) == (TooManyDeliveries, "read", [1])
    assert len(site.spans("poisoned", n=2)) == 1


def test_an_error_keeps_its_class_and_arguments(tasks):
    results = three_stages(tasks, [tasks.flaky.s(1, only=1)]).run(range(3))
    assert [result.is_success for result in results] == [True, False, True]
    assert isinstance(results[1].error, tasks.Refused)
    assert results[1].error.args == ("no", 1)


def test_a_terminated_step_fails_its_item_and_is_not_tried_again(site, tasks):
    pipeline = three_stages(tasks, [tasks.misbehave], queue="forked", task_attempts=3)
    run = pipeline.submit(["hang", "fine"])
    (hung,) = site.wait_for_spans(1, "misbehave")
    site.app.control.revoke(hung.task_id, terminate=True)
    bad, good = run.results(timeout=30)
    assert (type(bad.error), bad.stage, good.value) == (TaskRevokedError, "middle", "fine")
    assert run.stats().failed == 1


def test_a_revoked_sleeper_fails_its_item(site, tasks):
    run = three_stages(tasks, [tasks.watch]).submit([0, 1])
    (sleeper,) = site.wait_for_spans(1, "watching")
    site.app.control.revoke(sleeper.task_id)
    (failure,) = wait_until(run.failures)
    assert (failure.item, failure.stage, type(failure.error)) == (0, "middle", TaskRevokedError)
    latch().open()
    assert run.results(timeout=30)[1].value == 1


def test_an_expired_step_fails_its_item(site, tasks):
    run = around(tasks.step.s(wait_for="go").set(expires=2)).submit(range(3))
    failures = wait_until(lambda: len(found := run.failures()) >= 2 and found)
    assert {str(failure.error) for failure in failures} == {"expired"}


@pytest.mark.parametrize("is_last", [True, False])
def test_a_value_that_cannot_be_serialized_fails_its_item(tasks, is_last):
    steps = [tasks.unserializable] if is_last else [tasks.unserializable, tasks.add]
    (result,) = Pipeline([Stage("s", workers=1, tasks=steps)]).run([1])
    assert (type(result.error), result.stage) == (EncodeError, "s")


def test_an_input_that_cannot_be_serialized_fails_alone(tasks):
    odd = object()
    bad, good = around(tasks.add).run([odd, 1])
    assert (bad.item, type(bad.error), good.value) == (odd, EncodeError, 2)


@pytest.mark.parametrize("position", ["first", "second task", "second stage"])
def test_a_key_that_cannot_be_computed_fails_its_item_until_it_can(site, tasks, position):
    layouts = {
        "first": [Stage("keyed", 1, [tasks.keyed])],
        "second task": [Stage("keyed", 1, [tasks.step, tasks.keyed])],
        "second stage": [Stage("before", 1, [tasks.step]), Stage("keyed", 1, [tasks.keyed])],
    }
    run = Pipeline(layouts[position]).submit(range(3))
    _, bad, good = run.results(timeout=30)
    assert (type(bad.error), bad.stage, good.value) == (KeyError, "keyed", 2)
    latch("keys").open()
    assert run.retry_failed() == 1
    assert [result.value for result in run.results(timeout=30)] == [0, 1, 2]


@pytest.mark.parametrize(("by", "value"), [("task", 101), ("chain", 1101)])
def test_a_task_that_replaces_itself_stays_in_the_pipeline(site, tasks, by, value):
    results = three_stages(tasks, [tasks.replacing.s(by)]).run([1, 1])
    assert [result.value for result in results] == [value, value]
    assert [result.value for result in around(tasks.replacing.s(by)).run([1])] == [value]


def test_replacing_with_a_group_fails_the_item_and_says_why(site, tasks):
    (result,) = three_stages(tasks, [tasks.replacing.s("group")]).run([1])
    assert isinstance(result.error, ConfigurationError)
    assert "cannot replace itself with a group" in str(result.error)


def test_a_wait_timeout_fails_the_item_after_its_attempts(tasks):
    with mutex("busy"):
        (result,) = around(tasks.impatient, task_attempts=2, task_wait_seconds=0).run([1])
    assert isinstance(result.error, WaitTimeout) and "mutex:busy" in str(result.error)


def test_a_task_that_no_worker_knows_fails_its_item(site, tasks):
    (result,) = three_stages(tasks, [site.app.signature("unknown")]).run([1])
    assert (type(result.error).__name__, result.stage) == ("NotRegistered", "middle")


def test_a_result_past_the_bound_on_messages_fails_its_item(tasks):
    pipeline = Pipeline([Stage("s", 1, [tasks.repeat.s(17 * 1024 * 1024), tasks.add])])
    (result,) = pipeline.run(["x"])
    assert "the bound for a limited call" in str(result.error)


def test_run_inside_a_forked_task_is_refused(tasks):
    (result,) = around(tasks.nested, queue="forked").run([1])
    assert "Use submit()" in str(result.error)


def test_a_wait_timeout_does_not_count_the_wait_for_a_place(site, tasks):
    held = Pipeline([Stage("s", 1, [tasks.step.s(wait_for="go")])], name="shared").submit([0])
    site.wait_for_spans(1, "step")
    run = Pipeline([Stage("s", 1, [tasks.impatient])], name="shared").submit([1])
    with pytest.raises(WaitTimeout, match="is not done"):
        run.results(timeout=0.6)
    latch().open()
    assert [each.results(timeout=30)[0].value for each in (held, run)] == [0, 1]
