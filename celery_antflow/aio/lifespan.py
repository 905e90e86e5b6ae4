"""`@lifespan`, and how a process opens and closes its lifespans from outside the loop."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import inspect
import logging
from typing import TypeVar

from celery_antflow.aio import event_loop, lifespans
from celery_antflow.errors import ConfigurationError

logger = logging.getLogger("celery_antflow")

_F = TypeVar("_F", bound=lifespans.Function)

_SECONDS_TO_CLOSE = 10


def lifespan(function: _F) -> _F:
    """Run an async generator around the life of each process that runs `async def` tasks.

    The code before its `yield` runs on the process's event loop before the first task, and the
    rest at shutdown. Several open in the order of their definition, and close in reverse.
    """
    is_generator = bool(inspect.isasyncgenfunction(function))
    if not is_generator or any(
        parameter.default is parameter.empty
        for parameter in inspect.signature(function).parameters.values()
    ):
        raise ConfigurationError(
            f"@lifespan takes an `async def` with no arguments and one `yield`, not {function!r}. "
            "It needs no @asynccontextmanager."
        )
    lifespans.declare(function)
    return function


def start_opening() -> concurrent.futures.Future[None]:
    return asyncio.run_coroutine_threadsafe(lifespans.open_all(), event_loop.shared_thread().loop)


def close() -> None:
    if lifespans.has_any_open():
        loop = event_loop.shared_thread().loop
        closing = asyncio.run_coroutine_threadsafe(lifespans.close_all(), loop)
        if not concurrent.futures.wait([closing], _SECONDS_TO_CLOSE).done:
            logger.warning("A lifespan has not closed within %d s.", _SECONDS_TO_CLOSE)


# For a process that is no worker, and has run tasks eagerly.
atexit.register(close)
