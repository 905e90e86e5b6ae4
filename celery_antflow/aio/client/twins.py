"""Derives the blocking and the async form of an operation from one definition.

A brief operation is a plain function, and its async twin runs it on one of a few threads:

    @blocking
    def stats(self) -> RunStats: ...

    astats = async_twin(stats)

One that waits is a generator, which yields a `Pause` wherever it would sleep. Its async twin runs
the code between two pauses on those threads, and holds none of them during a pause:

    @waiting
    def results(self) -> Steps[list[Result]]:
        while not self._is_done():
            yield Pause(10, until=self._next_news())
        return self._read_results()

    aresults = async_twin(results)
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from celery_antflow.aio.client import pacing
from celery_antflow.aio.client.threads import ClientThreads

logger = logging.getLogger("celery_antflow")

_P = ParamSpec("_P")
_R = TypeVar("_R")

_threads = ClientThreads(4, "antflow-client")
_warned_of: set[str] = set()


@dataclass(frozen=True)
class Pause:
    """Lasts for `seconds`, or until the future is done. It never cancels the future."""

    seconds: float = math.inf
    until: concurrent.futures.Future[Any] | None = None

    def block(self) -> None:
        if self.until is None:
            time.sleep(self._timeout or 0)
        else:
            concurrent.futures.wait([self.until], self._timeout)

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        ended = loop.create_future()
        if self.until is not None:
            self.until.add_done_callback(lambda _: pacing.wake(ended))
        seconds = self._timeout
        timer = None if seconds is None else loop.call_later(seconds, pacing.wake, ended)
        try:
            await ended
        finally:
            if timer:
                timer.cancel()

    @property
    def _timeout(self) -> float | None:
        return None if self.seconds == math.inf else max(self.seconds, 0)


Steps = Generator[Pause, None, _R]


def blocking(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark the blocking form of an operation. Its twin has the same name after an `a`."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        warn_if_on_loop(function.__qualname__, f"a{function.__name__}")
        return function(*args, **kwargs)

    return call


def waiting(steps: Callable[_P, Steps[_R]]) -> Callable[_P, _R]:
    """Make the blocking form of an operation that is written as a generator of `Pause`s."""

    @functools.wraps(steps)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return block_on(steps(*args, **kwargs))

    vars(call)["antflow_steps"] = steps
    return blocking(call)


def async_twin(function: Callable[_P, _R]) -> Callable[_P, Coroutine[Any, Any, _R]]:
    """Make the async form of a `@blocking` or `@waiting` operation."""
    steps: Callable[_P, Steps[_R]] | None = getattr(function, "antflow_steps", None)

    @functools.wraps(function)
    async def twin(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if steps:
            return await _AsyncSteps(steps(*args, **kwargs)).run()
        return await in_thread(functools.partial(function, *args, **kwargs))

    twin.__name__ = f"a{function.__name__}"
    twin.__qualname__ = function.__qualname__.removesuffix(function.__name__) + twin.__name__
    return twin


async def in_thread(work: Callable[[], _R]) -> _R:
    """Do brief, blocking work. Once it has begun, it goes on even if the caller is cancelled."""
    await pacing.take_turn()
    return await _threads.run(work)


def block_on(steps: Steps[_R]) -> _R:
    with contextlib.closing(steps):
        while isinstance(step := _next_step(steps), Pause):
            step.block()
        return step[0]


def warn_if_on_loop(name: str, twin: str) -> None:
    """Log, once for each name, that a blocking form was called where its twin belongs."""
    if name not in _warned_of and is_loop_running():
        _warned_of.add(name)
        logger.warning(
            "%s() blocks the event loop, and no other coroutine runs meanwhile. Await %s().",
            name,
            twin,
            stack_info=True,
        )


def is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _AsyncSteps(Generic[_R]):
    def __init__(self, steps: Steps[_R]) -> None:
        self._steps = steps
        # After a cancellation, a step may still be under way on another thread.
        self._turn = threading.Lock()

    async def run(self) -> _R:
        try:
            while isinstance(step := await in_thread(self._next), Pause):
                await step.wait()
        except BaseException:
            _threads.submit(self._close)
            raise
        return step[0]

    def _next(self) -> Pause | tuple[_R]:
        with self._turn:
            return _next_step(self._steps)

    def _close(self) -> None:
        with self._turn:
            self._steps.close()


def _next_step(steps: Steps[_R]) -> Pause | tuple[_R]:
    """Return the next pause, or the operation's value in a tuple."""
    try:
        return next(steps)
    except StopIteration as stop:
        return (stop.value,)
