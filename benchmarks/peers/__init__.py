"""Task queues other than Celery. Each gets a private Redis, and runs its own worker command."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from benchmarks.journal import Journal
from tests.harness import Process, RedisServer, wait_until
from tests.harness.pages import REPOSITORY

#: These tell a worker where its Redis and its journal are.
URL_VARIABLE, JOURNAL_VARIABLE = "ANTFLOW_BENCHMARK_URL", "ANTFLOW_BENCHMARK_JOURNAL"

#: The one in which a worker's tasks write.
journal = Journal(os.environ.get(JOURNAL_VARIABLE, ""))


class Peer(NamedTuple):
    """Has what the rows use of a `Testbed`."""

    store: RedisServer
    workers: list[Process]
    send: Callable[[str, Iterable[tuple[Any, ...]]], None]

    @property
    def journal(self) -> Journal:
        return Journal(str(self.store.directory / "journal"))

    def start_worker(self, stack: contextlib.ExitStack, *command: str) -> None:
        """Run `python -m <command>`, and return once a first call has run."""
        folder = self.store.directory
        env = {**os.environ, URL_VARIABLE: self.store.url, JOURNAL_VARIABLE: f"{folder}/journal"}
        log = folder / f"worker-{len(self.workers)}.log"
        self.journal.clear()
        worker = Process([sys.executable, "-m", *command], log, env=env, cwd=REPOSITORY)
        self.workers.append(stack.enter_context(worker))
        self.send("plain", [()])
        wait_until(lambda: len(self.journal) or not worker.alive, 120, message=lambda: worker.log)
        if not worker.alive:
            raise RuntimeError(f"{command[0]} has ended:\n{worker.log[-5000:]}")
