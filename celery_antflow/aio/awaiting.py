"""Who awaits what, so that permits are kept until all that their holder awaited has stopped.

An `await` can end before the work behind it. A cancelled `to_thread` leaves its thread running,
`gather` raises the first error while its other tasks go on, and a cancelled task may spend long in
its `finally`. Work that a call started and never awaited is not followed: it may be the background
task of a client that all calls share.

Everything here runs on the event loop's thread.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Call:
    """One coroutine of a Celery task, with the asyncio tasks and the threads that it starts."""

    label: str
    #: It has met its soft time limit, or has been stopped.
    is_interrupted: bool = False
    is_stopped: bool = False
    has_ended: bool = False
    #: The error of work that was done for it on a thread. It replaces the call's outcome.
    failure: Exception | None = None
    #: What must stop before the call ends.
    work: Work = field(init=False)
    at_end: list[Callable[[], object]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.work = Work(self)


current_call: ContextVar[Call | None] = ContextVar("antflow_call", default=None)


class Work:
    """An asyncio task, or a function on a thread."""

    def __init__(self, call: Call | None, future: asyncio.Future[Any] | None = None) -> None:
        self.call = call
        self.is_cancelled = False
        self.is_shielded = False
        #: What it awaits, or has awaited, that has not stopped.
        self.awaited: set[Work] = set()
        self._future = future
        self._awaiters: set[Work] = set()
        self._has_stopped = False
        self._cancels_awaited = False
        self._when_alone: Callable[[], object] | None = None

    def awaits(self, other: Work) -> None:
        if other is self or other.call is not self.call or self.call is None:
            return
        if other._has_stopped:
            for left_behind in tuple(other.awaited):
                self.awaits(left_behind)
            return
        self.awaited.add(other)
        other._awaiters.add(self)
        if self._cancels_awaited:
            other._cancel()

    def lets_go_of(self, other: Work) -> None:
        self.awaited.discard(other)
        other._awaiters.discard(self)

    def on_stop(self, _: object = None) -> None:
        """Those who awaited it now await whatever it left behind."""
        self._has_stopped, self._future = True, None
        for awaiter in tuple(self._awaiters):
            awaiter.lets_go_of(self)
            awaiter.awaits(self)
            awaiter._call_if_alone()

    def wind_up(self, then: Callable[[], object]) -> None:
        """Cancel all that it awaited, as `asyncio.run` does, and call `then` once that stops."""
        self._cancels_awaited = True
        for other in tuple(self.awaited):
            other._cancel()
        self._when_alone = then
        self._call_if_alone()

    def after(self, awaited: Iterable[Work], then: Callable[[], object]) -> None:
        """Call `then` once this part of what it awaited has stopped."""
        watcher = Work(self.call)
        for other in awaited:
            watcher.awaits(other)
        watcher._when_alone = then
        watcher._call_if_alone()

    def _cancel(self) -> None:
        # A second cancellation would cut its `finally` short.
        if self._future is not None and not self.is_cancelled and not self.is_shielded:
            self._future.cancel()

    def _call_if_alone(self) -> None:
        if self._when_alone and not self.awaited:
            then, self._when_alone = self._when_alone, None
            then()


def current_work() -> Work | None:
    """Return the running asyncio task's work, if it is on one of our loops."""
    return getattr(asyncio.current_task(), "antflow_work", None)
