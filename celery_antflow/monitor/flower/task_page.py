"""Flower's page of one task, with what the store says of the call now."""

from __future__ import annotations

import asyncio
import copy
from http import HTTPStatus
from typing import Any

from celery import states
from celery.events.state import Task
from flower.utils.tasks import get_task_by_id
from tornado import web

from celery_antflow.errors import AntflowError
from celery_antflow.monitor.flower import trends
from celery_antflow.monitor.flower.handler import Handler
from celery_antflow.monitor.views import CallStatus
from celery_antflow.monitor.why import Explanation, why

_NOTHING = Explanation((), (), (), ())
#: The fates that Celery will report as FAILURE. It reports the others as REVOKED.
_FAILURES = ("timed_out", "too_costly", "lost", "too_many_deliveries", "damaged")


class TaskPage(Handler):
    @web.authenticated
    async def get(self, task_id: str) -> None:
        found = problem = None
        try:
            found = await asyncio.to_thread(why, task_id, app=self.capp)
        except AntflowError as error:
            # Flower's own page must work while the store is away.
            problem = str(error)
        found = found or _NOTHING
        task = get_task_by_id(self.application.events, task_id)
        # A call has its result a moment before it leaves the store.
        calls = () if task and task.state == states.SUCCESS else found.calls
        if not (task or calls):
            self.set_status(HTTPStatus.NOT_FOUND)
            unknown = f"Flower has no events of the task {task_id}, and the store does not hold it."
            self.show("live", **self.frame(problem or unknown))
            return
        frame = self.frame(problem)
        task = _brought_up_to_date(task, calls[0]) if calls else task
        # Flower's own buttons cannot reach a call in the store, and it has none for a pending task.
        is_live = bool(
            calls or task.state == states.PENDING or frame["is_refresh"] or frame["notice"]
        )
        self.set_header("Cache-Control", "no-store")
        self.render(
            "task.html",
            task=self.format_task(task),
            read_only=is_live or self.application.options.read_only,
            is_live=is_live,
            calls=calls,
            estimate=lambda call: self._estimate(found, call),
            **frame,
        )

    def _estimate(self, found: Explanation, call: CallStatus) -> trends.Estimate | None:
        limit = next((it.limit for it in found.limits if it.limit.id == call.limit), None)
        return trends.estimate(self.history, limit, call) if limit else None


def _brought_up_to_date(task: Any, call: CallStatus) -> Any:
    """Events can be late or lost, and Flower forgets its tasks when it restarts."""
    task = copy.copy(task) if task else Task(call.task_id, name=call.name)
    if not (task.state == states.RETRY and call.wakes):
        task.state = _celery_state(call)
    task.args, task.kwargs = task.args or call.args or "", task.kwargs or call.kwargs or ""
    if call.error:
        task.exception = task.exception or call.error
    if task.state == states.PENDING:
        task.result = call.message
    elif call.fate or call.error:
        task.result = None
    return task


def _celery_state(call: CallStatus) -> Any:
    if call.error:
        return states.FAILURE
    if call.fate:
        return states.FAILURE if call.fate in _FAILURES else states.REVOKED
    return states.STARTED if call.has_started else states.PENDING
