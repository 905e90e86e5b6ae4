"""The CPU time of a Redis that is the store and nothing else."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from benchmarks.figures import Effort, Figure
from benchmarks.testbed import Testbed, open_testbed
from celery_antflow import control


def park_and_release(task: str, limit: str, bed: Testbed, count: int) -> None:
    control.pause(limit, app=bed.app)
    bed.send(task, [()] * count)
    bed.wait_until_queue_is_empty()
    bed.journal.clear()
    control.resume(limit, app=bed.app)
    bed.journal.wait_for(count)


Work = Callable[[Testbed, int], object]
WORK: dict[str, Work] = {
    "finds room at once": lambda bed, count: bed.drain("roomy", count),
    "is parked, then released with many others": functools.partial(
        park_and_release, "roomy", "task:roomy"
    ),
    "is parked behind a mutex, then handed over alone": functools.partial(
        park_and_release, "in_line", "mutex:line"
    ),
}


def cpu_seconds(bed: Testbed) -> float:
    used = bed.store.client.info("cpu")
    return float(used["used_cpu_user"] + used["used_cpu_sys"])


def microseconds_a_call(work: Work, bed: Testbed, count: int) -> float:
    before = cpu_seconds(bed)
    work(bed, count)
    return (cpu_seconds(bed) - before) / count * 1e6


def measure(effort: Effort) -> Iterator[Figure]:
    count = effort.calls(1000)
    with open_testbed("antflow", has_own_store=True) as bed:
        costs = effort.interleave(
            {
                f"a call that {name}": functools.partial(microseconds_a_call, work, bed, count)
                for name, work in WORK.items()
            }
        )
    for label, values in costs.items():
        yield Figure(f"Store CPU: {label}", values, "µs")
        yield Figure(f"One core carries: {label}", [1e6 / cost for cost in values], "calls/s")
