"""Makes a loop's tasks and thread jobs tell `awaiting` who awaits them."""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from celery_antflow.aio import django_connections
from celery_antflow.aio.awaiting import Work, current_call, current_work
from celery_antflow.aio.soft_limit import SoftLimitCancellation


def track(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_task_factory(lambda loop, coroutine, **more: Task(coroutine, loop=loop, **more))
    executors = _Executors(loop)
    # Not a subclass of the loop, since the user's policy chooses its class, such as uvloop's.
    vars(loop).update(run_in_executor=executors.run, set_default_executor=executors.set_default)


class _Tracked(asyncio.Future[Any]):
    """It is awaited by `await`, or by one of asyncio's functions, which add a callback to it."""

    antflow_work: Work
    _awaiter_by_callback: dict[object, Work]

    def _begin(self, work: Work | None = None) -> None:
        self.antflow_work = work or Work(current_call.get(), self)
        self._awaiter_by_callback = {}

    def __await__(self) -> Generator[Any, None, Any]:
        self._note_awaiter()
        return super().__await__()

    def add_done_callback(self, fn: Callable[[Any], object], /, *, context: Any = None) -> None:
        function = getattr(fn, "func", fn)
        is_asyncios = str(getattr(function, "__module__", None)).startswith("asyncio.")
        if is_asyncios and (awaiter := self._note_awaiter()):
            self._awaiter_by_callback[fn] = awaiter
            self.antflow_work.is_shielded |= function.__qualname__.startswith("shield.")
        super().add_done_callback(fn, context=context)

    def remove_done_callback(self, fn: Callable[[Any], object], /) -> int:
        work, awaiter = self.antflow_work, self._awaiter_by_callback.pop(fn, None)
        # As when `asyncio.wait` times out: the awaiter has chosen to leave this running.
        if awaiter and work.call and not work.call.is_interrupted and not work.is_cancelled:
            awaiter.lets_go_of(work)
        return super().remove_done_callback(fn)

    def cancel(self, msg: Any = None) -> bool:
        self.antflow_work.is_cancelled = True
        self._note_awaiter()
        return super().cancel(msg)

    def _note_awaiter(self) -> Work | None:
        awaiter = getattr(asyncio.current_task(self.get_loop()), "antflow_work", None)
        if awaiter:
            awaiter.awaits(self.antflow_work)
        return awaiter


class Task(_Tracked, asyncio.Task[Any]):
    def __init__(
        self, coroutine: Coroutine[Any, Any, Any] | Any, work: Work | None = None, **options: Any
    ) -> None:
        self._begin(work)
        super().__init__(coroutine, **options)
        self.add_done_callback(self.antflow_work.on_stop)

    if sys.version_info >= (3, 11):

        def uncancel(self) -> int:
            left = super().uncancel()
            self.antflow_work.is_cancelled = left > 0
            return left


class _ExecutorJob(_Tracked):
    """Cancelling it ends the `await` at once. Its work stops only when the function returns."""

    def __init__(self, submitted: Any, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop=loop)
        self._begin()
        self._submitted = submitted
        self._began_in_handler = isinstance(sys.exc_info()[1], SoftLimitCancellation)
        asyncio.wrap_future(submitted, loop=loop).add_done_callback(self._on_return)

    def cancel(self, msg: Any = None) -> bool:
        self._submitted.cancel()
        return super().cancel(msg)

    def __await__(self) -> Generator[Any, None, Any]:
        handled = sys.exc_info()[1]
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            # `sync_to_async`, and so Django's ORM, catches the soft limit as a cancellation,
            # cancels this job, and awaits it again. That would raise a plain `CancelledError`.
            if isinstance(handled, SoftLimitCancellation) and not self._began_in_handler:
                raise handled from None
            raise

    def _on_return(self, returned: asyncio.Future[Any]) -> None:
        self.antflow_work.on_stop()
        if returned.cancelled():
            super().cancel()
        elif error := returned.exception():
            if not self.done():
                self.set_exception(error)
        elif not self.done():
            self.set_result(returned.result())


class _Executors:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._tell_loop = loop.set_default_executor
        self.set_default(ThreadPoolExecutor(thread_name_prefix="asyncio"))

    def set_default(self, executor: ThreadPoolExecutor) -> None:
        self._tell_loop(executor)
        self._default = executor

    def run(
        self, executor: Executor | None, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        function = functools.partial(func, *args)
        if executor is None:
            submitted = self._default.submit(django_connections.closing_after, function)
        else:
            submitted = django_connections.submit(executor, function)
        return _ExecutorJob(submitted, self._loop)


def finish_before_call_ends(executor: Executor, function: Callable[[], object]) -> None:
    """Start a function that nobody awaits. The running call ends only after it."""
    job = asyncio.get_running_loop().run_in_executor(executor, function)
    if isinstance(job, _ExecutorJob) and (work := current_work()) and work.call:
        job.antflow_work.is_shielded = True
        work.call.work.awaits(job.antflow_work)
