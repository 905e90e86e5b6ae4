"""No-op tasks, against stock Celery emptying a full queue."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.figures import Effort, Figure, ratios
from benchmarks.testbed import Burst, Testbed, open_testbed
from celery_antflow import control

STOCK = "stock Celery"
PLAIN, ROOMY, PARKED = "plain, package installed", "limit never full", "parked, limit raised"
TARGETS = {PLAIN: 0.98, ROOMY: 0.85, PARKED: 1.2}


def drain_parked(bed: Testbed, count: int) -> Burst:
    control.set_limit("task:roomy", 0, app=bed.app)
    bed.send("roomy", [()] * count)
    bed.wait_until_queue_is_empty()
    return bed.time_burst(lambda: control.reset_limit("task:roomy", app=bed.app), count)


def measure(effort: Effort) -> Iterator[Figure]:
    count = effort.calls(1000)
    with open_testbed("antflow") as ours, open_testbed("stock") as stock:
        bursts = effort.interleave(
            {
                STOCK: lambda: stock.drain("plain", count),
                PLAIN: lambda: ours.drain("plain", count),
                ROOMY: lambda: ours.drain("roomy", count),
                PARKED: lambda: drain_parked(ours, count),
            },
            # Many short rounds, since a shared machine's speed changes within seconds.
            times=5,
        )
    rates = {name: [burst.rate for burst in rounds] for name, rounds in bursts.items()}
    for name, values in rates.items():
        yield Figure(f"No-op tasks: {name}", values, "calls/s", is_ours=name != STOCK)
    for name, target in TARGETS.items():
        against_stock = ratios(rates[name], rates[STOCK])
        yield Figure(f"Against stock Celery: {name}", against_stock, "times", ("at least", target))
    for name, rounds in bursts.items():
        for spender in rounds[0].cpu:
            spent = [burst.cpu[spender] for burst in rounds]
            yield Figure(f"CPU of {spender}: {name}", spent, "µs")
