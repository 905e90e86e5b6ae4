"""1,000 items through two no-op stages, against plain Celery chains, with results and without."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from celery import chain

from benchmarks.figures import Effort, Figure, ratios
from benchmarks.testbed import Burst, Testbed, open_testbed
from celery_antflow import Pipeline, Stage

CHAINS, PIPELINE = "chains, results fetched", "a pipeline, with a result backend"
BARE_CHAINS, BARE_PIPELINE = "chains that keep no results", "a pipeline, with no result backend"


def run_chains(bed: Testbed, count: int) -> list[Any]:
    echo = bed.app.tasks["echo"]
    results = [chain(echo.s(n), echo.s()).delay() for n in range(count)]
    return [result.get(timeout=300) for result in results]


def run_bare_chains(bed: Testbed, count: int) -> list[Any]:
    bed.journal.clear()
    for n in range(count):
        chain(bed.app.tasks["echo"].s(n), bed.app.tasks["noop"].s()).delay()
    return sorted(entry.number for entry in bed.journal.wait_for(count))


def run_pipeline(bed: Testbed, count: int) -> list[Any]:
    echo = bed.app.tasks["echo"]
    pipeline = Pipeline([Stage(name, workers=100, tasks=[echo]) for name in ("one", "two")])
    return [result.value for result in pipeline.run(range(count))]


def timed(work: Callable[[Testbed, int], list[Any]], bed: Testbed, count: int) -> Burst:
    before, began = bed.cpu_seconds() | {"client": time.process_time()}, time.monotonic()
    values = work(bed, count)
    seconds = time.monotonic() - began
    after = bed.cpu_seconds() | {"client": time.process_time()}
    if values != list(range(count)):
        raise RuntimeError("Not every item came back with its value.")
    return Burst(count / seconds, {who: (after[who] - before[who]) / count * 1e6 for who in after})


def measure(effort: Effort) -> Iterator[Figure]:
    count = effort.calls(1000)
    with (
        open_testbed("antflow", has_backend=True) as ours,
        open_testbed("stock", has_backend=True) as stock,
        open_testbed("antflow") as bare_ours,
        open_testbed("stock") as bare_stock,
    ):
        bursts = effort.interleave(
            {
                CHAINS: functools.partial(timed, run_chains, stock, count),
                PIPELINE: functools.partial(timed, run_pipeline, ours, count),
                BARE_CHAINS: functools.partial(timed, run_bare_chains, bare_stock, count),
                BARE_PIPELINE: functools.partial(timed, run_pipeline, bare_ours, count),
            }
        )
    rates = {name: [burst.rate for burst in rounds] for name, rounds in bursts.items()}
    for pipeline, chains, target in ((PIPELINE, CHAINS, 1.2), (BARE_PIPELINE, BARE_CHAINS, 1.1)):
        against = ratios(rates[pipeline], rates[chains])
        yield Figure(f"A pipeline, against {chains}", against, "times", ("at least", target))
    for name, rounds in bursts.items():
        is_ours = name in {PIPELINE, BARE_PIPELINE}
        yield Figure(f"Two no-op stages: {name}", rates[name], "items/s", is_ours=is_ours)
        for spender in rounds[0].cpu:
            spent = [burst.cpu[spender] for burst in rounds]
            yield Figure(f"CPU of {spender}: {name}", spent, "µs")
