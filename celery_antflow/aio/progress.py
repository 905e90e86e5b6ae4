"""Lets a coroutine call `update_state` when results are kept in Django's database."""

from __future__ import annotations

import contextvars
import copy
import functools
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from celery_antflow.aio import tracking
from celery_antflow.aio.awaiting import current_call
from celery_antflow.compat.coroutines import wrap_update_state
from celery_antflow.running import is_on_event_loop

logger = logging.getLogger("celery_antflow")


@functools.cache
def allow_updates_from_coroutines() -> None:
    wrap_update_state(_wrap)


def _wrap(original: Any) -> Any:
    @functools.wraps(original)
    def update_state(self: Any, *args: Any, **options: Any) -> Any:
        call = current_call.get()
        if call is None or not is_on_event_loop() or not _is_djangos(self.backend):
            return original(self, *args, **options)
        # Django refuses a query on a loop's thread. The task may change `meta` before it is written.
        args, options = copy.deepcopy((args, options))
        context = contextvars.copy_context()

        def write() -> None:
            try:
                # The failure of a stopped call is stored at once, and must not be overwritten.
                if not call.is_stopped:
                    context.run(original, self, *args, **options)
            except Exception:
                logger.exception("Could not store the state of %s.", call.label)

        return tracking.finish_before_call_ends(_writer(os.getpid()), write)

    return update_state


@functools.cache
def _writer(pid: int) -> ThreadPoolExecutor:
    """One thread for each process, so that states are written in order."""
    return ThreadPoolExecutor(1, "antflow-progress")


def _is_djangos(backend: Any) -> bool:
    return any(base.__module__.startswith("django_celery_results") for base in type(backend).mro())
