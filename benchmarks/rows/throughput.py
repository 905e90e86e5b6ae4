"""No-op tasks, against stock Celery emptying a full queue."""

from __future__ import annotations

import time
from collections.abc import Iterator

from benchmarks.figures import Effort, Figure, ratios
from benchmarks.testbed import Testbed, open_testbed
from celery_antflow import control

STOCK = "stock Celery"
PLAIN, ROOMY, PARKED = "plain, package installed", "limit never full", "parked, limit raised"
TARGETS = {PLAIN: 0.95, ROOMY: 0.85, PARKED: 1.2}


def parked_rate(bed: Testbed, count: int) -> float:
    control.set_limit("task:roomy", 0, app=bed.app)
    bed.send("roomy", [()] * count)
    bed.wait_until_queue_is_empty()
    bed.journal.clear()
    began = time.monotonic()
    control.reset_limit("task:roomy", app=bed.app)
    return count / (bed.journal.wait_for(count)[-1].end - began)


def measure(effort: Effort) -> Iterator[Figure]:
    count = effort.calls(1500)
    with open_testbed("antflow") as ours, open_testbed("stock") as stock:
        rates = effort.interleave(
            {
                STOCK: lambda: stock.drain_rate("plain", count),
                PLAIN: lambda: ours.drain_rate("plain", count),
                ROOMY: lambda: ours.drain_rate("roomy", count),
                PARKED: lambda: parked_rate(ours, count),
            },
            # Many short rounds, since a shared machine's speed changes within seconds.
            times=3,
        )
    for name, target in TARGETS.items():
        against_stock = ratios(rates[name], rates[STOCK])
        yield Figure(f"Against stock Celery: {name}", against_stock, "times", ("at least", target))
    for name, values in rates.items():
        yield Figure(f"No-op tasks: {name}", values, "calls/s", is_ours=name != STOCK)
