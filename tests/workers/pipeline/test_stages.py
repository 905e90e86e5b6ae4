"""One table of cases, which must come out the same on workers and in eager mode."""

import uuid

import pytest
from celery.exceptions import WorkerLostError
from kombu.exceptions import EncodeError

from celery_antflow import ConfigurationError, Pipeline, Stage, control
from celery_antflow.apps import store_for
from celery_antflow.pipeline.client.retries import retry_failed
from tests.harness import wait_until

# A stage registers its functions on every app, the shared site's too.
pytestmark = pytest.mark.filterwarnings("ignore:Task name .* is already registered")

AT_ONCE = {"task_wait_seconds": 0}
RESERVED = {"pull": True, "reserve": True}

#: The tasks and options of stages a, b, c and d; the items; each item's value, or the stage and
#: the type of its error; and how many have (succeeded, been skipped, failed) in each stage.
CASES = {
    "a cut chain": lambda t: (
        [([t.cutting, t.add], {}), ([t.add], RESERVED)],
        [1, 2],
        [1, 4],
        [(2, 0, 0), (1, 1, 0)],
    ),
    "done": lambda t: (
        [([t.add], {}), ([t.done_if_odd, t.add], {}), ([t.add], {}), ([t.add], {})],
        [0, 1],
        ["odd", 5],
        [(2, 0, 0), (2, 0, 0), (1, 1, 0), (1, 1, 0)],
    ),
    "done before a split": lambda t: (
        [
            ([t.done_if_odd, t.count_to], {"fan_out": True}),
            ([t.add], {}),
            ([t.total], {"join": True}),
        ],
        [1, 2],
        ["odd", 3],
        [(2, 0, 0), (2, 1, 0), (1, 1, 0)],
    ),
    "done in a part": lambda t: (
        [([t.count_to], {"fan_out": True}), ([t.done_if_odd], {}), ([t.add], {})],
        [3],
        [[1, "odd", 3]],
        [(1, 0, 0), (3, 0, 0), (2, 1, 0)],
    ),
    "skip_if": lambda t: (
        [
            ([t.add, t.add], {"skip_if": t.is_odd}),
            ([t.add], RESERVED),
            ([t.add], {"skip_if": t.is_odd}),
        ],
        [1, 2],
        [3, 5],
        [(1, 1, 0), (2, 0, 0), (1, 1, 0)],
    ),
    "skip_if that raises": lambda t: (
        [([t.repeat.s(2)], {"skip_if": t.is_odd})],
        [[1]],
        [[1, 1]],
        [(1, 0, 0)],
    ),
    "skip_if on a split": lambda t: (
        [
            ([t.count_to], {"fan_out": True, "skip_if": t.is_odd}),
            ([t.add], {}),
            ([t.total], {"join": True}),
            ([t.add], RESERVED),
        ],
        [5, 2],
        [6, 4],
        [(1, 1, 0), (2, 1, 0), (1, 1, 0), (2, 0, 0)],
    ),
    "skip_if on parts": lambda t: (
        [([t.count_to], {"fan_out": True}), ([t.add.s(10)], {"skip_if": t.is_odd})],
        [3],
        [[10, 1, 12]],
        [(1, 0, 0), (2, 1, 0)],
    ),
    "unpack_args": lambda t: (
        [([t.step], {}), ([t.subtract, t.subtract], {"unpack_args": True})],
        [[5, 2], {"b": 1, "a": 9}, 4, [1, 2, 3]],
        [3, 8, 4, ("b", TypeError)],
        [(4, 0, 0), (3, 0, 1)],
    ),
    "allow_failed_parts": lambda t: (
        [
            ([t.count_to], {"fan_out": True}),
            ([t.flaky.s(9, only=1)], {}),
            ([t.kinds], {"join": True, "allow_failed_parts": True}),
        ],
        [3],
        [[0, ["Refused", "no", 1], 2]],
        [(1, 0, 0), (2, 0, 1), (1, 0, 0)],
    ),
    "each task has its own attempts": lambda t: (
        [
            (
                [t.flaky.s(1), t.add.s(10), t.flaky.s(2, only=11), t.add.s(10), t.flaky.s(1)],
                {"task_attempts": 2, **AT_ONCE},
            )
        ],
        [0, 1],
        [20, ("a", t.Refused)],
        [(1, 0, 1)],
    ),
    "a stage's tasks share its attempts": lambda t: (
        [
            (
                [t.flaky.s(1), t.add.s(10), t.flaky.s(1, only=11)],
                {"retry": "per_stage", "stage_attempts": 2, **AT_ONCE},
            )
        ],
        [0, 1],
        [10, ("a", t.Refused)],
        [(1, 0, 1)],
    ),
    "a batch": lambda t: (
        [([t.in_batches], {}), ([t.add], {})],
        [0, 1, 2],
        [11, "odd", ("a", t.Refused)],
        [(2, 0, 1), (1, 1, 0)],
    ),
    "a next task that takes no value": lambda t: (
        [([t.add, t.constant], {})],
        [1],
        [("a", TypeError)],
        [(0, 0, 1)],
    ),
    "a replacement": lambda t: (
        [([t.replacing.s("chain"), t.add], {}), ([t.add], {})],
        [1],
        [1103],
        [(1, 0, 0), (1, 0, 0)],
    ),
    "a value that cannot be sent on": lambda t: (
        [([t.unserializable], {}), ([t.add], {})],
        [1],
        [("a", EncodeError)],
        [(0, 0, 1), (0, 0, 0)],
    ),
}


def outcomes(results):
    return [(each.stage, type(each.error)) if each.error else each.value for each in results]


@pytest.mark.parametrize("case", CASES)
def test_values_and_counts(either, case):
    stages, items, expected, counts = CASES[case](either.tasks)
    named = zip("abcd", stages, strict=False)
    run = Pipeline([Stage(name, 1, tasks, **options) for name, (tasks, options) in named]).submit(
        items
    )
    assert outcomes(run.results(timeout=30)) == expected
    found = run.stats().stages.values()
    assert [(each.succeeded, each.skipped, each.failed) for each in found] == counts
    assert [each.total for each in found] == list(map(sum, counts))


@pytest.mark.parametrize("case", ["done", "skip_if", "unpack_args"])
def test_a_chain_has_the_same_value_and_goes_on_with_what_follows(either, case):
    stages, items, expected, _ = CASES[case](either.tasks)
    named = zip("abcd", stages, strict=False)
    pipeline = Pipeline([Stage(name, 1, tasks, **options) for name, (tasks, options) in named])
    for item, value in zip(items[:2], expected, strict=False):
        assert pipeline.s(item).delay().get(timeout=30) == value
        assert (pipeline.s(item) | either.tasks.repeat.s(2) | either.tasks.step.s()).delay().get(
            timeout=30
        ) == value * 2


def callbacks(site):
    return sorted((each.id, each.kind, each.value, each.fields) for each in site.spans("callback"))


def test_each_item_has_one_callback_before_it_ends(either):
    tasks = either.tasks
    steps = [tasks.add.s(10), tasks.flaky.s(9, only=12), tasks.add, tasks.done_if_odd, tasks.add]
    stage = Stage(
        "s", 2, steps, skip_if=tasks.is_odd, task_attempts=2, **AT_ONCE, **tasks.callbacks
    )
    assert outcomes(Pipeline([stage]).run(range(3))) == ["odd", 1, ("s", tasks.Refused)]
    assert callbacks(either) == [
        (0, "success", "odd", {"id": 0, "value": "odd", "_sequence_id": 0}),
        (1, "skip", 1, {"id": 1, "value": 1, "_sequence_id": 1}),
        (2, "failure", "Refused", {"id": 2, "value": 2, "_sequence_id": 2}),
    ]


def test_a_parts_callback_names_its_item_and_the_part_can_be_retried(either):
    tasks = either.tasks
    split = Stage("split", 1, [tasks.subtract, tasks.count_to], fan_out=True, unpack_args=True)
    ids = Stage("ids", 1, [tasks.constant.si(), tasks.add.si(1)])
    read = Stage("read", 2, [tasks.flaky.s(1, only=1)], **tasks.callbacks)
    run = Pipeline([ids, split, read]).submit([{"id": "doc", "tenant": "t"}])
    assert outcomes(run.results(timeout=30)) == [("read", tasks.Refused)]
    fields = {"id": "doc", "tenant": "t", "_sequence_id": 0}
    assert callbacks(either) == [
        ("doc", "failure", "Refused", {**fields, "value": 1, "_part": 1}),
        ("doc", "success", 0, {**fields, "value": 0, "_part": 0}),
    ]
    assert run.retry_failed() == 1
    assert outcomes(run.results(timeout=30)) == [[0, 1]]


def test_on_failure_is_called_for_a_lost_process_and_after_a_retry_from_the_console(site, tasks):
    stage = Stage("s", 2, [tasks.misbehave], queue="forked", on_failure=tasks.failed)
    run = Pipeline([stage]).submit(["die", "raise"])
    assert outcomes(run.results(timeout=30)) == [("s", WorkerLostError), ("s", tasks.Refused)]
    assert retry_failed(site.app, run.id) == 2
    run.results(timeout=30)
    called = site.spans("callback")
    assert sorted(called.order("value")) == ["Refused"] * 2 + ["WorkerLostError"] * 2
    assert len(set(called.order("task_id"))) == 4


def test_a_spread_value_is_retried_as_it_was(either):
    run = Pipeline([Stage("s", 1, [either.tasks.flaky_pair], unpack_args=True)]).submit(
        [[1, 2], {"a": 3, "b": 4}]
    )
    run.results(timeout=30)
    assert run.retry_failed() == 2
    assert outcomes(run.results(timeout=30)) == [[1, 2], [3, 4]]


def test_a_task_that_raises_done_succeeds_for_celery(site, tasks):
    result = Pipeline([Stage("s", 1, [tasks.done_if_odd, tasks.add])]).s(1).delay()
    assert result.get(timeout=30) == result.parent.get(timeout=30) == "odd"


def test_outside_a_pipeline_done_is_the_tasks_result(either):
    tasks = either.tasks
    assert (tasks.done_if_odd.s(1) | tasks.add.s("!")).delay().get(timeout=30) == "odd!"


def test_a_batch_gathers_the_parts_of_several_runs(site, tasks):
    split = Stage("split", 3, [tasks.count_to], fan_out=True)
    pipeline = Pipeline([split, Stage("read", 3, [tasks.in_batches])], mutex="m{item}")
    control.pause("stage:split+read/read")
    runs = [pipeline.submit([1]), pipeline.submit([2])]
    wait_until(lambda: sum(run.stats().stages["read"].waiting for run in runs) == 3)
    control.resume("stage:split+read/read")
    assert [outcomes(run.results(timeout=30)) for run in runs] == [[[10]], [[10, "odd"]]]
    assert list(map(sorted, site.spans("batch").order("numbers"))) == [[0, 0, 1]]


def test_a_lambda_works_only_where_workers_have_built_its_pipeline(tasks):
    assert outcomes(tasks.with_lambda.run([0, 5])) == [1, 5]
    (result,) = Pipeline([Stage("unknown", 1, [tasks.add], skip_if=lambda _: True)]).run([0])
    assert isinstance(result.error, ConfigurationError)
    assert "does not know the function skip_if of unknown/unknown" in str(result.error)


def test_without_collect_results_only_a_stream_has_values(either):
    tasks = either.tasks
    stages = [Stage("s", 1, [tasks.flaky.s(9, only=1), tasks.repeat.s(1000)])]
    pipeline = Pipeline(stages, collect_results=False)
    assert pipeline.run(["x"]) == []
    assert outcomes(pipeline.stream(["x"])) == ["x" * 1000]
    run = pipeline.submit(["x", 1])
    assert run.results(timeout=30) == []
    assert (run.stats().succeeded, outcomes(run.failures())) == (1, [("s", tasks.Refused)])
    store = store_for(either.app)
    assert not store.client.hexists(store.key(f"run-items:{run.id}"), "payload:0")


@pytest.mark.parametrize("other", [[{"a": 2}, 0], [{"a": 1, "b": 1}], [{"a": 1, "b": 1}, 0, 0]])
def test_a_run_id_is_refused_for_other_items(either, other):
    pipeline, run_id = Pipeline([Stage("s", 1, [either.tasks.step])]), str(uuid.uuid4())
    pipeline.submit([{"a": 1, "b": 1}, 0], run_id=run_id)
    with pytest.raises(ConfigurationError, match="exists already with other items"):
        pipeline.submit(other, run_id=run_id)
    run = pipeline.submit([{"b": 1, "a": 1}, 0], run_id=run_id)
    assert len(run.results(timeout=30)) == len(either.spans("step")) == 2


def test_of_two_submits_at_once_with_other_items_one_is_refused(site, tasks):
    pipeline, run_id = Pipeline([Stage("s", 1, [tasks.add])]), str(uuid.uuid4())

    def overtaken():
        pipeline.submit([1], run_id=run_id)
        yield 10

    with pytest.raises(ConfigurationError, match="item 0 differs"):
        pipeline.submit(overtaken(), run_id=run_id)
    assert outcomes(pipeline.attach(run_id).results(timeout=30)) == [2]
