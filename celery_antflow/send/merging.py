"""The part of a call's record that `unique` or `debounce` decides."""

from __future__ import annotations

import re
from typing import Any

from celery_antflow.compat.requests import has_successors
from celery_antflow.limits.merging import Debounce, MergeRule
from celery_antflow.limits.needs import Need
from celery_antflow.send.headers import AWAITED_HEADER, sent_by
from celery_antflow.store.protocol import MergeRecord
from celery_antflow.store.records import tag

_MADE_UP_BY_CELERY = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def merge_record(request: Any, rule: MergeRule, key: Need, broker: str) -> MergeRecord:
    """Apps on different brokers share the key's permit, but never join each other's calls."""
    record: MergeRecord = {
        "tag": tag("merge", key.id, broker),
        "rule": "debounce" if isinstance(rule, Debounce) else rule.until,
    }
    if request.request_dict.get("retries"):
        record["retry"] = True
    elif _is_awaited(request):
        record["awaited"] = True
    elif isinstance(rule, Debounce):
        record["wait"] = rule.seconds * 1000
        if rule.max_wait:
            record["max_wait"] = rule.max_wait * 1000
        if stamp := sent_by(request.request_dict):
            record["sent"], record["sender"] = stamp
    return record


def _is_awaited(request: Any) -> bool:
    """A sender without `install` sets no header, so the rest of the message must tell."""
    headers = request.request_dict
    if headers.get(AWAITED_HEADER) or headers.get("group") or has_successors(request):
        return True
    return not (isinstance(request.id, str) and _MADE_UP_BY_CELERY.fullmatch(request.id))
