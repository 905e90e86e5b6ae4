"""Tells monitors why a limited call waits: as an event, a signal and a log line.

Flower keeps the most advanced state that it has heard of, and RECEIVED outranks PENDING. So the
`task-received` that Celery sends ahead of the gate goes out as `task-pending`, and the real one
comes from the worker that starts the call. That also keeps Flower's count of prefetched tasks true.
Flower sorts its list by `received`, so a `task-pending` brings that field along.
"""

from __future__ import annotations

import functools
import json
import logging
import time
from collections import deque
from typing import Any

from celery import states
from celery.events.state import Task as MonitoredTask
from celery.exceptions import TaskRevokedError
from celery.signals import task_received

from celery_antflow.compat.events import EventFilter, once_task_events_are_on
from celery_antflow.compat.requests import intercept
from celery_antflow.limits import reasons
from celery_antflow.signals import task_blocked
from celery_antflow.store.protocol import Grant, News
from celery_antflow.store.records import queue_of
from celery_antflow.worker.execution.endings import error_for
from celery_antflow.worker.hooks import needs_store

logger = logging.getLogger("celery_antflow")

# One worker may tell of a wait after another has run the call, and that late `task-pending` would
# overwrite the result. A monitor's task takes any field of an event as an attribute, so this one
# makes it ignore the fields of a `task-pending` that comes out of order.
_WAIT_IS_OVER = {"result": None, "merge_rules": {**MonitoredTask.merge_rules, states.PENDING: ()}}
# Flower turns a new worker's task events on within 5 s. By then the worker has reported the calls
# that were dropped while no worker was up, so their events are held for a little longer than that.
_SECONDS_TO_HOLD, _MOST_HELD = 30, 10_000


class Announcer:
    def __init__(self, consumer: Any) -> None:
        self._tasks = consumer.app.tasks
        self._consumer = consumer
        self._arriving: str | None = None
        #: None until task events are on, so that a worker without a monitor pays nothing for them.
        self._events: EventFilter | None = None
        self._held: deque[tuple[str, dict[str, Any]]] = deque(maxlen=_MOST_HELD)
        self._hold_until = time.monotonic() + _SECONDS_TO_HOLD
        if consumer.event_dispatcher:
            once_task_events_are_on(consumer.event_dispatcher, self._filter_events)

    @property
    def has_events(self) -> bool:
        return self._events is not None

    def close(self) -> None:
        if self._events:
            task_received.disconnect(self._note_arrival, sender=self._consumer)
            self._events.close()

    def waiting(self, news: News) -> None:
        task_id, name, limit = news["task_id"], news["name"], news.get("limit")
        if limit:
            reason = reasons.event_reason(limit)
            message = reasons.waiting_for_limit(limit, news["size"], paused="paused" in news)
            logger.info("Task %s[%s] blocked: %s", name, task_id, reasons.printable(message))
            task_blocked.send(name, task_id=task_id, reason=reason, limit=limit, message=message)
        elif news["state"] == "ready":
            reason, message = None, reasons.waiting_for_worker(queue_of(news["route"]))
        else:
            return
        if self._events and getattr(self._tasks.get(name), "send_events", True):
            # Of all its fields, Flower shows only `result`.
            fields: dict[str, Any] = {
                "reason": reason,
                "limit": limit,
                "message": message,
                "result": message,
            }
            if news.get("first"):
                fields["received"] = time.time()
            if "head" in news:
                fields.update(_arguments_in(news["head"]))
            self._events.send("task-pending", uuid=task_id, name=name, **fields)

    def starting(self, request: Any) -> None:
        """Announce a call that is about to go to the pool."""
        if self._events:
            self._end_wait("task-received", request)

    def ending(self, request: Any, grant: Grant | None = None) -> None:
        """Take back the reason to wait of a call that will never start."""
        if not self._events and request.task.send_events:
            # Celery sends the event of its end through this method.
            intercept(request, {"send_event": functools.partial(self._send, uuid=request.id)})
        self._end_wait("task-pending", request, received=time.time())
        fails = grant and "fate" in grant and not isinstance(error_for("", grant), TaskRevokedError)
        has_started = grant and (grant.get("snoozes") or grant.get("again"))
        if not (fails or has_started):
            # Flower takes a revoked task that never started off its count of prefetched ones.
            self._end_wait("task-received", request)

    def _end_wait(self, event_type: str, request: Any, **fields: Any) -> None:
        if not request.task.send_events:
            return
        self._send(
            event_type,
            uuid=request.id,
            name=request.name,
            args=request.argsrepr,
            kwargs=request.kwargsrepr,
            root_id=request.root_id,
            parent_id=request.parent_id,
            retries=request.request_dict.get("retries", 0),
            eta=request.eta and request.eta.isoformat(),
            expires=request.expires and request.expires.isoformat(),
            **_WAIT_IS_OVER,
            **fields,
        )

    def _send(self, event_type: str, **fields: Any) -> None:
        if self._events:
            self._events.send(event_type, **fields)
        elif time.monotonic() < self._hold_until:
            self._held.append((event_type, fields))

    def _filter_events(self) -> None:
        self._events = EventFilter(self._consumer, self._rewrite)
        while self._held and time.monotonic() < self._hold_until:
            event_type, fields = self._held.popleft()
            self._events.send(event_type, **fields)
        self._held.clear()
        task_received.connect(self._note_arrival, sender=self._consumer)

    def _note_arrival(self, request: Any, **_: Any) -> None:
        self._arriving = request.id if needs_store(request) else None

    def _rewrite(self, event_type: str, fields: dict[str, Any]) -> str:
        if event_type == "task-received" and fields.get("uuid") == self._arriving:
            fields["received"] = time.time()
            return "task-pending"
        return event_type


def _arguments_in(head: str) -> dict[str, Any]:
    """Return the arguments of a call that no worker has received, as its sender shows them."""
    try:
        _, _, _, headers, *_ = json.loads(head)
        return {"args": headers["argsrepr"], "kwargs": headers["kwargsrepr"]}
    except (ValueError, KeyError):  # It was cut short, or is of Celery's task protocol 1.
        return {}
