"""The part of a call's record that `unique` or `debounce` decides."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from celery_antflow.compat.requests import has_successors
from celery_antflow.limits.merging import Debounce, MergeRule, Unique
from celery_antflow.limits.needs import Need
from celery_antflow.send.headers import AWAITED_HEADER, PARENT_HEADER, sent_by
from celery_antflow.store.protocol import MergeRecord
from celery_antflow.store.records import tag
from celery_antflow.tasks.limits_header import LIMITS_HEADER, needs_in_header

_MADE_UP_BY_CELERY = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def merge_record(request: Any, rule: MergeRule, key: Need, broker: str) -> MergeRecord:
    """Apps on different brokers share the key's permit, but never join each other's calls."""
    headers = request.request_dict
    terms = own_terms(request.task, rule, headers.get(LIMITS_HEADER), request.time_limits)
    record: MergeRecord = {
        "tag": tag("merge", key.id, broker, *terms),
        "rule": "debounce" if isinstance(rule, Debounce) else rule.until,
    }
    if isinstance(rule, Unique):
        if period := rule.remembered_for:
            record["period"] = period * 1000
        if parent := headers.get(PARENT_HEADER):
            record["parent"] = str(parent)
    ignores_result = headers.get("ignore_result")
    if request.task.ignore_result if ignores_result is None else ignores_result:
        record["ignores_result"] = True
    if headers.get("retries"):  # It joins no other call, and waits for no debounce.
        return record
    if _is_awaited(request):
        record["awaited"] = True
    elif isinstance(rule, Debounce):
        record["wait"] = rule.seconds * 1000
        if rule.max_wait:
            record["max_wait"] = rule.max_wait * 1000
        if stamp := sent_by(headers):
            record["sent"], record["sender"] = stamp
    return record


def own_terms(
    task: Any, rule: MergeRule, limits: object, time_limits: Sequence[float | None]
) -> list[object]:
    """Return the options that a send and a unique call must share, for the send to join it.

    That is its own mutexes and semaphores, and time limits that differ from the task's. Under a
    debounce, the call takes all the options of the last send.
    """
    if isinstance(rule, Debounce):
        return []
    terms: list[object] = [(need.id, need.cost) for need in needs_in_header(limits)]
    usual = {"hard": task.time_limit, "soft": task.soft_time_limit}
    for kind, seconds in zip(usual, time_limits, strict=True):
        if seconds and seconds != usual[kind]:
            terms.append((kind, float(seconds)))
    return terms


def _is_awaited(request: Any) -> bool:
    """A sender without `install` sets no header, so the rest of the message must tell."""
    headers = request.request_dict
    if headers.get(AWAITED_HEADER) or headers.get("group") or has_successors(request):
        return True
    return not (isinstance(request.id, str) and _MADE_UP_BY_CELERY.fullmatch(request.id))
