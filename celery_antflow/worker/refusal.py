"""Backing off from a full store, which lets calls leave but takes no new ones."""

from __future__ import annotations

import logging
import time

logger = logging.getLogger("celery_antflow")

PAUSE = 1.0


class Refusal:
    def __init__(self) -> None:
        self._at: float | None = None

    @property
    def stands(self) -> bool:
        return self._at is not None

    @property
    def may_try(self) -> bool:
        return self._at is None or time.monotonic() > self._at + PAUSE

    def note(self, error: str) -> None:
        if self._at is None:
            logger.error(
                "The store is full (%s), so limited calls stay with the broker. Raise its "
                "maxmemory, or drop waiting calls with `celery antflow purge`.",
                error.rstrip("."),
            )
        self._at = time.monotonic()

    def end(self) -> None:
        self._at = None
