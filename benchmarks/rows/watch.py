"""10,000 remote jobs of 6 s, watched 500 at a time by 4 processes that poll every 3 s."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

from benchmarks.apps.antflow import JOB_SECONDS
from benchmarks.figures import Effort, Figure
from benchmarks.testbed import open_testbed
from celery_antflow import Pipeline, Stage


def measure(effort: Effort) -> Iterator[Figure]:
    count, places = effort.calls(10_000), 500
    with open_testbed("antflow", workers=1) as bed:
        echo, submit, poll = (bed.app.tasks[name] for name in ("echo", "submit", "poll"))
        pipeline = Pipeline(
            [
                Stage("upload", workers=2, tasks=[echo]),
                Stage("watch", workers=places, tasks=[submit, poll], pull=True, call_concurrency=5),
            ]
        )
        before, began = bed.cpu_seconds() | {"client": time.process_time()}, time.monotonic()
        results = pipeline.run(range(count))
        seconds = time.monotonic() - began
        after = bed.cpu_seconds() | {"client": time.process_time()}
    if sum(result.is_success for result in results) != count:
        raise RuntimeError("Not every job was watched to its end.")
    ideal = math.ceil(count / places) * JOB_SECONDS
    yield Figure(
        f"Time, against the ideal of {ideal} s", [seconds / ideal], "times", ("at most", 1.25)
    )
    for spender, spent in after.items():
        yield Figure(f"CPU for a job: {spender}", [(spent - before[spender]) / count * 1000], "ms")
