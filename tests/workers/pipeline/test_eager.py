"""Pipelines under `task_always_eager`, with no server at all."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_antflow import AsyncExecutor, Pipeline, Snooze, Stage, apps
from celery_antflow.store.redis.connection import forget_memory
from tests.harness import latch

# A stage registers its functions on every app, the shared site's too.
pytestmark = pytest.mark.filterwarnings("ignore:Task name .* is already registered")


@pytest.fixture(params=[False, True], ids=["", "propagating"])
def site(make_site, request):
    site = make_site(
        "stages",
        task_always_eager=True,
        task_eager_propagates=request.param,
        broker_url="memory://",
        result_backend=None,
    )
    site.redis.stop()
    yield site
    site.assert_no_leaks(leases_held=True)
    apps.forget(site.app)
    forget_memory("memory://")


def test_a_long_pipeline_runs_with_no_hang_or_recursion(tasks):
    stages = [
        Stage("a", 1, [tasks.add] * 299 + [tasks.step], task_concurrency_limits={"step": 1}),
        Stage("b", 1, [tasks.skipping, tasks.double, tasks.negate], pull=True, reserve=True),
    ]
    assert [result.value for result in Pipeline(stages).run(range(2))] == [-598, -600]


def test_input_is_read_lazily(tasks):
    numbers = itertools.count()
    stream = Pipeline([Stage("s", 1, [tasks.add])]).stream(numbers)
    assert next(stream).value == 1
    stream.close()
    assert next(numbers) == 1


def test_snoozes_retries_and_call_limits_work(site, tasks):
    @site.app.task(bind=True, shared=False)
    def sleepy(self, n):
        if self.request.snoozes < 2:
            raise Snooze(0)
        return n

    latch().open()
    steps = [sleepy, tasks.retrying.s(2), tasks.calling, tasks.paying]
    stage = Stage("s", 1, steps, call_concurrency=1, call_rate=100)
    assert [result.value for result in Pipeline([stage]).run([4])] == [4]


@pytest.mark.parametrize(
    ("options", "first_steps"), [({"task_attempts": 3}, 1), ({"retry": "per_stage"}, 3)]
)
def test_attempts(site, tasks, options, first_steps):
    stage = Stage("s", 1, [tasks.step, tasks.flaky.s(2)], task_wait_seconds=0, **options)
    assert Pipeline([stage]).run([7])[0].value == 7
    assert len(site.spans("step")) == first_steps


def test_a_submitted_run_can_be_read_and_retried(site, tasks):
    stages = [Stage("a", 1, [tasks.step, tasks.add]), Stage("b", 1, [tasks.flaky.s(1, only=2)])]
    pipeline = Pipeline(stages, on_complete=tasks.note)
    pipeline.submit(range(3), run_id="r")
    run = pipeline.submit(range(3), run_id="r")
    (failure,) = pipeline.attach("r").failures()
    assert (failure.item, failure.stage, type(failure.error)) == (1, "b", tasks.Refused)
    assert run.stats().is_done and run.retry_failed() == 1
    assert [result.value for result in run.results(timeout=0)] == [1, 2, 3]
    assert (len(site.spans("step")), site.spans("note").order("value")) == (3, ["r", "r"])


def test_threads_share_a_stages_places(site, tasks):
    pipeline = Pipeline([Stage("s", 1, [tasks.step.s(seconds=0.05)])])
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(pipeline.run, [n]) for n in range(2)]
        calls += [threads.submit(pipeline.s(n).delay) for n in range(2)]
    assert all(call.result() for call in calls)
    assert (len(site.spans("step")), site.spans("step").peak()) == (4, 1)


def test_a_task_can_run_a_pipeline(tasks):
    assert tasks.nested.delay(1).get() == 2


def test_asyncio(tasks):
    async def main():
        async with AsyncExecutor() as executor:
            value = await executor.submit(tasks.add, 1)
        return await Pipeline([tasks.functions]).arun([value])

    assert asyncio.run(main())[0].value == -4
