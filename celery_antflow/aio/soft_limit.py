"""The soft time limit as a coroutine gets it."""

from __future__ import annotations

import asyncio
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded


class SoftLimitCancellation(SoftTimeLimitExceeded, asyncio.CancelledError, KeyboardInterrupt):
    """The task catches it as `SoftTimeLimitExceeded`. Its other bases are for asyncio.

    As a cancellation, it makes `wait_for` stop the work that it started. As an interrupt, it comes
    out of a `TaskGroup` as it is, where any other error would be wrapped in an `ExceptionGroup`.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return SoftTimeLimitExceeded, self.args


# A result backend stores an error by these names, as after `self.retry(exc=error)`.
SoftLimitCancellation.__module__ = SoftTimeLimitExceeded.__module__
SoftLimitCancellation.__name__ = SoftLimitCancellation.__qualname__ = "SoftTimeLimitExceeded"
