"""One call of an `AsyncExecutor`, from its sending to its value."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from typing import Any

from celery.exceptions import TaskRevokedError

from celery_antflow.aio.client import sending
from celery_antflow.aio.client.results import aget
from celery_antflow.aio.client.twins import in_thread
from celery_antflow.apps import store_for
from celery_antflow.compat.apps import tasks_so_far
from celery_antflow.store import records
from celery_antflow.store.overview import Overview
from celery_antflow.tasks.plans import merge_key_of


class ExecutorCall:
    def __init__(
        self,
        signature: Any,
        semaphore: asyncio.Semaphore | None = None,
        attempts: int = 1,
        retry_delay: float = 0,
    ) -> None:
        self.app = signature.app
        self.is_withdrawn = False
        #: The `AsyncResult` of the attempt that is out, if this executor alone has asked for it.
        self.revocable: Any = None
        self._signature = signature
        self._semaphore = semaphore
        self._attempts = attempts
        self._retry_delay = retry_delay
        self._sent: asyncio.Future[Any] | None = None

    def start(self) -> asyncio.Task[Any]:
        if self._semaphore is None:
            # At once, and not when the loop next gets its turn.
            self._sent = sending.start(self.app, self._send)
        task = asyncio.create_task(self._value())
        task.add_done_callback(lambda _: self._sent and self._sent.cancel())
        return task

    async def _value(self) -> Any:
        for retries in range(self._attempts - 1):
            with contextlib.suppress(Exception):
                return await self._attempt()
            self._signature.options.pop("task_id", None)
            if not self.is_withdrawn:
                await asyncio.sleep(self._retry_delay * 2**retries)
        return await self._attempt()

    async def _attempt(self) -> Any:
        async with self._semaphore or contextlib.nullcontext():
            try:
                return await aget(await (self._sent or sending.start(self.app, self._send)))
            finally:
                self._sent = self.revocable = None

    def _send(self) -> Any:
        if self.is_withdrawn:
            raise TaskRevokedError("The executor was shut down before it sent this call.")
        result = self._signature.apply_async()
        # A unique or debounced call may be another sender's too.
        is_shared = merge_key_of(tasks_so_far(self.app).get(self._signature.task))
        self.revocable = None if is_shared or self.app.conf.task_always_eager else result
        return result


async def revoke_unstarted(calls: list[ExecutorCall]) -> None:
    """Each of those then raises `TaskRevokedError`."""
    for call in calls:
        call.is_withdrawn = True
    for app in {call.app for call in calls}:
        await sending.start(app, lambda: None)  # A send may be under way.
        ids = [call.revocable.id for call in calls if call.app is app and call.revocable]
        await in_thread(functools.partial(_revoke, app, ids))


def _revoke(app: Any, ids: list[str]) -> None:
    # Celery would store REVOKED for a running call too, though it lets that one finish.
    overview = Overview(store_for(app))

    def is_running(task_id: str) -> bool:
        found = overview.tagged(records.tag("task", task_id))
        return any(call["state"] == "running" for call in found)

    if unstarted := [task_id for task_id in ids if not is_running(task_id)]:
        app.control.revoke(unstarted)
