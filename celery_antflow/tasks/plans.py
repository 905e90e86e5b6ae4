"""All that one call must get before it starts: its task's limits and its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from celery_antflow.limits.needs import Plan, in_order
from celery_antflow.tasks.limits_header import LIMITS_HEADER, needs_in_header
from celery_antflow.tasks.merge_keys import MergeKey

_NO_LIMITS = Plan()


def is_limited(task: Any, headers: Mapping[str, Any]) -> bool:
    declaration = getattr(task, "antflow_declaration", None)
    if LIMITS_HEADER in headers:
        return True
    if declaration is None:
        return False
    # Only the store can count deliveries, so a cap on them takes a call there as a limit does.
    return declaration.has_needs or getattr(task, "max_deliveries", None) is not None


def merge_key_of(task: Any) -> MergeKey | None:
    """Return the task's `unique` or `debounce`, if it has either."""
    declaration = getattr(task, "antflow_declaration", None)
    return declaration and declaration.merge_key


def plan_for(
    task: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    headers: Mapping[str, Any],
    group: str,
) -> Plan:
    """Return the call's plan. A malformed header raises, and so may a user's key function."""
    declaration = getattr(task, "antflow_declaration", None)
    plan = _NO_LIMITS if declaration is None else declaration.plan(task.name, group, args, kwargs)
    if own := needs_in_header(headers.get(LIMITS_HEADER)):
        plan = replace(plan, needs=in_order((*plan.needs, *own)))
    if plan.on_conflict != "wait" and headers.get("retries"):
        # A retry continues work that has begun, so it is neither skipped nor replaces a waiter.
        plan = replace(plan, on_conflict="wait")
    return plan
