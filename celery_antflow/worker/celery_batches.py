"""Fails a call of a celery-batches task that brings limits, since it would run without them."""

from __future__ import annotations

from typing import Any

from celery import bootsteps

from celery_antflow.compat.neighbours import is_batch_task
from celery_antflow.compat.requests import RequestFactory, screen_messages
from celery_antflow.tasks.limits_header import LIMITS_HEADER
from celery_antflow.tasks.strategies import batch_error
from celery_antflow.worker.execution import endings


class BatchesStep(bootsteps.Step):
    label = "antflow batches"

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._consumer = consumer
        for task in consumer.app.tasks.values():
            if is_batch_task(type(task)):
                screen_messages(task, self._may_pass)

    def _may_pass(self, task: Any, message: Any) -> bool:
        if LIMITS_HEADER not in message.headers:
            return True
        request = RequestFactory(self._consumer).build(task.name, message)
        endings.fail(request, batch_error(task.name))
        message.ack()
        return False
