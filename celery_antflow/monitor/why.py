"""Follows a wait to its cause: the line, its holders, and what they wait for in turn."""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID

from celery import Celery

from celery_antflow.monitor.names import check_limit, is_limit
from celery_antflow.monitor.queries import call_with_id, holders_of, overview_of
from celery_antflow.monitor.views import CallStatus, LimitStatus

_MOST_LIMITS = 8
_MOST_HOLDERS = 10


@dataclass(frozen=True)
class Holding:
    limit: LimitStatus
    #: At most ten: those that have been in their present state for longest.
    holders: tuple[CallStatus, ...]


@dataclass(frozen=True)
class Explanation:
    #: The call that was asked about, and the `with` blocks that it holds or waits at.
    calls: tuple[CallStatus, ...]
    #: The limit in the way, then those that its holders wait for, and so on.
    limits: tuple[Holding, ...]
    #: The `with` blocks at which those holders wait.
    blocks: tuple[CallStatus, ...]
    #: Limits whose holders wait for one another, which may be a deadlock.
    cycle: tuple[str, ...]


def why(subject: str | UUID, *, app: Celery | None = None) -> Explanation | None:
    """Explain a task id or a limit. Returns None if the store knows nothing of it."""
    subject = str(subject)
    overview = overview_of(app)
    blocks_of: dict[str | None, list[CallStatus]] = defaultdict(list)
    for record in overview.calls(overview.owned_ids()):
        if record.get("hold") and "task_id" in record:
            blocks_of[record["task_id"]].append(CallStatus.from_record(record))

    calls: list[CallStatus] = []
    if is_limit(subject):
        to_visit = [check_limit(subject)]
    else:
        call = call_with_id(subject, app)
        calls = ([call] if call and call.queue is not None else []) + blocks_of[subject]
        to_visit = [call.limit for call in calls if call.limit]

    holdings: list[Holding] = []
    blocks: list[CallStatus] = []
    leads_to: dict[str, list[str]] = {}
    for limit_id in itertools.islice(_each_once(to_visit), _MOST_LIMITS):
        for limit in map(LimitStatus.from_record, overview.limits_named(limit_id)):
            holders = holders_of(limit, _MOST_HOLDERS, app)
            holdings.append(Holding(limit, tuple(holders)))
            stuck = [it for holder in holders for it in blocks_of[holder.task_id] if it.limit]
            blocks += [block for block in stuck if block not in blocks]
            leads_to[limit.id] = [call.limit for call in holders + stuck if call.limit]
            to_visit += leads_to[limit.id]
    if not calls and not holdings:
        return None
    return Explanation(tuple(calls), tuple(holdings), tuple(blocks), _find_cycle(leads_to))


def _each_once(growing: list[str]) -> Iterator[str]:
    """Yield each entry once, including those that the caller appends meanwhile."""
    seen = set()
    for entry in growing:
        if entry not in seen:
            seen.add(entry)
            yield entry


def _find_cycle(leads_to: dict[str, list[str]]) -> tuple[str, ...]:
    try:
        graphlib.TopologicalSorter(leads_to).prepare()
    except graphlib.CycleError as error:
        return tuple(reversed(error.args[1][1:]))
    return ()
