"""Who runs, who waits, and for what."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import get_args
from uuid import UUID

from celery import Celery
from celery.app import app_or_default

from celery_antflow.aio.client.twins import async_twin, blocking
from celery_antflow.apps import store_for
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.needs import check_name
from celery_antflow.monitor.arguments import with_arguments
from celery_antflow.monitor.call_listing import CallListing
from celery_antflow.monitor.names import check_limit
from celery_antflow.monitor.search import find_calls
from celery_antflow.monitor.views import CallStatus, LimitStatus, State
from celery_antflow.store import records
from celery_antflow.store.failed import FailedCalls
from celery_antflow.store.overview import Overview, Record

PAGE_SIZE = 100


def overview_of(app: Celery | None) -> Overview:
    return Overview(store_for(app_or_default(app)))


@blocking
def status(task_id: str | UUID, *, app: Celery | None = None) -> CallStatus | None:
    """Return a call's state and what it waits for, or None if the store does not hold it.

    The store does not hold a call that has no limits, is still with the broker, or has ended.
    """
    newest = _newest(overview_of(app), str(task_id))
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
    search: str | None = None,
    offset: int = 0,
    count: int = PAGE_SIZE,
    app: Celery | None = None,
) -> list[CallStatus]:
    """Return a page of calls: those that run, then each line in its order, then the rest.

    With `limit`, its holders and then its waiters. With `search`, the calls that have that text in
    their id, name, keys, arguments or error. Failed calls come only with that or with their state.
    """
    check_page(offset, count)
    if state not in (None, *get_args(State)):
        raise ConfigurationError(
            f"state must be pending, running, snoozed or failed, not {state!r}."
        )
    store = store_for(app_or_default(app))
    if limit is not None:
        limit = check_limit(limit)
        if state == "failed":
            raise ConfigurationError("A failed call has left its limits, so give no limit with it.")
    if search is not None and check_name(search, "The text to search for"):
        found = find_calls(store, search, state, limit)
        return list(map(CallStatus.from_record, itertools.islice(found, offset, offset + count)))
    if state == "failed":
        failed = FailedCalls(store)
        return _page(failed.calls(failed.ids(offset)), count, app)
    listing = CallListing(Overview(store), state, offset)
    return _page(listing.everything() if limit is None else listing.of_limit(limit), count, app)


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
    return _page(CallListing(overview_of(app), None, offset).waiters(limit.id), count, app)


def call_with_id(task_id: str, app: Celery | None) -> CallStatus | None:
    """Like `status`, but with the call's arguments, and also for a call that has failed."""
    store = store_for(app_or_default(app))
    call = _newest(Overview(store), task_id) or FailedCalls(store).find(task_id)
    return _page([call], 1, app)[0] if call else None


def _newest(overview: Overview, task_id: str) -> Record | None:
    # A retry has the same task id, and can enter the store before the earlier attempt has left it.
    calls = overview.tagged(records.tag("task", task_id))
    return max(calls, key=lambda call: (not call.get("hold"), call["rank"]), default=None)


def _page(calls: Iterable[Record], count: int, app: Celery | None) -> list[CallStatus]:
    page = with_arguments(overview_of(app), itertools.islice(calls, count))
    return [CallStatus.from_record(call) for call in page]


def check_page(offset: int, count: int) -> None:
    if offset < 0 or count < 0:
        raise ConfigurationError(f"offset and count must be 0 or more, not {offset} and {count}.")
