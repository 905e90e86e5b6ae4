"""A private Redis with real workers."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import psutil

from benchmarks.apps import CONFIG_VARIABLE, Config, Kind, make_app
from benchmarks.journal import Journal
from celery_antflow import apps
from tests.harness import Process, RedisServer, Worker
from tests.harness.pages import REPOSITORY

QUEUE = "celery"

_CELERY = (sys.executable, "-m", "celery", "-A", "benchmarks.apps.served")


class Burst(NamedTuple):
    #: Calls a second.
    rate: float
    #: Microseconds for each call, by who spent them.
    cpu: dict[str, float]


class Testbed:
    def __init__(
        self, kind: Kind, broker: RedisServer, store: RedisServer, has_backend: bool = False
    ) -> None:
        self.broker, self.store = broker, store
        self.config = Config(kind, broker.url, store.url, str(broker.directory / "journal"))
        self.journal = Journal(self.config.journal_path)
        self.journal.clear()
        self.app = make_app(self.config)
        self.app.conf.result_backend = broker.url if has_backend else None
        self.workers: list[Worker] = []
        self._stager = make_app(self.config._replace(broker_url=f"{broker.url[:-1]}1"))

    def send(self, task: str, arguments: Iterable[tuple[Any, ...]]) -> None:
        _send(self.app, task, arguments)

    def stage(self, task: str, count: int) -> None:
        """Send calls to another database, where no worker sees them until `release`."""
        _send(self._stager, task, [()] * count)

    def release(self) -> None:
        with self.broker.client.pipeline() as commands:
            commands.select(1).move(QUEUE, 0).select(0).execute()

    def drain(self, task: str, count: int) -> Burst:
        """Have the workers empty a full queue."""
        self.stage(task, count)
        return self.time_burst(self.release, count)

    def time_burst(self, start: Callable[[], object], count: int) -> Burst:
        return time_burst(start, count, self.journal, self.cpu_seconds)

    def wait_until_queue_is_empty(self) -> None:
        while self.broker.client.exists(QUEUE, "unacked"):
            self.check()
            time.sleep(0.05)

    def worker_memory(self) -> int:
        """Return the resident bytes of the largest worker's main process."""
        return max(psutil.Process(worker.pid).memory_info().rss for worker in self.workers)

    def cpu_seconds(self) -> dict[str, float]:
        mains = [psutil.Process(worker.pid) for worker in self.workers]
        groups = {
            "main processes": mains,
            "pool processes": [child for main in mains for child in main.children()],
            "Redis": [psutil.Process(self.store.client.info("server")["process_id"])],
        }
        return {name: sum(sum(p.cpu_times()[:2]) for p in group) for name, group in groups.items()}

    def check(self) -> None:
        for worker in self.workers:
            if worker.problems() or not worker.alive:
                raise RuntimeError(f"{worker.name} met an error:\n{worker.log[-5000:]}")

    def _env(self) -> dict[str, str]:
        return {
            **os.environ,
            CONFIG_VARIABLE: json.dumps(self.config),
            "C_FORCE_ROOT": "1",
            "PYTHONPATH": str(REPOSITORY),
        }

    def start_worker(self, processes: int) -> Worker:
        name = f"w{len(self.workers)}@benchmark"
        command = [*_CELERY]
        if backend := self.app.conf.result_backend:
            command += ["--result-backend", backend]
        command += [
            "worker",
            "-n",
            name,
            "-c",
            str(processes),
            "--without-mingle",
            "--without-gossip",
        ]
        folder, env = self.broker.directory, self._env()
        self.workers.append(Worker(name, command, folder / f"{name}.log", env=env, cwd=folder))
        return self.workers[-1]


@contextlib.contextmanager
def open_testbed(
    kind: Kind,
    *,
    workers: int = 2,
    processes: int = 4,
    has_own_store: bool = False,
    has_backend: bool = False,
) -> Iterator[Testbed]:
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(RedisServer())
        store = stack.enter_context(RedisServer()) if has_own_store else broker
        bed = Testbed(kind, broker, store, has_backend)
        stack.callback(apps.forget, bed.app)
        for _ in range(workers):
            stack.enter_context(bed.start_worker(processes))
        # At the default log level a worker does not say that it is ready.
        while len(bed.app.control.ping(timeout=1, limit=workers)) < workers:
            bed.check()
        bed.drain("plain", 200)
        yield bed
        bed.check()


def time_burst(
    start: Callable[[], object],
    count: int,
    journal: Journal,
    cpu_seconds: Callable[[], dict[str, float]],
) -> Burst:
    """Call `start`, and wait until `count` tasks have run."""
    journal.clear()
    before, began = cpu_seconds(), time.monotonic()
    start()
    rate = count / (journal.wait_for(count)[-1].end - began)
    after = cpu_seconds()
    return Burst(rate, {name: (after[name] - before[name]) / count * 1e6 for name in after})


@contextlib.contextmanager
def suspended(workers: Sequence[Process]) -> Iterator[Callable[[], None]]:
    """Stop all processes of the workers. Yields a function that lets them go on early."""

    def resume() -> None:
        for worker in workers:
            worker.thaw()

    try:
        for worker in workers:
            worker.freeze()
        yield resume
    finally:
        resume()


def _send(app: Any, task: str, arguments: Iterable[tuple[Any, ...]]) -> None:
    with app.producer_or_acquire() as producer:
        for args in arguments:
            app.send_task(task, args, producer=producer)
