"""What an autoscaler needs to know: the calls that lack only a worker, for each queue."""

from __future__ import annotations

import itertools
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


def queues(*, app: Celery | None = None) -> list[QueueStatus]:
    """Return the queues that have ready calls, longest wait first. It needs no worker.

    Messages that are still in the broker are not counted.
    """
    app = app_or_default(app)
    groups = (records.ANY_GROUP, app.conf.get("antflow_worker_group") or "default")
    brokers = ("", broker_mark(app))
    likely = itertools.starmap(
        records.route, itertools.product(groups, declared_queues(app), brokers)
    )
    found: dict[str, QueueStatus] = {}
    for backlog in backlogs(store_for(app), likely):
        if backlog.route.startswith(ONE_WORKER):
            continue  # A broadcast is for one worker by name, and more workers would not help.
        # Without the project's settings, nothing says which broker is meant.
        if is_installed(app) and records.broker_of(backlog.route) not in brokers:
            continue
        name = records.queue_of(backlog.route)
        before = found.get(name, QueueStatus(name, 0, 0))
        longest_wait = max(before.longest_wait, backlog.longest_wait)
        found[name] = QueueStatus(name, before.ready + backlog.calls, longest_wait)
    return sorted(found.values(), key=lambda each: (-each.longest_wait, each.queue))


def declared_queues(app: Celery) -> list[str]:
    return list(app.amqp.queues)
