"""Enters calls in the store for a sender, which must not be kept waiting by a store that is away.

After a failure, sends skip the store at once, and a thread finds out when it is back. So only the
sends that were under way at the time pay the time-out.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.protocol import CallRecord
from celery_antflow.store.store import Connection, Store

logger = logging.getLogger("celery_antflow")

#: A sender that misses the store's reply sends a copy, which can wait long in the broker. So until
#: the sender confirms that it got the reply, the store recognises the call for this many seconds
#: after it has ended.
COPY_WINDOW = 24 * 3600

_MOST_CONNECTIONS = 8
_SECONDS_BETWEEN_PROBES = 0.5


class Sender:
    """Safe to share between the threads of one process. A forked child needs its own."""

    def __init__(self, store: Store) -> None:
        self.store, self.pid = store, os.getpid()
        self._timeout = store.settings.send_timeout
        self._turns = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        self._idle: list[Connection] = []
        #: What the next send tells the store about earlier ones: that no copy of them was sent.
        self._confirmations: list[dict[str, str]] = []
        #: Held from a failure until a probe is answered.
        self._outage = threading.Lock()
        self._closed = threading.Event()

    @property
    def is_available(self) -> bool:
        return not self._outage.locked()

    def send(
        self, call: CallRecord, message: bytes, has_ended: Callable[[str], bool]
    ) -> str | None:
        """Return the task id of the call that this send has made or joined.

        None means that the store did not answer, and may have the call or not.

        A call has its result a moment before it leaves the store. So that a send does not join a
        unique call in that moment, `has_ended` is asked about its task id.
        """
        arguments: dict[str, Any] = {"call": {**call, "copy_window": COPY_WINDOW * 1000}}
        with contextlib.suppress(IndexError):
            arguments.update(self._confirmations.pop())
        while (joined := self._try(arguments, message)) is not None:
            if not joined:
                self._confirmations.append({"confirm": call["id"]})
                return call["task_id"]
            if "call_id" not in joined:
                self._confirmations.append({"confirm_debounced": call["id"]})
                return joined["task_id"]
            if not has_ended(joined["task_id"]):
                return joined["task_id"]
            arguments["ended"] = joined["call_id"]
        return None

    def close(self) -> None:
        self._closed.set()
        for connection in self._idle:
            connection.close()

    def _try(self, arguments: Mapping[str, Any], message: bytes) -> dict[str, str] | None:
        with self._turns:
            if not self.is_available:
                return None
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connection()
            try:
                return self._call(connection, arguments, message)
            except StoreUnavailable as error:
                self._begin_outage(error)
                return None
            finally:
                self._idle.append(connection)

    def _call(
        self, connection: Connection, arguments: Mapping[str, Any], message: bytes
    ) -> dict[str, str]:
        began = time.monotonic()
        try:
            return dict(connection.call("send", arguments, message))
        except StoreUnavailable:
            # A quick failure may be no more than a dropped connection, and is worth a second try.
            if time.monotonic() - began > self._timeout / 2:
                raise
        return dict(connection.call("send", arguments, message))

    def _connection(self) -> Connection:
        return self.store.connection(self._timeout, is_timeout_fixed=True)

    def _begin_outage(self, error: StoreUnavailable) -> None:
        if self._outage.acquire(blocking=False):
            logger.warning("%s Calls go through the broker until it is back.", error)
            threading.Thread(target=self._probe, name="antflow-probe", daemon=True).start()

    def _probe(self) -> None:
        with self._connection() as connection:
            while not self._closed.wait(_SECONDS_BETWEEN_PROBES):
                with contextlib.suppress(StoreUnavailable):
                    connection.run("send", {})
                    logger.info("Calls go straight to the store again.")
                    self._outage.release()
                    return
