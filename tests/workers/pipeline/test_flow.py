"""How many items are where, proved by the spans that the tasks log."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_antflow import Pipeline, Stage, status
from tests.harness import Span, Spans, latch, stays, wait_until


def between(site, first, last):
    """For each item, a span from the start of `first` to the end of `last`."""
    ends = {span.n: span.end for span in site.spans(last)}
    starts = {span.n: span.start for span in reversed(site.spans(first))}
    return Spans(Span(start=start, end=ends.get(n)) for n, start in starts.items())


def values(results):
    return [result.value for result in results]


def assert_spaced(site, pipeline, name, seconds):
    # Timed from before the run, since a busy machine can delay the first span more than the last.
    began = time.monotonic()
    assert values(pipeline.run(range(5))) == list(range(5))
    for n, start in enumerate(site.spans(name).order("start")):
        assert start - began >= n * seconds - 0.005


def test_each_task_gets_the_result_of_the_one_before(make_site):
    # Workers of its own, since shared ones may yet log an error that belongs to an earlier test.
    site = make_site("stages")
    workers, tasks = site.start_workers(2), site.tasks
    pipeline = Pipeline(
        [
            Stage("one", workers=2, tasks=[tasks.add, tasks.add.s(10)]),
            Stage("two", workers=3, tasks=[tasks.double, tasks.negate]),
        ]
    )
    results = pipeline.run(range(30))
    assert values(results) == [-2 * (n + 11) for n in range(30)]
    assert [(result.index, result.item) for result in results] == [(n, n) for n in range(30)]
    assert all(result.is_success and result.stage is None for result in results)
    assert [worker.problems() for worker in workers] == [[], []]


def test_workers_caps_a_stage_over_all_workers_and_runs(site, tasks):
    steps = [tasks.step.s(name="in", wait_for="go"), tasks.step.s(name="out", seconds=0.01)]
    pipeline = Pipeline([Stage("only", workers=4, tasks=steps)])
    runs = [pipeline.submit(range(start, start + 12)) for start in (0, 100)]
    site.wait_for_spans(4, "in")
    latch().open()
    assert [len(run.results(timeout=30)) for run in runs] == [12, 12]
    assert between(site, "in", "out").peak() == 4
    assert len({span.task_id for span in site.spans()}) == 48


@pytest.mark.parametrize(("reserve", "most"), [(False, 7), (True, 5)])
def test_pull_bounds_what_is_uploaded_and_not_yet_watched_to_its_end(site, tasks, reserve, most):
    run = Pipeline(
        [
            Stage("upload", workers=2, tasks=[tasks.upload]),
            Stage("watch", workers=5, tasks=[tasks.watch], pull=True, reserve=reserve),
        ]
    ).submit(range(20))
    site.wait_for_spans(most, "upload", finished=True)
    site.wait_for_spans(5, "watching")
    stays(lambda: len(site.spans("upload")) == most, 0.4)
    latch().open()
    assert values(run.results(timeout=30)) == list(range(20))
    assert between(site, "upload", "watched").peak() == most
    assert between(site, "watching", "watched").peak() == 5
    assert site.spans("upload").peak() <= 2


def test_reserve_reaches_through_the_reserving_stages_straight_after(site, tasks):
    run = Pipeline(
        [
            Stage("first", workers=9, tasks=[tasks.add.s(0)]),
            Stage("upload", workers=4, tasks=[tasks.upload]),
            Stage("check", workers=4, tasks=[tasks.step], pull=True, reserve=True),
            Stage("watch", workers=3, tasks=[tasks.watch], pull=True, reserve=True),
        ]
    ).submit(range(10))
    site.wait_for_spans(3, "watching")
    wait_until(lambda: run.stats().stages["upload"].waiting == 7)
    latch().open()
    assert values(run.results(timeout=30)) == list(range(10))
    assert between(site, "upload", "watched").peak() == 3


def test_a_full_buffer_keeps_finished_items_in_their_upstream_places(site, tasks):
    run = Pipeline(
        [
            Stage("fast", workers=2, tasks=[tasks.step]),
            Stage("slow", workers=1, tasks=[tasks.watch], queue_capacity=3),
        ]
    ).submit(range(12))
    wait_until(lambda: run.stats().stages["slow"].succeeded == 0 and len(site.spans("step")) == 6)
    stays(lambda: len(site.spans("step")) == 6, 0.4)
    latch().open()
    run.results(timeout=30)
    assert between(site, "step", "watched").peak() == 1 + 3 + 2


def test_a_task_limit_gates_one_task_while_the_stage_fills(site, tasks):
    stage = Stage(
        "batch",
        workers=50,
        tasks=[tasks.upload, tasks.watch],
        task_concurrency_limits={"upload": 2},
    )
    run = Pipeline([stage]).submit(range(60))
    site.wait_for_spans(50, "watching")
    assert len(site.spans("upload")) == 50
    latch().open()
    assert values(run.results(timeout=30)) == list(range(60))
    assert site.spans("upload").peak() == 2
    assert between(site, "upload", "watched").peak() == 50


def test_a_long_generator_is_read_no_further_than_there_is_room(site, tasks):
    slow = tasks.step.s(name="slow", wait_for="go", seconds=0.05)
    pipeline = Pipeline(
        [
            Stage("fast", workers=2, tasks=[tasks.step], queue_capacity=4),
            Stage("slow", workers=3, tasks=[slow], pull=True),
        ]
    )
    ahead = []

    def endless():
        for n in itertools.count():
            ahead.append(n + 1 - len(site.spans("slow").finished()))
            yield n

    stream = pipeline.stream(endless())
    with ThreadPoolExecutor(1) as reader:
        results = reader.submit(list, itertools.islice(stream, 30))
        try:
            site.wait_for_spans(2 + 3, "step")
            wait_until(lambda: len(ahead) >= 4 + 2 + 3)
            stays(lambda: len(ahead) == 4 + 2 + 3, 0.4)
        finally:
            latch().open()
    assert len(results.result()) == 30
    stream.close()
    assert max(ahead) == 4 + 2 + 3
    assert between(site, "step", "slow").finished().peak() == 2 + 3


def test_runs_take_turns_at_the_first_stage(site, tasks):
    pipeline = Pipeline([Stage("only", workers=1, tasks=[tasks.step.s(wait_for="go")])])
    long, short = pipeline.submit(range(30)), pipeline.submit([100, 101, 102])
    latch().open()
    short.results(timeout=30), long.results(timeout=30)
    assert site.spans("step").order("n")[:8] == [0, 1, 100, 2, 101, 3, 102, 4]


def test_call_concurrency_is_shared_by_the_tasks_of_a_stage(site, tasks):
    stage = Stage("calls", workers=8, tasks=[tasks.calling, tasks.calling], call_concurrency=3)
    run = Pipeline([stage]).submit(range(8))
    site.wait_for_spans(3, "call")
    wait_until(lambda: run.stats().stages["calls"].running == 8)
    latch().open()
    assert values(run.results(timeout=30)) == list(range(8))
    assert site.spans("call").peak() == 3


def test_call_rate_spaces_the_calls_of_a_stage(site, tasks):
    rate = {"call_rate": 10, "call_rate_period": 1, "call_rate_burst": 1}
    pipeline = Pipeline([Stage("pay", workers=4, tasks=[tasks.paying, tasks.paying], **rate)])
    assert_spaced(site, pipeline, "paid", 0.1)


def test_a_limited_task_keeps_its_own_limits_in_a_stage(site, tasks):
    direct = [tasks.alone.delay(n) for n in (100, 101, 102)]
    steps = [tasks.alone, tasks.step.s(seconds=0.03).set(mutex="per-call")]
    assert values(Pipeline([Stage("s", workers=6, tasks=steps)]).run(range(6))) == list(range(6))
    assert [result.get(timeout=30) for result in direct] == [100, 101, 102]
    assert site.spans("alone").peak() == site.spans("step").peak() == 1


def test_a_client_needs_no_code_for_a_task_and_its_limits_still_hold(site, tasks):
    by_name = site.app.signature("only.on.workers")
    pipeline = Pipeline([Stage("s", workers=4, tasks=[by_name, by_name])])
    assert values(pipeline.run(range(4))) == list(range(4))
    assert site.spans("remote").peak() == 1


def test_celerys_own_rate_limit_is_not_passed(site, tasks):
    assert_spaced(site, Pipeline([Stage("s", 5, [tasks.rationed])]), "rationed", 0.2)


def test_a_step_does_not_conflict_with_the_step_before_it(tasks):
    pipeline = Pipeline([Stage("s", workers=1, tasks=[tasks.skipping, tasks.skipping])])
    assert values(pipeline.run(range(3))) == [0, 1, 2]


def test_a_waiting_link_says_which_stage_it_waits_for(site, tasks):
    pipeline = Pipeline([Stage("upload", workers=1, tasks=[tasks.step.s(wait_for="go")])])
    pipeline.s(0).delay()
    site.wait_for_spans(1, "step")
    waiter = pipeline.s(1).delay()
    found = wait_until(lambda: status(waiter.id))
    assert found.message == "Waiting for stage upload (workers: 1)"


def test_a_child_of_a_step_is_not_in_the_stage(site, tasks):
    run = Pipeline([Stage("s", workers=1, tasks=[tasks.parent, tasks.watch])]).submit([1])
    site.wait_for_spans(1, "child")
    latch().open()
    assert values(run.results(timeout=30)) == [1]
