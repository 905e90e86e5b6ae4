"""200 calls of 20 ms behind one mutex, and a plain task sent right after them."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.apps.stock import TOKENS
from benchmarks.figures import Effort, Figure, ratios
from benchmarks.journal import median_gap_ms
from benchmarks.peers import Peer
from benchmarks.peers.docket import open_docket
from benchmarks.testbed import Testbed, open_testbed

OURS = "celery_antflow"
PEERS = {"blpop": "blocking BLPOP", "lock": "blocking redis-py Lock", "retry": "try, then retry"}
DOCKET = "Docket, without Celery"
# No peer: it shows what Celery itself takes to hear of one call's end and start the next.
FLOOR = "one process, no lock"


class Outcome(NamedTuple):
    rate: float
    plain_wait: float
    worst_jump: float
    hand_over: float


def contend(bed: Testbed | Peer, task: str, count: int) -> Outcome:
    bed.journal.clear()
    began = time.monotonic()
    bed.send(task, [(number,) for number in range(count)])
    plain_sent = time.monotonic()
    bed.send("plain", [()])
    entries = bed.journal.wait_for(count + 1)
    (plain,) = (entry for entry in entries if entry.number < 0)
    entries.remove(plain)
    if any(later.start < earlier.end for earlier, later in itertools.pairwise(entries)):
        raise RuntimeError(f"Two calls of {task} held the mutex at once.")
    return Outcome(
        count / (entries[-1].end - began),
        (plain.start - plain_sent) * 1000,
        max(entry.number - place for place, entry in enumerate(entries)),
        median_gap_ms(entries),
    )


def measure(effort: Effort) -> Iterator[Figure]:
    run = functools.partial(contend, count=effort.calls(200))
    with (
        open_testbed("antflow") as ours,
        open_testbed("stock") as stock,
        open_testbed("stock", workers=1, processes=1) as lone,
        open_docket("--concurrency", "4", workers=2) as docket,
    ):
        # Until then the sender does not know its tasks, and would use the broker.
        ours.app.finalize()
        stock.store.client.rpush(TOKENS, "token")
        outcomes = effort.interleave(
            {OURS: functools.partial(run, ours, "mutex")}
            | {name: functools.partial(run, stock, task) for task, name in PEERS.items()}
            | {DOCKET: functools.partial(run, docket, "mutex")}
            | {FLOOR: functools.partial(run, lone, "unguarded")}
        )
    rates, waits, jumps, gaps = (
        {name: [getattr(each, field) for each in rounds] for name, rounds in outcomes.items()}
        for field in Outcome._fields
    )
    for name in outcomes:
        yield Figure(f"Through one mutex: {name}", rates[name], "calls/s", is_ours=name == OURS)
    for name in (*PEERS.values(), DOCKET):
        target = ("at least", 0.95) if name == PEERS["blpop"] else ("over", 1)
        against = ratios(rates[OURS], rates[name])
        yield Figure(f"Our rate against it: {name}", against, "times", target)
    for name in (OURS, PEERS["blpop"], DOCKET, FLOOR):
        yield Figure(f"Hand-over: {name}", gaps[name], "ms")
    for name in outcomes:
        yield Figure(f"A plain task waits: {name}", waits[name], "ms", is_ours=name == OURS)
    for name in outcomes:
        yield Figure(f"Worst jump in the line: {name}", jumps[name], "places")
