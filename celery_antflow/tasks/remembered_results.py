"""Keeps a call's result for as long as `Unique(period=)` hands it to repeats."""

from __future__ import annotations

import math
from typing import Any

from celery.backends.base import BaseKeyValueStoreBackend
from celery.signals import task_success


def keep_results_for_their_period() -> None:
    """Only for a task with a period, since any receiver slows down every task. Idempotent."""
    task_success.connect(_extend)


def _extend(sender: Any, **_: Any) -> None:
    declaration = getattr(sender, "antflow_declaration", None)
    merge_key = declaration and declaration.merge_key
    period = merge_key and getattr(merge_key.rule, "remembered_for", 0)
    if not period or sender.request.is_eager:
        return
    backend = sender.backend
    if isinstance(backend, BaseKeyValueStoreBackend) and 0 < (backend.expires or 0) < period:
        backend.expire(backend.get_key_for_task(sender.request.id), math.ceil(period))
