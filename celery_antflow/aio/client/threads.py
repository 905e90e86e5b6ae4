"""The few threads on which a process's coroutines have their brief, blocking work done."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from celery_antflow.aio.client import pacing
from celery_antflow.aio.threads import Threads
from celery_antflow.compat import stacks
from celery_antflow.compat.apps import current_app

_R = TypeVar("_R")


class ClientThreads:
    """They start when they are first needed, in a forked process too."""

    def __init__(self, count: int, name: str) -> None:
        def reset() -> None:
            self._threads = Threads(count, name)

        reset()
        os.register_at_fork(after_in_child=reset)

    def run(self, work: Callable[[], _R]) -> asyncio.Future[_R]:
        """Queue the work at once. Cancelling the future before its turn keeps it from running."""
        job = Job(work)
        self._threads.submit(job)
        return job.outcome

    def submit(self, work: Callable[[], object]) -> None:
        self._threads.submit(work)


class Job:
    """Work that sees its caller's context, current app and running task from another thread."""

    __slots__ = ("_app", "_context", "_tasks", "_work", "outcome")

    def __init__(self, work: Callable[[], Any]) -> None:
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._work = work
        self._context = contextvars.copy_context()
        self._app = current_app()
        self._tasks = stacks.snapshot()

    def __call__(self) -> None:
        if self.outcome.cancelled():
            return
        try:
            settle = functools.partial(self._settle, self._context.run(self._run), None)
        except BaseException as error:
            settle = functools.partial(self._settle, None, error)
        pacing.call_in_turn(self.outcome.get_loop(), settle)

    def _run(self) -> Any:
        self._app.set_current()
        try:
            with stacks.carrying(self._tasks):
                return self._work()
        except StopIteration as error:  # A future refuses it, and its waiter would never wake.
            raise RuntimeError("The operation raised StopIteration.") from error

    def _settle(self, value: object, error: BaseException | None) -> None:
        if self.outcome.cancelled():
            return
        if error is None:
            self.outcome.set_result(value)
        else:
            self.outcome.set_exception(error)
