"""The twins of `submit`, `attach` and a run's methods."""

import asyncio
import threading

import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import Pipeline, Stage, WaitTimeout
from tests.harness import latch, wait_until

# A stage registers its functions on every app, the shared site's too.
pytestmark = pytest.mark.filterwarnings("ignore:Task name .* is already registered")


def threads_named(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


def test_a_run_is_submitted_read_and_retried(either):
    pipeline = Pipeline([Stage("s", 2, [either.tasks.flaky.s(1, only=1)])])

    async def main():
        run = await pipeline.aattach((await pipeline.asubmit(range(3))).id)
        await run.aresults(timeout=30)
        assert [failure.item for failure in await run.afailures()] == [1]
        assert await run.aretry_failed() == 1
        assert [result.value for result in await run.aresults(timeout=30)] == [0, 1, 2]
        assert (await run.astats()).succeeded == 3

    asyncio.run(main())


def test_many_waits_share_one_thread_and_a_cancelled_wait_leaves_nothing(site, tasks):
    pipeline = Pipeline([Stage("held", 1, [tasks.step.s(wait_for="go")])])
    before = threading.active_count()

    async def main():
        runs = [await pipeline.asubmit([n]) for n in range(20)]
        waits = [asyncio.create_task(run.aresults()) for run in runs * 10]
        with pytest.raises(WaitTimeout):
            await runs[0].aresults(timeout=0.5)
        assert len(threads_named("antflow-news")) == 1
        assert threading.active_count() <= before + 5
        await runs[-1].acancel()
        assert isinstance((await waits[-1])[0].error, TaskRevokedError)
        for wait in waits:
            wait.cancel()
        await asyncio.to_thread(wait_until, lambda: not threads_named("antflow-news"))
        latch().open()
        return await asyncio.gather(*(run.aresults(timeout=30) for run in runs[:-1]))

    assert [result.value for (result,) in asyncio.run(main())] == list(range(19))
