"""What a worker has yet to tell the store. It outlasts a connection to the broker."""

from __future__ import annotations

import logging
import time
from collections import deque
from typing import TypeVar

from celery_antflow.store.protocol import MOST_BYTES_IN_A_BATCH, MOST_IN_A_BATCH, Batch, Leave
from celery_antflow.worker.execution.claim import Claim
from celery_antflow.worker.intake.arrivals import Arrival

logger = logging.getLogger("celery_antflow")

_PAUSE_WHEN_FULL = 1.0

T = TypeVar("T")


class Outbox:
    def __init__(self) -> None:
        self.leaves: deque[Leave] = deque()
        self.dead_children: deque[str] = deque()
        self.revoked_tags: deque[str] = deque()
        #: Plain tasks that raised `Snooze`. They enter the store as calls with no needs.
        self.snoozers: deque[Arrival] = deque()
        #: While the store is full: when to offer it new calls again, on the monotonic clock.
        self.next_offer: float | None = None

    @property
    def has_changes(self) -> bool:
        has_snoozers = self.snoozers and self.may_enter
        return bool(self.leaves or self.dead_children or self.revoked_tags or has_snoozers)

    @property
    def may_enter(self) -> bool:
        return self.next_offer is None or time.monotonic() >= self.next_offer

    def give_back(self, claim: Claim, leave: Leave) -> None:
        """The last call to leave a batch gives back its permits."""
        self.leaves.append(leave)
        if (batch := claim.batch) and claim in batch.members:
            batch.members.remove(claim)
            if not batch.members:
                self.leaves.append(batch.leave("done"))

    def take_batch(self) -> Batch:
        batch: Batch = {}
        if self.leaves:
            batch["leave"] = _take(self.leaves)
        if self.dead_children:
            batch["bury"] = _take(self.dead_children)
        if self.revoked_tags:
            batch["revoke"] = _take(self.revoked_tags)
        return batch

    def take_snoozers(self) -> list[Arrival]:
        snoozers: list[Arrival] = []
        size = 0
        while self.snoozers and len(snoozers) < MOST_IN_A_BATCH and size < MOST_BYTES_IN_A_BATCH:
            snoozers.append(self.snoozers.popleft())
            size += len(snoozers[-1].message)
        return snoozers

    def on_refusal(self, complaint: str) -> None:
        """A full store lets calls leave, but takes no new ones."""
        if self.next_offer is None:
            logger.error(
                "The store is full (%s), so limited calls stay with the broker. Raise its "
                "maxmemory, or drop waiting calls with `celery antflow purge`.",
                complaint.rstrip("."),
            )
        self.next_offer = time.monotonic() + _PAUSE_WHEN_FULL

    def on_entered(self) -> None:
        self.next_offer = None


def _take(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), MOST_IN_A_BATCH))]
