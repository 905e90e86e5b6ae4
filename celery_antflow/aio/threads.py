"""Threads that share a queue. They are daemons, so a cold shutdown need not wait for them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from celery_antflow.aio import django_connections

logger = logging.getLogger("celery_antflow")

Work = Callable[[], object]


class Threads:
    """Up to `size` threads that share one queue of work. Each starts when it is first needed."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self.started = 0
        #: How much work is running or queued.
        self.load = 0
        self._name = name
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        # Reentrant, since a shutdown's signal handler can interrupt `submit` and call it again.
        self._lock = threading.RLock()

    def submit(self, work: Work) -> None:
        with self._lock:
            self.load += 1
            if self.started < min(self.load, self.size):
                self.started += 1
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        self._queue.put(work)

    def close(self) -> None:
        for _ in range(self.started):
            self._queue.put(None)

    def _serve(self) -> None:
        while work := self._queue.get():
            try:
                django_connections.closing_after(work)
            except BaseException:
                logger.exception("The thread %s met an error, and goes on.", self._name)
            del work  # Otherwise an idle thread would keep the last call's arguments in memory.
            with self._lock:
                self.load -= 1
