"""What an autoscaler needs to know: the calls that lack only a worker, for each queue."""

from __future__ import annotations

from dataclasses import dataclass

from celery import Celery
from celery.app import app_or_default

from celery_antflow.apps import is_installed, store_for
from celery_antflow.send.brokers import broker_mark
from celery_antflow.send.calls import ONE_WORKER
from celery_antflow.store import records
from celery_antflow.store.queues import backlogs


@dataclass(frozen=True)
class QueueStatus:
    """The calls of one queue that are in the store and lack only a worker."""

    queue: str
    ready: int
    #: Seconds for which the oldest of them has lacked a worker.
    longest_wait: float
    #: No worker that may take some of them consumes the queue.
    unstaffed: bool = False


def queues(*, app: Celery | None = None) -> list[QueueStatus]:
    """Return the queues that have ready calls, longest wait first. It needs no worker.

    Messages that are still in the broker are not counted.
    """
    app = app_or_default(app)
    # Without the project's settings, nothing says which broker is meant.
    broker = broker_mark(app) if is_installed(app) else None
    found: dict[str, QueueStatus] = {}
    for backlog in backlogs(store_for(app)):
        if backlog.route.startswith(ONE_WORKER):
            continue  # A broadcast is for one worker by name, and more workers would not help.
        if broker not in (None, records.broker_of(backlog.route)):
            continue
        name = records.queue_of(backlog.route)
        before = found.get(name, QueueStatus(name, 0, 0))
        found[name] = QueueStatus(
            name,
            before.ready + backlog.calls,
            max(before.longest_wait, backlog.longest_wait),
            before.unstaffed or not backlog.is_staffed,
        )
    return sorted(found.values(), key=lambda each: (-each.longest_wait, each.queue))


def declared_queues(app: Celery) -> list[str]:
    return list(app.amqp.queues)
