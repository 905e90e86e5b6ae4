"""Celery's own `rate_limit` for limited calls, which counts on each worker by itself.

Celery applies it as messages arrive. Calls that then wait in the store could all start together, so
it is applied as they start instead. The store sees it as a per-worker need, and the worker says in
each batch which of those have no token.
"""

from __future__ import annotations

import time
from typing import Any

from celery_antflow.send.headers import STAGE_HEADER
from celery_antflow.store.protocol import NeedRecord
from celery_antflow.worker.hooks import needs_store

_NO_BOUND = 1e9


def is_paced_at_start(request: Any) -> bool:
    """A pipeline's step whose task declares a rate is not. It shares that; see `planning.py`."""
    # Remote control sets a rate on the task, and leaves the declared one on its class.
    shares_rate = STAGE_HEADER in request.request_dict and request.task.__class__.rate_limit
    return needs_store(request) and not shares_rate


class TaskRates:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        #: Names of the tasks that have used their token.
        self._exhausted: set[str] = set()

    @property
    def exhausted_needs(self) -> list[str]:
        return [_need_id(name) for name in self._exhausted]

    @property
    def next_token(self) -> float | None:
        """When one of those tasks gets a token, on the monotonic clock."""
        if not self._exhausted:
            return None
        return time.monotonic() + min(map(self._seconds_to_token, self._exhausted))

    def need_of(self, request: Any) -> NeedRecord | None:
        if self._bucket(request.name) and is_paced_at_start(request):
            return {"id": _need_id(request.name), "size": _NO_BOUND, "paced": True}
        return None

    def take_token(self, name: str) -> bool:
        """Return whether a call of this task may start now."""
        self._exhausted.add(name)
        return bool(self._bucket(name).can_consume(1))

    def refill(self) -> bool:
        """Return whether any task that had no token has one now."""
        if not self._exhausted:
            return False
        refilled = {name for name in self._exhausted if self._seconds_to_token(name) <= 0}
        self._exhausted -= refilled
        return bool(refilled)

    def _seconds_to_token(self, name: str) -> float:
        bucket = self._bucket(name)
        return bucket.expected_time(1) if bucket else 0

    def _bucket(self, name: str) -> Any:
        consumer = self._consumer
        return None if consumer.disable_rate_limits else consumer.task_buckets.get(name)


def _need_id(task_name: str) -> str:
    return f"task:{task_name}/rate_limit"
