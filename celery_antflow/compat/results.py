"""What the async client needs of Celery's results, and the methods that it adds to Celery."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from celery import Task
from celery.canvas import Signature
from celery.result import AsyncResult, ResultSet

from celery_antflow.compat.wrapping import Decorator


def known_meta(result: Any) -> Any:
    """Return how the call ended, if this `AsyncResult` has learned that. It does no I/O."""
    return result._cache


def remember(result: Any, meta: dict[str, Any]) -> None:
    """Tell an `AsyncResult` how its call ended, so that it need not ask its backend."""
    if result._cache is None:
        # It keeps the outcome first. Then it ends its subscription, whose connection may be gone.
        with contextlib.suppress(*getattr(result.backend, "connection_errors", ())):
            result._maybe_set_cache(dict(meta))


def send_without_subscribing(backend: Any) -> None:
    """Keep a thread's Redis backend from subscribing to the result of each call that it sends.

    Nobody would read that connection, and Redis would keep every result in its output buffer.
    """
    backend.on_task_call = lambda producer, task_id: None


def wrap_get(decorator: Decorator) -> None:
    """`get` waits for the value of a call, or for those of a group."""
    for result_class in (AsyncResult, ResultSet):
        result_class.get = decorator(result_class.get)


def add_to_tasks_and_signatures(method: Callable[..., Any]) -> None:
    for owner in (Task, Signature):
        setattr(owner, method.__name__, method)
