"""Moves Celery's cold shutdown out of its signal handler, to between two passes of the event loop.

The handler talks to the broker and waits for the pool. If it has interrupted a write to either, or
holds up the gate while a task needs a permit from it, it never returns. The lease's own thread
would then keep every permit of that worker for ever.
"""

from __future__ import annotations

import functools
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from celery_antflow.store.threads import start_real_thread
from celery_antflow.worker import internals
from celery_antflow.worker.gate import Gate

_SECONDS_FOR_A_STUCK_LOOP = 2

Handler = Callable[[int, FrameType | None], object]


class ColdShutdown:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._put_off: Callable[[], object] | None = None

    def take_over_signals(self) -> None:
        for number, handler in internals.cold_shutdown_handlers().items():
            signal.signal(number, functools.partial(self._on_signal, handler))

    def _on_signal(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self._put_off or not self._gate.driver.is_on_hub:
            self._put_off = None
            handler(number, frame)
            return
        self._put_off = functools.partial(handler, number, None)
        self._gate.driver.call_from_signal(self._shut_down)
        start_real_thread(functools.partial(self._insist, threading.get_ident(), number))

    def _shut_down(self) -> None:
        handler, self._put_off = self._put_off, None
        if handler:
            # From here on the gate has a thread of its own, and gives back what each call held.
            self._gate.close()
            handler()

    def _insist(self, main_thread: int, number: int) -> None:
        time.sleep(_SECONDS_FOR_A_STUCK_LOOP)
        if self._put_off:
            signal.pthread_kill(main_thread, number)
