"""Reads how many calls lack only a worker, for each route."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from celery_antflow.store.overview import Overview, Record, catch_up
from celery_antflow.store.store import Store


class Backlog(NamedTuple):
    route: str
    calls: int
    #: Seconds for which the oldest of them has lacked a worker.
    longest_wait: float
    #: Whether a live worker consumes the route.
    is_staffed: bool


def backlogs(store: Store) -> Iterator[Backlog]:
    """Yield the backlogs of all routes. One route can have several, which add up."""
    catch_up(store, timers=True)
    # By route, since a scan can return one twice.
    for route, each in {each["route"]: each for each in _ready(store)}.items():
        yield Backlog(route, each["calls"], each["waited"] / 1000, each["staffed"])
    yield from _of_dead_processes(store)


def _ready(store: Store) -> Iterator[Record]:
    cursor = "0"
    while True:
        reply = store.call("describe_queues", {"cursor": cursor})
        yield from reply["routes"]
        if (cursor := reply["cursor"]) == "0":
            return


def _of_dead_processes(store: Store) -> Iterator[Backlog]:
    """Only a live process may take back the calls of a lapsed lease, so these lack a worker too."""
    overview = Overview(store)
    for lease_id, lapsed_for in store.call("lapsed_leases", {})["leases"]:
        for call in overview.calls(overview.ids_of_lease(lease_id)):
            # A `with` block has no queue. What lacks a worker is the first call behind it.
            for stuck in [call] if "route" in call else _first_waiters(overview, call["holds"]):
                if "route" in stuck:
                    yield Backlog(stuck["route"], 1, lapsed_for / 1000, stuck.get("staffed", True))


def _first_waiters(overview: Overview, limit_ids: list[str]) -> Iterator[Record]:
    for limit_id in limit_ids:
        yield from overview.calls(itertools.islice(overview.line_ids(limit_id), 1))
