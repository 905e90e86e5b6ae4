"""The lease of a worker's main process, under which its limited calls run."""

from __future__ import annotations

import time
from collections.abc import Callable

from celery_antflow.store.leases.lease import Lease
from celery_antflow.store.store import Store
from celery_antflow.store.threads import real_sleep, start_real_thread


class WorkerLease(Lease):
    """Calls `stop_calls` when a renewal is overdue, or the store no longer has the lease.

    A second thread watches the time, since the one that renews may be stuck on the network by then.
    """

    def __init__(self, store: Store, node: str, stop_calls: Callable[[], None]) -> None:
        super().__init__(store, node=node)
        self._stop_calls = stop_calls

    def start(self, delay: float = 0) -> None:
        super().start(delay)
        start_real_thread(self._watch)

    def _on_doubt(self) -> None:
        self._stop_calls()

    def _watch(self) -> None:
        while not self.is_closed:
            self.check()
            left = self.validity.good_until - time.monotonic()
            real_sleep(min(left, 5) if left > 0 else self.interval)
