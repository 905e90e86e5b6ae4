"""The parts of the gate that last only as long as one connection to the broker."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from celery_antflow.store.exchange import ExchangeClient
from celery_antflow.store.leases.identity import WorkerIdentity
from celery_antflow.worker.announcer import Announcer
from celery_antflow.worker.dispatch.claims import ClaimRunner
from celery_antflow.worker.dispatch.task_rates import TaskRates
from celery_antflow.worker.execution.slots import Slots
from celery_antflow.worker.intake.arrivals import Intake
from celery_antflow.worker.intake.receipts import Receipts
from celery_antflow.worker.intake.routes import Routes
from celery_antflow.worker.intake.window import Window


class Session:
    def __init__(
        self,
        consumer: Any,
        worker: WorkerIdentity,
        slots: Slots,
        client: ExchangeClient | None = None,
        wake: Callable[[], None] | None = None,
    ) -> None:
        self._slots, self._client = slots, client
        self.routes = Routes(consumer, worker)
        self.rates = TaskRates(consumer)
        self.window = Window()
        self.announcer = Announcer(consumer)
        self.receipts = Receipts(consumer, self.routes.is_amqp)
        self.intake = Intake(
            self.routes, self.rates, self.announcer, slots, self.receipts.redelivery_window
        )
        self.claims = ClaimRunner(consumer, slots, self.announcer, self.rates, worker.group)

    @property
    def deadlines(self) -> tuple[float | None, ...]:
        """When `settle` next has something to do, on the monotonic clock."""
        return self.receipts.next_deadline, self.window.broker_turn_ends

    def settle(self, *, is_stuck: bool, on_their_way: int) -> None:
        """Ack what the store has, and set the prefetch. `is_stuck` says that it takes no call."""
        withheld = self.window.withheld(
            time.monotonic(),
            pool_size=self._slots.size,
            running=0 if self.receipts.prefetch.counts_running_calls else self._slots.acks_late,
            stuck=len(self.intake) + on_their_way if is_stuck else 0,
        )
        self.receipts.settle(withheld)

    def close(self) -> None:
        self.receipts.close()
        self.announcer.close()
