"""The pool's threads. They are daemons, so that a cold shutdown need not wait for a function."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from greenlet import getcurrent, greenlet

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
                logger.exception("The asyncio pool met an error, and goes on.")
            del work  # Otherwise an idle thread would keep the last call's arguments in memory.
            with self._lock:
                self.load -= 1


class _Tracer(greenlet):
    """A greenlet can only go on in the thread where it began."""

    thread: Threads


class TracerThreads:
    """Runs each piece of work in a greenlet, which may give up its thread with `suspend_until`."""

    def __init__(self, count: int) -> None:
        self._threads = deque(Threads(1, "antflow-tracer") for _ in range(count))

    def submit(self, work: Work) -> None:
        # Threads that are equally busy take turns, so that suspended calls are spread over all.
        self._threads.rotate()
        thread = min(tuple(self._threads), key=lambda thread: thread.load)

        def begin() -> None:
            tracer = _Tracer(work)
            tracer.thread = thread
            tracer.switch()

        thread.submit(begin)

    def close(self) -> None:
        for thread in tuple(self._threads):
            thread.close()


def suspend_until(future: Future[Any]) -> None:
    """Let this tracer thread do other work until the future is done."""
    tracer = getcurrent()
    assert isinstance(tracer, _Tracer)
    assert tracer.parent is not None
    future.add_done_callback(lambda _: tracer.thread.submit(tracer.switch))
    tracer.parent.switch()
