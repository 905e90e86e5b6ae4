"""The threads on which calls go through Celery's tracer, thousands at a time."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from typing import Any

from greenlet import getcurrent, greenlet

from celery_antflow.aio.threads import Threads, Work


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
