"""The coroutines of a process share one thread and their round trips to the store."""

import asyncio
import threading

import pytest

from celery_antflow import RateLimit, Semaphore, StoreUnavailable, WaitTimeout, mutex
from celery_antflow.apps import store_for
from celery_antflow.context import concurrency_limit, rate_limit
from tests.harness import Proxy, wait_until

API = Semaphore("api", 5)


class Crowd:
    """Coroutines that each make one request under `API`, and wait inside until `go` is set."""

    def __init__(self, count):
        self.order, self.inside, self.peak, self.go = [], 0, 0, asyncio.Event()
        self.tasks = [asyncio.create_task(self._request(n)) for n in range(count)]

    async def _request(self, n):
        async with concurrency_limit(API):
            self.order.append(n)
            self.inside += 1
            self.peak = max(self.peak, self.inside)
            try:
                await self.go.wait()
                await asyncio.sleep(0)
            finally:
                self.inside -= 1

    async def finish(self):
        self.go.set()
        return await asyncio.wait_for(asyncio.gather(*self.tasks, return_exceptions=True), 60)


def holds_in_store(app):
    store = store_for(app)
    return store.client.hlen(store.key("calls"))


async def until_store_has(count, app):
    await asyncio.to_thread(wait_until, lambda: holds_in_store(app) == count)


@pytest.fixture
def scripts(app, monkeypatch):
    """The names of the scripts that the process has run, apart from its lease's renewals."""
    names, store = [], store_for(app)
    run = store.run
    monkeypatch.setattr(store, "run", lambda name, *rest: names.append(name) or run(name, *rest))
    return names


def test_a_thousand_waiters_take_no_threads_and_share_scripts(app, scripts):
    async def main():
        threads_before = threading.active_count()
        crowd = Crowd(1000)
        await until_store_has(1000, app)
        assert threading.active_count() - threads_before < 5
        assert len(scripts) < 200
        assert await crowd.finish() == [None] * 1000
        return crowd

    crowd = asyncio.run(main())
    assert crowd.peak == 5
    assert sorted(crowd.order) == list(range(1000))
    assert len(scripts) < 1200  # Alone, each would need two.
    assert holds_in_store(app) == 0


def test_waiters_for_a_mutex_go_in_order(app):
    order = []

    async def take(n):
        async with mutex("m"):
            order.append(n)

    async def main():
        await asyncio.gather(*map(take, range(100)))

    asyncio.run(main())
    assert order == list(range(100))


def test_a_crowd_at_a_rate_limit_is_charged_exactly(app, scripts):
    hourly = RateLimit("hourly", 60, per=3600)

    async def spend():
        async with rate_limit(hourly, timeout=0):
            return "passed"

    async def main():
        return await asyncio.gather(*(spend() for _ in range(200)), return_exceptions=True)

    outcomes = asyncio.run(main())
    assert outcomes[:60] == ["passed"] * 60
    assert all(isinstance(outcome, WaitTimeout) for outcome in outcomes[60:])
    assert len(scripts) < 100


def test_cancelled_waiters_leave_the_line(app):
    async def main():
        crowd = Crowd(200)
        await until_store_has(200, app)
        for task in crowd.tasks[::2]:
            task.cancel()
        await until_store_has(100, app)
        assert (await crowd.finish())[1::2] == [None] * 100
        assert crowd.peak == 5

    asyncio.run(main())
    assert holds_in_store(app) == 0


def test_lost_replies_strand_nobody_and_are_not_logged_for_each_waiter(
    new_app, shared_redis, closing, caplog
):
    proxy = closing(Proxy(shared_redis))
    app = new_app(antflow_store_url=proxy.url, antflow_namespace="lost-replies")

    async def main():
        proxy.drop_replies(2, b"releases")
        crowd = Crowd(100)
        await until_store_has(100, app)
        await asyncio.to_thread(wait_until, lambda: proxy.dropped == 2 and crowd.inside == 5)
        proxy.drop_replies(2, b"releases")
        assert await crowd.finish() == [None] * 100
        assert crowd.peak == 5
        await until_store_has(0, app)

    asyncio.run(main())
    assert proxy.dropped == 4
    assert caplog.text.count("wait until it is back") <= 4


def test_a_full_store_refuses_a_crowd_and_still_takes_permits_back(app, shared_redis):
    async def request():
        async with concurrency_limit(API, timeout=0):
            pass

    async def main():
        async with mutex("m"):
            shared_redis.client.config_set("maxmemory", 1)
            return await asyncio.gather(*(request() for _ in range(10)), return_exceptions=True)

    try:
        outcomes = asyncio.run(main())
    finally:
        shared_redis.client.config_set("maxmemory", 0)
    assert all(isinstance(error, StoreUnavailable) and "full" in str(error) for error in outcomes)
    assert holds_in_store(app) == 0


def test_a_crowd_works_on_the_store_in_memory(new_app):
    new_app()

    async def main():
        crowd = Crowd(40)
        await asyncio.to_thread(wait_until, lambda: crowd.inside == 5)
        assert await crowd.finish() == [None] * 40
        assert crowd.peak == 5

    asyncio.run(main())
