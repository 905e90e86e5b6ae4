"""Decides which thread runs the gate: the event loop's while that runs, else one of its own."""

from __future__ import annotations

import contextlib
import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("celery_antflow")


class Driver:
    """There is no event loop under gevent, nor during a reconnect or a shutdown."""

    def __init__(self, turn: Callable[[], None]) -> None:
        #: Held during a turn.
        self.lock = threading.RLock()
        #: Set by `wake`, and cleared by the gate.
        self.has_news = True
        self._turn = turn
        self._hub: Any = None
        self._hub_thread: int | None = None
        self._is_requested = False
        self._alarm = math.inf
        self._has_hub_timer = False
        self._is_closed = False
        self._from_signal: Callable[[], None] | None = None
        self._stir = threading.Event()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    @property
    def is_on_hub(self) -> bool:
        return threading.get_ident() == self._hub_thread

    def start(self) -> None:
        threading.Thread(target=self._run, name="antflow-gate", daemon=True).start()

    def attach(self, hub: Any) -> None:
        hub.add_reader(self._reader, self._on_readable)
        hub.on_tick.add(self._before_poll)
        self._hub, self._hub_thread = hub, threading.get_ident()
        self._is_requested = self._has_hub_timer = False
        self.wake()

    def detach(self) -> None:
        hub, self._hub, self._hub_thread = self._hub, None, None
        if hub:
            hub.on_tick.discard(self._before_poll)
            hub.remove(self._reader)
        self._is_requested = False
        self.wake()

    def close(self) -> None:
        self._is_closed = True
        self._stir.set()
        self._reader.close()
        self._writer.close()

    def wake(self) -> None:
        """Ask for a turn, from any thread or greenlet."""
        self.has_news = True
        self.wake_for_task()

    def wake_for_task(self) -> None:
        """Like `wake`, where nothing has happened but that a task has come or ended."""
        if self._is_requested:
            return
        self._is_requested = True
        if self.is_on_hub:
            self._hub.call_soon(self._turn_on_hub)
        elif self._hub:
            self._interrupt_poll()
        else:
            self._stir.set()

    def wake_in(self, seconds: float) -> None:
        at = time.monotonic() + seconds
        if at < self._alarm:
            self._alarm = at
            self._stir.set()

    def turn_within(self, seconds: float) -> None:
        """Like `wake_in` for a few milliseconds, on the hub alone, and without a thread's help."""
        if not self._has_hub_timer:
            self._has_hub_timer = True
            self._hub.call_later(seconds, self._on_hub_timer)

    def call_from_signal(self, callback: Callable[[], None]) -> None:
        """Like the hub's `call_soon`, whose lock the interrupted code may hold."""
        self._from_signal = callback
        self._interrupt_poll()

    def turn_now(self) -> None:
        with self.lock:
            self._is_requested = False
            self._turn()

    def _turn_on_hub(self) -> None:
        # In a warm shutdown, the pool runs what was left on the hub from a thread of its own.
        if self._is_requested and self.is_on_hub:
            self.turn_now()

    def _on_hub_timer(self) -> None:
        self._has_hub_timer = False
        if self.is_on_hub:
            self.turn_now()

    def _before_poll(self) -> None:
        # The hub does not look at what was added to its ready list before it sleeps.
        if self._is_requested:
            self._interrupt_poll()

    def _interrupt_poll(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b"!")

    def _on_readable(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)
        self._hub.call_soon(self._turn_on_hub)
        if callback := self._from_signal:
            self._from_signal = None
            self._hub.call_soon(callback)

    def _run(self) -> None:
        while not self._is_closed:
            self._stir.wait(min(self._alarm - time.monotonic(), 60))
            self._stir.clear()
            if time.monotonic() >= self._alarm:
                self._alarm = math.inf
                self.wake()
            try:
                with self.lock:
                    if self._is_requested and not self._hub and not self._is_closed:
                        self.turn_now()
            except Exception:
                logger.exception("The gate met an error, and goes on.")
                self.wake_in(1)
