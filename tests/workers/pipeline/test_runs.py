"""Starting, reading, and stopping runs."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from decimal import Decimal

import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import AntflowError, ConfigurationError, Pipeline, Stage, WaitTimeout
from celery_antflow.apps import store_for
from celery_antflow.pipeline.results import stats_of
from celery_antflow.store import runs
from tests.harness import latch, wait_until


@pytest.fixture
def adding(tasks):
    return Pipeline([Stage("add", workers=3, tasks=[tasks.add])])


@pytest.fixture
def held(tasks):
    return Pipeline(
        [
            Stage("held", workers=2, tasks=[tasks.step.s(wait_for="go")]),
            Stage("add", workers=2, tasks=[tasks.add]),
        ],
        on_complete=tasks.note.s(),
    )


def newest_run(site):
    return max(map(stats_of, runs.listed(store_for(site.app), 0, 500)), key=lambda run: run.started)


def test_a_pipeline_runs_again_and_twice_at_once(adding):
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(adding.run, [range(20), range(100, 120)])
    assert [result.value for result in first + second] == [*range(1, 21), *range(101, 121)]
    assert adding.run([5])[0].value == 6


def test_an_empty_run_is_done_at_once(site, held):
    assert held.run([]) == held.run(iter([])) == held.submit([]).results(timeout=0) == []
    site.wait_for_spans(3, "note")


def test_stream_yields_results_as_they_end(tasks):
    pipeline = Pipeline([Stage("s", workers=2, tasks=[tasks.misbehave])])
    stream = pipeline.stream(["hang", "fine"])
    assert next(stream).item == "fine"
    latch("never").open()
    assert [result.index for result in stream] == [0]


def test_items_and_values_keep_their_types_in_another_process(tasks):
    items = [
        Decimal("1.10"),
        datetime(2030, 1, 2, tzinfo=timezone.utc),
        2**70,
        None,
        "ü\n{",
        [],
        {},
    ]
    pipeline = Pipeline([Stage("s", workers=4, tasks=[tasks.step, tasks.step])])
    results = pipeline.attach(pipeline.submit(items).id).results(timeout=30)
    assert [result.item for result in results] == [result.value for result in results] == items


def test_an_immutable_signature_ignores_its_input(tasks):
    (result,) = Pipeline([Stage("s", 1, [tasks.constant.si(), tasks.constant.si()])]).run([1])
    assert result.value == "constant"


def test_the_same_run_id_twice_is_one_run(site, held):
    run_id = "order:7 {é}\n"
    first = held.submit(range(3), run_id=run_id)
    assert held.submit(range(3), run_id=run_id).id == first.id == run_id
    latch().open()
    assert len(first.results(timeout=30)) == 3
    held.submit(range(3), run_id=run_id)
    site.assert_no_leaks()
    assert (len(site.spans("step")), site.spans("note").order("value")) == (3, [run_id])


def test_a_run_id_cannot_be_shared_with_another_pipeline(adding, held):
    run = adding.submit([1])
    for use in (lambda: held.attach(run.id), lambda: held.submit([1], run_id=run.id)):
        with pytest.raises(ConfigurationError, match="belongs to pipeline 'add'"):
            use()


def test_attaching_to_an_unknown_run_fails(adding):
    with pytest.raises(AntflowError, match="no run 'nothing'"):
        adding.attach("nothing")


def test_a_submit_that_fails_starts_nothing(site, held):
    with pytest.raises(ConfigurationError, match="Item 150 cannot be serialized"):
        held.submit([*range(150), object()], run_id="broken")
    site.assert_no_leaks()
    assert site.spans() == []
    latch().open()
    assert len(held.submit([1], run_id="broken").results(timeout=30)) == 1


def test_stats_count_the_items_of_each_stage(site, tasks):
    run = Pipeline(
        [
            Stage("sort", workers=1, tasks=[tasks.flaky.s(1, only=0)]),
            Stage("held", workers=2, tasks=[tasks.step.s(wait_for="go")]),
        ]
    ).submit(range(6))
    wait_until(lambda: (held := run.stats().stages["held"]).running == 2 and held.waiting == 3)
    stats = run.stats()
    assert (stats.total, stats.succeeded, stats.failed, stats.is_done) == (6, 0, 1, False)
    assert (stats.stages["sort"].succeeded, stats.stages["sort"].failed) == (5, 1)
    with pytest.raises(WaitTimeout, match="1 of 6 items have ended"):
        run.results(timeout=0.1)
    latch().open()
    run.results(timeout=30)
    stats = run.stats()
    assert (stats.succeeded, stats.failed, stats.cancelled, stats.is_done) == (5, 1, 0, True)
    assert {(each.waiting, each.running, each.snoozed) for each in stats.stages.values()} == {
        (0, 0, 0)
    }


def test_a_stage_whose_queue_has_no_worker_says_so(tasks, capsys):
    stages = [Stage("here", 1, [tasks.add]), Stage("there", 1, [tasks.add], queue="nowhere")]
    run = Pipeline(stages).submit([1])
    message = "Waiting for a worker on queue nowhere"
    assert [stage.message for stage in run.stats().stages.values()] == [None, message]
    with pytest.raises(WaitTimeout, match=f"Stage there: {message}"):
        run.results(timeout=0.3, progress=True)
    assert message in capsys.readouterr().err
    run.cancel()


def test_cancel_ends_every_item_and_lets_running_tasks_finish(site, held):
    run = held.submit(range(300))
    site.wait_for_spans(2, "step")
    run.cancel()
    wait_until(lambda: run.stats().cancelled == 298)
    assert not run.stats().is_done
    latch().open()
    results = run.results(timeout=30)
    assert {type(result.error) for result in results} == {TaskRevokedError}
    assert [result.stage for result in results[:3]] == ["add", "add", "held"]
    assert (run.stats().cancelled, run.failures(), len(site.spans("step"))) == (300, [], 2)
    site.wait_for_spans(1, "note")


def test_cancel_drops_many_sleepers(site, tasks):
    run = Pipeline([Stage("s", 80, [tasks.retrying.s(1, countdown=600)])]).submit(range(80))
    wait_until(lambda: run.stats().stages["s"].snoozed == 80)
    run.cancel()
    assert len(run.results(timeout=30)) == run.stats().cancelled == 80


def test_leaving_a_stream_lets_begun_items_finish_and_cancels_the_rest(site, held):
    def failing():
        yield from range(5)
        site.wait_for_spans(2, "step")
        raise OSError("input")

    with pytest.raises(OSError, match="input"):
        held.run(failing())
    run = held.attach(newest_run(site).id)
    latch().open()
    assert [result.value for result in run.results(timeout=30)] == [1, 2, None, None, None]


def test_a_stream_ends_when_its_run_is_cancelled_from_outside(site, adding):
    stream = adding.stream(itertools.count())
    results = [next(stream)]
    adding.attach(newest_run(site).id).cancel()
    results += stream
    assert sorted(result.index for result in results) == list(range(len(results)))


def test_progress_prints_plain_lines_off_a_terminal(held, capsys):
    latch().open()
    held.run(range(4), progress=True)
    printed = capsys.readouterr()
    assert printed.err.splitlines()[-2:] == ["held: 4/4", "add: 4/4"]
    assert "\x1b" not in printed.err and printed.out == ""


def test_progress_draws_a_bar_for_each_stage_on_a_terminal(tasks, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    stages = [Stage("[red]a\x1b", 2, [tasks.flaky.s(1, only=0)]), Stage("b", 2, [tasks.add])]
    Pipeline(stages).run(range(4), progress=True)
    *_, first, second, _ = capsys.readouterr().err.split("\n")
    assert all(part in first for part in ("[red]a\\x1b", "━", "4/4", "1 failed"))
    assert "3/3" in second


def test_in_an_event_loop_run_and_stream_are_awaited_as_in_antflow(tasks):
    pipeline = Pipeline(stages=[Stage("s", workers=2, tasks=[tasks.step])])
    items = ["plain", {"id": "doc-7", "lang": "en"}]

    async def main():
        async with pipeline:
            streamed = [result async for result in pipeline.stream(items)]
            return streamed, await pipeline.run(items)

    streamed, results = asyncio.run(main())
    assert sorted(streamed, key=lambda result: result.sequence_id) == results
    assert [(result.id, result.value, result.metadata) for result in results] == [
        (0, "plain", {}),
        ("doc-7", items[1], {"lang": "en"}),
    ]


def test_arun_leaves_the_event_loop_live_and_takes_an_async_iterable(site, held):
    async def items():
        for n in range(3):
            yield n

    async def main():
        running = asyncio.create_task(held.arun(items()))
        while len(site.spans("step")) < 2:
            await asyncio.sleep(0.01)
        latch().open()
        return await running, [result.value async for result in held.astream([7])]

    results, streamed = asyncio.run(main())
    assert ([result.value for result in results], streamed) == ([1, 2, 3], [8])


def test_astream_yields_results_while_its_input_has_nothing_to_give(adding):
    async def main():
        inbox = asyncio.Queue()
        inbox.put_nowait(0)

        async def items():
            while (n := await inbox.get()) < 3:
                yield n

        values = []
        async for result in adding.astream(items()):
            values.append(result.value)
            inbox.put_nowait(result.value)
        return values

    assert asyncio.run(asyncio.wait_for(main(), 30)) == [1, 2, 3]


def test_cancelling_arun_cancels_the_items_that_have_not_begun(site, held):
    async def items():
        for n in range(4):
            yield n
        await asyncio.Event().wait()

    async def main():
        running = asyncio.create_task(held.arun(items()))
        while len(site.spans("step")) < 2 or newest_run(site).total < 4:
            await asyncio.sleep(0.01)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(main())
    assert newest_run(site).cancelled == 2
