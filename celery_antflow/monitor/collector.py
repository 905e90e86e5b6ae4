"""Prometheus metrics, read from the store at each scrape. Needs the `metrics` extra."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator

from celery import Celery
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from celery_antflow.apps import store_for
from celery_antflow.errors import StoreUnavailable
from celery_antflow.monitor.queues import QueueStatus, declared_queues, queues
from celery_antflow.store.counters import Counters, read_counters
from celery_antflow.store.failed import FailedCalls
from celery_antflow.store.families import FamilyTotals, read_families

logger = logging.getLogger("celery_antflow")

# Kubernetes has a `namespace` label of its own, and renames ours to `exported_namespace`.
_STORE_LABELS = ("namespace", "antflow_namespace")
_LIMIT_LABELS = (*_STORE_LABELS, "limit")
_QUEUE_LABELS = (*_STORE_LABELS, "queue")
# Queue names can come from data, so only so many keep a series once they are empty.
_MOST_EMPTY_QUEUES = 1000

#: For each gauge: its help text, and its value for a family. None leaves the family out.
_GAUGES: dict[str, tuple[str, Callable[[FamilyTotals], float | None]]] = {
    "used": (
        "Units granted, over all keys. For a rate, the units in its buckets.",
        lambda family: family.used,
    ),
    "size": (
        "The size that counts now, added up over the keys in use.",
        lambda family: family.size,
    ),
    "keys": ("Keys in use.", lambda family: family.keys),
    "waiting": ("Calls in line, over all keys.", lambda family: family.waiting),
    "longest_wait_seconds": (
        "How long the head of the slowest line has waited.",
        lambda family: family.longest_wait or 0,
    ),
    "paused": (
        "1 if an operator has paused the limit or any of its keys.",
        lambda family: family.paused,
    ),
    "current_rate": (
        "Units that an adaptive rate admits in each period now, added up over its keys.",
        lambda family: family.current_rate,
    ),
}


class StoreCollector(Collector):
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._store = store_for(app)
        self._labels = [self._store.settings.namespace] * len(_STORE_LABELS)
        #: Queues that have had ready calls, the latest last.
        self._seen_queues: list[str] = []

    def describe(self) -> list[Metric]:
        # Without this, registering would read the store.
        return []

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("antflow_up", "1 if the store answered.", labels=_STORE_LABELS)
        try:
            # Reading the queues runs overdue timers, which the other figures should show.
            metrics = [*self._queues(), *self._gauges(), *self._counted(read_counters(self._store))]
            metrics.append(self._failed())
        except StoreUnavailable as error:
            logger.warning("No metrics: %s", error)
            metrics = []
        up.add_metric(self._labels, bool(metrics))
        yield up
        yield from metrics

    def _queues(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily(
            "antflow_queue_ready",
            "Calls in the store that lack only a worker.",
            labels=_QUEUE_LABELS,
        )
        longest_wait = GaugeMetricFamily(
            "antflow_queue_longest_wait_seconds",
            "How long the oldest of those calls has lacked a worker.",
            labels=_QUEUE_LABELS,
        )
        found = {each.queue: each for each in queues(app=self._app)}
        emptied = [name for name in self._seen_queues if name not in found][-_MOST_EMPTY_QUEUES:]
        self._seen_queues = [*emptied, *found]
        for name in sorted({*self._seen_queues, *declared_queues(self._app)}):
            queue = found.get(name, QueueStatus(name, 0, 0))
            ready.add_metric([*self._labels, name], queue.ready)
            longest_wait.add_metric([*self._labels, name], queue.longest_wait)
        yield from (ready, longest_wait)

    def _failed(self) -> Metric:
        kept = GaugeMetricFamily(
            "antflow_failed_calls", "Failed calls that the store keeps.", labels=_STORE_LABELS
        )
        kept.add_metric(self._labels, FailedCalls(self._store).count())
        return kept

    def _gauges(self) -> Iterator[Metric]:
        # A family that has gone idle reads 0, so that its series has no gaps.
        families = sorted(read_families(self._store, include_idle=True), key=lambda it: it.name)
        for name, (help_text, value_of) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"antflow_limit_{name}", help_text, labels=_LIMIT_LABELS)
            for family in families:
                if (value := value_of(family)) is not None:
                    gauge.add_metric([*self._labels, family.name], value)
            yield gauge

    def _counted(self, counters: Counters) -> Iterator[Metric]:
        waits = HistogramMetricFamily(
            "antflow_wait_seconds",
            "Time in a line, of calls that got their turn.",
            labels=_LIMIT_LABELS,
        )
        handovers = CounterMetricFamily(
            "antflow_handovers", "Permits granted to calls that waited.", labels=_LIMIT_LABELS
        )
        for name, wait in sorted(counters.waits.items()):
            totals = list(itertools.accumulate(wait.counts.values()))
            buckets = list(zip(map(floatToGoString, wait.counts), totals, strict=True))
            waits.add_metric([*self._labels, name], buckets, wait.seconds)
            handovers.add_metric([*self._labels, name], totals[-1])
        lost = CounterMetricFamily(
            "antflow_lost_leases", "Leases that lapsed and were reaped.", labels=_STORE_LABELS
        )
        lost.add_metric(self._labels, counters.lost_leases)
        yield from (waits, handovers, lost)
