"""Which faults come, in what order, and the threads that carry them out."""

import threading
import time

from tests.chaos import journal
from tests.chaos.machines import Link, Machine

#: How often each fault comes, relative to the others.
WEIGHTS = {
    "kill_child": 4,
    "kill_worker": 2,
    "stop_warm": 1,
    "stop_cold": 1,
    "freeze": 2,
    "cut_link": 2,
    "stall_link": 1,
    "delay_replies": 1,
    "drop_replies": 3,
    "cancel_consumer": 2,
    "poison_worker": 1,
    "restart_store": 1,
    "store_outage": 0.5,
    "wipe_store": 0.3,
    "flush_scripts": 1,
    "restart_broker": 1,
}
#: These are given the load, in place of a number of seconds.
_WITH_LOAD = ("poison_worker", "store_outage", "wipe_store")


def plan_faults(random, count, machines, sender, servers, lease):
    """Return `count` triples of kind, target and seconds, which start with one of each kind."""
    kinds = random.sample(list(WEIGHTS), len(WEIGHTS))
    kinds += random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    plan = []
    for kind in kinds[:count]:
        able = [target for target in (*machines, sender, servers) if hasattr(target, kind)]
        if kind == "kill_child":
            able = [machine for machine in able if machine.pool == "prefork"]
        seconds = lease * random.choice([0.1, 0.3, 0.7, 1.1, 1.8])
        plan.append((kind, random.choice(able), seconds))
    return plan


class Saboteur:
    """Runs faults side by side, but one at a time on each target."""

    def __init__(self, load):
        self._load = load
        self._threads = {}

    @property
    def is_at_work(self):
        return any(map(self.is_busy, self._threads))

    def is_busy(self, target):
        return target in self._threads and self._threads[target].is_alive()

    def can_strike(self, kind, target, _seconds):
        return not (self.is_at_work if kind == "wipe_store" else self.is_busy(target))

    def strike(self, kind, target, seconds):
        self._threads[target] = threading.Thread(target=self._run, args=(kind, target, seconds))
        self._threads[target].start()
        # A wipe comes alone, so that it is plain which calls it may have cost.
        if kind == "wipe_store":
            self.join()

    def revive(self, machines):
        for machine in machines:
            if not self.is_busy(machine) and not machine.worker.alive:
                self.strike("crash", machine, 0)

    def join(self):
        for thread in self._threads.values():
            thread.join()

    def _run(self, kind, target, seconds):
        worker = target.worker if isinstance(target, Machine) else None
        since = time.monotonic()
        try:
            getattr(target, kind)(self._load if kind in _WITH_LOAD else seconds)
        except Exception as error:
            journal.write("trouble", what=f"{kind} on {worker and worker.name}: {error!r:.300}")
            if worker:
                target.kill_worker(seconds)
        reaches = worker.name if worker else "sender" if isinstance(target, Link) else None
        journal.write("fault", kind=kind, worker=reaches, since=since)
