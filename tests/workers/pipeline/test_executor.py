import asyncio

import pytest
from celery.exceptions import TaskRevokedError

from celery_antflow import (
    AntflowError,
    AsyncExecutor,
    ConfigurationError,
    Semaphore,
    WaitStrategy,
    control,
)
from tests.harness import latch, wait_until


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


def test_map_keeps_the_order_and_can_retry(site, tasks):
    async def main():
        executor = AsyncExecutor()
        assert await executor.map(tasks.add, [1, 2, 3], [10, 20]) == [11, 22]
        assert [value async for value in executor.map_iter(tasks.step, "abc")] == list("abc")
        with pytest.raises(tasks.Refused):
            await executor.map(tasks.flaky.s(times=2), [0], retries=1, retry_delay=0)
        assert await executor.map(tasks.flaky.s(times=2), [1], retries=2, retry_delay=0) == [1]
        with pytest.raises(asyncio.TimeoutError):
            await executor.map(tasks.step.s(wait_for="go"), [1], timeout=0.05)
        latch().open()
        await executor.shutdown()
        with pytest.raises(AntflowError, match="shut down"):
            await executor.map(tasks.add, [1])

    asyncio.run(main())


def test_wait_and_as_completed(tasks):
    async def main():
        async with AsyncExecutor() as executor:
            slow = executor.submit(tasks.step, "slow", wait_for="go")
            quick = executor.submit(tasks.step, "quick")
            first = await executor.wait([slow, quick], return_when=WaitStrategy.FIRST_COMPLETED)
            assert first == ({quick}, {slow})
            assert await executor.wait([slow, quick], 0.01, WaitStrategy.FIRST_EXCEPTION) == first
            with pytest.raises(asyncio.TimeoutError):
                await executor.wait([slow, quick], timeout=0.01)

            failing = executor.submit(tasks.flaky, 0, times=1)
            calls = [slow, quick, failing]
            done, _ = await executor.wait(calls, return_when=WaitStrategy.FIRST_EXCEPTION)
            assert done == {quick, failing}

            in_time = executor.as_completed([slow, quick], timeout=0.05)
            assert await anext(in_time) is quick
            with pytest.raises(asyncio.TimeoutError):
                await anext(in_time)
            order = []
            async for call in executor.as_completed([slow, quick]):
                order.append(await call)
                latch().open()
            assert order == ["quick", "slow"]
            assert await executor.wait([]) == (set(), set())

    asyncio.run(main())


def test_a_shutdown_can_revoke_the_calls_that_have_not_started(site, tasks):
    async def main():
        executor, one = AsyncExecutor(1), asyncio.Semaphore(1)
        running = executor.submit(tasks.step, 0, wait_for="go", semaphore=one)
        await asyncio.to_thread(site.wait_for_spans, 1, "step")
        unsent = executor.submit(tasks.step, 1, semaphore=one)
        waiting = executor.submit(tasks.step, 2)
        await asyncio.to_thread(
            wait_until, lambda: [each for each in control.list() if each.state != "running"]
        )
        await executor.shutdown(wait=False, cancel_futures=True)
        with pytest.raises(TaskRevokedError):
            await waiting
        latch().open()
        await executor.shutdown()
        assert isinstance(unsent.exception(), TaskRevokedError)
        return running.result()

    assert asyncio.run(main()) == 0
    assert len(site.spans("step")) == 1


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
