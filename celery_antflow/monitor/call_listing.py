"""Lists calls from any offset on, without reading those before it where it can count them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from celery_antflow.monitor.views import State, state_of
from celery_antflow.store.overview import Overview, Record

#: Up to this many lines are passed one by one, in order of the longest wait.
_MOST_LINES_WALKED = 100


class CallListing:
    def __init__(self, overview: Overview, state: State | None, offset: int) -> None:
        self._overview = overview
        self._state = state
        self._to_skip = offset
        #: How many of the calls that a process owns stand in a limit's line as well.
        self._owned_in_line = 0

    def everything(self) -> Iterator[Record]:
        if self._state != "snoozed":
            yield from self._pick(oldest_first(self._owned()))
        if self._state in (None, "pending"):
            yield from self._unowned()
        if self._state != "running":
            yield from self._snoozed()

    def of_limit(self, limit_id: str) -> Iterator[Record]:
        overview = self._overview
        yield from self._pick(oldest_first(overview.calls(overview.holder_ids(limit_id))))
        if self._state in (None, "pending"):
            yield from self.waiters(limit_id)

    def waiters(self, limit_id: str) -> Iterator[Record]:
        overview = self._overview
        yield from self._pick(overview.calls(overview.line_ids(limit_id, urgent=True)))
        yield from self._list(overview.line_length(limit_id), partial(overview.line_ids, limit_id))

    def _owned(self) -> Iterator[Record]:
        """Yield what processes run or wait for, but leave a direct call to its line's listing."""
        overview = self._overview
        urgent_ids = cache(lambda limit_id: set(overview.line_ids(limit_id, urgent=True)))
        for call in overview.calls(overview.owned_ids()):
            if call["state"] == "waiting" and call["id"] not in urgent_ids(call["limit"]):
                self._owned_in_line += 1
            else:
                yield call

    def _unowned(self) -> Iterator[Record]:
        """Yield the calls in limits' lines, and then those that lack only a worker."""
        overview = self._overview
        counts = overview.count_calls(self._to_skip)
        if counts.get("lines", 0) > _MOST_LINES_WALKED:
            self._to_skip -= counts["skipped"]
            lines = overview.lines_by_length(counts["first"])
        else:
            lines = overview.lines_by_wait()
        for limit_id, length in lines:
            yield from self._list(length, partial(overview.line_ids, limit_id))
        for route, length in sorted(counts["ready"].items()):
            yield from self._list(length, partial(overview.ready_ids, route))
        # Only a scan of all calls finds the rest, so it is left out if the counts show none.
        others = counts["others"] + self._owned_in_line
        if others != 0 and others != sum(1 for _ in overview.snoozed_ids()):
            yield from self._pick(oldest_first(overview.calls_without_a_worker(counts["ready"])))

    def _snoozed(self) -> Iterator[Record]:
        ids = self._overview.snoozed_ids()
        if self._state is None:
            # Without a filter, a call need not be read in order to be skipped.
            self._to_skip -= sum(1 for _ in itertools.islice(ids, self._to_skip))
        yield from self._pick(self._overview.calls(ids))

    def _list(self, length: int, ids_from: Callable[[int], Iterable[str]]) -> Iterator[Record]:
        start = min(self._to_skip, length)
        self._to_skip -= start
        if start < length:
            yield from self._pick(self._overview.calls(ids_from(start)))

    def _pick(self, calls: Iterator[Record]) -> Iterator[Record]:
        for call in calls:
            if self._state not in (None, state_of(call)):
                continue
            if self._to_skip:
                self._to_skip -= 1
            else:
                yield call


def oldest_first(calls: Iterator[Record]) -> Iterator[Record]:
    # The store keeps these in no order. They are sorted a batch at a time, since a full sort would
    # have to read every call before it could show the first.
    while batch := list(itertools.islice(calls, 1000)):
        yield from sorted(batch, key=lambda call: (call["since"], call["rank"]))
