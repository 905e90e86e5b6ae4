"""Leaves limited calls to the older workers while this one waits for them to stop. It does no I/O.

The broker cannot tell a limited message from a plain one. So the worker returns each limited one to
the front of its queue, and takes no message for a moment, in which another worker can have it. One
that comes back has found no taker. It is kept, so that plain tasks can pass, and offered later.
"""

from __future__ import annotations

_SECONDS_TO_PAUSE = 0.25
_SECONDS_IN_A_ROUND = 30


class Handback:
    def __init__(self) -> None:
        #: Until when the worker takes no message.
        self.pause_ends: float | None = None
        self.round_ends: float | None = None
        #: The task ids that have been offered to the others in this round.
        self._offered: set[str] = set()

    def catch_up(self, now: float) -> None:
        if self.pause_ends is not None and now >= self.pause_ends:
            self.pause_ends = None
        if self.round_ends is not None and now >= self.round_ends:
            self.round_ends, self._offered = None, set()

    def begin_offer(self, task_id: str, now: float) -> bool:
        """Return whether to give this call's message back now."""
        if task_id in self._offered:
            return False
        self._offered.add(task_id)
        self.pause_ends = now + _SECONDS_TO_PAUSE
        self.round_ends = self.round_ends or now + _SECONDS_IN_A_ROUND
        return True
