"""The rows of the tables of limits: keys, grouped under their families."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from celery import Celery

from celery_antflow.monitor.queries import holders_of, overview_of
from celery_antflow.monitor.views import CallStatus, LimitStatus
from celery_antflow.store.families import FamilyTotals
from celery_antflow.store.overview import Record
from celery_antflow.store.phrase import Phrase

MOST_MATCHES = 1000
_KEYS_SHOWN = 5
#: To name the oldest holder we must read them all, which is not worth it for a large limit.
_MOST_HOLDERS_READ = 20


@dataclass(frozen=True)
class Row:
    limit: LimitStatus
    oldest_holder: CallStatus | None


@dataclass(frozen=True)
class Group:
    """Rows that belong together, under a heading if they are the keys of a family."""

    name: str
    rows: Sequence[Row]
    totals: FamilyTotals | None = None
    #: What an operator has set for the whole family.
    override: LimitStatus | None = None


def limit_named(app: Celery, name: str) -> LimitStatus | None:
    record = overview_of(app).limit(name)
    return None if record is None else LimitStatus.from_record(record)


def keys_of(app: Celery, family: str, offset: int, count: int) -> list[LimitStatus]:
    return _first(count, overview_of(app).limits_of(family, offset))


def changed_by_operators(app: Celery, count: int) -> list[LimitStatus]:
    return _first(count, overview_of(app).overridden())


def search(app: Celery, text: str) -> list[LimitStatus]:
    """Return the limits with this text in their ids: its exact match, then the longest waits."""
    found = _first(MOST_MATCHES, overview_of(app).search(Phrase(text)))
    return sorted(found, key=lambda it: (it.id != text, -(it.longest_wait or 0), it.id))


def group_of_family(app: Celery, family: FamilyTotals) -> Group:
    keys = keys_of(app, family.name, 0, _KEYS_SHOWN)
    own = limit_named(app, family.name)
    if all(key.id == family.name for key in keys):
        return group_of(app, [own] if own else [], family.name)
    return Group(family.name, group_of(app, keys).rows, family, own)


def group_of(app: Celery, limits: Iterable[LimitStatus], name: str = "") -> Group:
    return Group(name, [Row(limit, _oldest_holder(app, limit)) for limit in limits])


def _oldest_holder(app: Celery, limit: LimitStatus) -> CallStatus | None:
    if limit.holders > _MOST_HOLDERS_READ:
        return None
    return next(iter(holders_of(limit, 1, app)), None)


def _first(count: int, records: Iterable[Record]) -> list[LimitStatus]:
    return [LimitStatus.from_record(record) for record in itertools.islice(records, count)]
