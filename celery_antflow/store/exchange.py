"""Sends a worker's batches to the store: one at a time, and again until each is answered."""

from __future__ import annotations

import enum
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from celery_antflow.errors import StoreUnavailable, StoreUpgrading
from celery_antflow.store import migrations, protocol
from celery_antflow.store.leases import inbox
from celery_antflow.store.leases.worker_lease import WorkerLease
from celery_antflow.store.outage import Outage
from celery_antflow.store.protocol import Batch, Reply, Subscription

logger = logging.getLogger("celery_antflow")

# While the store answers within `_QUICK` seconds, a batch is sent from the caller's own thread,
# which saves two switches of thread. The time-out bounds how long that can hold up the consumer.
_QUICK, _QUICK_TIMEOUT = 0.05, 0.25
_TIMEOUT = 2

NO_SUBSCRIPTION: Subscription = {"routes": []}


class LeaseLoss(enum.Enum):
    #: The lease lapsed, and the store has requeued or failed its calls.
    REAPED = enum.auto()
    #: The store has lost all its data.
    WIPED = enum.auto()


class Answer(NamedTuple):
    reply: Reply
    #: The lease's epoch when the batch was sent. The claims' permits are good only in that epoch.
    epoch: int
    #: What became of the lease under which the last answer came, if this one has another.
    lease_loss: LeaseLoss | None


class _Request(NamedTuple):
    batch: Batch
    messages: Sequence[bytes]
    subscription: Subscription


class ExchangeClient:
    """Calls `on_change` from another thread when an answer has come, or the store fails."""

    def __init__(self, lease: WorkerLease, on_change: Callable[[], None]) -> None:
        self.lease = lease
        #: True from a batch's first failure until its answer.
        self.is_failing = False
        #: While it is failing: why, if that is known.
        self.last_error: StoreUnavailable | None = None
        #: The route for the worker's whole broker, which a migration needs.
        self.broker: str | None = None
        #: Set when the store may have lost writes. The caller clears it, and sends an `audit`.
        self.needs_audit = False
        self._on_change = on_change
        self._quick = lease.store.connection(_QUICK_TIMEOUT, is_timeout_fixed=True)
        # A batch keeps pool slots aside until it fails, so its first try ignores a longer time-out.
        self._first_try = lease.store.connection(_TIMEOUT, is_timeout_fixed=True)
        self._is_quick = False
        self._number = 0
        #: The lease and the subscription that the store knows of.
        self._subscribed: tuple[str, Subscription] | None = None
        #: `lease.store_born` at the last answer.
        self._store_born: object = None
        self._answer: Answer | None = None

    def start(self, on_wake: Callable[[], None]) -> None:
        """Open the lease. `on_wake` is called from another thread when the store has news."""

        def on_news(news: dict[str, Any]) -> None:
            if news is inbox.MISSED:
                self.needs_audit = True
            on_wake()

        # The first exchange opens the lease, and imports what a connection needs. Under gevent 24,
        # a greenlet that waits for an import by the lease's real thread is never woken.
        self.lease.start(delay=self.lease.interval)
        inbox.listen(self.lease, on_news)

    def has_subscribed(self, subscription: Subscription) -> bool:
        return self._subscribed == (self.lease.id, subscription)

    def send(self, batch: Batch, messages: Sequence[bytes], subscription: Subscription) -> None:
        """Start an exchange. Its answer is there on return, or else when `on_change` is called."""
        self._number += 1
        request = _Request(batch, messages, subscription)
        if self._is_quick and self.lease.is_good:
            self._answer = self._try(self._quick.try_quickly, request)
            if self._answer:
                return
        threading.Thread(
            target=self._send_until_answered, args=(request,), name="antflow-exchange", daemon=True
        ).start()

    def take_answer(self) -> Answer | None:
        answer = self._answer
        if answer:
            self._answer = None
        return answer

    def close(self) -> None:
        self.lease.close()
        self._quick.close()
        self._first_try.close()

    def _try(self, run: protocol.Run, request: _Request) -> Answer | None:
        epoch, lease_id = self.lease.validity.epoch, self.lease.id
        batch, messages, subscription = request
        is_new_lease = self._subscribed is not None and self._subscribed[0] != lease_id
        if is_new_lease:
            # The worker must first reclaim the calls that it has, or it might be handed them again.
            subscription = NO_SUBSCRIPTION
        if self._subscribed != (lease_id, subscription) or "audit" in batch:
            batch = {**batch, "subscription": subscription}
        sent_at = time.monotonic()
        reply = protocol.exchange(run, lease_id, self._number, batch, messages)
        self._is_quick = reply is not None and time.monotonic() - sent_at < _QUICK
        if reply is None:
            return None
        self.lease.take_reply(lease_id, reply)
        if "lost" in reply:
            return None
        loss = LeaseLoss.REAPED if self._store_born == self.lease.store_born else LeaseLoss.WIPED
        self._subscribed, self._store_born = (lease_id, subscription), self.lease.store_born
        return Answer(reply, epoch, loss if is_new_lease else None)

    def _send_until_answered(self, request: _Request) -> None:
        outage = Outage("This worker starts only plain tasks until it is back.", 1)
        answer = None
        while not answer and not self.lease.is_closed:
            store = self.lease.store if self.is_failing else self._first_try
            try:
                if isinstance(self.last_error, StoreUpgrading) and self.broker:
                    migrations.migrate(self.lease.store.call, self.broker)
                if not self.lease.is_good:
                    self.lease.renew(store)
                answer = self._try(store.run, request)
            except StoreUnavailable as error:
                self.last_error = error
                self._pause_after_failure(outage.note(error))
            except Exception:
                logger.exception("An exchange with the store failed, and will be tried again.")
                self._pause_after_failure(1)
        outage.end()
        self.is_failing, self.last_error, self._answer = False, None, answer
        self._on_change()

    def _pause_after_failure(self, seconds: float) -> None:
        if not self.is_failing:
            self.is_failing = True
            self._on_change()
        time.sleep(seconds)
