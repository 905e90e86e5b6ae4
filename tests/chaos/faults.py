"""What can be done to a worker, the store and the broker. Each fault heals before it returns."""

import contextlib
import os
import signal
import subprocess
import threading
import time

import psutil

from tests.chaos import journal
from tests.harness import Proxy

POOL_SIZE = 6


class Machine:
    """A place where one worker runs at a time, with a link of its own to the store."""

    def __init__(self, name, site, store, pool):
        self.name, self._site, self.pool = name, site, pool
        self.proxy = Proxy(store)
        self._generation = 0

    def start(self):
        self._generation += 1
        self.worker = self._site.start_worker(
            "--loglevel=WARNING",
            name=f"{self.name}-{self._generation}",
            pool=self.pool,
            concurrency=POOL_SIZE,
            settings={"antflow_store_url": self.proxy.url},
            wait=False,
        )

    def wait_ready(self):
        self.worker.wait_for_log("chaos worker ready", timeout=120)

    def _replace(self):
        self.worker.kill()
        self.start()
        self.wait_ready()

    def kill_child(self, _):
        # Which child it is cannot be seeded in any useful way: they take calls as they come.
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            for pid in self.worker.child_pids()[:2]:
                os.kill(pid, signal.SIGKILL)

    def crash(self, _):
        """Not a fault that is planned: the worker has ended by itself, and is started again."""
        last_error = self.worker.log.rpartition("Unrecoverable error: ")[2]
        self._replace()
        # Celery 5.7 can die so when a Redis broker goes away, with or without limits.
        is_celerys = last_error.startswith("AttributeError") and "_connparams" in last_error
        assert is_celerys, last_error[-200:]

    def kill_worker(self, _):
        self._replace()

    def stop_warm(self, _):
        self.worker.stop(wait=False)
        self._replace_once_stopped()

    def stop_cold(self, _):
        self.worker.stop_cold(wait=False)
        self._replace_once_stopped()

    def _replace_once_stopped(self):
        try:
            self.worker.wait(120)
        except subprocess.TimeoutExpired:
            # Celery answers this signal with the stack of every thread.
            self.worker.signal(signal.SIGUSR1)
            self.worker.wait_for_log("LOCAL VARIABLES")
            print(f"--- {self.worker.name} would not stop ---\n{self.worker.log[-60_000:]}")
            raise
        self._replace()

    def freeze(self, seconds):
        self.worker.freeze()
        time.sleep(seconds)
        self.worker.thaw()

    def cut_link(self, seconds):
        self.proxy.cut()
        self._heal_after(seconds)

    def stall_link(self, seconds):
        self.proxy.stall()
        self._heal_after(seconds)

    def delay_replies(self, seconds):
        self.proxy.delay(0.1)
        self._heal_after(seconds)

    def drop_replies(self, seconds):
        self.proxy.drop_replies(3, b"EVALSHA")
        self._heal_after(min(seconds, 2))

    def _heal_after(self, seconds):
        time.sleep(seconds)
        self.proxy.heal()


class Servers:
    def __init__(self, store, broker):
        self._store, self._broker = store, broker

    def restart_store(self, seconds):
        self._store.kill()
        time.sleep(seconds / 2)
        self._store.start()

    def flush_scripts(self, _):
        self._store.client.script_flush()

    def restart_broker(self, _):
        self._broker.restart()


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
    "restart_store": 1,
    "flush_scripts": 1,
    "restart_broker": 1,
}


def plan_faults(random, count, machines, servers, lease):
    """Return `count` triples of kind, target and seconds. The first twelve are one of each kind."""
    kinds = random.sample(list(WEIGHTS), len(WEIGHTS))
    kinds += random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    plan = []
    for kind in kinds[:count]:
        able = [m for m in machines if kind != "kill_child" or m.pool == "prefork"]
        target = servers if hasattr(servers, kind) else random.choice(able)
        plan.append((kind, target, lease * random.choice([0.1, 0.3, 0.7, 1.1, 1.8])))
    return plan


class Saboteur:
    """Runs faults side by side, but one at a time on each target."""

    def __init__(self):
        self._threads = {}

    @property
    def is_at_work(self):
        return any(map(self.is_busy, self._threads))

    def is_busy(self, target):
        return target in self._threads and self._threads[target].is_alive()

    def strike(self, kind, target, seconds):
        self._threads[target] = threading.Thread(target=self._run, args=(kind, target, seconds))
        self._threads[target].start()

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
            getattr(target, kind)(seconds)
        except Exception as error:
            journal.write("trouble", what=f"{kind} on {worker and worker.name}: {error!r:.300}")
            if worker:
                target.kill_worker(seconds)
        journal.write("fault", kind=kind, worker=worker and worker.name, since=since)
