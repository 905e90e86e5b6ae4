"""All that one call must get before it starts: its task's limits and its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from celery_antflow.limits.needs import SUPERSEDING, Plan, in_order
from celery_antflow.tasks.declaration import not_one_mutex
from celery_antflow.tasks.first_attempt import FIRST_HEADER, stamp_in
from celery_antflow.tasks.limits_header import LIMITS_HEADER, needs_in_header
from celery_antflow.tasks.merge_keys import MergeKey

_NO_LIMITS = Plan()


def is_limited(task: Any, headers: Mapping[str, Any]) -> bool:
    declaration = getattr(task, "antflow_declaration", None)
    if LIMITS_HEADER in headers:
        return True
    if declaration is None:
        return False
    # Only the store can count deliveries or keep a failed call, so either takes a call there too.
    is_capped = getattr(task, "max_deliveries", None) is not None
    return declaration.has_needs or is_capped or bool(getattr(task, "keep_failed", None))


def merge_key_of(task: Any) -> MergeKey | None:
    """Return the task's `unique` or `debounce`, if it has either."""
    declaration = getattr(task, "antflow_declaration", None)
    return declaration and declaration.merge_key


def is_ordered(task: Any) -> bool:
    declaration = getattr(task, "antflow_declaration", None)
    return declaration is not None and declaration.is_ordered


def is_superseding(task: Any) -> bool:
    """Tell whether a newer call of the task supersedes an older one."""
    declaration = getattr(task, "antflow_declaration", None)
    return declaration is not None and declaration.on_conflict in SUPERSEDING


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
    if plan.ordered:
        if (mutexes := sum(need.kind == "mutex" for need in plan.needs)) != 1:
            raise not_one_mutex(f"This call of {task.name}", mutexes)
        # Later calls would pass one that waited for its unique key before it had joined this line.
        plan = replace(plan, needs=tuple(sorted(plan.needs, key=lambda need: need.kind != "mutex")))
    if headers.get("retries"):
        plan = replace(plan, is_retry=True)
        if plan.on_conflict == "skip":
            # A retry continues work that has begun.
            plan = replace(plan, on_conflict="wait")
    if plan.on_conflict in SUPERSEDING and FIRST_HEADER in headers:
        plan = replace(plan, stamp=stamp_in(headers[FIRST_HEADER]))
    return plan
