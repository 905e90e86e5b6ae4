"""`fan_out` and `join`, on real workers and in eager mode."""

import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import ConfigurationError, Pipeline, Stage, control
from celery_antflow.pipeline.client.retries import retry_failed
from tests.harness import latch, stays, wait_until

# A stage registers its functions on every app, the shared site's too.
pytestmark = pytest.mark.filterwarnings("ignore:Task name .* is already registered")


def splitting(tasks, *later, **options):
    return Pipeline([Stage("split", 2, [tasks.count_to], fan_out=True), *later], **options)


def values(results):
    return [result.error or result.value for result in results]


def test_parts_are_joined_in_order_and_no_parts_join_as_an_empty_list(either, capsys):
    tasks = either.tasks
    pipeline = splitting(
        tasks,
        Stage("read", 3, [tasks.slower_for_earlier, tasks.add.s(10)], pull=True),
        Stage("check", 2, [tasks.add.s(100)], queue_capacity=1),
        Stage("bind", 1, [tasks.repeat.s(2)], join=True),
    )
    results = pipeline.run([3, 0, 1], progress=True)
    assert values(results) == [[110, 111, 112] * 2, [], [110] * 2]
    last_lines = {line.partition(":")[0]: line for line in capsys.readouterr().err.splitlines()}
    expected = ["split: 3/3", "read (parts): 4/4", "check (parts): 4/4", "bind: 3/3"]
    assert list(last_lines.values()) == expected


def test_with_no_joining_stage_the_value_is_the_list(either):
    tasks = either.tasks
    assert values(splitting(tasks, Stage("read", 2, [tasks.add])).run([2, 0])) == [[1, 2], []]
    assert values(splitting(tasks).run([2])) == [[0, 1]]
    assert values(splitting(tasks, Stage("bind", 1, [tasks.total], join=True)).run([4])) == [6]


def test_a_joining_stage_can_split_again(either):
    tasks = either.tasks
    pipeline = splitting(
        tasks,
        Stage("read", 2, [tasks.add]),
        Stage("again", 1, [tasks.total, tasks.count_to], join=True, fan_out=True),
        Stage("reread", 2, [tasks.add.s(10)], pull=True, reserve=True),
    )
    assert values(pipeline.run([2, 1])) == [[10, 11, 12], [10]]


def test_a_failed_part_fails_its_item_and_is_the_only_one_retried(either):
    tasks = either.tasks
    pipeline = splitting(
        tasks,
        Stage("read", 2, [tasks.step]),
        Stage("check", 2, [tasks.flaky.s(1, only=2)]),
        Stage("bind", 1, [tasks.flaky.s(1, only=[0, 1, 2, 3])], join=True),
    )
    run = pipeline.submit([4, 1])
    failed, fine = run.results(timeout=30)
    assert (failed.item, failed.stage, failed.error.args, fine.value) == (
        4,
        "check",
        ("no", 2),
        [0],
    )
    stats = run.stats()
    counts = {
        name: (each.succeeded, each.failed, each.total) for name, each in stats.stages.items()
    }
    assert counts == {"split": (2, 0, 2), "read": (5, 0, 5), "check": (4, 1, 5), "bind": (1, 0, 1)}
    assert [each.counts_parts for each in stats.stages.values()] == [False, True, True, False]
    assert (stats.total, stats.succeeded, stats.failed) == (2, 1, 1)

    assert run.retry_failed() == 1
    assert run.results(timeout=30)[0].stage == "bind"
    assert run.retry_failed() == 1
    assert values(run.results(timeout=30)) == [[0, 1, 2, 3], [0]]
    assert len(either.spans("step")) == 5
    assert [len(either.spans("flaky", n=n)) for n in (1, 2, 3)] == [1, 2, 1]
    assert [(each.succeeded, each.failed) for each in run.stats().stages.values()] == [
        (2, 0), (5, 0), (5, 0), (2, 0),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("task", "item", "problem"),
    [("step", "text", "must return a list of parts, not a value of type str"),
     ("count_to", 100_001, "returned 100,001 parts, and an item can have at most 100,000")],
)  # fmt: skip
def test_what_cannot_be_split_fails_its_item(either, task, item, problem):
    tasks = either.tasks
    stages = [Stage("split", 1, [getattr(tasks, task)], fan_out=True), Stage("r", 1, [tasks.add])]
    (result,) = Pipeline(stages).run([item])
    assert (result.stage, type(result.error)) == ("split", ConfigurationError)
    assert problem in str(result.error)


def test_parts_fill_their_stage_and_hold_the_next_item_back(site, tasks):
    stages = [
        Stage("split", 1, [tasks.step.s(name="split"), tasks.count_to], fan_out=True),
        Stage("read", 3, [tasks.step.s(name="read", wait_for="go")], pull=True),
    ]
    run = Pipeline(stages).submit([6, 6])
    site.wait_for_spans(3, "read")
    stays(lambda: len(site.spans("split")) == 1, 0.3)
    (holder,) = control.why("stage:split+read/split", app=site.app).limits[0].holders
    assert holder.message == "Split into 6 parts, of which 6 have not ended"
    latch().open()
    assert values(run.results(timeout=30)) == [list(range(6))] * 2
    assert site.spans("read").peak() == 3
    assert len(set(site.spans("read").order("task_id"))) == 12


def test_an_item_fails_only_once_its_other_parts_have_ended(site, tasks):
    steps = [tasks.flaky.s(1, only=0), tasks.step.s(wait_for="go")]
    run = splitting(tasks, Stage("read", 3, steps)).submit([3])
    site.wait_for_spans(2, "step")
    wait_until(lambda: run.stats().stages["read"].failed == 1)
    assert run.failures() == []
    latch().open()
    assert type(run.results(timeout=30)[0].error) is tasks.Refused


def test_cancel_ends_the_parts_that_have_not_started(site, tasks):
    read = Stage("read", 2, [tasks.step.s(wait_for="go")], queue_capacity=3)
    run = splitting(tasks, read, on_complete=tasks.note).submit([120])
    site.wait_for_spans(2, "step")
    run.cancel()
    wait_until(lambda: run.stats().stages["read"].cancelled == 118)
    assert not run.stats().is_done
    latch().open()
    (result,) = run.results(timeout=30)
    assert (type(result.error), result.stage) == (TaskRevokedError, "read")
    site.wait_for_spans(1, "note")
    assert len(site.spans("step")) == 2


def test_a_parts_task_has_its_attempts_its_own_limits_and_its_queue(site, tasks):
    steps = [tasks.alone, tasks.flaky.s(1), tasks.retrying.s(1)]
    read = Stage("read", 4, steps, task_attempts=2, task_wait_seconds=0, queue="forked")
    assert values(splitting(tasks, read).run([4])) == [[0, 1, 2, 3]]
    assert site.spans("alone").peak() <= 2  # one on each of the two groups of workers
    assert set(site.spans("flaky").order("worker")) == {site.workers[0].name}


def test_failures_can_be_retried_without_the_pipeline(site, tasks):
    stages = [
        Stage("split", 1, [tasks.flaky.s(1, only=7), tasks.count_to], fan_out=True),
        Stage("read", 2, [tasks.flaky.s(1, only=1), tasks.add]),
    ]
    run = Pipeline(stages, on_complete=tasks.note).submit([2, 7])
    assert [result.stage for result in run.results(timeout=30)] == ["read", "split"]
    assert retry_failed(site.app, run.id) == 2
    assert values(run.results(timeout=30)) == [[1, 2], [1, 2, 3, 4, 5, 6, 7]]
    assert len(set(site.spans("flaky", n=7).order("task_id"))) == 2
    site.wait_for_spans(2, "note")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ([{"fan_out": True}, {"fan_out": True}], "'s1' would split the parts of stage 's0'"),
        ([{"fan_out": True}, {}, {"fan_out": True}], "splits do not nest"),
        ([{}, {"join": True}], "'s1' has join=True, but no parts reach it"),
        ([{"fan_out": True}, {"join": True}, {"join": True}], "'s2' has join=True"),
        ([{"fan_out": 3}], "fan_out must be True or False"),
    ],
)
def test_stages_that_do_not_fit_together_are_refused(tasks, options, problem):
    with pytest.raises(ConfigurationError, match=problem):
        Pipeline([Stage(f"s{n}", 1, [tasks.add], **each) for n, each in enumerate(options)])


def test_a_pipeline_that_splits_refuses_to_be_a_chain(tasks):
    with pytest.raises(ConfigurationError, match=r"'split' has fan_out=.*Use submit"):
        splitting(tasks).s(1)
