"""Calls of 100,000 tenants wait for a semaphore under `fair`, against those of 1,000 tenants."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

from celery import Celery

from benchmarks.figures import Effort, Figure, ratios
from celery_antflow import apps
from celery_antflow.limits.fairness import Share
from celery_antflow.limits.needs import Need, Plan
from celery_antflow.store import protocol, records
from tests.harness import RedisServer
from tests.workers.monitor.parking import Gate

NEEDS = (Need("semaphore", "db", 4),)
BATCH = 100


class Line:
    """A store with a waiting call for each tenant. No task runs, since the store is measured."""

    def __init__(self, stack: contextlib.ExitStack, tenants: int, *, is_fair: bool) -> None:
        self._server = stack.enter_context(RedisServer())
        app = Celery(broker=self._server.url, set_as_current=False, fixups=[])
        stack.callback(apps.forget, app)
        self._gate, self._is_fair = Gate(app), is_fair
        self._numbers = itertools.count()
        for start in range(0, tenants, BATCH):
            calls = [self._call() for _ in range(min(BATCH, tenants - start))]
            self._gate.exchange(*[b"message"] * len(calls), enter=calls)

    def microseconds_for_a_call(self, count: int) -> float:
        """In each exchange one call enters, one starts and one ends."""
        before = self._cpu_seconds()
        for _ in range(count):
            running = self._gate.running
            done = [
                {"id": it["id"], "token": it["token"], "how": "done"} for it in running.values()
            ]
            running.clear()
            self._gate.exchange(b"message", enter=[self._call()], leave=done, slots=1)
            if not running:
                raise RuntimeError("No call has started.")
        return (self._cpu_seconds() - before) / count * 1e6

    def _call(self) -> protocol.CallRecord:
        name = str(next(self._numbers))
        share = Share(name, 1) if self._is_fair else None
        plan = records.plan_record(Plan(NEEDS, share=share))
        route = records.route("default", "celery")
        return {"id": name, "task_id": name, "name": "export", "route": route, "tags": [], **plan}

    def _cpu_seconds(self) -> float:
        used = self._server.client.info("cpu")
        return float(used["used_cpu_user"] + used["used_cpu_sys"])


def measure(effort: Effort) -> Iterator[Figure]:
    few, many, count = effort.calls(1000), effort.calls(100_000), effort.calls(1000)
    with contextlib.ExitStack() as stack:
        lines = {
            "without `fair`": Line(stack, few, is_fair=False),
            "few tenants": Line(stack, few, is_fair=True),
            "many tenants": Line(stack, many, is_fair=True),
        }
        costs = effort.interleave(
            {
                name: functools.partial(line.microseconds_for_a_call, count)
                for name, line in lines.items()
            }
        )
    for name, values in costs.items():
        yield Figure(f"Store CPU for a call: {name}", values, "µs")
    growth = ratios(costs["many tenants"], costs["few tenants"])
    # The bound is the ratio of the two logarithms.
    yield Figure("Many tenants against few", growth, "times", ("at most", 1.67))
