"""A throttle of 200 a second before a service that allows 20, then 10, then 20 again."""

from __future__ import annotations

import time
from collections.abc import Iterator

from benchmarks.apps.callers import LIMITS
from benchmarks.figures import Effort, Figure
from benchmarks.service import Request, Service, SlidingWindow, TokenBucket
from benchmarks.testbed import open_testbed

PHASES = {"at first": 20, "once halved": 10, "once doubled": 20}
SERVICES = {"token bucket": TokenBucket, "sliding window": SlidingWindow}
SETTLING_SECONDS = MEASURED_SECONDS = 15
CALLERS = 8


def measure(effort: Effort) -> Iterator[Figure]:
    settling, measured = (s * min(effort.scale, 1) for s in (SETTLING_SECONDS, MEASURED_SECONDS))
    # The contenders use little CPU, so they run side by side, each on an account of its own.
    contenders = {
        f"{kind}-{number}": (kind, name) for number, name in enumerate(SERVICES) for kind in LIMITS
    }
    accounts = {account: SERVICES[name]() for account, (_, name) in contenders.items()}
    service = Service(accounts, PHASES["at first"])
    ends = {}
    with service.running(), open_testbed("callers") as bed:
        for account, (kind, _) in contenders.items():
            bed.send(kind, [(service.server_port, account)] * CALLERS)
        for phase, service.rate in PHASES.items():
            time.sleep(settling + measured)
            ends[phase] = time.monotonic()

    def settled(account: str, phase: str) -> list[Request]:
        return [it for it in accounts[account].requests if 0 < ends[phase] - it.at <= measured]

    for account, (kind, name) in contenders.items():
        is_ours, label = kind == "adaptive", f"{kind} rate, {name}"
        for phase, rate in PHASES.items():
            share = sum(it.is_served for it in settled(account, phase)) / measured / rate
            target = ("at least", 0.8) if is_ours else None
            yield Figure(f"Share of the hidden rate {phase}: {label}", [share], target=target)
        requests = [it for phase in PHASES for it in settled(account, phase)]
        refused = 100 * sum(not it.is_served for it in requests) / max(len(requests), 1)
        target = ("at most", 3) if is_ours else None
        yield Figure(f"Requests refused: {label}", [refused], "%", target)
