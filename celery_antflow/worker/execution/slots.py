"""The worker's pool slots: what runs in them, and what must be told to the store when it ends."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from celery_antflow.compat import pools
from celery_antflow.compat.requests import forget, remember
from celery_antflow.worker.execution.batch_job import BatchJob
from celery_antflow.worker.execution.claim import Claim
from celery_antflow.worker.execution.execution import Execution, Phase, Stop

logger = logging.getLogger("celery_antflow")


class Slots:
    def __init__(self, consumer: Any, cap: int, wake: Callable[[], None]) -> None:
        #: The most tasks that may run here, whatever the pool's size.
        self.cap = cap
        #: How many of the slots have limited calls whose task has `acks_late`.
        self.acks_late = 0
        self._consumer = consumer
        self._wake = wake
        #: Each call, with all that share its slot. The calls of a batch have the same set.
        self._running: dict[Execution, set[Execution]] = {}
        self._taken = 0
        self._limited_by_task_id: dict[str, Execution] = {}
        self._ended: deque[Execution] = deque()
        #: Calls that must be stopped, and that the pool could not reach yet.
        self._to_stop: deque[tuple[Execution, Stop]] = deque()

    def __len__(self) -> int:
        return self._taken

    @property
    def size(self) -> int:
        return min(self.cap, pools.pool_size(self._consumer))

    @property
    def free(self) -> int:
        return self.size - self._taken

    @property
    def needs_another_look(self) -> bool:
        return bool(self._to_stop or self._ended)

    @property
    def has_limited_code_running(self) -> bool:
        return any(each.is_running for each in self._by_claim().values())

    @property
    def claims_that_run_on(self) -> set[Claim]:
        return {
            claim
            for claim, each in self._by_claim().items()
            if each.phase is Phase.IN_POOL and each.stopped_for is None
        }

    @property
    def latest_start(self) -> float:
        """Of the calls that are still here, on the monotonic clock."""
        return next(reversed(self._running)).began if self._running else -math.inf

    def run(self, request: Any, claim: Claim | None = None) -> None:
        (execution,) = self._take_slot({request: claim})
        execution.start()

    def run_batch(self, members: Mapping[Any, Claim]) -> None:
        """Run these requests, each with its claim, together in one slot."""
        BatchJob(self._take_slot(members), self._consumer.pool).start()

    def forget(self, request: Any) -> None:
        """Drop a request from Celery's books. A copy or a retry shares its id with another."""
        forget(request)
        if other := self._limited_by_task_id.get(request.id):
            remember(other.request)

    def collect(self) -> Iterator[Execution]:
        """Free the slots of calls that have ended, and whose code is certain to have stopped."""
        for _ in range(len(self._to_stop)):
            self._stop(*self._to_stop.popleft())
        for _ in range(len(self._ended)):
            execution = self._ended.popleft()
            if execution.is_still_dying:
                self._ended.append(execution)
                continue
            sharers = self._running.pop(execution)
            sharers.remove(execution)
            if not sharers:
                self._taken -= 1
                self.acks_late -= _is_limited_and_late(execution)
            if self._limited_by_task_id.get(execution.request.id) is execution:
                del self._limited_by_task_id[execution.request.id]
            self.forget(execution.request)
            execution.dismantle()
            yield execution

    def withdraw_unsent(self) -> None:
        for execution in list(self._running):
            execution.withdraw_if_unsent()

    def fence(self) -> None:
        """Stop the calls that must not outlive their lost permits. Any thread may call it."""
        lost = {claim: each for claim, each in self._by_claim().items() if claim.permit.lost}
        to_stop = [each for claim, each in lost.items() if _stops_when_lost(claim, each.request)]
        for execution in to_stop:
            self._stop(execution, Stop.PERMITS_LOST)
        if self._to_stop:
            self._wake()
        if lost:
            logger.error(
                "%d limited calls have lost their permits: the lease could not be renewed in time, "
                "or the store has lost data. %d of them hold something exclusive or have "
                "on_lease_lost='stop', and are stopped if the pool can stop them.",
                len(lost),
                len(to_stop),
            )

    def replace(self, call_ids: list[str]) -> None:
        """Terminate these calls, from any thread. Where the pool cannot, they get `permit.lost`."""
        for claim, execution in self._by_claim().items():
            if claim.grant["id"] in call_ids:
                claim.permit.taken_back = execution.is_replaced = True
                sharers = list(self._running.get(execution, ()))
                if all(each.is_replaced for each in sharers):
                    for each in sharers:
                        self._stop(each, Stop.REPLACED)

    def _take_slot(self, claims: Mapping[Any, Claim | None]) -> list[Execution]:
        pool = self._consumer.pool
        executions = [Execution(each, pool, claim, self._on_end) for each, claim in claims.items()]
        sharers = set(executions)
        for execution in executions:
            self._running[execution] = sharers
            if execution.claim:
                self._limited_by_task_id[execution.request.id] = execution
        self._taken += 1
        self.acks_late += _is_limited_and_late(executions[0])
        return executions

    def _by_claim(self) -> dict[Claim, Execution]:
        return {each.claim: each for each in list(self._running) if each.claim}

    def _stop(self, execution: Execution, reason: Stop) -> None:
        if not execution.stop(reason):
            self._to_stop.append((execution, reason))

    def _on_end(self, execution: Execution) -> None:
        self._ended.append(execution)
        self._wake()


def _is_limited_and_late(execution: Execution) -> bool:
    return bool(execution.claim and execution.request.task.acks_late)


def _stops_when_lost(claim: Claim, request: Any) -> bool:
    policy = getattr(request.task, "on_lease_lost", None)
    return policy == "stop" if policy else claim.grant.get("exclusive", False)
