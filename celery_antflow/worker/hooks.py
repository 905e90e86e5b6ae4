"""Which calls go through the store, and where the layers above add to what the gate does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery_antflow.send.headers import STAGE_HEADER
from celery_antflow.store.protocol import CallRecord
from celery_antflow.tasks.plans import is_limited

#: Each is given a Celery request and may amend its call's record. An error fails that call.
before_enter: list[Callable[[Any, CallRecord], None]] = []

#: Each is given the consumer, and the request of a claimed call that is about to go to the pool.
before_start: list[Callable[[Any, Any], None]] = []


def needs_store(request: Any) -> bool:
    headers = request.request_dict
    return is_limited(request.task, headers) or STAGE_HEADER in headers
