"""Reads what `lua/inspect/ledger.lua` counts."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from celery_antflow.store.overview import catch_up
from celery_antflow.store.store import Store

_BOUNDS = (0.01, 0.1, 1, 10, 60, 600, 3600, math.inf)


@dataclass
class Waits:
    #: For each bound in seconds, the waits above the bound before it and within this one.
    counts: dict[float, int] = field(default_factory=lambda: dict.fromkeys(_BOUNDS, 0))
    seconds: float = 0


@dataclass
class Counters:
    #: By the limit's family.
    waits: dict[str, Waits]
    lost_leases: int
    #: The families that have been in use.
    labels: set[str]


def read_counters(store: Store) -> Counters:
    catch_up(store)
    with store.explaining():
        fields: Any = store.client.hgetall(store.key("stats"))
    waits: dict[str, Waits] = defaultdict(Waits)
    labels = set()
    for name, count in fields.items():
        what, _, family = name.decode().partition("|")
        if what == "label":
            labels.add(family)
        elif what == "wait_ms":
            waits[family].seconds = int(count) / 1000
        elif family and what.startswith("le"):
            waits[family].counts[float(what[2:]) / 1000] = int(count)
    return Counters(dict(waits), int(fields.get(b"lost_leases", 0)), labels | set(waits))
