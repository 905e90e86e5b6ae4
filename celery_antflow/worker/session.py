"""What the gate has for as long as one connection to the broker lasts: its prefetched calls."""

from __future__ import annotations

import logging
import time
from collections import deque
from typing import Any

from celery_antflow.store.identity import WorkerIdentity
from celery_antflow.worker import endings
from celery_antflow.worker.announcer import Announcer
from celery_antflow.worker.arrivals import Arrival, make_arrival
from celery_antflow.worker.claims import ClaimRunner
from celery_antflow.worker.receipts import Receipts
from celery_antflow.worker.routes import Routes
from celery_antflow.worker.slots import Slots

logger = logging.getLogger("celery_antflow")

# Confirmations ride on other exchanges, and get one of their own only after this long.
_CONFIRMATIONS_WAIT = 0.5


class Session:
    def __init__(self, consumer: Any, worker: WorkerIdentity, slots: Slots) -> None:
        self.routes = Routes(consumer, worker)
        self.receipts = Receipts(consumer, self.routes.is_amqp)
        self.announcer = Announcer(consumer)
        self.claims = ClaimRunner(consumer, slots, self.announcer, worker.group)
        #: Requests, each after the time at which it came.
        self.plain: deque[tuple[float, Any]] = deque()
        self.limited: deque[tuple[float, Any]] = deque()
        self._worker = worker
        self._slots = slots

    @property
    def seconds_to_confirm(self) -> float | None:
        seconds = self.receipts.seconds_to_next
        return None if seconds is None else seconds + _CONFIRMATIONS_WAIT

    @property
    def must_confirm(self) -> bool:
        return (self.seconds_to_confirm or 0) < 0

    def receive(self, request: Any, is_limited: bool) -> None:
        (self.limited if is_limited else self.plain).append((time.monotonic(), request))

    def is_next_limited(self, plain_taken: int, can_enter: bool) -> bool | None:
        """Tell of which kind the oldest request is, or None if there is none."""
        has_limited = can_enter and bool(self.limited)
        if plain_taken >= len(self.plain):
            return has_limited or None
        return has_limited and self.limited[0][0] < self.plain[plain_taken][0]

    def start_plain(self, count: int) -> None:
        for _ in range(count):
            self._slots.run(self.plain.popleft()[1])

    def take_arrival(self) -> list[Arrival]:
        """Return the oldest limited call, or nothing if that one has ended here."""
        received_at, request = self.limited.popleft()
        arrival = self.make_arrival(request, received_at)
        return [arrival] if arrival else []

    def make_arrival(self, request: Any, received_at: float) -> Arrival | None:
        try:
            if request.revoked():
                self.announcer.ending(request, {})
                endings.revoke_rest_of_chain(request)
                return None
            try:
                window = self.receipts.redelivery_window
                return make_arrival(request, self.routes, self._worker.group, window, received_at)
            except Exception as error:
                endings.fail(request, error)
                request.acknowledge()
        except Exception:
            logger.exception("Could not end %s[%s]", request.name, request.id)
            request.reject(requeue=False)
        self._slots.forget(request)
        return None

    def put_back(self, arrival: Arrival) -> None:
        self.limited.appendleft((arrival.received_at, arrival.request))

    def close(self) -> None:
        self.announcer.close()
