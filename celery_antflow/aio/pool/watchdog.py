"""Names the task that blocks the event loop, since every other coroutine stands still meanwhile."""

from __future__ import annotations

import asyncio
import logging
import math
import sys
import time
import traceback
from typing import Any

from celery_antflow.aio import tracking
from celery_antflow.aio.event_loop import LoopThread

logger = logging.getLogger("celery_antflow")

_SECONDS_BETWEEN_LOOKS = 0.25
_LOOKS_BEFORE_WARNING = 4
_SECONDS_BETWEEN_WARNINGS = 60
_FRAMES_SHOWN = 5


class Watchdog:
    """Looks at the watched loop from another loop, which runs in a thread of its own."""

    def __init__(self, watched: LoopThread, own_loop: asyncio.AbstractEventLoop) -> None:
        self._watched = watched
        self._own_loop = own_loop
        self._has_answered = True
        self._suspect: asyncio.Task[Any] | None = None
        self._looks_at_suspect = 0
        self._warned_at: dict[str, float] = {}

    def start(self) -> None:
        self._own_loop.call_soon_threadsafe(self._look)

    def _look(self) -> None:
        self._own_loop.call_later(_SECONDS_BETWEEN_LOOKS, self._look)
        running = asyncio.current_task(self._watched.loop)
        # A loop that is only busy also answers late, but it is in another task at each look.
        is_stuck = not self._has_answered and running is not None and running is self._suspect
        self._suspect = running
        self._looks_at_suspect = self._looks_at_suspect + 1 if is_stuck else 0
        if self._looks_at_suspect == _LOOKS_BEFORE_WARNING:
            call = running.antflow_work.call if isinstance(running, tracking.Task) else None
            self._warn(call.label if call else "A background task")
        if self._has_answered:
            self._has_answered = False
            self._watched.loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._has_answered = True

    def _warn(self, label: str) -> None:
        task_name = label.partition("[")[0]
        if time.monotonic() < self._warned_at.get(task_name, -math.inf) + _SECONDS_BETWEEN_WARNINGS:
            return
        self._warned_at[task_name] = time.monotonic()
        frame = sys._current_frames().get(self._watched.ident or 0)
        logger.warning(
            "%s has blocked the event loop for %g s, and no other coroutine can run. Await "
            "an async client, or move the blocking call to asyncio.to_thread(). It is at:\n%s",
            label,
            _SECONDS_BETWEEN_LOOKS * _LOOKS_BEFORE_WARNING,
            "".join(traceback.format_stack(frame, _FRAMES_SHOWN)).rstrip(),
        )
