"""In a burst of brief calls, lets a few gather, since a round trip costs more than they do."""

from __future__ import annotations

import time

# Both are in lengths of a usual exchange. Waiting for longer calls would leave slots idle for
# more time than it saves.
_REST, _BRIEF_CALL = 16, 3.5
_LONGEST_REST = 0.04
_FEWEST_BEFORE_A_TRY, _MOST_BEFORE_A_TRY = 4, 1024


class Pacing:
    """Tries a rest after some exchanges in quick succession, and rests for as long as that pays."""

    def __init__(self) -> None:
        #: When the last exchange ended.
        self.last_exchange = 0.0
        #: Whether the last batch entered several calls, so that more are likely to come.
        self.is_broker_busy = False
        self._exchange_began = 0.0
        self._usual_exchange = self._usual_runtime = 0.0
        self._is_resting = False
        self._streak = 0
        self._streak_for_a_try = _FEWEST_BEFORE_A_TRY

    @property
    def seconds_left(self) -> float:
        return self._end_of_rest - time.monotonic() if self._is_resting else 0

    def before_exchange(self, *, enters: int, leaves: int) -> None:
        self._exchange_began = time.monotonic()
        self.is_broker_busy = enters > 1
        if not self._is_resting:
            self._streak = self._streak + 1 if self._exchange_began < self._end_of_rest else 0
            self._is_resting = self._streak >= self._streak_for_a_try
        elif max(enters, leaves) > 1:
            self._streak_for_a_try = _FEWEST_BEFORE_A_TRY
        else:
            self._stop()
            self._streak_for_a_try = min(2 * self._streak_for_a_try, _MOST_BEFORE_A_TRY)

    def after_exchange(self) -> None:
        self.last_exchange = time.monotonic()
        seconds = self.last_exchange - self._exchange_began
        self._usual_exchange = _smoothed(self._usual_exchange, seconds)

    def after_call(self, runtime: float, *, is_awaited: bool) -> None:
        self._usual_runtime = _smoothed(self._usual_runtime, runtime)
        if is_awaited or self._usual_runtime > _BRIEF_CALL * self._usual_exchange:
            self._stop()

    @property
    def _end_of_rest(self) -> float:
        return self.last_exchange + min(_REST * self._usual_exchange, _LONGEST_REST)

    def _stop(self) -> None:
        self._is_resting, self._streak = False, 0


def _smoothed(usual: float, latest: float) -> float:
    return usual + (min(latest, _LONGEST_REST) - usual) / 8
