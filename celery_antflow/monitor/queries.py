"""Who runs, who waits, and for what."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import get_args
from uuid import UUID

from celery import Celery
from celery.app import app_or_default

from celery_antflow.aio.client.twins import async_twin, blocking
from celery_antflow.apps import store_for
from celery_antflow.errors import ConfigurationError
from celery_antflow.monitor.call_listing import CallListing
from celery_antflow.monitor.names import check_limit
from celery_antflow.monitor.views import CallStatus, LimitStatus, State
from celery_antflow.store import records
from celery_antflow.store.overview import Overview

PAGE_SIZE = 100


def overview_of(app: Celery | None) -> Overview:
    return Overview(store_for(app_or_default(app)))


@blocking
def status(task_id: str | UUID, *, app: Celery | None = None) -> CallStatus | None:
    """Return a call's state and what it waits for, or None if the store does not hold it.

    The store does not hold a call that has no limits, is still with the broker, or has ended.
    """
    calls = overview_of(app).tagged(records.tag("task", str(task_id)))
    # A retry has the same task id, and can enter the store before the earlier attempt has left it.
    newest = max(calls, key=lambda call: (not call.get("hold"), call["rank"]), default=None)
    return None if newest is None else CallStatus.from_record(newest)


astatus = async_twin(status)


def limits(
    *, offset: int = 0, count: int = PAGE_SIZE, app: Celery | None = None
) -> list[LimitStatus]:
    """Return a page of the limits that are in use or overridden, longest wait first."""
    check_page(offset, count)
    page = itertools.islice(overview_of(app).limits(offset), count)
    return [LimitStatus.from_record(limit) for limit in page]


def list_calls(
    limit: str | None = None,
    state: State | None = None,
    *,
    offset: int = 0,
    count: int = PAGE_SIZE,
    app: Celery | None = None,
) -> list[CallStatus]:
    """Return a page of calls: those that run, then each line in its order, then the rest.

    With `limit`, its holders and then its waiters.
    """
    check_page(offset, count)
    return list(itertools.islice(walk_calls(limit, state, offset=offset, app=app), count))


def holders_of(
    limit: LimitStatus, count: int, app: Celery | None, offset: int = 0
) -> list[CallStatus]:
    # The listing puts waiters after holders. If a holder has left since it was counted, a waiter
    # takes its place in the page, and must be left out.
    count = max(0, min(limit.holders - offset, count))
    calls = list_calls(limit.id, offset=offset, count=count, app=app)
    return [call for call in calls if limit.id in call.holds]


def waiters_of(
    limit: LimitStatus, count: int, app: Celery | None, offset: int = 0
) -> list[CallStatus]:
    """Return a page of the calls that wait for a limit, in the order in which they will get it."""
    listing = CallListing(overview_of(app), None, offset)
    return list(itertools.islice(listing.waiters(limit.id), count))


def walk_calls(
    limit: str | None = None,
    state: State | None = None,
    *,
    offset: int = 0,
    app: Celery | None = None,
) -> Iterator[CallStatus]:
    if state not in (None, *get_args(State)):
        raise ConfigurationError(f"state must be pending, running or snoozed, not {state!r}.")
    listing = CallListing(overview_of(app), state, offset)
    return listing.everything() if limit is None else listing.of_limit(check_limit(limit))


def check_page(offset: int, count: int) -> None:
    if offset < 0 or count < 0:
        raise ConfigurationError(f"offset and count must be 0 or more, not {offset} and {count}.")
