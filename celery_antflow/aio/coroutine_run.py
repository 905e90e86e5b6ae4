"""A coroutine that runs on an event loop on behalf of a task in another thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from celery_antflow import running
from celery_antflow.aio import tracking
from celery_antflow.aio.awaiting import Call, current_call
from celery_antflow.aio.soft_limit import SoftLimitCancellation

logger = logging.getLogger("celery_antflow")

_R = TypeVar("_R")

#: How long a coroutine may clean up after `stop` cancels it. Then it is closed.
SECONDS_TO_CLEAN_UP = 3.0
# How long a process that is told to end waits for a coroutine's `finally` blocks.
_SECONDS_BEFORE_EXIT = 1.0
_MOST_NESTED_CLEAN_UPS = 100


class CoroutineRun(Generic[_R]):
    """It sees the request and the permits of the code that made it. Any thread may control it."""

    def __init__(
        self, start: Callable[[], Coroutine[Any, Any, _R]], loop: asyncio.AbstractEventLoop
    ) -> None:
        #: Done once the coroutine has stopped, and so has all that it was awaiting.
        self.outcome: concurrent.futures.Future[_R] = concurrent.futures.Future()
        self._start = start
        self._loop = loop
        self._context = running.CallContext()
        task = running.task()
        self._call = Call("A coroutine" if task is None else f"{task.name}[{task.request.id}]")
        self._task: asyncio.Task[None] | None = None
        self._soft_limit: BaseException | None = None
        self._is_soft_limit_due = False
        self._is_out_of_time = False

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._create_task)

    def raise_soft_limit(self, error: BaseException) -> None:
        """Raise the soft time limit at the `await` where the coroutine is waiting."""
        self._loop.call_soon_threadsafe(self._cancel, error)

    def stop(self) -> None:
        """Cancel the coroutine, and close it if it is still running when its time is up."""
        self._loop.call_soon_threadsafe(self._stop)

    def wait(self) -> _R:
        """Start it, and block this thread until it ends."""
        try:
            try:
                self.start()
                self.outcome.exception()
            except SoftTimeLimitExceeded as error:
                # Prefork raises this from a signal handler: in this thread, and on any line.
                self.start()
                self.raise_soft_limit(error)
                self.outcome.exception()
        except BaseException:
            self.stop()
            concurrent.futures.wait([self.outcome], _SECONDS_BEFORE_EXIT)
            raise
        return self.outcome.result()

    def _create_task(self) -> None:
        if self._task is None:
            current_call.set(self._call)
            self._task = tracking.Task(self._main(), self._call.work, loop=self._loop)

    def _cancel(self, soft_limit: BaseException | None) -> None:
        # A task that is cancelled before its first step never runs `_main`, so it would never set
        # the outcome. That step is ahead of this callback in the loop's queue.
        self._loop.call_soon(self._interrupt, soft_limit)

    def _interrupt(self, soft_limit: BaseException | None) -> None:
        self._soft_limit, self._is_soft_limit_due = soft_limit, soft_limit is not None
        self._call.is_interrupted = True
        if self._task is not None:
            self._task.cancel()

    def _stop(self, is_out_of_time: bool = False) -> None:
        self._call.is_stopped = True
        if self._task is not None and not self._task.done():
            self._is_out_of_time = is_out_of_time
            self._cancel(None)
            self._loop.call_later(SECONDS_TO_CLEAN_UP, self._stop, True)

    async def _main(self) -> None:
        settle: Callable[[], None]
        try:
            with self._context.entered():
                settle = functools.partial(self.outcome.set_result, await self)
        except asyncio.CancelledError as error:
            # asyncio's `CancelledError` is no `Exception`, so Celery would take it for the end of
            # the process, and not for this call's failure.
            failure = self._soft_limit or concurrent.futures.CancelledError(*error.args)
            failure = failure.with_traceback(error.__traceback__)
            settle = functools.partial(self.outcome.set_exception, failure)
        except BaseException as error:
            settle = functools.partial(self.outcome.set_exception, error)
        if self._call.work.awaited:
            self._loop.call_later(SECONDS_TO_CLEAN_UP, self._warn_if_held_up)
        self._call.work.wind_up(functools.partial(self._end, settle))

    def _end(self, settle: Callable[[], None]) -> None:
        self._call.has_ended = True
        while self._call.at_end:
            self._call.at_end.pop()()
        if self._call.failure:
            self.outcome.set_exception(self._call.failure)
        else:
            settle()

    def _warn_if_held_up(self) -> None:
        if not self._call.has_ended:
            logger.warning(
                "%s has ended, but keeps its slot and its permits: %d of the threads and asyncio "
                "tasks that it was awaiting have not stopped.",
                self._call.label,
                len(self._call.work.awaited),
            )

    def __await__(self) -> Generator[Any, None, _R]:
        """Do what `await coroutine` does, but decide what a cancellation becomes inside it."""
        coroutine = self._start()
        thrown: BaseException | None = None
        while True:
            try:
                awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
            except StopIteration as stop:
                result: _R = stop.value
                return result
            try:
                thrown = None
                yield awaited
            except asyncio.CancelledError as error:
                if self._is_out_of_time:
                    _close(coroutine)
                    raise
                thrown = error
            except BaseException as error:
                thrown = error
            # An awaited task may have swallowed its cancellation. The limit has still been passed.
            thrown = self._take_soft_limit() or thrown

    def _take_soft_limit(self) -> BaseException | None:
        if not self._is_soft_limit_due:
            return None
        self._is_soft_limit_due = False
        if sys.version_info >= (3, 11) and self._task is not None:
            # The coroutine may catch the soft limit and go on, so its task is not being cancelled.
            self._task.uncancel()
        return SoftLimitCancellation()


def _close(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Unwind a coroutine without letting it wait for anything.

    `close` raises if the coroutine awaits on its way out, and the next `close` goes on from there.
    """
    for _ in range(_MOST_NESTED_CLEAN_UPS):
        with contextlib.suppress(Exception):
            return coroutine.close()
    return None
