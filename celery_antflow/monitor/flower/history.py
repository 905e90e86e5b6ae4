"""The last hour of the limits, from samples that Flower keeps in its memory."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from celery import Celery

from celery_antflow.apps import store_for
from celery_antflow.errors import AntflowError
from celery_antflow.monitor.queries import overview_of
from celery_antflow.monitor.views import CallStatus, LimitStatus
from celery_antflow.store.families import read_families

logger = logging.getLogger("celery_antflow")

SPAN = 3600
INTERVAL = 15
#: A sample has every family, this many limits with the longest waits, and as many that were viewed.
_MOST_LIMITS = 100


class Point(NamedTuple):
    used: float
    waiting: int


class Advance(NamedTuple):
    """How far a line has moved between two samples."""

    places: int
    seconds: float


class _Marker(NamedTuple):
    """The last call of a line, whose next position shows how far that line has moved."""

    call_id: str
    position: int
    time: float


@dataclass(frozen=True)
class _Sample:
    time: float
    families: dict[str, Point]
    limits: dict[str, Point]
    #: Whether a limit that is not in `limits` was idle.
    has_all_limits: bool
    advances: dict[str, Advance]


class History:
    """One thread takes the samples, and any other may read them."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._samples: deque[_Sample] = deque(maxlen=SPAN // INTERVAL)
        self._viewed: deque[str] = deque(maxlen=_MOST_LIMITS)
        self._markers: dict[str, _Marker] = {}

    def start(self) -> None:
        threading.Thread(target=self._keep_sampling, name="antflow-history", daemon=True).start()

    def watch(self, limit_id: str) -> None:
        """Sample this limit from now on, even if many others have longer waits."""
        if limit_id not in self._viewed.copy():
            self._viewed.append(limit_id)

    def points(self, name: str, *, of_family: bool) -> Iterator[tuple[float, Point]]:
        """Yield the time and the figures of each sample that knows them, oldest first."""
        for sample in self._samples.copy():
            figures = sample.families if of_family else sample.limits
            if name in figures or of_family or sample.has_all_limits:
                yield sample.time, figures.get(name, Point(0, 0))

    def advance(self, limit_id: str, since: float) -> Advance:
        """Return how far a line has moved since then, over the time in which it had waiters."""
        recent = (sample for sample in self._samples.copy() if sample.time >= since)
        steps = [sample.advances[limit_id] for sample in recent if limit_id in sample.advances]
        return Advance(sum(it.places for it in steps), sum(it.seconds for it in steps))

    def take_sample(self, now: float) -> None:
        overview = overview_of(self._app)
        records = list(itertools.islice(overview.limits(), _MOST_LIMITS))
        has_all_limits = len(records) < _MOST_LIMITS
        viewed = self._viewed.copy()
        if not has_all_limits:
            records += filter(None, map(overview.limit, viewed))
        limits = [LimitStatus.from_record(record) for record in records]
        points = dict.fromkeys(viewed, Point(0, 0))
        points.update({limit.id: Point(limit.used, limit.waiting) for limit in limits})
        families = read_families(store_for(self._app))
        totals = {family.name: Point(family.used, family.waiting) for family in families}
        self._samples.append(_Sample(now, totals, points, has_all_limits, self._advances(now)))
        lines = (limit.id for limit in limits if limit.waiting and not limit.paused)
        last_calls = overview.calls(itertools.chain(*map(overview.last_in_line, lines)))
        self._markers = {
            call["limit"]: _Marker(call["id"], call["ahead"] + 1, now)
            for call in last_calls
            if "limit" in call and "ahead" in call
        }

    def _advances(self, now: float) -> dict[str, Advance]:
        marked = overview_of(self._app).calls(it.call_id for it in self._markers.values())
        calls = {record["id"]: CallStatus.from_record(record) for record in marked}
        advances = {}
        for limit_id, marker in self._markers.items():
            call = calls.get(marker.call_id)
            position = (call.position or 0) if call and call.limit == limit_id else 0
            advances[limit_id] = Advance(marker.position - position, now - marker.time)
        return advances

    def _keep_sampling(self) -> None:
        while True:
            try:
                self.take_sample(time.time())
            except AntflowError as error:
                # The pages report a store that is away, and the charts show a gap.
                logger.debug("No sample of the limits: %s", error)
            time.sleep(INTERVAL)
