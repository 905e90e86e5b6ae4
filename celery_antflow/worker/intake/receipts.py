"""Acks the messages whose calls the store has, and says when no copy of them can come."""

from __future__ import annotations

import logging
import time
from collections import deque
from typing import Any, NamedTuple

from celery_antflow.compat.consumer import ack_now
from celery_antflow.compat.prefetch import prefetch_of
from celery_antflow.worker.intake.arrivals import Arrival

logger = logging.getLogger("celery_antflow")

# RabbitMQ does not answer an ack. One that a living connection took this long ago has arrived.
_AMQP_ACK_SETTLES = 30
# A message that is not acked takes up prefetch by itself. So holding an ack back for a moment
# spares RabbitMQ a change of the prefetch for each call.
_AMQP_ACK_MAY_WAIT = 1
# Confirmations go with other batches, and get one of their own only after this long.
_CONFIRMATION_MAY_WAIT = 0.5
#: More than any prefetch, for `Receipts.settle`.
EVERYTHING = 1 << 30


class _Debt(NamedTuple):
    due: float
    arrival: Arrival
    is_copy: bool


class Receipts:
    """For one connection to the broker. A call that is never confirmed leaves a tombstone."""

    def __init__(self, consumer: Any, is_amqp: bool) -> None:
        self.prefetch = prefetch_of(consumer)
        self._consumer = consumer
        self._settling_time = _AMQP_ACK_SETTLES if is_amqp else 0
        self._ack_may_wait = _AMQP_ACK_MAY_WAIT if is_amqp else 0
        options = consumer.app.conf.broker_transport_options or {}
        self._visibility_timeout = float(options.get("visibility_timeout") or 3600)
        #: Seconds for which the broker may deliver a message again.
        self.redelivery_window = self._visibility_timeout + 3600
        self._unacked: deque[_Debt] = deque()
        #: Ids of calls, each after the time from which it can be confirmed.
        self._acked: deque[tuple[float, str]] = deque()

    @property
    def must_confirm(self) -> bool:
        return bool(self._acked) and self._acked[0][0] + _CONFIRMATION_MAY_WAIT <= time.monotonic()

    @property
    def next_deadline(self) -> float | None:
        """When the next ack or confirmation is due, on the monotonic clock."""
        deadlines = [self._unacked[0].due] if self._unacked else []
        if self._acked and not self.must_confirm:
            deadlines.append(self._acked[0][0] + _CONFIRMATION_MAY_WAIT)
        return min(deadlines, default=None)

    def on_entered(self, arrival: Arrival, *, is_copy: bool) -> None:
        self._unacked.append(_Debt(time.monotonic() + self._ack_may_wait, arrival, is_copy))

    def settle(self, withheld: int) -> None:
        """Ack what the store has, without giving the broker room for `withheld` of the prefetch."""
        unacked, now = self._unacked, time.monotonic()
        debts = []
        while unacked and (len(unacked) > withheld or unacked[0].due <= now):
            debts.append(unacked.popleft())
        try:
            self.prefetch.withhold(withheld - len(unacked))
        except Exception as error:
            # The consumer meets the same error, and connects again.
            logger.info("Could not change the prefetch: %r", error)
        self._ack(debts)

    def give_back(self, request: Any) -> bool:
        """Stop consuming until the next `settle`, and return a message to its queue if possible."""
        try:
            self.prefetch.withhold(EVERYTHING)
            return self.prefetch.give_back(request.message)
        except Exception as error:
            logger.info("Could not return a message to the broker: %r", error)
            return False

    def close(self) -> None:
        self._ack(list(self._unacked))
        self._unacked.clear()

    def take_confirmed(self, most: int) -> list[str]:
        confirmed: list[str] = []
        now = time.monotonic()
        while self._acked and self._acked[0][0] <= now and len(confirmed) < most:
            confirmed.append(self._acked.popleft()[1])
        return confirmed

    def _ack(self, debts: list[_Debt]) -> None:
        if debts and ack_now(self._consumer, [debt.arrival.request.message for debt in debts]):
            now = time.monotonic()
            for _, arrival, is_copy in debts:
                if not (is_copy or self._may_have_copy(arrival, now)):
                    self._acked.append((now + self._settling_time, arrival.record["id"]))

    def _may_have_copy(self, arrival: Arrival, now: float) -> bool:
        """Redis puts back a message that is held too long, and then an ack does not remove it."""
        request = arrival.request
        return bool(
            request.delivery_info["redelivered"]
            or request.eta
            or request.task.rate_limit
            or now - arrival.received_at > self._visibility_timeout / 2
        )
