"""Awaiting Celery tasks from asyncio, with no pipeline."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import inspect
import uuid
from collections.abc import AsyncIterator, Iterable
from types import TracebackType
from typing import Any

from celery.backends.base import DisabledBackend

from celery_antflow.errors import AntflowError, ConfigurationError
from celery_antflow.limits import checks
from celery_antflow.limits.shared import Semaphore
from celery_antflow.pipeline.client.executor_calls import ExecutorCall, revoke_unstarted
from celery_antflow.pipeline.definition.signatures import as_task, require_install, signature_of

Call = asyncio.Task[Any]


class WaitStrategy(enum.Enum):
    """When `AsyncExecutor.wait` returns."""

    FIRST_COMPLETED = asyncio.FIRST_COMPLETED
    FIRST_EXCEPTION = asyncio.FIRST_EXCEPTION
    ALL_COMPLETED = asyncio.ALL_COMPLETED


class AsyncExecutor:
    """Sends tasks and awaits their results. At most `max_workers` of them run at once.

    Leaving its `async with` block waits for all that was submitted.
    """

    def __init__(self, max_workers: int = 100) -> None:
        if type(max_workers) is not int or max_workers < 1:
            raise ConfigurationError(
                f"max_workers must be a whole number, 1 or more, not {max_workers!r}."
            )
        self.max_workers = max_workers
        self._cap = Semaphore("executor", max_workers, key=uuid.uuid4().hex)
        self._calls: dict[Call, ExecutorCall] = {}
        self._is_shut_down = False

    async def __aenter__(self) -> AsyncExecutor:
        self._is_shut_down = False
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            # After a cancellation or Ctrl-C, the calls go on in the workers unwatched.
            while self._calls and isinstance(error, Exception | None):
                await asyncio.wait(self._calls)
        finally:
            self._is_shut_down = True
            for call in self._calls:
                call.cancel()

    def submit(self, task: Any, /, *args: Any, semaphore: Any = None, **kwargs: Any) -> Call:
        """Send a task or a signature, and return an awaitable of its result.

        `semaphore` is a `Semaphore`, which workers enforce, or an `asyncio.Semaphore`, which is
        held here from the sending until the result.
        """
        if isinstance(semaphore, asyncio.Semaphore):
            return self._start(ExecutorCall(self._signature(task, args, kwargs), semaphore))
        return self._start(ExecutorCall(self._signature(task, args, kwargs, semaphore)))

    async def map(
        self,
        task: Any,
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        retries: int = 0,
        retry_delay: float = 0.1,
    ) -> list[Any]:
        """Return the values of `map_iter` as a list."""
        values = self.map_iter(
            task, *iterables, timeout=timeout, retries=retries, retry_delay=retry_delay
        )
        return [value async for value in values]

    async def map_iter(
        self,
        task: Any,
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        retries: int = 0,
        retry_delay: float = 0.1,
    ) -> AsyncIterator[Any]:
        """Send a call for each row of arguments, and yield their values in that order.

        `timeout` is for each value. A call that fails is sent again up to `retries` times, after
        `retry_delay` seconds, then twice that, and so on.
        """
        attempts = int(checks.whole_number(retries, "retries")) + 1
        retry_delay = checks.not_negative(retry_delay, "retry_delay")
        calls = []
        for args in zip(*iterables, strict=False):
            call = ExecutorCall(self._signature(task, args, {}), None, attempts, retry_delay)
            calls.append(self._start(call))
            # Only the first failure is raised, and asyncio would log each of the others.
            calls[-1].add_done_callback(lambda call: call.cancelled() or call.exception())
            await asyncio.sleep(0)
        for awaited in calls:
            await self.wait([awaited], timeout)
            yield awaited.result()

    async def as_completed(
        self, futures: Iterable[Call], timeout: float | None = None
    ) -> AsyncIterator[Call]:
        """Yield the calls as they end. `asyncio.TimeoutError` if all of that takes `timeout`."""
        calls = set(futures)
        ended: asyncio.Queue[Call | None] = asyncio.Queue()
        with contextlib.ExitStack() as stack:
            for call in calls:
                call.add_done_callback(ended.put_nowait)
                stack.callback(call.remove_done_callback, ended.put_nowait)
            if timeout is not None:
                timer = asyncio.get_running_loop().call_later(timeout, ended.put_nowait, None)
                stack.callback(timer.cancel)
            for _ in calls:
                if (done := await ended.get()) is None:
                    raise asyncio.TimeoutError
                yield done

    async def wait(
        self,
        futures: Iterable[Call],
        timeout: float | None = None,
        return_when: WaitStrategy = WaitStrategy.ALL_COMPLETED,
    ) -> tuple[set[Call], set[Call]]:
        """Return the calls that have ended, and those that have not.

        After `timeout`, a wait for all raises `asyncio.TimeoutError`, and any other returns.
        """
        calls, strategy = set(futures), WaitStrategy(getattr(return_when, "value", return_when))
        if not calls:
            return set(), set()
        done, pending = await asyncio.wait(calls, timeout=timeout, return_when=strategy.value)
        if pending and strategy is WaitStrategy.ALL_COMPLETED:
            raise asyncio.TimeoutError
        return done, pending

    async def shutdown(self, wait: bool = True, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` revokes those that have not started."""
        self._is_shut_down = True
        if cancel_futures:
            await revoke_unstarted(list(self._calls.values()))
        if wait:
            await self.wait(self._calls)

    def _signature(
        self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any], semaphore: Any = None
    ) -> Any:
        if self._is_shut_down:
            raise AntflowError(
                "This executor has been shut down. Submit inside the block: "
                "`async with AsyncExecutor() as executor:`."
            )
        if inspect.isfunction(task):
            raise ConfigurationError(
                f"Workers do not know the function {task.__name__}; make it a task with "
                "@shared_task or @limited_task."
            )
        signature = signature_of(as_task(task)).clone(args, kwargs)
        app = signature.app
        require_install(app, "AsyncExecutor")
        if isinstance(app.backend, DisabledBackend) and not app.conf.task_always_eager:
            raise ConfigurationError("AsyncExecutor awaits results; set Celery's result_backend.")
        given = (signature.options.get("semaphore"), semaphore, self._cap)
        limits = [each for some in given if some is not None for each in _as_list(some)]
        return signature.set(semaphore=limits, ignore_result=False)

    def _start(self, call: ExecutorCall) -> Call:
        task = call.start()
        self._calls[task] = call
        task.add_done_callback(self._calls.pop)
        return task


def _as_list(limits: Any) -> list[Any]:
    return list(limits) if isinstance(limits, (list, tuple)) else [limits]
