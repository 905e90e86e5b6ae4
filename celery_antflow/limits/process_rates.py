"""Rate limits with `scope="process"`: leaky buckets that threads and event loops share."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence

from celery_antflow.errors import WaitTimeout
from celery_antflow.limits.needs import Need

_Wake = Callable[[], object]


class _Bucket:
    """Each use pours its cost in, the level leaks away at the rate, and nothing may overflow."""

    def __init__(self) -> None:
        self.capacity = 0.0
        self.resume_at = 0.0
        #: The waiters' wake-up functions, in order of arrival.
        self.line: dict[_Wake, None] = {}
        self._leak_per_second = 0.0
        self._level = 0.0
        self._leaked_at = time.monotonic()

    def declare(self, need: Need) -> None:
        assert need.per is not None
        self._leak()
        self.capacity, self._leak_per_second = need.capacity, need.size / need.per

    def delay(self, cost: float) -> float:
        """Return the seconds until `cost` fits."""
        self._leak()
        excess = self._level + cost - self.capacity
        return max(excess / self._leak_per_second, self.resume_at - time.monotonic(), 0)

    def charge(self, amount: float) -> None:
        self._level = max(self._level + amount, 0)

    def _leak(self) -> None:
        now = time.monotonic()
        self.charge((self._leaked_at - now) * self._leak_per_second)
        self._leaked_at = now

    def wake_head(self) -> None:
        if self.line:
            # The head's loop may have been closed under it.
            with contextlib.suppress(RuntimeError):
                next(iter(self.line))()


class _Buckets:
    """The process's buckets by limit. Hold `lock` while you use one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self._by_id: dict[str, _Bucket] = {}
        self._sweep_at = 64

    def of(self, needs: Sequence[Need]) -> list[_Bucket]:
        if len(self._by_id) > self._sweep_at:
            # One-off keys must not pile up, so buckets that are empty and unwanted are forgotten.
            self._by_id = {
                limit: bucket
                for limit, bucket in self._by_id.items()
                if bucket.line or bucket.delay(bucket.capacity)
            }
            self._sweep_at = 64 + 2 * len(self._by_id)
        for need in needs:
            if need.id not in self._by_id:
                self._by_id[need.id] = _Bucket()
            self._by_id[need.id].declare(need)
        return [self._by_id[need.id] for need in needs]


_buckets = _Buckets()
os.register_at_fork(after_in_child=_buckets.reset)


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
    with _buckets.lock:
        (bucket,) = _buckets.of([need])
        bucket.charge(amount)
        bucket.wake_head()


def backoff(need: Need, seconds: float) -> None:
    with _buckets.lock:
        (bucket,) = _buckets.of([need])
        bucket.resume_at = max(bucket.resume_at, time.monotonic() + seconds)


def _pauses(
    needs: Sequence[Need], timeout: float | None, wake: _Wake
) -> Generator[float, None, None]:
    """Join the lines, and yield how long to wait for `wake`, until all the needs are charged."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    buckets: list[_Bucket] = []
    try:
        with _buckets.lock:
            # All lines are joined in one step, so they agree about who is first.
            buckets = _buckets.of(needs)
            for bucket in buckets:
                bucket.line[wake] = None
        pairs = list(zip(buckets, needs, strict=True))
        while True:
            with _buckets.lock:
                is_first = all(next(iter(bucket.line)) is wake for bucket in buckets)
                delay, slowest = max((bucket.delay(need.cost), need.id) for bucket, need in pairs)
                if is_first and not delay:
                    for bucket, need in pairs:
                        bucket.charge(need.cost)
                    return
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise WaitTimeout(f"Gave up on {slowest} after {timeout:g} s.", delay or 1.0)
            yield min(delay if is_first else math.inf, remaining, 3600)
    finally:
        with _buckets.lock:
            for bucket in buckets:
                bucket.line.pop(wake, None)
                bucket.wake_head()
