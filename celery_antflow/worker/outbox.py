"""What a worker has yet to tell the store."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeVar

from celery_antflow.worker.arrivals import Arrival

#: Of each kind of change. It keeps every script short.
MOST_IN_A_BATCH = 64

T = TypeVar("T")


class Outbox:
    def __init__(self) -> None:
        self.leaves: deque[dict[str, Any]] = deque()
        self.dead_children: deque[str] = deque()
        self.revoked_tags: deque[str] = deque()
        #: Plain tasks that raised `Snooze`. They become calls with no needs.
        self.snoozers: deque[Arrival] = deque()

    def __bool__(self) -> bool:
        return bool(self.leaves or self.dead_children or self.revoked_tags)

    def take(self) -> dict[str, list[Any]]:
        queues: dict[str, deque[Any]] = {
            "leave": self.leaves,
            "bury": self.dead_children,
            "revoke": self.revoked_tags,
        }
        return {name: _take(queue) for name, queue in queues.items() if queue}

    def take_snoozers(self) -> list[Arrival]:
        return _take(self.snoozers)


def _take(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), MOST_IN_A_BATCH))]
