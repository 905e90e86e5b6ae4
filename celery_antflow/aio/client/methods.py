"""Gives Celery's tasks their async methods, and has the blocking ones point to them."""

from __future__ import annotations

import functools
from typing import Any

from celery.result import AsyncResult

from celery_antflow.aio.awaiting import current_call
from celery_antflow.aio.client import sending
from celery_antflow.aio.client.results import wait_until_known
from celery_antflow.aio.client.twins import is_loop_running, warn_if_on_loop
from celery_antflow.apps import is_installed
from celery_antflow.compat import results, wrapping

#: Set by the asyncio pool. There a call that waits holds no process, so it may wait for another.
threads_may_wait = False

# Celery sends these itself, from `self.retry()` and `self.replace()`, which have no async form.
_OPTIONS_OF_CELERYS_SENDS = {"retries", "replaced_task_nesting"}


def add_async_methods() -> None:
    results.add_to_tasks_and_signatures(sending.adelay)
    results.add_to_tasks_and_signatures(sending.aapply_async)
    results.wrap_get(_wrap_get)
    wrapping.wrap_apply_async(_wrap_apply_async)


def _wrap_apply_async(original: Any) -> Any:
    @functools.wraps(original)
    def apply_async(self: Any, *args: Any, **options: Any) -> Any:
        if hasattr(self, "antflow_declaration") and _OPTIONS_OF_CELERYS_SENDS.isdisjoint(options):
            warn_if_on_loop("delay() or apply_async", "adelay() or aapply_async")
        return original(self, *args, **options)

    return apply_async


def _wrap_get(original: Any) -> Any:
    @functools.wraps(original)
    def get(self: Any, timeout: float | None = None, *args: Any, **options: Any) -> Any:
        if is_loop_running():
            is_known = isinstance(self, AsyncResult) and results.known_meta(self)
            if is_installed(self.app) and not is_known:
                warn_if_on_loop(f"{type(self).__name__}.get", "celery_antflow.aget")
        elif threads_may_wait and current_call.get():
            options.setdefault("disable_sync_subtasks", False)
            # Results that were sent together share a backend, which their threads cannot all read.
            if not {"callback", "on_interval", "on_message"} & options.keys():
                wait_until_known(self, timeout or None)
        return original(self, timeout, *args, **options)

    return get
