"""`rate_limit()`, with its bucket in the store and in the process."""

import asyncio
import contextlib
import random
import time
import uuid
from types import SimpleNamespace

import pytest
from aiolimiter import AsyncLimiter

from celery_antflow import ConfigurationError, RateLimit, WaitTimeout, rate_limit
from celery_antflow.limits import process_rates
from celery_antflow.limits.call_limits import CallLimits
from celery_antflow.limits.meters import Window
from celery_antflow.store import clock
from tests.harness import stays

HOUR = 3600


@pytest.fixture(params=["global", "process"])
def new_limit(request, app):
    return lambda rate, per, **options: RateLimit(
        uuid.uuid4().hex, rate, per, scope=request.param, **options
    )


def admits(*limits):
    with contextlib.suppress(WaitTimeout), rate_limit(*limits, timeout=0):
        return True
    return False


def enter(limit):
    with rate_limit(limit):
        return time.monotonic()


def test_a_burst_passes_at_once_and_the_rest_is_told_when_to_return(new_limit):
    api = new_limit(10, HOUR, burst=3)
    assert [admits(api) for _ in range(4)] == [True, True, True, False]
    with pytest.raises(WaitTimeout) as caught, rate_limit(api, timeout=0.05):
        pass
    assert caught.value.retry_after == pytest.approx(HOUR / 10, abs=30)


def test_threads_and_loops_share_one_evenly_spaced_bucket(new_limit, elsewhere):
    api = new_limit(40, 1, burst=1)

    async def enter_async():
        async with rate_limit(api):
            return time.monotonic()

    async def several():
        return await asyncio.gather(*(enter_async() for _ in range(5)))

    began = time.monotonic()
    threads = [elsewhere(enter, api) for _ in range(10)]
    loops = [elsewhere(asyncio.run, several()) for _ in range(2)]
    starts = [f.result(30) for f in threads] + [t for f in loops for t in f.result(30)]
    assert len(starts) == 20
    assert all(start - began > n / 40 - 0.005 for n, start in enumerate(sorted(starts)))


def test_keys_have_their_own_buckets(new_limit):
    tenant = new_limit(1, HOUR, key="{tenant_id}")
    assert [admits(tenant.key(key)) for key in (42, "42", "acme")] == [True, False, True]


def test_several_budgets_are_spent_together_or_not_at_all(new_limit):
    requests, tokens = new_limit(3, HOUR), new_limit(1000, HOUR)
    assert admits(requests, tokens.cost(600))
    assert not any(admits(requests, tokens.cost(600)) for _ in range(5))
    with pytest.raises(ConfigurationError, match="cost of 1001 can never fit"):
        rate_limit(requests, tokens.cost(1001))
    assert admits(requests, tokens.cost(300))
    assert admits(requests, tokens.cost(0))
    assert not admits(requests, tokens.cost(50))
    assert admits(tokens.cost(100))


def test_a_process_budget_is_refunded_when_the_shared_one_refuses(app):
    local, shared = RateLimit(uuid.uuid4().hex, 2, HOUR, scope="process"), RateLimit("s", 1, HOUR)
    assert [admits(local, shared) for _ in range(3)] == [True, False, False]
    assert [admits(local) for _ in range(2)] == [True, False]


def test_adjust_settles_an_estimate_either_way(new_limit, elsewhere):
    tokens = new_limit(1000, 100 * HOUR)
    assert admits(tokens.cost(100))
    tokens.adjust(1400)
    waiter = elsewhere(enter, tokens.cost(400))
    tokens.adjust(-800)
    stays(lambda: not waiter.done(), 0.2)
    tokens.adjust(-100)
    waiter.result(30)
    tokens.adjust(-5000)
    assert [admits(tokens.cost(1000)), admits(tokens)] == [True, False]


def test_backoff_holds_back_those_who_already_wait(new_limit, elsewhere):
    api = new_limit(1, HOUR)
    assert admits(api)
    waiter = elsewhere(enter, api)
    stays(lambda: not waiter.done(), 0.2)
    began = time.monotonic()
    api.backoff("0.6")
    api.backoff(0.01)
    api.adjust(-1)
    assert waiter.result(30) - began >= 0.595


def test_small_costs_do_not_overtake_a_large_one(new_limit, elsewhere):
    tokens = new_limit(10, HOUR)
    assert admits(tokens.cost(5))
    large = elsewhere(enter, tokens.cost(9))
    deadline = time.monotonic() + 30
    while admits(tokens.cost(1e-6)):
        assert time.monotonic() < deadline
    assert not admits(tokens)
    tokens.adjust(-5)
    large.result(30)


def test_a_cancelled_waiter_spends_nothing_and_frees_the_line(new_limit):
    api = new_limit(2, HOUR)

    async def wait(cost):
        async with rate_limit(api.cost(cost)):
            pass

    async def main():
        await wait(1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(wait(2), 0.1)
        await asyncio.wait_for(wait(1), 30)

    asyncio.run(main())


def test_a_process_limit_needs_no_store(new_app):
    new_app(antflow_store_url="nowhere://")
    api = RateLimit(uuid.uuid4().hex, 1, HOUR, scope="process")
    assert [admits(api), admits(api)] == [True, False]


def test_idle_process_buckets_are_forgotten_and_full_ones_are_not(new_app):
    new_app()
    full = RateLimit(uuid.uuid4().hex, 1, HOUR, scope="process")
    assert admits(full)
    quick = RateLimit("quick", 1, 1e-9, scope="process")
    assert all(admits(quick.key(n)) for n in range(2000))
    assert len(process_rates._rates._by_id) < 300
    assert not admits(full)


def test_a_rate_with_budget_to_spare_costs_one_round_trip(app, shared_redis):
    api, tokens = RateLimit("api", 1000, HOUR), RateLimit("tokens", 10**6, HOUR)
    assert admits(api)
    shared_redis.client.config_resetstat()
    for _ in range(50):
        with rate_limit(api, tokens.cost(100)):
            pass
    assert shared_redis.scripts_run().calls == 50


@pytest.mark.parametrize("seed", range(5))
def test_the_shared_bucket_admits_what_one_aiolimiter_would(new_app, monkeypatch, seed):
    """On one stopped clock, which only a `memory://` store can be given. The Lua is the same."""
    new_app(antflow_lease=10**6)
    chance, now = random.Random(seed), SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(clock, "now_ms", lambda _: f"{(2e9 + now.seconds) * 1000:.3f}")
    rate, per = chance.randint(5, 50), chance.choice([1, 7, 60])
    api, reference = RateLimit("api", rate, per, burst=rate), AsyncLimiter(rate, per)

    async def main():
        asyncio.get_running_loop().time = lambda: now.seconds
        verdicts = []
        for _ in range(120):
            now.seconds += round(chance.expovariate(rate / per), 3)
            cost = chance.randint(1, 4)
            if expected := reference.has_capacity(cost):
                await reference.acquire(cost)
            verdicts.append((expected, admits(api.cost(cost))))
        return zip(*verdicts, strict=True)

    expected, got = asyncio.run(main())
    assert got == expected
    assert set(got) == {True, False}


@pytest.fixture
def now(new_app, monkeypatch):
    """A stopped clock, for the store's rates and for the process's."""
    new_app(antflow_lease=10**6)
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(clock, "now_ms", lambda _: f"{(2e9 + now.seconds) * 1000:.3f}")
    monkeypatch.setattr(process_rates, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


@pytest.mark.parametrize("scope", ["global", "process"])
def test_a_rate_with_no_burst_is_never_passed_in_any_period(now, scope):
    api, starts = RateLimit(uuid.uuid4().hex, 10, per=4, scope=scope), []
    for step in range(200):
        now.seconds = step / 10
        while admits(api):
            starts.append(now.seconds)
    assert starts[:11].count(0) == 10 and len(starts) >= 0.95 * 50
    assert all(later - start > 3.999 for start, later in zip(starts, starts[10:], strict=False))


@pytest.mark.parametrize("scope", ["global", "process"])
def test_a_refund_comes_off_its_own_charge(now, scope, elsewhere):
    tokens = RateLimit(uuid.uuid4().hex, 100, per=60, scope=scope)
    enter(tokens.cost(50))
    now.seconds = 30
    elsewhere(enter, tokens.cost(50)).result(30)
    tokens.adjust(-20)
    assert [admits(tokens.cost(21)), elsewhere(admits, tokens.cost(20)).result(30)] == [False, True]
    now.seconds = 61
    tokens.adjust(-20)
    assert [admits(tokens.cost(31)), admits(tokens.cost(30))] == [False, True]


def test_a_process_window_has_a_bounded_size_and_reaches_its_rate():
    need, window, admitted = RateLimit("api", 1000, per=1).fixed_need(), Window(), 0
    for step in range(15_000):
        if not window.delay(need, 1, step / 1500):
            window.charge(need, 1, step / 1500)
            admitted += 1
        assert len(window._slices) <= 66
    assert 9_500 <= admitted <= 10_000


def test_call_rate_is_a_leaky_bucket():
    assert CallLimits.declare("t", call_rate=100).rate.burst == 100
