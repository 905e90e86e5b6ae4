"""Adds a task's own limits to a call that entered the store without passing any gate.

A pipeline's steps enter that way. Their sender may lack the task's code, and cannot know the group
of the worker that will run them, so the first worker to claim such a call works its limits out.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from celery_antflow.limits.needs import Need, in_order
from celery_antflow.send.calls import note_expiry
from celery_antflow.store import protocol
from celery_antflow.store.protocol import PlanRecord, Unplanned
from celery_antflow.store.records import broker_of, plan_record, queue_of, route
from celery_antflow.tasks.plans import is_limited, plan_for


def missing_plan(consumer: Any, request: Any, entered: Unplanned, group: str) -> PlanRecord | None:
    """Return what the call's record lacks, if anything. Raises what a key's function does."""
    task, headers = request.task, request.request_dict
    bucket = None if consumer.disable_rate_limits else consumer.task_buckets.get(task.name)
    is_late = bool(task.acks_late)
    if not (bucket or is_limited(task, headers)) and is_late == entered.get("acks_late", False):
        return None
    plan = plan_for(task, request.args, request.kwargs, headers, group)
    if bucket:
        # Celery's own `rate_limit` acts on what the broker delivers. Shared, it is never passed.
        rate = Need("rate", f"{task.name}/rate_limit", bucket.fill_rate, per=1, burst=1)
        plan = replace(plan, needs=in_order((*plan.needs, rate)))
    record: PlanRecord = {**plan_record(plan), "acks_late": is_late}
    if any(need.kind == "task" for need in plan.needs):
        record["route"] = route(group, queue_of(entered["route"]), broker_of(entered["route"]))
    note_expiry(request, record)
    protocol.check_sendable(record)
    return record
