"""The CPU time of a Redis that is the store and nothing else, for each call."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from benchmarks.figures import Effort, Figure
from benchmarks.rows.throughput import drain_parked
from benchmarks.testbed import Testbed, open_testbed
from celery_antflow import control


def through_mutex(bed: Testbed, count: int) -> None:
    """The dearest way: every call is parked, and then has a script of its own."""
    control.pause("mutex:line", app=bed.app)
    bed.send("in_line", [()] * count)
    bed.wait_until_queue_is_empty()
    bed.journal.clear()
    control.resume("mutex:line", app=bed.app)
    bed.journal.wait_for(count)


def measure(effort: Effort) -> Iterator[Figure]:
    count = effort.calls(1000)
    with open_testbed("antflow", has_own_store=True) as bed:

        def cpu_seconds() -> float:
            used = bed.store.client.info("cpu")
            return float(used["used_cpu_user"] + used["used_cpu_sys"])

        def cost_of(work: Callable[[], object]) -> float:
            before = cpu_seconds()
            work()
            return (cpu_seconds() - before) / count * 1e6

        costs = effort.interleave(
            {
                "limit never full": lambda: cost_of(lambda: bed.drain("roomy", count)),
                "parked, limit raised": lambda: cost_of(lambda: drain_parked(bed, count)),
                "parked behind a mutex": lambda: cost_of(lambda: through_mutex(bed, count)),
            }
        )
    for name, values in costs.items():
        yield Figure(f"Store CPU for a call: {name}", values, "µs")
    for name, values in costs.items():
        yield Figure(
            f"So one Redis core carries: {name}", [1e6 / cost for cost in values], "calls/s"
        )
