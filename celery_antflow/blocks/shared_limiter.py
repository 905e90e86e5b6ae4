"""aiolimiter's `AsyncLimiter`, with one bucket for all processes."""

from __future__ import annotations

from aiolimiter import AsyncLimiter

from celery_antflow import running
from celery_antflow.blocks.contexts import rate_limit
from celery_antflow.limits.shared import RateLimit
from celery_antflow.store import rates


class SharedLimiter(AsyncLimiter):
    """An `AsyncLimiter` whose bucket is shared by every process that uses this name.

    It is the same limit as `RateLimit(name, max_rate, time_period, burst=max_rate)`. Unlike
    aiolimiter's own, one object may be used on any number of event loops.
    """

    def __init__(self, name: str, max_rate: float, time_period: float = 60) -> None:
        self.name = name
        self._limit = RateLimit(name, max_rate, time_period, burst=max_rate)
        super().__init__(max_rate, time_period)

    async def acquire(self, amount: float = 1) -> None:
        """Wait until the bucket has room for `amount`, and take that."""
        if not 0 <= amount <= self.max_rate:
            raise ValueError(f"The amount must be from 0 to {self.max_rate:g}, not {amount!r}.")
        async with rate_limit(self._limit.cost(amount)):
            pass

    def has_capacity(self, amount: float = 1) -> bool:
        """Say whether `amount` would fit now. This blocks for one round trip to the store."""
        if not 0 < amount <= self.max_rate:
            return amount <= 0
        return rates.has_capacity(running.store(), [self._limit.cost(amount).fixed_need()])

    def __repr__(self) -> str:
        return f"SharedLimiter({self.name!r}, {self.max_rate!r}, {self.time_period!r})"
