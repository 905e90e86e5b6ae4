"""`top` and `events`: the busiest limits and runs, and calls as they block."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from celery import Celery
from celery.app import app_or_default

from celery_antflow.limits import reasons
from celery_antflow.monitor.broker import connected
from celery_antflow.monitor.call_listing import CallListing
from celery_antflow.monitor.queries import limits, overview_of
from celery_antflow.monitor.runs import runs
from celery_antflow.monitor.views import CallStatus, LimitStatus
from celery_antflow.pipeline.results import RunStats

_ENABLE_EVENTS_EVERY = 5


@dataclass(frozen=True)
class Top:
    limits: list[LimitStatus]
    runs: list[RunStats]


@dataclass(frozen=True)
class Blocked:
    time: datetime
    task_id: str | None
    name: str
    #: Such as `BlockedOnMutex`.
    reason: str
    limit: str
    message: str


def top(*, app: Celery | None = None) -> Top:
    """Return the limits with the longest waits, and the newest runs."""
    return Top(limits(count=20, app=app), runs(count=5, app=app))


def events(*, watch: bool = False, app: Celery | None = None) -> Iterator[Blocked]:
    """Yield the calls that are blocked now; with `watch`, those that block from now on, for ever.

    Watching turns on the workers' task events, as Flower does.
    """
    if watch:
        yield from _watch(app_or_default(app))
        return
    pending = CallListing(overview_of(app), "pending", 0).everything()
    for call in map(CallStatus.from_record, pending):
        if call.limit:
            reason = reasons.event_reason(call.limit)
            yield Blocked(call.since, call.task_id, call.name, reason, call.limit, call.message)


def _watch(app: Celery) -> Iterator[Blocked]:
    received: deque[dict[str, Any]] = deque()
    with connected(app) as connection:
        receiver = app.events.Receiver(connection, handlers={"task-pending": received.append})
        enabled_at = -float("inf")

        def enable_events() -> None:
            # Repeated, so that workers that start later send events too.
            nonlocal enabled_at
            if time.monotonic() - enabled_at > _ENABLE_EVENTS_EVERY:
                enabled_at = time.monotonic()
                app.control.enable_events()

        receiver.on_iteration = enable_events
        while True:
            # After a lost connection, `consume` makes a new one.
            with contextlib.suppress(*connection.connection_errors):
                for _ in receiver.consume(wakeup=False):
                    while received:
                        if (event := received.popleft()).get("reason"):
                            yield _blocked(event)


def _blocked(event: dict[str, Any]) -> Blocked:
    return Blocked(
        datetime.fromtimestamp(event["local_received"], timezone.utc),
        event["uuid"],
        event["name"],
        event["reason"],
        event["limit"],
        event["message"],
    )
