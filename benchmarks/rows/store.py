"""The CPU time of a Redis that is the store and nothing else, against the last release."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from benchmarks.figures import Effort, Figure, ratios
from benchmarks.testbed import Testbed, open_testbed


def park_and_release(task: str, limit: str, bed: Testbed, count: int) -> None:
    bed.steer("pause", limit)
    bed.send(task, [()] * count)
    bed.wait_until_queue_is_empty()
    bed.journal.clear()
    bed.steer("resume", limit)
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
    with (
        open_testbed("portable", has_own_store=True) as ours,
        open_testbed("portable", has_own_store=True, is_released=True) as released,
    ):
        for name, work in WORK.items():
            cost_on = functools.partial(microseconds_a_call, work, count=count)
            now, before = effort.interleave(
                {
                    "ours": functools.partial(cost_on, ours),
                    "released": functools.partial(cost_on, released),
                }
            ).values()
            label = f"a call that {name}"
            yield Figure(f"Store CPU: {label}", now, "µs")
            against = ratios(now, before)
            yield Figure(f"Against the last release: {label}", against, "times", ("at most", 0.6))
            yield Figure(f"One core carries: {label}", [1e6 / cost for cost in now], "calls/s")
