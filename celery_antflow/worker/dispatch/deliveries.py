"""`max_deliveries`: stops a call that keeps killing its process or its worker.

The store counts each time that a call is cut short and comes back. The worker that claims the call
knows its task, and so decides whether that is too often.
"""

from __future__ import annotations

from typing import Any

from celery_antflow.apps import store_for
from celery_antflow.store.protocol import Grant, NeedRecord

#: A call that kills its worker takes the calls beside it down too, and they may all be claimed
#: together again. So no two calls have their last delivery on one worker at the same time.
LAST_DELIVERY: NeedRecord = {"id": "task:antflow/last_delivery", "size": 1, "unnumbered": True}


def has_too_many(task: Any, grant: Grant) -> bool:
    return _deliveries_left(task, grant) <= 0


def must_wait_to_run_alone(task: Any, grant: Grant) -> bool:
    has_permit = any(limit.startswith(LAST_DELIVERY["id"]) for limit in grant["slots"])
    return _deliveries_left(task, grant) == 1 and not has_permit


def _deliveries_left(task: Any, grant: Grant) -> float:
    most: int | None = getattr(task, "max_deliveries", store_for(task.app).settings.max_deliveries)
    return float("inf") if most is None else most - grant["deliveries"]
