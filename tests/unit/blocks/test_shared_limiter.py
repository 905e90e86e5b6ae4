"""`SharedLimiter` beside aiolimiter's own class."""

import asyncio
import time

import pytest
from aiolimiter import AsyncLimiter

from celery_antflow import ConfigurationError, RateLimit, SharedLimiter, WaitTimeout, rate_limit

KINDS = {"aiolimiter's": AsyncLimiter, "ours": lambda *args: SharedLimiter("api", *args)}


@pytest.mark.parametrize("kind", KINDS)
def test_it_behaves_as_aiolimiters_does(app, kind):
    limiter = KINDS[kind](10, 3600)

    async def main():
        assert [limiter.has_capacity(amount) for amount in (0, 10, 11)] == [True, True, False]
        await limiter.acquire(6.5)
        async with limiter as nothing:
            assert nothing is None
        assert [limiter.has_capacity(amount) for amount in (2.5, 3)] == [True, False]
        with pytest.raises(ValueError, match=r"amount must be|maximum capacity"):
            await limiter.acquire(11)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(limiter.acquire(3), 0.1)
        # The wait that was given up took nothing.
        await asyncio.wait_for(limiter.acquire(2.5), 30)
        await asyncio.wait_for(limiter.acquire(0), 30)
        assert not limiter.has_capacity()

    asyncio.run(main())
    assert isinstance(limiter, AsyncLimiter)
    assert (limiter.max_rate, limiter.time_period) == (10, 3600)


def test_limiters_of_one_name_share_a_bucket_over_loops(app, elsewhere):
    async def use():
        limiter = SharedLimiter("api", 5, 0.1)
        for _ in range(10):
            await limiter.acquire()

    began = time.monotonic()
    for user in [elsewhere(asyncio.run, use()) for _ in range(3)]:
        user.result(30)
    # Five pass at once, and the other 25 are 0.02 s apart.
    assert time.monotonic() - began >= 0.49


def test_it_is_the_rate_limit_of_that_name(app):
    asyncio.run(SharedLimiter("api", 2, 3600).acquire(2))
    assert SharedLimiter("other", 2, 3600).has_capacity(2)
    with pytest.raises(WaitTimeout), rate_limit(RateLimit("api", 2, 3600, burst=2), timeout=0):
        pass


@pytest.mark.parametrize("args", [(100, 60), ("api", 0), ("api", 1, -1)])
def test_bad_arguments_are_refused(args):
    with pytest.raises(ConfigurationError):
        SharedLimiter(*args)
