"""One thread sends no-op calls to the store, against stock Celery sending to a Redis broker.

Our task has a limit that is never full. The worker is suspended meanwhile.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from celery import group

from benchmarks.figures import Effort, Figure, ratios
from benchmarks.testbed import Burst, Testbed, open_testbed, suspended

Way = Callable[[Any, int], object]

STOCK, STOCK_GROUP = "stock Celery, delay()", "stock Celery, a group"
DELAY, MANY, GROUP = "to the store, delay()", "to the store, delay_many()", "to the store, a group"
TARGETS = {DELAY: 0.9, MANY: 2}


def one_by_one(task: Any, count: int) -> None:
    for number in range(count):
        task.delay(number)


def all_at_once(task: Any, count: int) -> None:
    task.delay_many((number,) for number in range(count))


def as_a_group(task: Any, count: int) -> None:
    group([task.s(number) for number in range(count)]).delay()


def send(way: Way, bed: Testbed, task: str, count: int) -> Burst:
    def cpu_seconds() -> dict[str, float]:
        used = bed.store.client.info("cpu")
        redis = used["used_cpu_user"] + used["used_cpu_sys"]
        return {"the sender": time.process_time(), "Redis": redis}

    bed.journal.clear()
    with suspended(bed.workers):
        before, began = cpu_seconds(), time.monotonic()
        way(bed.app.tasks[task], count)
        seconds, after = time.monotonic() - began, cpu_seconds()
    bed.journal.wait_for(count)
    return Burst(count / seconds, {who: (after[who] - before[who]) / count * 1e6 for who in after})


def measure(effort: Effort) -> Iterator[Figure]:
    timed = functools.partial(send, count=effort.calls(500))
    with open_testbed("antflow", workers=1) as ours, open_testbed("stock", workers=1) as stock:
        bursts = effort.interleave(
            {
                STOCK: lambda: timed(one_by_one, stock, "noop"),
                STOCK_GROUP: lambda: timed(as_a_group, stock, "noop"),
                DELAY: lambda: timed(one_by_one, ours, "sent"),
                MANY: lambda: timed(all_at_once, ours, "sent"),
                GROUP: lambda: timed(as_a_group, ours, "sent"),
            },
            times=3,
        )
    rates = {name: [burst.rate for burst in rounds] for name, rounds in bursts.items()}
    for name, values in rates.items():
        yield Figure(f"Sending: {name}", values, "calls/s")
    for name in list(rates)[1:]:
        against, bound = ratios(rates[name], rates[STOCK]), TARGETS.get(name)
        target = ("at least", bound) if bound else None
        yield Figure(f"Against stock delay(): {name}", against, "times", target)
    for name, rounds in bursts.items():
        for spender in rounds[0].cpu:
            spent = [burst.cpu[spender] for burst in rounds]
            yield Figure(f"CPU of {spender}: {name}", spent, "µs")
