"""Reads the totals of `lua/inspect/ledger.lua`, at a cost that does not grow with the keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from celery_antflow.store.counters import read_counters
from celery_antflow.store.overview import Overview, Record, in_batches
from celery_antflow.store.store import Store

_FAMILIES_IN_A_SCRIPT = 25


@dataclass(frozen=True)
class FamilyTotals:
    """The sums over a family's keys. A limit that has no keys is a family of one."""

    #: `<kind>:*` stands for all the families that came too late to get a name of their own.
    name: str
    keys: int
    size: float
    used: float
    holders: int
    waiting: int
    #: Seconds for which the head of its slowest line has waited.
    longest_wait: float | None
    #: Whether an operator has paused the family or any of its keys.
    paused: bool
    #: What its adaptive rates admit now, if it has any.
    current_rate: float | None


def read_families(store: Store, *, include_idle: bool = False) -> list[FamilyTotals]:
    """Return the families that are in use or overridden, longest wait first.

    `include_idle` adds those that were in use earlier, for as long as the store keeps counters.
    """
    counters = read_counters(store)
    overridden = list(Overview(store).overridden())
    paused = {_label_of(limit) for limit in overridden if limit.get("paused")}
    always_shown = set(map(_label_of, overridden))
    with store.explaining():
        counted: Any = store.client.hkeys(store.key("families"))
    labels = {*counters.labels, *map(bytes.decode, counted), *always_shown}
    found = []
    for batch in in_batches(sorted(labels), _FAMILIES_IN_A_SCRIPT):
        reply = store.call("describe_families", {"labels": batch})
        found += [_totals(it, reply["now"], it["label"] in paused) for it in reply["families"]]
    shown = (it for it in found if include_idle or it.keys or it.name in always_shown)
    return sorted(shown, key=lambda it: (it.longest_wait is None, -(it.longest_wait or 0)))


def _label_of(limit: Record) -> str:
    return str(limit.get("label") or limit.get("family") or limit["id"])


def _totals(family: Record, now: float, is_paused: bool) -> FamilyTotals:
    return FamilyTotals(
        name=family["label"],
        keys=round(family.get("keys", 0)),
        size=round(family.get("size", 0), 3),
        used=round(family.get("used", 0), 3),
        holders=family.get("holders", 0),
        waiting=family.get("waiting", 0),
        longest_wait=max(0, now - family["since"]) / 1000 if "since" in family else None,
        paused=is_paused,
        current_rate=round(family["rate"], 3) if "rate" in family else None,
    )
