"""Enters calls in the store for a sender, which must not be kept waiting by a store that is away.

After a failure, sends skip the store at once, and a thread finds out when it is back. So only the
sends that were under way at the time pay the time-out. An ordered call has no other way, and
does wait.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.protocol import MOST_IN_A_BATCH, CallRecord
from celery_antflow.store.store import Connection, Store

logger = logging.getLogger("celery_antflow")

#: A sender that misses the store's reply sends a copy, which can wait long in the broker. So until
#: the sender confirms that it got the reply, the store recognises the call for this many seconds
#: after it has ended.
COPY_WINDOW = 24 * 3600

_MOST_CONNECTIONS = 8
_SECONDS_BETWEEN_PROBES = 0.5
_SECONDS_BETWEEN_RESENDS = 0.1
#: After this many seconds with no try, the store may have been back in between.
_LONGEST_GAP_IN_AN_OUTAGE = 1.0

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
        self._confirmations: list[dict[str, list[str]]] = []
        #: Held from a failure until a probe is answered.
        self._outage = threading.Lock()
        self._closed = threading.Event()
        #: When the latest series of unanswered tries of ordered calls began, and when it ended.
        self._failing = (-math.inf, -math.inf)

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
        calls: list[Any] = [{**entry.call, "copy_window": COPY_WINDOW * 1000} for entry in entries]
        reply = self._send({"calls": calls}, entries, patience)
        if reply is None:
            return [None] * len(entries)
        task_ids: list[str | None] = []
        outcome = functools.cache(outcome)
        for call, entry in zip(calls, entries, strict=True):
            joined = reply.get(call["id"], {})
            while joined and "call_id" in joined:
                if (has_succeeded := outcome(joined["task_id"])) is None:
                    break
                ended = {"ended": joined["call_id"], "ended_failed": not has_succeeded}
                again = self._send({"calls": [call], **ended}, [entry], patience)
                joined = again and again[call["id"]]
            task_ids.append(None if joined is None else joined.get("task_id", call["task_id"]))
        return task_ids

    def revoke(self, tags: Sequence[str]) -> None:
        """Drop the calls that have these tags, unless the store is away."""
        for start in range(0, len(tags), MOST_IN_A_BATCH):
            arguments = {"tags": tags[start : start + MOST_IN_A_BATCH]}
            self.attempt(functools.partial(self._call, "drop", arguments, ()))

    def close(self) -> None:
        self._closed.set()
        for connection in self._idle:
            connection.close()

    def attempt(self, ask: Callable[[], _T], patience: float | None = None) -> _T | None:
        """Return what `ask` gets from the store. With no `patience`, None if it is away."""
        has_warned = False
        while True:
            with self._turns:
                if patience is None and not self.is_available:
                    return None
                began = time.monotonic()
                try:
                    answer = ask()
                except StoreUnavailable as error:
                    if patience is None:
                        self._begin_outage(error)
                        return None
                    is_hopeless = not error.transient and patience < math.inf
                    if self._note_failure(began) >= patience or is_hopeless:
                        raise
                    if not has_warned:
                        has_warned = True
                        logger.warning("%s An ordered call waits for it.", error)
                else:
                    self._failing = (-math.inf, -math.inf)
                    return answer
            time.sleep(_SECONDS_BETWEEN_RESENDS)

    def _note_failure(self, began: float) -> float:
        """Return for how long the store has been failing.

        Patience counts from then, or each of many queued sends would wait for all of it anew.
        """
        first, last = self._failing
        if began - last > _LONGEST_GAP_IN_AN_OUTAGE:
            first = began
        self._failing = first, time.monotonic()
        return time.monotonic() - first

    def _send(
        self, arguments: dict[str, Any], entries: Sequence[Entry], patience: float | None
    ) -> Any:
        with contextlib.suppress(IndexError):
            arguments = {**arguments, **self._confirmations.pop()}
        tries = 0

        def ask() -> Any:
            nonlocal tries
            tries += 1
            # With `memory://`, Lua's JSON writes an empty table as `[]`.
            return self._call("send", arguments, [entry.message for entry in entries]) or {}

        joined = self.attempt(ask, patience)
        # A try that timed out may still be on its way, and the store must go on recognising it.
        if joined is not None and tries == 1:
            calls = [entry.call for entry in entries]
            debounced = {
                call["id"] for call in calls if "merge" in call and "wait" in call["merge"]
            }
            self._confirmations.append(
                {
                    "confirm": [call["id"] for call in calls if call["id"] not in joined],
                    "confirm_debounced": list(debounced.intersection(joined)),
                }
            )
        return joined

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
