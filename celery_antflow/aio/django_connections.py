"""Closes Django's database connections on the threads that Celery does not know of.

Django keeps a connection for each thread, and Celery closes only those of the thread that runs its
tracer. On any other, a connection would stay open for ever, and stay broken once it broke.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from celery_antflow.aio.awaiting import Call, current_call
from celery_antflow.compat.coroutines import threads_of

logger = logging.getLogger("celery_antflow")

_R = TypeVar("_R")

# The calls that have used each executor of a single thread, and have not ended.
_users: weakref.WeakKeyDictionary[Executor, set[Call]] = weakref.WeakKeyDictionary()


def close(*, only_if_broken: bool = False) -> None:
    """Close this thread's connections, or give them back to Django's pool."""
    for connection in _open_connections():
        try:
            # Whoever opened a transaction means to come back to it.
            if connection.in_atomic_block:
                continue
            if not only_if_broken or (connection.errors_occurred and not connection.is_usable()):
                connection.close()
        except Exception:
            logger.exception("Could not close the database connection %r.", connection.alias)


def closing_after(function: Callable[[], _R], *, only_if_broken: bool = False) -> _R:
    try:
        return function()
    finally:
        close(only_if_broken=only_if_broken)


def submit(executor: Executor, function: Callable[[], _R]) -> Future[_R]:
    """Submit a coroutine's function to an executor that the coroutine has named."""
    if not isinstance(executor, ThreadPoolExecutor):
        return executor.submit(function)
    if threads_of(executor) > 1:
        return executor.submit(closing_after, function)
    # On a single thread, as Django's async ORM has, one function can go on where another left off:
    # `aiterator()` keeps a cursor open. So the connection lasts as long as the calls that use it.
    call = current_call.get()
    if call and not call.has_ended and call not in _users.setdefault(executor, set()):
        _users[executor].add(call)
        call.at_end.append(functools.partial(_leave, executor, call))
    return executor.submit(closing_after, function, only_if_broken=True)


def _leave(executor: Executor, call: Call) -> None:
    _users[executor].remove(call)
    if not _users[executor] and "django.db" in sys.modules:
        with contextlib.suppress(RuntimeError):  # It has been shut down, and its thread is gone.
            executor.submit(close)


def _after_fork() -> None:
    """A prefork worker's main process runs async handlers too, as for a call that timed out.

    If one has used the async ORM, a later child would wait for ever on a thread that it lacks.
    """
    _users.clear()
    if bridge := getattr(sys.modules.get("asgiref.sync"), "SyncToAsync", None):
        bridge.single_thread_executor = ThreadPoolExecutor(1)


os.register_at_fork(after_in_child=_after_fork)


def _open_connections() -> list[Any]:
    # Either module may be absent, or halfway through its import on another thread.
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is None or not sys.modules["django.conf"].settings.configured:
        return []
    return [each for each in connections.all(initialized_only=True) if each.connection is not None]
