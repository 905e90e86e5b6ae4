"""Tells the store of a revoke at once.

Celery's own revoke is a broadcast. It reaches the store only through a worker, and by then the
caller's next send may have joined the revoked call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from kombu.utils.functional import maybe_list

from celery_antflow.errors import ConfigurationError
from celery_antflow.send import eager_sends
from celery_antflow.send.calls import stamp_tags, task_tag
from celery_antflow.send.to_store import reachable_sender


def revoke_ids(app: Any, task_ids: Any) -> None:
    task_ids = maybe_list(task_ids) or ()
    if app.conf.task_always_eager:
        eager_sends.revoke(app, task_ids)
    _drop(app, map(task_tag, task_ids))


def revoke_stamps(app: Any, headers: Any) -> None:
    if isinstance(headers, list):  # as on Celery's command line
        headers = dict(header.split("=")[:2] for header in headers)
    _drop(app, stamp_tags(headers))


def _drop(app: Any, tags: Iterable[str]) -> None:
    # With no store at hand, the broadcast still gets there through a worker.
    with contextlib.suppress(ConfigurationError):
        reachable_sender(app).revoke(list(tags))
