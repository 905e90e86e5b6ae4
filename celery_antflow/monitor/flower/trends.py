"""What a limit's history shows: charts of the last hour, and when a waiter's turn may come."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from celery_antflow.monitor.flower.history import INTERVAL, SPAN, History, Point
from celery_antflow.monitor.views import CallStatus, LimitStatus

#: An estimate goes by this many seconds, in which the line must have moved by so many places.
_RECENT = 600
_FEWEST_PLACES = 3


@dataclass(frozen=True)
class Chart:
    title: str
    highest: float
    #: An SVG path in a square of 100, with the present at its right edge.
    path: str


@dataclass(frozen=True)
class Estimate:
    seconds: float
    #: Ends the sentence "an estimate, from ...".
    source: str


def charts(history: History, name: str, present: Point, *, of_family: bool) -> list[Chart]:
    now = time.time()
    points = [*history.points(name, of_family=of_family), (now, present)]
    return [
        _chart("In use", [(now - at, point.used) for at, point in points]),
        _chart("Waiting", [(now - at, point.waiting) for at, point in points]),
    ]


def _chart(title: str, values_by_age: Sequence[tuple[float, float]]) -> Chart:
    shown = [(age, value) for age, value in values_by_age if age <= SPAN]
    highest = max(value for _, value in shown)
    steps, last_age = [], float("inf")
    for age, value in shown:
        place = f"{100 - 100 * age / SPAN:.2f} {100 - 100 * value / (highest or 1):.1f}"
        # Samples that are missing leave a gap. `h0` draws a dot where a line begins.
        steps.append(f"L{place}" if last_age - age < 3 * INTERVAL else f"M{place}h0")
        last_age = age
    return Chart(title, highest, "".join(steps))


def estimate(history: History, limit: LimitStatus, call: CallStatus) -> Estimate | None:
    """Return when the call's turn at the limit may come, if there is anything to go by."""
    if call.limit != limit.id or not call.position or call.oversize or limit.paused:
        return None
    if not limit.size:
        return None
    if limit.per:
        each = (call.cost or 1) * limit.per / (limit.current_rate or limit.size)
        return Estimate((limit.room_in or 0) + (call.position - 1) * each, "the rate")
    places, seconds = history.advance(limit.id, time.time() - _RECENT)
    if places < _FEWEST_PLACES:
        return None
    return Estimate(call.position * seconds / places, "recent hand-overs")
