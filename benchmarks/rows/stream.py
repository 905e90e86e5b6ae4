"""10,000 items of 2 KiB, streamed from a generator through two no-op stages."""

from __future__ import annotations

import time
from collections.abc import Iterator

import psutil

from benchmarks.figures import Effort, Figure
from benchmarks.testbed import open_testbed
from celery_antflow import Pipeline, Stage


def measure(effort: Effort) -> Iterator[Figure]:
    count, client = effort.calls(10_000), psutil.Process()
    with open_testbed("antflow", workers=1) as bed:
        echo = bed.app.tasks["echo"]
        pipeline = Pipeline([Stage(name, workers=8, tasks=[echo]) for name in ("one", "two")])
        began, memory = time.monotonic(), []
        for number, result in enumerate(pipeline.stream(f"{n:2048}" for n in range(count))):
            if result.value != result.item:
                raise RuntimeError(f"Item {result.index} failed: {result.error}")
            if number == 0:
                first = time.monotonic() - began
            if (number + 1) % (count // 10) == 0:
                memory.append(client.memory_info().rss / 2**20)
        seconds = time.monotonic() - began
    yield Figure("First result, as a share of the run", [100 * first / seconds], "%", ("under", 1))
    yield Figure("First result", [first * 1000], "ms")
    growth = max(memory) - memory[0]
    yield Figure("Growth of the client after the first tenth", [growth], "MiB", ("under", 2))
    yield Figure("Rate", [count / seconds], "items/s")
