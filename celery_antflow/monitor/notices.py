"""What the command line and Flower tell an operator after a change: what now holds."""

from __future__ import annotations

import re
from typing import Literal

from celery import Celery

from celery_antflow.monitor import formatting
from celery_antflow.monitor.cancellation import Outcome
from celery_antflow.monitor.names import check_limit
from celery_antflow.monitor.queries import overview_of
from celery_antflow.store.overview import Record

_Setting = Literal["paused", "size"]

_MOST_NAMED = 3
# A key begins at a bare `[`, and the worker of a per-worker limit at a bare `@`.
_FAMILY = re.compile(r"mutex:.*|(?:\\.|[^\\\[@])*", re.DOTALL)


def cancelled(target: str, outcome: Outcome) -> str:
    return {
        "run": f"Run {target} is cancelled.",
        "dropped": f"{target} is cancelled.",
        "ended": f"{target} had already ended, so nothing was cancelled.",
        "running": f"{target} had started, so it goes on. It will not be retried.",
        "terminating": f"The worker of {target} was told to kill it.",
        "unknown": (
            f"The store holds no call or run {target}. A revoke was sent, which reaches only "
            "workers that are up now."
        ),
    }[outcome]


def retried_items(run_id: str, count: int) -> str:
    return f"Retrying {formatting.counted(count, 'failed item')} of run {run_id}."


def resent(count: int, *, task_id: str | None = None, task: str | None = None) -> str:
    if task is not None:
        return f"Sent {formatting.counted(count, 'failed call')} of {task} again."
    if count:
        return f"{task_id} was sent again."
    return (
        f"The store has no run {task_id!r}, and no failed call with that id. It may have been "
        "sent again already."
    )


def resumed(limit: str, app: Celery) -> str:
    if family := _family_with(limit, "paused", app):
        return f"{limit} stays paused, since its family {family} is. Its own pause is gone."
    return f"{limit} is resumed.{_keys_with(limit, 'paused', app)}"


def resized(limit: str, size: float, duration: float | None, app: Celery) -> str:
    lasting = f"for {formatting.duration(duration)}" if duration else "until it is reset"
    return f"{limit} is {formatting.number(size)} {lasting}.{_keys_with(limit, 'size', app)}"


def reset(limit: str, app: Celery) -> str:
    if family := _family_with(limit, "size", app):
        return f"{limit} now has the size that an operator set for its family {family}."
    return f"{limit} is reset.{_keys_with(limit, 'size', app)}"


def _family_with(limit: str, setting: _Setting, app: Celery) -> str | None:
    overview, limit = overview_of(app), check_limit(limit)
    family = _family_of(overview.limit(limit) or {"id": limit})
    return family if family != limit and setting in overview.override_of(family) else None


def _keys_with(family: str, setting: _Setting, app: Celery) -> str:
    """Return a sentence on the keys that have this setting themselves, if any do."""
    overview = overview_of(app)
    members = (it["id"] for it in overview.overridden() if _family_of(it) == family != it["id"])
    keys = [key for key in members if setting in overview.override_of(key)]
    if not keys:
        return ""
    what = "a pause" if setting == "paused" else "a size"
    more = f" and {len(keys) - _MOST_NAMED:,} more" if len(keys) > _MOST_NAMED else ""
    return f" These keys keep {what} of their own: {', '.join(keys[:_MOST_NAMED])}{more}."


def _family_of(limit: Record) -> str:
    """The store knows the family only of a limit that is in use."""
    named = _FAMILY.match(limit["id"])
    return str(limit.get("family") or (named and named[0]))
