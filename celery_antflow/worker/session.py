"""The parts of the gate that last only as long as one connection to the broker."""

from __future__ import annotations

from typing import Any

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
    def __init__(self, consumer: Any, worker: WorkerIdentity, slots: Slots) -> None:
        self.routes = Routes(consumer, worker)
        self.rates = TaskRates(consumer)
        self.window = Window()
        self.announcer = Announcer(consumer)
        self.receipts = Receipts(consumer, self.routes.is_amqp)
        self.intake = Intake(
            self.routes, self.rates, self.announcer, slots, self.receipts.redelivery_window
        )
        self.claims = ClaimRunner(consumer, slots, self.announcer, self.rates, worker.group)

    def close(self) -> None:
        self.receipts.close()
        self.announcer.close()
