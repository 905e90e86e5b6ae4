"""Enters calls in the store for a sender, which must not be kept waiting by a store that is away.

After a failure, sends skip the store at once, and a thread finds out when it is back. So only the
sends that were under way at the time pay the time-out. An ordered call has no other way, and
does wait.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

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
_SECONDS_BETWEEN_RESENDS = 0.1

_T = TypeVar("_T")

#: Whether the call with this task id has succeeded. None if it has no result yet.
Outcome = Callable[[str], bool | None]


class Entry(NamedTuple):
    call: CallRecord
    message: bytes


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
        self, entries: Sequence[Entry], outcome: Outcome, patience: float | None = None
    ) -> list[str | None]:
        """Return the task id of the call that each send has made or joined.

        None means that the store did not answer, and may have the call or not. With `patience`,
        the calls are instead sent again for that many seconds, until `StoreUnavailable` is raised.

        A call has its result a moment before it leaves the store. So that a send does not join a
        unique call in that moment, its `outcome` is asked for.
        """
        return [self._send_one(entry, outcome, patience) for entry in entries]

    def _send_one(self, entry: Entry, outcome: Outcome, patience: float | None) -> str | None:
        call, message = entry
        arguments: dict[str, Any] = {"call": {**call, "copy_window": COPY_WINDOW * 1000}}
        with contextlib.suppress(IndexError):
            arguments.update(self._confirmations.pop())
        while (joined := self._ask("send", arguments, [message], patience)) is not None:
            if not joined:
                self._confirmations.append({"confirm": call["id"]})
                return call["task_id"]
            if "call_id" not in joined:
                self._confirmations.append({"confirm_debounced": call["id"]})
                return joined["task_id"]
            if (has_succeeded := outcome(joined["task_id"])) is None:
                return joined["task_id"]
            arguments.update(ended=joined["call_id"], ended_failed=not has_succeeded)
        return None

    def revoke(self, tags: Sequence[str]) -> None:
        """Drop the calls that have these tags, unless the store is away."""
        for tag in tags:
            self._ask("drop", {"tag": tag}, ())

    def close(self) -> None:
        self._closed.set()
        for connection in self._idle:
            connection.close()

    def attempt(self, ask: Callable[[], _T], patience: float | None = None) -> _T | None:
        """Return what `ask` gets from the store. With no `patience`, None if it is away."""
        began, has_warned = time.monotonic(), False
        while True:
            with self._turns:
                if patience is None and not self.is_available:
                    return None
                try:
                    return ask()
                except StoreUnavailable as error:
                    if patience is None:
                        self._begin_outage(error)
                        return None
                    is_hopeless = not error.transient and patience < math.inf
                    if is_hopeless or time.monotonic() - began >= patience:
                        raise
                    if not has_warned:
                        has_warned = True
                        logger.warning("%s An ordered call waits for it.", error)
            time.sleep(_SECONDS_BETWEEN_RESENDS)

    def _ask(
        self,
        script: str,
        arguments: Mapping[str, Any],
        messages: Sequence[bytes],
        patience: float | None = None,
    ) -> Any:
        return self.attempt(lambda: self._call(script, arguments, messages), patience)

    def _call(self, script: str, arguments: Mapping[str, Any], messages: Sequence[bytes]) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connection()
        began = time.monotonic()
        try:
            return connection.call(script, arguments, *messages)
        except StoreUnavailable:
            # A quick failure may be no more than a dropped connection, and is worth a second try.
            if time.monotonic() - began > self._timeout / 2:
                raise
            return connection.call(script, arguments, *messages)
        finally:
            self._idle.append(connection)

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
