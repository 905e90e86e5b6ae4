"""Reads of calls and limits for operators.

Listings are lazy and go in short batches, so none holds up the store. They are not snapshots:
a call that moves while one is read may show twice or not at all.
"""

from __future__ import annotations

import heapq
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from celery_antflow.errors import StoreUnavailable, StoreUpgrading
from celery_antflow.store.phrase import Phrase
from celery_antflow.store.store import Store

#: As `describe_calls.lua` or `describe_limits.lua` gives it, with the store's time as `now`.
Record = dict[str, Any]

_T = TypeVar("_T")

_BATCH = 100
# What comes before a call's id in the members of a list; see `lua/core/line.lua`.
_LANE_WIDTH, _ORDER_WIDTH = 8, 20
#: A line with more lanes than this is listed lane by lane.
_MOST_LANES_MERGED = 16
# Prometheus gives a scrape 10 s. What is left over is done by the next read.
_MOST_SECONDS_TO_CATCH_UP = 5


def catch_up(store: Store, *, timers: bool = False) -> None:
    """Bring the listings and totals up to date, which hand-overs leave for later.

    Workers run the `timers` when there are any. Without them, a due snooze would never be ready.
    """
    deadline = time.monotonic() + _MOST_SECONDS_TO_CATCH_UP
    try:
        while store.call("tidy", {"timers": timers}).get("more") and time.monotonic() < deadline:
            pass
    except StoreUpgrading:
        raise  # A store of an older format would read as empty.
    except StoreUnavailable:
        pass  # A store that refuses writes can still be read.


class Overview:
    def __init__(self, store: Store) -> None:
        self._store = store

    def now(self) -> float:
        """Return the store's time in milliseconds."""
        return float(self._store.call("describe_limits", {"ids": []})["now"])

    def tagged(self, tag: str) -> Iterator[Record]:
        """Yield the calls with this tag."""
        arguments = {"tag": tag}
        while calls := self._calls(arguments):
            yield from calls
            if len(calls) < _BATCH:
                return
            arguments["after"] = calls[-1]["id"]

    def calls(self, ids: Iterable[str]) -> Iterator[Record]:
        for batch in in_batches(ids):
            yield from self._calls({"ids": batch})

    def heads(self, calls: list[Record]) -> list[bytes]:
        """Return the first line of each call's message, which is empty if it has none."""
        wanted = [{"id": call["id"], "failed": call["state"] == "failed"} for call in calls]
        heads: list[bytes] = []
        while len(heads) < len(wanted):
            heads += self._store.run("read_heads", {"calls": wanted[len(heads) :]})
        return heads

    def candidate_ids(self, phrase: Phrase, *, failed: bool = False) -> Iterator[str]:
        """Yield the calls that may have the phrase; with `failed`, the task ids of failed ones."""
        return _without_repeats(self._candidate_ids({"clues": phrase.clues(), "failed": failed}))

    def owned_ids(self) -> Iterator[str]:
        """Yield the calls that some process runs, or waits for in a `with` block."""
        for lease_id in self._range("leases"):
            yield from self.ids_of_lease(lease_id)

    def ids_of_lease(self, lease_id: str) -> Iterator[str]:
        return self._range(f"lease:{lease_id}:calls", size=1000)

    def holder_ids(self, limit_id: str) -> Iterator[str]:
        """Yield the holders, but for those that have lent their units; see `core/permits.lua`."""
        widths = {"h": 1, "r": 1 + _ORDER_WIDTH}
        members = self._range(f"holders:{limit_id}", size=1000)
        return (member[widths[member[0]] :] for member in members if member[0] in widths)

    def snoozed_ids(self) -> Iterator[str]:
        """Yield the calls that sleep, the next to wake first."""
        timers = self._range("timers", size=1000)
        return (timer.removeprefix("wake:") for timer in timers if timer.startswith("wake:"))

    def count_calls(self, skip: int) -> Record:
        """Return what `count_calls.lua` gives."""
        catch_up(self._store)
        counts = self._store.call("count_calls", {"skip": skip})
        return {**counts, "ready": dict(counts["ready"])}

    def lines_by_wait(self) -> Iterator[tuple[str, int]]:
        """Yield the id and the length of each limit's line, longest wait first."""
        for limit in itertools.takewhile(lambda it: it.get("waiting"), self.limits()):
            yield limit["id"], limit.get("in_line", 0)

    def lines_by_length(self, offset: int) -> Iterator[tuple[str, int]]:
        for limit_id in self._range("line-lengths", offset):
            yield limit_id, self.line_length(limit_id)

    def ready_ids(self, route: str, offset: int = 0) -> Iterator[str]:
        return (member[_ORDER_WIDTH:] for member in self._range(f"ready:{route}", offset))

    def line_length(self, limit_id: str) -> int:
        return int(self._command("ZCARD", f"line:{limit_id}"))

    def line_ids(self, limit_id: str, offset: int = 0, *, urgent: bool = False) -> Iterator[str]:
        """Yield a limit's waiters in the order of their turns. `urgent`: those in a process."""
        if urgent:
            entries = self._range(f"urgent:{limit_id}", offset)
            return (entry[_ORDER_WIDTH:] for entry in entries)
        key = f"line:{limit_id}"
        if 1 < len(lanes := self._lanes(key)) <= _MOST_LANES_MERGED:
            in_lanes = (itertools.islice(self._range(key, it.start, 1000), len(it)) for it in lanes)
            merged = heapq.merge(*in_lanes, key=lambda member: member[_LANE_WIDTH:])
            members: Iterator[str] = itertools.islice(merged, offset, None)
        else:
            members = self._range(key, offset)
        return (member[_LANE_WIDTH + _ORDER_WIDTH :] for member in members)

    def last_in_line(self, limit_id: str) -> list[str]:
        """Return the last waiter of one of the line's lanes, if there is any."""
        members = self._command("ZRANGE", f"line:{limit_id}", -1, -1)
        return [member.decode()[_LANE_WIDTH + _ORDER_WIDTH :] for member in members]

    def calls_without_a_worker(self, listed_routes: Iterable[str] = ()) -> Iterator[Record]:
        """Yield the calls that are ready to start, or to be reported as dropped.

        It scans all calls, and leaves out those that `ready_ids` gives for `listed_routes`.
        """
        cursor, routes = "0", dict.fromkeys(listed_routes, True)
        while True:
            reply = self._store.call("describe_calls", {"cursor": cursor, "routes": routes})
            yield from _dated(reply, "calls")
            if (cursor := reply["cursor"]) == "0":
                return

    def limit(self, limit_id: str) -> Record | None:
        """Return the limit with exactly this id, if it is in use or has a bucket or an override."""
        return next(self._limits([limit_id]), None)

    def limits_named(self, name: str) -> list[Record]:
        """Return this limit; for a family or a per-worker limit, its most wanted members."""
        exact = list(self._limits([name]))
        if exact and "declared" in exact[0]:
            return exact
        members = (
            limit
            for limit in itertools.islice(self.limits(), 10 * _BATCH)
            if limit.get("family") == name or limit["id"].startswith(f"{name}@")
        )
        return exact + list(itertools.islice(members, 8))

    def limits(self, offset: int = 0) -> Iterator[Record]:
        """Yield limits in use, longest wait first, then idle ones with an override or a bucket."""
        catch_up(self._store)
        in_use = int(self._command("ZCARD", "limits"))
        yield from self._limits(self._range("limits", offset))
        overridden = [limit for limit in self.overridden() if not limit.get("in_use")]
        offset = max(0, offset - in_use)
        yield from overridden[offset:]
        shown = [limit["id"] for limit in overridden if limit.get("per")]
        yield from self._idle_buckets("buckets", max(0, offset - len(overridden)), shown)

    def limits_of(self, family: str, offset: int = 0) -> Iterator[Record]:
        """Yield a family's limits that are in use, longest wait first, then its idle buckets."""
        catch_up(self._store)
        keyless = [it for it in self._limits([family]) if "declared" in it and "family" not in it]
        yield from keyless[offset:]
        offset = max(0, offset - len(keyless))
        in_use = int(self._command("ZCARD", f"family:{family}"))
        yield from self._limits(self._range(f"family:{family}", offset))
        yield from self._idle_buckets(f"buckets:{family}", max(0, offset - in_use), [])

    def search(self, phrase: Phrase) -> Iterator[Record]:
        """Yield the limits whose id has the phrase. An exact id comes first."""
        catch_up(self._store)
        match = ("MATCH", phrase.pattern())
        candidates = itertools.chain(
            self._scan("ZSCAN", "limits", *match),
            self._scan("HSCAN", "overrides", *match),
            self._scan("ZSCAN", "buckets", *match),
        )
        found = (limit_id for limit_id in candidates if phrase.is_in([limit_id]))
        return self._limits(_without_repeats(itertools.chain([phrase.text], found)))

    def overridden(self) -> Iterator[Record]:
        """Yield the limits and families for which an operator has set something."""
        return self._limits(sorted(self._scan("HSCAN", "overrides")))

    def override_of(self, name: str) -> Record:
        """Return what an operator has set under exactly this name, a key's or a family's."""
        return dict(json.loads(self._command("HGET", "overrides", name) or "{}"))

    def _idle_buckets(self, key: str, offset: int, left_out: list[str]) -> Iterator[Record]:
        # The list begins with buckets that have expired and have not been cleared from it yet.
        now = self.now()
        start = offset + self._command("ZCOUNT", key, "-inf", now)
        ranks = (self._command("ZRANK", key, limit_id) for limit_id in left_out)
        for rank in sorted(rank for rank in ranks if rank is not None):
            start += rank <= start
        ids = itertools.filterfalse(set(left_out).__contains__, self._range(key, start))
        return (limit for limit in self._limits(ids) if not limit.get("in_use"))

    def _lanes(self, key: str) -> list[range]:
        """Return the ranks of each lane of a line, and stop once they are too many to merge."""
        lanes, start = list[range](), 0
        while len(lanes) <= _MOST_LANES_MERGED:
            if not (first := self._command("ZRANGE", key, start, start)):
                break
            end = self._command("ZLEXCOUNT", key, "-", b"(" + first[0][:_LANE_WIDTH] + b"\xff")
            lanes.append(range(start, end))
            start = end
        return lanes

    def _candidate_ids(self, search: Record) -> Iterator[str]:
        cursor = "0"
        while True:
            reply = self._store.call("find_calls", {**search, "cursor": cursor})
            cursor = reply["cursor"]
            yield from reply["ids"]
            while reply["unread"]:
                reply = self._store.call("find_calls", {**search, "ids": reply["unread"]})
                yield from reply["ids"]
            if cursor == "0":
                return

    def _calls(self, arguments: Record) -> list[Record]:
        return _dated(self._store.call("describe_calls", arguments), "calls")

    def _limits(self, ids: Iterable[str]) -> Iterator[Record]:
        for batch in in_batches(ids):
            yield from _dated(self._store.call("describe_limits", {"ids": batch}), "limits")

    def _command(self, name: str, key: str, *arguments: object) -> Any:
        with self._store.explaining():
            return self._store.client.execute_command(name, self._store.key(key), *arguments)

    def _range(self, key: str, offset: int = 0, size: int = _BATCH) -> Iterator[str]:
        for start in itertools.count(offset, size):
            members = self._command("ZRANGE", key, start, start + size - 1)
            yield from map(bytes.decode, members)
            if len(members) < size:
                return

    def _scan(self, name: str, key: str, *options: str) -> Iterator[str]:
        cursor = 0
        while True:
            cursor, found = self._command(name, key, cursor, *options, "COUNT", 1000)
            # ZSCAN gives pairs, and HSCAN a dict.
            yield from ((entry[0] if name == "ZSCAN" else entry).decode() for entry in found)
            if cursor == 0:
                return


def _dated(reply: Record, field: str) -> list[Record]:
    return [{**record, "now": reply["now"]} for record in reply[field]]


def _without_repeats(ids: Iterable[str]) -> Iterator[str]:
    seen = set()
    for limit_id in ids:
        if limit_id not in seen:
            seen.add(limit_id)
            yield limit_id


def in_batches(ids: Iterable[_T], size: int = _BATCH) -> Iterator[list[_T]]:
    remaining = iter(ids)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
