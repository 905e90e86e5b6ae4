"""One worker empties a backlog of no-op calls, beside stock Celery and three other task queues.

The worker is suspended while the backlog is sent. Ours have a limit that is never full.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import psutil

from benchmarks.figures import Effort, Figure, ratios
from benchmarks.peers import Peer
from benchmarks.peers.docket import open_docket
from benchmarks.peers.dramatiq import open_dramatiq
from benchmarks.peers.taskiq import open_taskiq
from benchmarks.testbed import Burst, Testbed, open_testbed, suspended, time_burst

STOCK, PREFORK = "stock Celery", "from the store, on prefork"
ASYNCIO, BATCHES = "from the store, on the asyncio pool", "from the store, in batches of 100"
PEERS = {"Dramatiq": open_dramatiq, "Taskiq": open_taskiq, "Docket": open_docket}
TARGETS = {ASYNCIO: 1.5, BATCHES: 4}
# An idle Dramatiq sleeps for up to this long between looks at its queue.
_LONGEST_SLEEP = 1


def cpu_seconds(bed: Testbed | Peer) -> dict[str, float]:
    worker = psutil.Process(bed.workers[0].pid)
    processes = [worker, *worker.children(recursive=True)]
    return {
        "the worker": sum(sum(process.cpu_times()[:2]) for process in processes),
        "Redis": sum(psutil.Process(bed.store.process.pid).cpu_times()[:2]),
    }


def fill_and_drain(bed: Testbed | Peer, task: str, count: int, pause: float) -> Burst:
    with suspended(bed.workers) as resume:
        awake_at = time.monotonic() + pause
        if isinstance(bed, Testbed) and task != "plain":
            bed.app.tasks[task].delay_many([(number,) for number in range(count)])
        else:
            bed.send(task, [()] * count)
        time.sleep(max(awake_at - time.monotonic(), 0))
        return time_burst(resume, count, bed.journal, functools.partial(cpu_seconds, bed))


def measure(effort: Effort) -> Iterator[Figure]:
    drain = functools.partial(
        fill_and_drain, count=effort.calls(2000), pause=_LONGEST_SLEEP * min(effort.scale, 1)
    )
    with contextlib.ExitStack() as stack:
        stock = stack.enter_context(open_testbed("stock", workers=1))
        prefork = stack.enter_context(open_testbed("antflow", workers=1))
        on_loop = stack.enter_context(open_testbed("coroutines", workers=1, processes=100))
        contenders: dict[str, Callable[[], Burst]] = {
            STOCK: functools.partial(drain, stock, "plain"),
            PREFORK: functools.partial(drain, prefork, "sent"),
            ASYNCIO: functools.partial(drain, on_loop, "sent"),
            BATCHES: functools.partial(drain, prefork, "batched"),
        }
        for name, open_peer in PEERS.items():
            contenders[name] = functools.partial(drain, stack.enter_context(open_peer()), "plain")
        bursts = effort.interleave(contenders, times=2)
    rates = {name: [burst.rate for burst in rounds] for name, rounds in bursts.items()}
    for name, values in rates.items():
        is_ours = name in {PREFORK, ASYNCIO, BATCHES}
        yield Figure(f"A backlog on one worker: {name}", values, "calls/s", is_ours=is_ours)
    for name in list(rates)[1:]:
        against, bound = ratios(rates[name], rates[STOCK]), TARGETS.get(name)
        target = ("at least", bound) if bound else None
        yield Figure(f"Against stock Celery: {name}", against, "times", target)
    for name in PEERS:
        against = ratios(rates[PREFORK], rates[name])
        lead = None if name == "Taskiq" else ("over", 1)
        yield Figure(f"Ours on prefork against it: {name}", against, "times", lead)
    for name, rounds in bursts.items():
        for spender in rounds[0].cpu:
            spent = [burst.cpu[spender] for burst in rounds]
            yield Figure(f"CPU of {spender}: {name}", spent, "µs")
