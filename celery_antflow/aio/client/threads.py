"""The few threads on which a process's coroutines have their brief, blocking work done."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from celery_antflow.aio import django_connections
from celery_antflow.compat import stacks
from celery_antflow.compat.apps import current_app

_R = TypeVar("_R")


class ClientThreads:
    """They start when they are first needed, in a forked process too."""

    def __init__(self, count: int, name: str) -> None:
        def reset() -> None:
            self._executor = ThreadPoolExecutor(count, name)

        reset()
        os.register_at_fork(after_in_child=reset)

    def submit(self, work: Callable[[], _R]) -> Future[_R]:
        return self._executor.submit(as_caller(work))


def as_caller(work: Callable[[], _R]) -> Callable[[], _R]:
    """Let `work` see the caller's context, current app and running task from another thread."""
    context, app, tasks = contextvars.copy_context(), current_app(), stacks.snapshot()

    def run() -> _R:
        app.set_current()
        with stacks.carrying(tasks):
            return django_connections.closing_after(work)

    return lambda: context.run(run)
