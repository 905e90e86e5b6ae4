"""A cancellation or a soft time limit can come at any moment, and must cost nothing."""

import asyncio
import itertools
import sys
import time

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from celery_antflow import limited_task, mutex
from celery_antflow.apps import store_for
from celery_antflow.store.leases import process_lease
from tests.harness import Proxy, wait_until


def interrupt_at_call(number, function):
    """Raise as a signal's handler would, on entering the n-th function. False if there is none."""
    count = itertools.count(1)

    def trace(frame, event, _):
        # Nothing can guard the first instruction of `__exit__`, and generators end in a collector.
        name = frame.f_code.co_name
        if name in ("__exit__", "__del__", "<genexpr>") or next(count) != number:
            return
        raise SoftTimeLimitExceeded

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except SoftTimeLimitExceeded:
        pass
    finally:
        sys.settrace(before)
    return next(count) > number


def test_a_soft_time_limit_anywhere_in_a_block_leaks_no_permit_and_no_connection(app, is_free):
    def block():
        with mutex("m"):
            pass

    # The outer block keeps the lease in use, as a busy process does.
    with mutex("outer"):
        number = 1
        while interrupt_at_call(number, block):
            wait_until(lambda: is_free("m"), 10, message=f"held after call {number}")
            pool = store_for(app).client.connection_pool
            assert pool.pool.qsize() == pool.max_connections, number
            number += 1
    assert number > 50


@pytest.mark.parametrize("turns", range(6))
def test_a_cancellation_that_comes_with_the_grant_is_not_lost(app, monkeypatch, turns):
    entered = []

    async def wait():
        async with mutex("m", timeout=30):
            entered.append(True)

    async def main():
        is_waiting = asyncio.Event()

        class News(asyncio.Event):
            async def wait(self):
                is_waiting.set()
                await super().wait()

            def set(self):
                super().set()
                cancel_in(turns)

        def cancel_in(left):
            if left:
                asyncio.get_running_loop().call_soon(cancel_in, left - 1)
            else:
                was_inside.append(bool(entered))
                waiter.cancel()

        monkeypatch.setattr(asyncio, "Event", News)
        async with mutex("m"):
            waiter = asyncio.create_task(wait())
            await is_waiting.wait()
        await asyncio.wait([waiter])

    was_inside = []
    asyncio.run(main())
    assert bool(entered) == was_inside[0]


def test_a_plain_with_in_a_coroutine_is_warned_of(app, caplog):
    @limited_task(app=app)
    async def forgot_async():
        with mutex("m"):
            pass

    forgot_async.delay().get()
    assert "use `async with`" in caplog.text


def test_a_block_that_ends_in_an_outage_frees_its_mutex_when_the_store_is_back(
    new_app, shared_redis, closing, monkeypatch
):
    monkeypatch.setattr(process_lease, "_IDLE_SECONDS", 0.1)
    proxy = closing(Proxy(shared_redis))
    new_app(antflow_store_url=proxy.url, antflow_lease=300)
    with mutex("m"):
        proxy.cut()
    time.sleep(1)  # The outage outlasts the time for which an idle lease is kept.
    proxy.heal()
    with mutex("m", timeout=20) as permit:
        assert not permit.lost
