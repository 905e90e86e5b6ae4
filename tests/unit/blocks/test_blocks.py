"""`mutex()` and `concurrency_limit()`, in threads and in asyncio."""

import asyncio
import time

import pytest

from celery_antflow import (
    ConfigurationError,
    LeaseLost,
    RateLimit,
    Semaphore,
    WaitTimeout,
    call_rate_has_capacity,
    concurrency_limit,
    limited_task,
    mutex,
    rate_limit,
)
from celery_antflow.apps import store_for
from celery_antflow.limits.call_limits import CallLimits
from tests.harness import wait_until
from tests.harness.leaks import leaked_keys

pytestmark = pytest.mark.usefixtures("app")


def in_line(app, limit):
    store = store_for(app)
    return store.client.zcard(store.key(f"urgent:{limit}"))


def assert_no_leaks(app):
    wait_until(lambda: not leaked_keys(store_for(app).settings, leases_held=True))


def test_waiters_go_in_order_with_growing_tokens(app, elsewhere):
    order = []

    def wait(n):
        with mutex("m") as permit:
            order.append((permit.token, n))

    with mutex("m"):
        futures = []
        for n in range(8):
            futures.append(elsewhere(wait, n))
            wait_until(lambda: in_line(app, "mutex:m") == len(futures))
    for future in futures:
        future.result(30)
    assert [n for _, n in order] == list(range(8))
    assert order == sorted(order)
    assert_no_leaks(app)


def test_a_waiter_does_not_poll(app, shared_redis, elsewhere):
    def scripts_run():
        return shared_redis.scripts_run().calls

    def wait():
        with mutex("m"):
            pass

    with mutex("m"):
        futures = [elsewhere(wait) for _ in range(20)]
        wait_until(lambda: in_line(app, "mutex:m") == 20)
        before = scripts_run()
        time.sleep(1)
        assert scripts_run() - before < 5
    for future in futures:
        future.result(30)


@pytest.mark.parametrize("timeout", [0, 0.2])
def test_a_time_out_leaves_the_line(app, elsewhere, timeout):
    with mutex("m"):
        began = time.monotonic()
        with pytest.raises(WaitTimeout, match="mutex:m") as caught:
            elsewhere(mutex("m", timeout=timeout).__enter__).result(30)
        assert time.monotonic() - began >= timeout - 0.01
        assert caught.value.retry_after > 0
        assert in_line(app, "mutex:m") == 0
    assert_no_leaks(app)


def test_a_mutex_is_held_until_its_outermost_block_ends(is_free):
    with mutex(42) as outer:
        with mutex("42", timeout=0) as inner:
            assert inner is outer
        assert not is_free("42")
    assert is_free("42")


def test_a_child_asyncio_task_does_not_share_its_parents_mutex():
    async def attempt():
        async with mutex("m", timeout=0):
            return True

    async def main():
        async with mutex("m"):
            assert await attempt()
            with pytest.raises(WaitTimeout):
                await asyncio.create_task(attempt())
        assert await attempt()

    asyncio.run(main())


def test_a_child_that_would_wait_for_its_parent_for_ever_is_warned_of(caplog):
    async def child():
        async with mutex("m"):
            pass

    async def main():
        async with mutex("m"):
            await child()
            assert not caplog.text
            task = asyncio.create_task(child())
            await asyncio.sleep(0)
        await task

    asyncio.run(main())
    assert "waits for 'mutex:m', which is held by the asyncio task" in caplog.text


def test_a_child_that_takes_the_same_name_in_another_store_is_not_warned_of(new_app, caplog):
    async def child():
        new_app()
        async with mutex("m"):
            return "ran"

    async def main():
        async with mutex("m"):
            return await asyncio.create_task(child())

    assert asyncio.run(main()) == "ran"
    assert "waits for" not in caplog.text


def test_costs_keys_and_slots(is_free):
    db, tenant = Semaphore("db", 3), Semaphore("tenant", 1, key="{tenant_id}")
    with concurrency_limit(db.cost(2), tenant.key("acme")):
        assert (is_free(db), is_free(db.cost(2))) == (True, False)
        assert (is_free(tenant.key("acme")), is_free(tenant.key("{other}"))) == (False, True)
    gpu = Semaphore("gpu", 2, scope="worker")
    with concurrency_limit(gpu) as first, concurrency_limit(gpu) as second:
        assert (first.slot, second.slot, is_free(gpu)) == (0, 1, False)


def test_one_block_object_serves_many_threads(app, elsewhere):
    block, inside, peaks = concurrency_limit(Semaphore("db", 2)), set(), []

    def work(n):
        with block:
            inside.add(n)
            peaks.append(len(inside))
            wait_until(lambda: max(peaks) >= 2)
            time.sleep(0.002 * (n % 4))
            inside.remove(n)

    for future in [elsewhere(work, n) for n in range(16)]:
        future.result(30)
    assert max(peaks) == 2
    assert_no_leaks(app)


def test_coroutines_wait_without_blocking_the_loop_and_a_cancelled_one_leaks_nothing(app):
    api, inside, peaks, done = Semaphore("api", 4), set(), [], []

    async def work(n, go):
        async with concurrency_limit(api):
            inside.add(n)
            peaks.append(len(inside))
            await go.wait()
            inside.remove(n)
        done.append(n)

    async def main():
        go = asyncio.Event()
        tasks = [asyncio.create_task(work(n, go)) for n in range(10)]
        # Only a live loop gets past this.
        while len(inside) < 4 or in_line(app, "semaphore:api") < 6:
            await asyncio.sleep(0.01)
        waiter, holder = min(set(range(10)) - inside), min(inside)
        tasks[waiter].cancel()
        tasks[holder].cancel()
        inside.remove(holder)
        go.set()
        await asyncio.wait(tasks)
        assert sorted(done) == sorted(set(range(10)) - {waiter, holder})

    asyncio.run(asyncio.wait_for(main(), 30))
    assert max(peaks) == 4
    assert_no_leaks(app)


def test_cancellation_at_any_moment_leaks_nothing(app, is_free):
    async def work():
        async with mutex("m"):
            await asyncio.sleep(0)

    async def main():
        for step in range(150):
            task = asyncio.create_task(work())
            await asyncio.sleep(step / 50_000)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    assert_no_leaks(app)
    assert is_free("m")


def test_leaving_a_block_whose_permit_was_lost_raises(shared_redis):
    with pytest.raises(LeaseLost, match="mutex:m"), mutex("m"):
        shared_redis.client.flushall()


def test_a_lost_permit_does_not_hide_the_blocks_own_error(shared_redis):
    def fail():
        shared_redis.client.flushall()
        raise KeyError

    with pytest.raises(KeyError), mutex("m"):
        fail()


def test_bare_blocks_take_the_tasks_call_limits_and_its_stages(app):
    @app.task
    def helper():
        with concurrency_limit() as permit:
            return sorted(permit.slots)

    @limited_task(app=app, bind=True, name="poll", call_concurrency=1, call_rate=2)
    def poll(self):
        self.request.antflow_call_limits = CallLimits.declare("batches/watch", call_concurrency=5)
        with concurrency_limit(), pytest.raises(WaitTimeout), concurrency_limit(timeout=0):
            pass
        assert call_rate_has_capacity(2)
        with rate_limit():
            assert (call_rate_has_capacity(), call_rate_has_capacity(2)) == (True, False)
        assert not call_rate_has_capacity(3)
        return helper()

    assert poll.delay().get() == ["calls:batches/watch", "calls:poll"]


def test_a_bare_block_with_nothing_configured_names_the_option(app):
    with pytest.raises(ConfigurationError, match=r"no task is running.*Set call_concurrency="):
        concurrency_limit().__enter__()

    @limited_task(app=app, name="poll")
    def task():
        with rate_limit():
            pass

    with pytest.raises(ConfigurationError, match=r"poll has no call_rate. Set call_rate="):
        task()
    assert call_rate_has_capacity(10**6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: concurrency_limit(5), "takes Semaphore objects"),
        (lambda: concurrency_limit(RateLimit("api", 1)), "a RateLimit to rate_limit"),
        (lambda: rate_limit(Semaphore("db", 1)), "takes RateLimit objects"),
        (lambda: concurrency_limit(Semaphore("t", 1, key="{id}")), "Say which key"),
        (lambda: RateLimit("t", 1, key="{id}").backoff(1), "Say which key"),
        (lambda: concurrency_limit(Semaphore("db", 1).cost(2)), "can never fit"),
        (lambda: mutex(None), "needs a name"),
        (lambda: mutex(Semaphore("db", 1)), "needs a name"),
        (lambda: mutex(["a", "b"]), "needs a name"),
        (lambda: mutex("m", timeout=-1), "timeout must be a number, 0 or more"),
    ],
)
def test_misuse_is_refused(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


def test_a_mutex_held_in_one_namespace_is_not_held_in_another(app, new_app, shared_redis, is_free):
    with mutex("deploy") as first:
        new_app(antflow_store_url=shared_redis.url, antflow_namespace="another")
        with mutex("deploy") as second:
            assert second is not first
            assert not is_free("deploy")
