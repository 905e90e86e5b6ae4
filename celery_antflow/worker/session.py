"""The parts of the gate that last only as long as one connection to the broker."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from celery_antflow.errors import StoreUpgrading
from celery_antflow.store.exchange import ExchangeClient
from celery_antflow.store.leases.identity import WorkerIdentity
from celery_antflow.worker.announcer import Announcer
from celery_antflow.worker.dispatch.claims import ClaimRunner
from celery_antflow.worker.dispatch.task_rates import TaskRates
from celery_antflow.worker.execution.slots import Slots
from celery_antflow.worker.intake.arrivals import Intake
from celery_antflow.worker.intake.handback import Handback
from celery_antflow.worker.intake.receipts import EVERYTHING, Receipts
from celery_antflow.worker.intake.routes import Routes
from celery_antflow.worker.intake.start_up import Introduction
from celery_antflow.worker.intake.window import Window


class Session:
    def __init__(
        self,
        consumer: Any,
        worker: WorkerIdentity,
        slots: Slots,
        client: ExchangeClient,
        wake: Callable[[], None],
    ) -> None:
        self._slots, self._client = slots, client
        self._handback = Handback()
        self.routes = Routes(consumer, worker)
        self.rates = TaskRates(consumer)
        self.window = Window()
        self.announcer = Announcer(consumer)
        self.receipts = Receipts(consumer, self.routes.is_amqp)
        self.intake = Intake(
            self.routes, self.rates, self.announcer, slots, self.receipts.redelivery_window
        )
        self.claims = ClaimRunner(consumer, slots, self.announcer, self.rates, worker.group)
        self._introduction = Introduction(consumer.app, wake)

    @property
    def deadlines(self) -> tuple[float | None, ...]:
        """When `settle` next has something to do, on the monotonic clock."""
        handback = self._handback.pause_ends, self._handback.round_ends
        return self.receipts.next_deadline, self.window.broker_turn_ends, *handback

    def settle(self, *, is_stuck: bool, on_their_way: int) -> None:
        """Ack what the store has, and set the prefetch. `is_stuck` says that it takes no call."""
        if not self.intake.is_open:
            self._open_intake()
        now, is_stuck = time.monotonic(), is_stuck or self._introduction.has_failed
        self._handback.catch_up(now)
        if isinstance(self._client.last_error, StoreUpgrading):
            self.intake.give_back(lambda request: self._offer(request, now))
        withheld = self.window.withheld(
            now,
            pool_size=self._slots.size,
            running=0 if self.receipts.prefetch.counts_running_calls else self._slots.acks_late,
            stuck=len(self.intake) + on_their_way if is_stuck else 0,
        )
        self.receipts.settle(EVERYTHING if self._handback.pause_ends else withheld)

    def close(self) -> None:
        self._introduction.close()
        self.receipts.close()
        self.announcer.close()

    def _open_intake(self) -> None:
        """The store must have answered first, since a call on its way cannot be given back."""
        if not self.routes.marks and (marks := self._introduction.marks):
            self.routes.serve(marks)
        if self.routes.marks:
            self.intake.is_open = self._client.has_subscribed(self.routes.subscription)

    def _offer(self, request: Any, now: float) -> bool:
        return self._handback.begin_offer(request.id, now) and self.receipts.give_back(request)
