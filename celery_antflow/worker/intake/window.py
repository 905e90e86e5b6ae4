"""Decides how much of a worker's prefetch its limited calls take up. It does no I/O.

A call is acked once the store has it, so the broker would send the next one at once, and a whole
backlog would move into the store. Calls that lack only a slot therefore go on counting against the
prefetch. The backlog behind them stays in the broker, where other workers and autoscalers find it.
"""

from __future__ import annotations

_MOST_EXTRA_PREFETCH = 1000
#: For how long the broker gets its turn. One round trip to it must fit in this.
SECONDS_FOR_THE_BROKER = 0.1


class Window:
    def __init__(self) -> None:
        #: The ready calls that this worker has added to the store, less those that it has taken.
        self._ready = 0
        self._claims_in_a_row = 0
        #: Until when the prefetch has room for one more message.
        self.broker_turn_ends: float | None = None

    def on_message(self) -> None:
        self._claims_in_a_row, self.broker_turn_ends = 0, None

    def on_reply(self, *, became_ready: int, claimed: int, has_more: bool) -> None:
        # With nothing more to claim, other workers have taken the rest, or it cannot run here now.
        self._ready = max(self._ready + became_ready - claimed, 0) if has_more else 0
        self._claims_in_a_row += claimed

    def withheld(self, now: float, *, pool_size: int, running: int, stuck: int) -> int:
        """Return by how many messages to lower the prefetch, or to raise it if that is negative.

        `running` calls count as they would without limits, if their messages would be unacked.
        `stuck` messages are those that the store cannot take. They must not keep plain tasks out.
        """
        # Where running calls use up the prefetch, refilling each slot from the store would leave
        # the broker's messages waiting for ever.
        if self._claims_in_a_row > pool_size:
            self._claims_in_a_row, self.broker_turn_ends = 0, now + SECONDS_FOR_THE_BROKER
        elif self.broker_turn_ends is not None and now >= self.broker_turn_ends:
            self.broker_turn_ends = None
        extra = min(stuck, _MOST_EXTRA_PREFETCH) + (self.broker_turn_ends is not None)
        return self._ready + running - extra
