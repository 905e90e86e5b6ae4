"""Runs `async def` tasks on one event loop for each process, which lives as long as it does."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from greenlet import getcurrent

from celery_antflow.aio import lifespans, tracking
from celery_antflow.aio.coroutine_run import CoroutineRun
from celery_antflow.errors import ConfigurationError

_R = TypeVar("_R")

#: Why this process cannot run the loop, if its worker found a reason at start-up.
obstacle: str | None = None

# True in all the code that runs while the shared loop's thread waits for a spare loop.
_shared_loop_is_blocked = contextvars.ContextVar("antflow_loop_is_blocked", default=False)


class PoolJob(Protocol):
    """A call on the asyncio pool. It waits for its coroutines itself, so that it can stop them."""

    #: Whether other calls use its thread, so that it must not block while it waits.
    shares_thread: bool

    def wait_for(self, run: CoroutineRun[_R]) -> _R: ...


#: The asyncio pool's running jobs, by the greenlet in which each runs Celery's tracer.
pool_jobs: dict[object, PoolJob] = {}


class LoopThread(threading.Thread):
    """A thread that runs an event loop of its own until `stop`."""

    def __init__(self, name: str = "antflow-event-loop") -> None:
        super().__init__(name=name, daemon=True)
        self.loop = asyncio.new_event_loop()
        tracking.track(self.loop)
        self._is_stopped = False

    def run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while not self._is_stopped:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                # asyncio lets these out of any task. The other calls on the loop must go on.
                continue
        self.loop.close()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self._stop_loop)

    def _stop_loop(self) -> None:
        self._is_stopped = True
        self.loop.stop()


class _SharedLoop:
    def __init__(self) -> None:
        self.thread: LoopThread | None = None
        self._lock = threading.Lock()
        # A forked child keeps its parent's loop from being collected. Closing it would remove the
        # parent's sockets from the poller, which the two processes share.
        self._inherited: list[LoopThread | None] = []

    def get(self) -> LoopThread:
        with self._lock:
            if self.thread is None:
                self.thread = LoopThread()
                self.thread.start()
            return self.thread

    def after_fork(self) -> None:
        self._inherited.append(self.thread)
        self.thread, self._lock = None, threading.Lock()


_shared = _SharedLoop()
os.register_at_fork(after_in_child=_shared.after_fork)


def shared_thread() -> LoopThread:
    """Return the thread of the process's loop, which starts at its first use."""
    return _shared.get()


def must_not_block() -> bool:
    """Tell whether the caller shares its thread with other calls, and so must wait by `run`."""
    job = pool_jobs.get(getcurrent()) if pool_jobs else None
    return job is not None and job.shares_thread


def run(start: Callable[[], Coroutine[Any, Any, _R]]) -> _R:
    """Run a coroutine as part of the caller's task, and wait for its end."""
    if obstacle:
        raise ConfigurationError(f"This worker cannot run an `async def` task. {obstacle}")
    if threading.current_thread() is _shared.thread or _shared_loop_is_blocked.get():
        return _run_on_spare_loop(start)
    if not lifespans.are_open():
        start = functools.partial(_open_lifespans_before, start)
    coroutine_run = CoroutineRun(start, _shared.get().loop)
    job = pool_jobs.get(getcurrent())
    return job.wait_for(coroutine_run) if job else coroutine_run.wait()


async def _open_lifespans_before(start: Callable[[], Coroutine[Any, Any, _R]]) -> _R:
    """A worker opens them as it starts. This is for eager mode, and for one that failed later."""
    await lifespans.open_all()
    return await start()


def _run_on_spare_loop(start: Callable[[], Coroutine[Any, Any, _R]]) -> _R:
    """An `async def` task has called `apply()`, or `delay()` in eager mode, on another.

    Those calls block the shared loop until they return, so it cannot run the second coroutine.
    """
    spare = LoopThread()
    spare.start()
    token = _shared_loop_is_blocked.set(True)
    try:
        return CoroutineRun(start, spare.loop).wait()
    finally:
        _shared_loop_is_blocked.reset(token)
        spare.stop()
