"""Cancels a call or a run."""

from __future__ import annotations

from typing import Literal
from uuid import UUID

from celery import Celery, states
from celery.app import app_or_default

from celery_antflow.apps import store_for
from celery_antflow.limits.needs import check_name
from celery_antflow.monitor.broker import connected
from celery_antflow.store import records, runs
from celery_antflow.store.failed import FailedCalls
from celery_antflow.store.overview import Overview

Outcome = Literal["run", "dropped", "ended", "running", "terminating", "unknown"]


def cancel(target: str | UUID, *, terminate: bool = False, app: Celery | None = None) -> Outcome:
    """Cancel the run or revoke the call with this id, and say which it was.

    A call that waits is "dropped", even while no worker is up. One that has started goes on
    "running", unless `terminate` has its worker kill it. A call or a run that has "ended" is left
    alone. An "unknown" id is revoked all the same, since its message may still be with the broker.
    """
    app = app_or_default(app)
    target = check_name(str(target) if isinstance(target, UUID) else target, "The id to cancel")
    store = store_for(app)
    overview = Overview(store)
    if page := runs.read(store, target):
        if page.run["done"]:
            return "ended"
        runs.stop(store, target, "all")
        steps = overview.tagged(records.tag("run", target)) if terminate else ()
        if running := [step["task_id"] for step in steps if step["state"] == "running"]:
            _revoke(app, running, terminate=True)
        return "run"
    found_in = store.call("drop", {"tag": records.tag("task", target)})["states"]
    # A task with no limits of its own is known to the store only while it is in a `with` block.
    has_started = "running" in found_in or any(
        call.get("hold") and call.get("task_id") == target
        for call in overview.calls(overview.owned_ids())
    )
    if found_in and not has_started:
        return "dropped"
    if not has_started and (FailedCalls(store).find(target) or _has_result(app, target)):
        # A revoke could overwrite the result, and would stop a later `retry_failed`.
        return "ended"
    _revoke(app, [target], terminate=terminate)
    if has_started:
        return "terminating" if terminate else "running"
    return "unknown"


def _has_result(app: Celery, task_id: str) -> bool:
    try:
        # The rpc backend sends a result to its client alone.
        return app.backend.persistent and app.backend.get_state(task_id) in states.READY_STATES
    except Exception:  # There is no backend, or it is away. A cancel needs neither.
        return False


def _revoke(app: Celery, task_ids: list[str], *, terminate: bool) -> None:
    with connected(app) as connection:
        app.control.revoke(task_ids, terminate=terminate, connection=connection)
