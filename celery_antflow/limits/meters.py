"""The two ways in which a rate with `scope="process"` counts what it has admitted."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from celery_antflow.limits.needs import Need

# A window has at most about this many slices, and under a backlog loses one's worth of its rate.
_SLICES = 64
_ROUNDING = 1e-9


class Bucket:
    """Each use pours its cost in, the level leaks away at the rate, and nothing may overflow."""

    def __init__(self) -> None:
        self._level = 0.0
        self._leaked_at = 0.0

    def delay(self, need: Need, cost: float, now: float) -> float:
        """Return the seconds until `cost` fits."""
        assert need.per is not None
        per_second = need.size / need.per
        self._level = max(self._level - (now - self._leaked_at) * per_second, 0)
        self._leaked_at = now
        return max(self._level + cost - need.capacity, 0) / per_second

    def charge(self, need: Need, amount: float, now: float) -> None:
        self.delay(need, 0, now)
        self._level += amount

    def refund(self, need: Need, amount: float, now: float, charged_at: float | None) -> None:
        self.delay(need, 0, now)
        self._level = max(self._level - amount, 0)


@dataclass
class _Slice:
    """Charges that came close together. They all count for as long as the last of them."""

    first: float
    last: float
    units: float


class Window:
    """No span of `per` seconds admits more than the rate."""

    def __init__(self) -> None:
        self._slices: deque[_Slice] = deque()
        self._units = 0.0

    def delay(self, need: Need, cost: float, now: float) -> float:
        assert need.per is not None
        while self._slices and self._slices[0].last + need.per <= now:
            self._units -= self._slices.popleft().units
        if not self._slices:
            self._units = 0
        excess, fits_at = self._units + cost - need.size, now
        for each in self._slices:
            if excess <= _ROUNDING:
                break
            excess, fits_at = excess - each.units, each.last + need.per
        return fits_at - now

    def charge(self, need: Need, amount: float, now: float) -> None:
        assert need.per is not None
        self.delay(need, 0, now)
        if not self._slices or now - self._slices[-1].first >= need.per / _SLICES:
            self._slices.append(_Slice(now, now, 0))
        self._slices[-1].last = now
        self._slices[-1].units += amount
        self._units += amount

    def refund(self, need: Need, amount: float, now: float, charged_at: float | None) -> None:
        """Take units out of the charge that was too high, or else out of the oldest.

        Taking them out of a later one would let that one's real use leave the window too soon.
        """
        self.delay(need, 0, now)
        if charged_at is not None and self._slices and charged_at < self._slices[0].first:
            return  # The charge has left the window by itself.
        for each in self._slices:
            if each.last >= (-math.inf if charged_at is None else charged_at):
                taken = min(each.units, amount)
                each.units, self._units, amount = (
                    each.units - taken,
                    self._units - taken,
                    amount - taken,
                )
