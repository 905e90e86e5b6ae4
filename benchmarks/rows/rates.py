"""`rate_limit()` with budget to spare, against each strategy of `limits` on the same Redis."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator

import limits
from celery import Celery

from benchmarks.figures import Effort, Figure, ratios
from celery_antflow import RateLimit, install, rate_limit
from tests.harness import RedisServer

OURS = "rate_limit()"
BUDGET = 1_000_000


def calls_a_second(spend: Callable[[], object], count: int) -> float:
    began = time.monotonic()
    for _ in range(count):
        spend()
    return count / (time.monotonic() - began)


def measure(effort: Effort) -> Iterator[Figure]:
    count = effort.calls(2000)
    with RedisServer() as server:
        install(Celery(broker=server.url))
        budget = RateLimit("api", BUDGET, per=3600)

        def spend() -> None:
            with rate_limit(budget):
                pass

        storage, hourly = (
            limits.storage.RedisStorage(server.url),
            limits.RateLimitItemPerHour(BUDGET),
        )
        spenders: dict[str, Callable[[], object]] = {OURS: spend} | {
            f"limits, {name}": functools.partial(strategy(storage).hit, hourly, name)
            for name, strategy in limits.strategies.STRATEGIES.items()
        }
        for spender in spenders.values():
            calls_a_second(spender, 10)
        before = server.client.info("stats")["total_reads_processed"]
        calls_a_second(spend, count)
        trips = (server.client.info("stats")["total_reads_processed"] - before - 1) / count
        rates = effort.interleave(
            {
                name: functools.partial(calls_a_second, each, count)
                for name, each in spenders.items()
            },
            times=6,
        )
    yield Figure("Round trips for a call", [trips], target=("at most", 1))
    for name, values in rates.items():
        yield Figure(f"Spending a budget: {name}", values, "calls/s")
    for name in list(rates)[1:]:
        against = ratios(rates[OURS], rates[name])
        yield Figure(f"Our rate against it: {name}", against, "times", ("at least", 1))
