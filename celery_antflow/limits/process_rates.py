"""Rate limits with `scope="process"`, which threads and event loops share."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence

from celery_antflow.errors import ConfigurationError, WaitTimeout
from celery_antflow.limits import charges
from celery_antflow.limits.meters import Bucket, Window
from celery_antflow.limits.needs import Need

_Wake = Callable[[], object]


class _Rate:
    def __init__(self, need: Need) -> None:
        self.need = need
        self.meter = Window() if need.burst is None else Bucket()
        self.resume_at = 0.0
        #: The waiters' wake-up functions, in order of arrival.
        self.line: dict[_Wake, None] = {}

    def declare(self, need: Need) -> None:
        if (need.burst is None) != (self.need.burst is None):
            raise ConfigurationError(
                f"{need.id} is used in this process both with a burst and without, but one name "
                "is one limit. Give each RateLimit a name of its own."
            )
        self.need = need

    def delay(self, cost: float) -> float:
        """Return the seconds until `cost` fits."""
        now = time.monotonic()
        return max(self.meter.delay(self.need, cost, now), self.resume_at - now)

    def wake_head(self) -> None:
        if self.line:
            # The head's loop may have been closed under it.
            with contextlib.suppress(RuntimeError):
                next(iter(self.line))()


class _Rates:
    """The process's rates by limit. Hold `lock` while you use one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self._by_id: dict[str, _Rate] = {}
        self._sweep_at = 64

    def of(self, needs: Sequence[Need]) -> list[_Rate]:
        if len(self._by_id) > self._sweep_at:
            # One-off keys must not pile up, so rates that are empty and unwanted are forgotten.
            self._by_id = {
                limit: rate
                for limit, rate in self._by_id.items()
                if rate.line or rate.delay(rate.need.capacity)
            }
            self._sweep_at = 64 + 2 * len(self._by_id)
        for need in needs:
            if need.id not in self._by_id:
                self._by_id[need.id] = _Rate(need)
            self._by_id[need.id].declare(need)
        return [self._by_id[need.id] for need in needs]


_rates = _Rates()
os.register_at_fork(after_in_child=_rates.reset)


def take(needs: Sequence[Need], timeout: float | None) -> None:
    woken = threading.Event()
    with contextlib.closing(_pauses(needs, timeout, woken.set)) as pauses:
        for pause in pauses:
            woken.wait(pause)
            woken.clear()


async def take_async(needs: Sequence[Need], timeout: float | None) -> None:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    waits = _pauses(needs, timeout, lambda: loop.call_soon_threadsafe(woken.set))
    with contextlib.closing(waits) as pauses:
        for pause in pauses:
            timer = loop.call_later(pause, woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
            woken.clear()


def adjust(need: Need, amount: float) -> None:
    with _rates.lock:
        (rate,) = _rates.of([need])
        if amount > 0:
            rate.meter.charge(need, amount, time.monotonic())
        else:
            rate.meter.refund(need, -amount, time.monotonic(), charges.in_process.latest(need))
        rate.wake_head()


def backoff(need: Need, seconds: float) -> None:
    with _rates.lock:
        (rate,) = _rates.of([need])
        rate.resume_at = max(rate.resume_at, time.monotonic() + seconds)


def _pauses(
    needs: Sequence[Need], timeout: float | None, wake: _Wake
) -> Generator[float, None, None]:
    """Join the lines, and yield how long to wait for `wake`, until all the needs are charged."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    rates: list[_Rate] = []
    try:
        with _rates.lock:
            # All lines are joined in one step, so they agree about who is first.
            rates = _rates.of(needs)
            for rate in rates:
                rate.line[wake] = None
        pairs = list(zip(rates, needs, strict=True))
        while True:
            with _rates.lock:
                is_first = all(next(iter(rate.line)) is wake for rate in rates)
                delay, slowest = max((rate.delay(need.cost), need.id) for rate, need in pairs)
                if is_first and not delay:
                    now = time.monotonic()
                    for rate, need in pairs:
                        rate.meter.charge(need, need.cost, now)
                    charges.in_process.note(needs, now)
                    return
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise WaitTimeout(f"Gave up on {slowest} after {timeout:g} s.", delay or 1.0)
            yield min(delay if is_first else math.inf, remaining, 3600)
    finally:
        with _rates.lock:
            for rate in rates:
                rate.line.pop(wake, None)
                rate.wake_head()
