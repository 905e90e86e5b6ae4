import asyncio

import pytest

from celery_antflow import AntflowError, AsyncExecutor, ConfigurationError, Semaphore
from tests.harness import latch


def test_it_returns_results_and_raises_errors(tasks):
    async def main():
        async with AsyncExecutor() as executor:
            failing = executor.submit(tasks.flaky, 0, times=1)
            values = await asyncio.gather(
                executor.submit(tasks.add, 1, amount=2), executor.submit(tasks.add.s(10), 1)
            )
            with pytest.raises(tasks.Refused):
                await failing
            return values

    assert asyncio.run(main()) == [3, 11]


def test_it_sends_at_once_and_leaving_the_block_waits(site, tasks):
    async def main():
        async with AsyncExecutor() as executor:
            call = executor.submit(tasks.step, 1, wait_for="go")
            site.wait_for_spans(1, "step")
            asyncio.get_running_loop().call_later(0.2, latch().open)
        return call.result()

    assert asyncio.run(main()) == 1


@pytest.mark.parametrize(
    ("max_workers", "make_semaphore"),
    [(3, lambda: None), (9, lambda: Semaphore("db", 3)), (9, lambda: asyncio.Semaphore(3))],
    ids=["max_workers", "ours", "asyncio's"],
)
def test_it_caps_the_calls_that_run_at_once(site, tasks, max_workers, make_semaphore):
    async def main():
        semaphore = make_semaphore()
        async with AsyncExecutor(max_workers) as executor:
            calls = [
                executor.submit(tasks.step, n, seconds=0.05, wait_for="go", semaphore=semaphore)
                for n in range(12)
            ]
            await asyncio.to_thread(site.wait_for_spans, 3, "step")
            await asyncio.sleep(0.3)
            latch().open()
        return [call.result() for call in calls]

    assert asyncio.run(main()) == list(range(12))
    assert site.spans("step").peak() == 3


def test_cancelling_the_block_does_not_wait(tasks):
    async def waiting():
        async with AsyncExecutor() as executor:
            await executor.submit(tasks.step, 1, wait_for="go")

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(waiting(), 0.3))


def test_misuse_is_refused(tasks):
    async def main():
        async with AsyncExecutor() as executor:
            with pytest.raises(ConfigurationError, match="make it a task"):
                executor.submit(tasks.count, 1)
            with pytest.raises(ConfigurationError, match="semaphore= takes a Semaphore"):
                await executor.submit(tasks.add, 1, semaphore=3)
        with pytest.raises(AntflowError, match="inside the block"):
            executor.submit(tasks.add, 1)

    asyncio.run(main())
    with pytest.raises(ConfigurationError, match="max_workers"):
        AsyncExecutor(0)
