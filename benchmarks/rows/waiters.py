"""5,000 coroutines in one process each send a call with `adelay`, and wait for it with `aget`.

The workers are suspended until all of them wait.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from benchmarks.figures import Effort, Figure
from benchmarks.testbed import Testbed, open_testbed
from celery_antflow import aget

_TICK_SECONDS = 0.001
# A web server too starts only so many handlers in one turn of its loop.
_ARRIVALS_IN_ONE_TURN = 100


class Cost(NamedTuple):
    threads: int
    connections: int
    longest_block: float


def measure(effort: Effort) -> Iterator[Figure]:
    with open_testbed("antflow", has_backend=True) as bed:
        client = psutil.Process()
        threads, connections = client.num_threads(), len(client.net_connections())
        costs = [asyncio.run(wait(bed, effort.calls(5000))) for _ in range(effort.rounds)]
    yield Figure("Threads added", [each.threads - threads for each in costs], "", ("at most", 5))
    added = [each.connections - connections for each in costs]
    yield Figure("Connections added", added, "", ("at most", 5))
    blocks = [each.longest_block * 1000 for each in costs]
    yield Figure("Longest block of the loop", blocks, "ms", ("at most", 50))


async def wait(bed: Testbed, count: int) -> Cost:
    task, client = bed.app.tasks["echo"], psutil.Process()
    workers = [psutil.Process(worker.pid) for worker in bed.workers]
    sent, longest_block = 0, 0.0

    async def tick() -> None:
        nonlocal longest_block
        while True:
            began = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            longest_block = max(longest_block, time.monotonic() - began - _TICK_SECONDS)

    async def ask(number: int) -> None:
        nonlocal sent
        result = await task.adelay(number)
        sent += 1
        if (value := await aget(result, timeout=600)) != number:
            raise RuntimeError(f"Call {number} gave {value!r}.")

    ticker, calls = asyncio.create_task(tick()), []
    try:
        for worker in workers:
            worker.suspend()
        for number in range(count):
            calls.append(asyncio.create_task(ask(number)))
            if number % _ARRIVALS_IN_ONE_TURN == 0:
                await asyncio.sleep(0)
        # A call that ends now has failed, and is awaited below.
        while sent < count and not calls[sent].done():
            await asyncio.wait([calls[sent]], timeout=0.25)
        threads, connections = client.num_threads(), len(client.net_connections())
    finally:
        for worker in workers:
            worker.resume()
    for call in calls:
        await call
    ticker.cancel()
    return Cost(threads, connections, longest_block)
