"""Moves to a thread those of a task's own methods that cannot run on the loop.

`update_state` and `retry` have no async form. Each returns at once here, and the call ends only
when its work is done.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from celery.exceptions import Reject

from celery_antflow.aio import event_loop, tracking
from celery_antflow.aio.awaiting import Call, current_call
from celery_antflow.compat.coroutines import wrap_update_state
from celery_antflow.compat.wrapping import wrap_apply_async
from celery_antflow.running import is_on_event_loop

logger = logging.getLogger("celery_antflow")


@functools.cache
def keep_methods_off_the_loop() -> None:
    wrap_update_state(_wrap_update_state)
    wrap_apply_async(_wrap_apply_async)


def _wrap_update_state(original: Any) -> Any:
    """Django refuses a query on a loop's thread."""

    @functools.wraps(original)
    def update_state(self: Any, *args: Any, **options: Any) -> Any:
        call = _call_on_loop()
        if call is None or not _is_djangos(self.backend):
            return original(self, *args, **options)
        # The task may change `meta` before it is written.
        args, options = copy.deepcopy((args, options))

        def write() -> None:
            try:
                # The failure of a stopped call is stored at once, and must not be overwritten.
                if not call.is_stopped:
                    original(self, *args, **options)
            except Exception:
                logger.exception("Could not store the state of %s.", call.label)

        return _start("antflow-progress", write)

    return update_state


def _wrap_apply_async(original: Any) -> Any:
    """The retry of an ordered call waits for as long as the store is away."""

    @functools.wraps(original)
    def apply_async(self: Any, *args: Any, **options: Any) -> Any:
        is_ordered = getattr(getattr(self, "antflow_declaration", None), "is_ordered", False)
        if not (is_ordered and options.get("retries")):
            return original(self, *args, **options)
        if call := _call_on_loop():
            send = functools.partial(original, self, *args, **options)
            return _start("antflow-retries", functools.partial(_send_retry, call, send))
        if event_loop.must_not_block():  # `autoretry_for` sends it from a tracer's shared thread.

            async def from_the_loop() -> None:
                apply_async(self, *args, **options)

            return event_loop.run(from_the_loop)
        return original(self, *args, **options)

    return apply_async


def _send_retry(call: Call, send: Callable[[], object]) -> None:
    try:
        send()
    except Exception as error:
        call.failure = Reject(error, requeue=False)  # As `retry` itself would raise.


def _call_on_loop() -> Call | None:
    return current_call.get() if is_on_event_loop() else None


def _start(thread: str, work: Callable[[], object]) -> None:
    in_context = functools.partial(contextvars.copy_context().run, work)
    tracking.finish_before_call_ends(_executor(thread, os.getpid()), in_context)


@functools.cache
def _executor(name: str, pid: int) -> ThreadPoolExecutor:
    """One thread, so that its work is done in order."""
    return ThreadPoolExecutor(1, name)


def _is_djangos(backend: Any) -> bool:
    return any(base.__module__.startswith("django_celery_results") for base in type(backend).mro())
