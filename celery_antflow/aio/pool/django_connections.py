"""Looks after the database connections of Django's async ORM.

Django runs all those queries on one thread. Celery closes connections around each task, but only
those of the tracer's thread, so a connection that broke on the ORM's thread would stay broken.
"""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Callable


def tidy_up(loop: asyncio.AbstractEventLoop, is_pool_idle: Callable[[], bool]) -> None:
    """Call it after each `async def` task. It does not wait."""
    if "django.db" in sys.modules:
        sync_to_async = importlib.import_module("asgiref.sync").sync_to_async
        asyncio.run_coroutine_threadsafe(sync_to_async(_close_stale)(is_pool_idle), loop)


def _close_stale(is_pool_idle: Callable[[], bool]) -> None:
    for connection in sys.modules["django.db"].connections.all(initialized_only=True):
        if is_pool_idle():
            connection.close_if_unusable_or_obsolete()
        # Another call may be halfway through `aiterator()`, so a sound connection must stay open.
        elif connection.connection and connection.errors_occurred and not connection.is_usable():
            connection.close()
