"""Cancels a call or a run."""

from __future__ import annotations

from typing import Literal

from celery import Celery
from celery.app import app_or_default

from celery_antflow.store import records
from celery_antflow.store.overview import Overview
from celery_antflow.stores import store_for

Outcome = Literal["run", "dropped", "running", "terminating", "unknown"]


def cancel(target: str, *, terminate: bool = False, app: Celery | None = None) -> Outcome:
    """Cancel the run or revoke the call with this id, and say which it was.

    A call that waits is "dropped", even while no worker is up. One that has started goes on
    "running", unless `terminate` has its worker kill it. An "unknown" id is revoked all the same,
    since its message may still be with the broker.
    """
    app = app_or_default(app)
    store = store_for(app)
    overview, tag = Overview(store), records.tag("task", target)
    states = store.call("drop", {"tag": tag})["states"]
    # A plain task is in the store only through its `with` blocks.
    has_started = "running" in states or any(
        call.get("hold") and call.get("task_id") == target
        for call in overview.calls(overview.owned_ids())
    )
    app.control.revoke(target, terminate=terminate)
    if has_started:
        return "terminating" if terminate else "running"
    return "dropped" if states else "unknown"
