"""The worker's pool slots: what runs in them, and what must be told to the store when it ends."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from celery_antflow.compat import pools
from celery_antflow.compat.requests import forget, remember
from celery_antflow.permit import Permit
from celery_antflow.worker.execution.execution import Execution

logger = logging.getLogger("celery_antflow")


class Slots:
    def __init__(self, consumer: Any, cap: int, wake: Callable[[], None]) -> None:
        #: The most tasks that may run here, whatever the pool's size.
        self.cap = cap
        #: How many of the running calls are limited ones whose task has `acks_late`.
        self.acks_late = 0
        self._consumer = consumer
        self._wake = wake
        self._running: dict[Execution, None] = {}
        self._limited_by_task_id: dict[str, Execution] = {}
        self._ended: deque[Execution] = deque()
        self._must_fence = False

    def __len__(self) -> int:
        return len(self._running)

    @property
    def size(self) -> int:
        return min(self.cap, pools.pool_size(self._consumer))

    @property
    def free(self) -> int:
        return self.size - len(self._running)

    @property
    def needs_another_look(self) -> bool:
        return self._must_fence or bool(self._ended)

    @property
    def has_limited_code_running(self) -> bool:
        return any(each.permit and each.is_running for each in list(self._running))

    @property
    def permits(self) -> list[Permit]:
        return [each.permit for each in list(self._running) if each.permit]

    @property
    def latest_start(self) -> float:
        """Of the calls that are still here, on the monotonic clock."""
        return next(reversed(self._running)).began if self._running else -math.inf

    def run(self, request: Any, permit: Permit | None = None, *, is_awaited: bool = False) -> None:
        execution = Execution(request, self._consumer.pool, permit, self._on_end)
        execution.is_awaited = is_awaited
        self._running[execution] = None
        if permit:
            self._limited_by_task_id[request.id] = execution
            self.acks_late += bool(request.task.acks_late)
        execution.start()

    def forget(self, request: Any) -> None:
        """Drop a request from Celery's books. A copy or a retry shares its id with another."""
        forget(request)
        if other := self._limited_by_task_id.get(request.id):
            remember(other.request)

    def collect(self) -> Iterator[Execution]:
        """Free the slots of calls that have ended, and whose code is certain to have stopped."""
        if self._must_fence:
            self.fence()
        for _ in range(len(self._ended)):
            execution = self._ended.popleft()
            if execution.is_still_dying:
                self._ended.append(execution)
                continue
            del self._running[execution]
            self.acks_late -= bool(execution.permit and execution.request.task.acks_late)
            if self._limited_by_task_id.get(execution.request.id) is execution:
                del self._limited_by_task_id[execution.request.id]
            self.forget(execution.request)
            execution.dismantle()
            yield execution

    def withdraw_unsent(self) -> None:
        for execution in list(self._running):
            execution.withdraw_if_unsent()

    def fence(self) -> None:
        """Stop the calls whose permits are lost. It is called from the lease's own threads."""
        lost = [each for each in list(self._running) if each.permit and each.permit.lost]
        if lost and not self._must_fence:
            logger.error(
                "%d limited calls have lost their permits: the lease could not be renewed in time, "
                "or the store has lost data. They are stopped if the pool can stop them.",
                len(lost),
            )
        self._must_fence = [each.fence() for each in lost].count(False) > 0

    def _on_end(self, execution: Execution) -> None:
        self._ended.append(execution)
        self._wake()
