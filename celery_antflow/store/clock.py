"""The clock of `memory://` stores, which tests move. A Redis store keeps its own time."""

from __future__ import annotations

import time

_offsets: dict[str, float] = {}


def now_ms(url: str) -> str:
    """Return the time to hand to a script."""
    return f"{(time.time() + _offsets.get(url, 0)) * 1000:.3f}"


def advance(url: str, seconds: float) -> None:
    _offsets[url] = _offsets.get(url, 0) + seconds
