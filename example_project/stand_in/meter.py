"""The stand-in's limits, and its counts of calls."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

AT_ONCE = {"upload": 2, "batch": 5, "download": 2}
PER_SECOND = 50


class RefusedError(Exception):
    def __init__(self, reason: str, retry_after: float = 1) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Meter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_second: deque[float] = deque()
        self._open: Counter[str] = Counter()
        self._peaks: Counter[str] = Counter()
        self._refused: Counter[str] = Counter()
        self._calls = 0
        self._busy_until = 0.0

    def be_busy(self, seconds: float) -> None:
        """Refuse everything for a while, as when another program uses up the account's rate."""
        self._busy_until = time.monotonic() + seconds

    @contextmanager
    def admit(self, kind: str) -> Iterator[None]:
        """Count a call for as long as the block runs, or refuse it."""
        with self._lock:
            self._calls += 1
            try:
                self._check(kind, now := time.monotonic())
            except RefusedError as refusal:
                self._refused[str(refusal)] += 1
                raise
            self._last_second.append(now)
            self._open[kind] += 1
            self._peaks[kind] = max(self._peaks[kind], self._open[kind])
        try:
            yield
        finally:
            with self._lock:
                self._open[kind] -= 1

    def _check(self, kind: str, now: float) -> None:
        while self._last_second and self._last_second[0] <= now - 1:
            self._last_second.popleft()
        if now < self._busy_until:
            raise RefusedError("busy", self._busy_until - now)
        if len(self._last_second) >= PER_SECOND:
            raise RefusedError(f"over {PER_SECOND} calls a second")
        if self._open[kind] >= AT_ONCE[kind]:
            raise RefusedError(f"over {AT_ONCE[kind]} {kind} calls at once")

    def counts(self) -> dict[str, Any]:
        with self._lock:
            return {
                "calls": self._calls,
                "refused": dict(self._refused),
                "peaks": dict(self._peaks),
            }
