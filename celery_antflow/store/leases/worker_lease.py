"""The lease of a worker's main process, under which its limited calls run."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from celery_antflow.store.leases.lease import Lease
from celery_antflow.store.store import Store
from celery_antflow.store.threads import real_sleep, start_real_thread


class WorkerLease(Lease):
    """Calls `on_doubt` when a renewal is overdue, or the store no longer has the lease.

    A second thread watches the time, since the one that renews may be stuck on the network by then.
    `on_replaced` gets the ids of calls to terminate, which a solo worker would not hear otherwise.
    """

    def __init__(
        self,
        store: Store,
        node: str,
        on_doubt: Callable[[], None],
        on_replaced: Callable[[list[str]], None],
    ) -> None:
        super().__init__(store, node=node)
        #: Changes when the store has lost all its data.
        self.store_born: object = None
        self._tell_of_doubt, self._on_replaced = on_doubt, on_replaced

    def start(self, delay: float = 0) -> None:
        super().start(delay)
        start_real_thread(self._watch)

    def _on_beat(self, reply: Mapping[str, Any]) -> None:
        self.store_born = reply.get("born", self.store_born)
        if call_ids := reply.get("stop"):
            self._on_replaced(call_ids)

    def _on_doubt(self) -> None:
        self._tell_of_doubt()

    def _watch(self) -> None:
        while not self.is_closed:
            self.check()
            left = self.validity.good_until - time.monotonic()
            real_sleep(min(left, 5) if left > 0 else self.interval)
