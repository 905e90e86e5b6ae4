"""Awaiting Celery tasks from asyncio, with no pipeline."""

from __future__ import annotations

import asyncio
import inspect
import uuid
from concurrent.futures import Future
from types import TracebackType
from typing import Any

from celery.backends.base import DisabledBackend

from celery_antflow.errors import AntflowError, ConfigurationError
from celery_antflow.limits.shared import Semaphore
from celery_antflow.pipeline.client.sender import Sender
from celery_antflow.pipeline.definition.signatures import as_task, require_install, signature_of


class AsyncExecutor:
    """Sends tasks and awaits their results. At most `max_workers` of them run at once.

    Leaving its `async with` block waits for all that was submitted.
    """

    def __init__(self, max_workers: int = 100) -> None:
        if type(max_workers) is not int or max_workers < 1:
            raise ConfigurationError(
                f"max_workers must be a whole number, 1 or more, not {max_workers!r}."
            )
        self._cap = Semaphore("executor", max_workers, key=uuid.uuid4().hex)
        self._sender: Sender | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> AsyncExecutor:
        self._sender = Sender()
        self._sender.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            # After a cancellation or Ctrl-C, the calls go on in the workers unwatched.
            while self._calls and isinstance(error, Exception | None):
                await asyncio.wait(self._calls)
        finally:
            for call in self._calls:
                call.cancel()
            if self._sender:
                self._sender.stop()
            self._sender = None

    def submit(
        self, task: Any, /, *args: Any, semaphore: Any = None, **kwargs: Any
    ) -> asyncio.Task[Any]:
        """Send a task or a signature, and return an awaitable of its result.

        `semaphore` is a `Semaphore`, which workers enforce, or an `asyncio.Semaphore`, which is
        held here from the sending until the result.
        """
        if self._sender is None:
            raise AntflowError(
                "Submit inside the block: `async with AsyncExecutor() as executor:`."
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
        is_local = isinstance(semaphore, asyncio.Semaphore)
        given = (signature.options.get("semaphore"), None if is_local else semaphore, self._cap)
        limits = [each for some in given if some is not None for each in _as_list(some)]
        signature.set(semaphore=limits, ignore_result=False)
        if is_local:
            call = asyncio.create_task(_send_under(semaphore, self._sender, signature))
        else:
            call = asyncio.create_task(_value_of(self._sender.submit(signature)))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call


async def _send_under(semaphore: asyncio.Semaphore, sender: Sender, signature: Any) -> Any:
    async with semaphore:
        return await _value_of(sender.submit(signature))


async def _value_of(outcome: Future[Any]) -> Any:
    return await asyncio.wrap_future(outcome)


def _as_list(limits: Any) -> list[Any]:
    return list(limits) if isinstance(limits, (list, tuple)) else [limits]
