"""What a run's steps write to Celery's result backend."""

from celery_antflow import Pipeline, Stage
from tests.harness import wait_until


def states_after(site, steps, **options):
    """Run one item through the steps and a last one, and return the state of each of their ids."""
    stages = [Stage("s", 1, steps, **options), Stage("last", 1, [site.tasks.step.s(name="last")])]
    Pipeline(stages).run([1])
    task_ids = dict.fromkeys(site.spans().order("task_id"))
    return [site.app.AsyncResult(task_id).state for task_id in task_ids]


def test_only_the_last_step_and_one_that_asks_for_it_store_their_values(site, tasks):
    steps = [tasks.step, tasks.step.s().set(ignore_result=False)]
    assert states_after(site, steps) == ["PENDING", "SUCCESS", "SUCCESS"]


def test_a_failure_is_stored(site, tasks):
    assert states_after(site, [tasks.flaky.s(1)]) == ["FAILURE"]


def test_no_step_is_left_in_an_earlier_state(site, tasks):
    steps = [
        tasks.retrying.s(1),
        *(tasks.reporting.s(then) for then in ("end", "snooze", "replace")),
    ]
    assert states_after(site, steps) == ["SUCCESS"] * 5


def test_a_second_attempt_replaces_the_state_of_the_first(site, tasks):
    options = {"task_attempts": 2, "task_wait_seconds": 0}
    assert states_after(site, [tasks.flaky.s(1)], **options) == ["SUCCESS"] * 2


def test_every_link_of_a_chain_stores_its_value(site, tasks):
    result = Pipeline([Stage("s", 1, [tasks.add, tasks.add])]).s(1).delay()
    assert result.get(timeout=30) == 3
    wait_until(lambda: result.parent.result == 2)
