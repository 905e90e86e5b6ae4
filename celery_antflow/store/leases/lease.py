"""A process's lease, which a real thread renews.

If renewals fail, the process stops trusting its permits shortly before the store would take them
back, so that it can stop its exclusive calls before anyone else starts.
"""

from __future__ import annotations

import contextlib
import logging
import math
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any

from celery_antflow.errors import StoreUnavailable
from celery_antflow.limits import reasons
from celery_antflow.permit import Permit, Validity
from celery_antflow.settings import Settings
from celery_antflow.store import clock
from celery_antflow.store.outage import Outage
from celery_antflow.store.store import ScriptRunner, Store
from celery_antflow.store.threads import Wakeup, real_lock, start_real_thread

logger = logging.getLogger("celery_antflow")

# Permits are trusted for this share of the lease. The rest is the time for stopping their calls.
_TRUSTED_SHARE = 0.8
# On memory:// the store dies with the process, and tests move the clock by hours.
_FOR_EVER = 1e9
_BOUND_TO_WORKER = re.compile(r"(semaphore:(?:[^\\@]|\\.)*)@", re.DOTALL)


def _unbound(limit: str) -> str:
    """Return a limit's id without the node that a per-worker semaphore is counted on."""
    found = _BOUND_TO_WORKER.match(limit)
    return found[1] if found else limit


class Lease:
    """If the store loses or reaps the lease, this object opens another under a new `id`."""

    def __init__(self, store: Store | Settings, *, node: str, child: str | None = None) -> None:
        self.store = store if isinstance(store, Store) else Store(store)
        self.settings = settings = self.store.settings
        self.interval = min(settings.lease / 6, 2.0)
        self.id = uuid.uuid4().hex[:16]
        self.validity = Validity()
        self.is_closed = False
        self._ttl = _FOR_EVER if self.store.is_in_memory else settings.lease
        self._record = {"ttl": self._ttl * 1000, "node": node} | ({"child": child} if child else {})
        self._is_open = False
        self._is_doubted = False
        self._next_beat = 0.0
        self._lock = real_lock()
        self._wakeup = Wakeup()
        self.validity.extend(time.monotonic() + self._ttl * _TRUSTED_SHARE)

    @property
    def is_good(self) -> bool:
        return self._is_open and time.monotonic() < self.validity.good_until

    def start(self, delay: float = 0) -> None:
        self._next_beat = time.monotonic() + delay
        start_real_thread(self._renew_until_closed)

    def credentials(self) -> dict[str, Any]:
        """Return a script's arguments that name this lease, and open it if need be."""
        with self._lock:
            opening = {} if self._is_open else {"open": {"id": self.id, **self._record}}
            return {"lease": self.id, **opening}

    def take_reply(self, lease_id: str, reply: Mapping[str, Any]) -> None:
        """Learn from any script's reply whether the lease stands, and when timers are due."""
        with self._lock:
            if lease_id != self.id:
                return
            self._is_open = "lost" not in reply
            if not self._is_open:
                # In this order: whoever sees the new epoch must also see the new id.
                self.id = uuid.uuid4().hex[:16]
                self.validity.next_epoch()
        if "lost" in reply and not self.is_closed:
            self._on_doubt()
            logger.error(
                "The store no longer has this process's lease: it was not renewed for %g s, or the "
                "store lost its data. Permits that it held are lost. It goes on with a new lease.",
                self.settings.lease,
            )
            self.beat_in(0)
        elif "due" in reply:
            self.beat_in(reply["due"] / 1000)

    def beat_in(self, seconds: float = 0) -> None:
        """Bring the next renewal forward. A renewal also runs the store's timers."""
        at = time.monotonic() + seconds
        with self._lock:
            if at >= self._next_beat:
                return
            self._next_beat = at
        self._wakeup.set()

    def renew(self, store: ScriptRunner) -> None:
        arguments = self.credentials()
        arguments.update(self._beat_extras(), interval=self.interval * 1000)
        sent_at = time.monotonic()
        reply = store.call("beat", arguments)
        for damage in reply.get("damage", ()):
            logger.error("The store has a missing or damaged key: %s", reasons.printable(damage))
        self._on_beat(reply)
        self.check()
        self.take_reply(arguments["lease"], reply)
        with self._lock:
            if arguments["lease"] == self.id:
                self._is_doubted = False
                self.validity.extend(
                    max(sent_at + self._ttl * _TRUSTED_SHARE, self.validity.good_until)
                )

    def check(self) -> None:
        """Give up the permits held so far if a renewal is overdue."""
        with self._lock:
            if self._is_doubted or time.monotonic() < self.validity.good_until:
                return
            self._is_doubted = True
            self.validity.next_epoch()
        self._on_doubt()

    def permit(self, grant: Mapping[str, Any], epoch: int) -> Permit:
        return Permit(
            token=int(grant["token"]),
            slots={_unbound(limit): slot for limit, slot in dict(grant["slots"]).items()},
            slot=grant.get("slot"),
            call_id=grant["id"],
            validity_id=self.validity.id,
            epoch=epoch,
            realm=self.settings.realm,
        )

    def close(self) -> None:
        """Give back all that is held. If the store is away, the lease lapses by itself."""
        self.is_closed = True
        self.validity.extend(math.inf)
        self._wakeup.set()
        # Any thread may get here, and under gevent it cannot use a socket that another one opened.
        with contextlib.suppress(StoreUnavailable), self.store.connection(2) as connection:
            connection.call("close", {"lease": self.id})

    def _beat_extras(self) -> dict[str, Any]:
        return {}

    def _on_beat(self, reply: Mapping[str, Any]) -> None:
        pass

    def _on_doubt(self) -> None:
        pass

    def _is_wanted(self) -> bool:
        return True

    def _renew_until_closed(self) -> None:
        outage = Outage("Limited calls wait until it is back.", min(self.interval, 1))
        connection = self.store.connection(max(self.interval, 0.5))
        with clock.watching(self.beat_in), connection:
            while not self.is_closed:
                if (wait := self._next_beat - time.monotonic()) > 0:
                    self._wakeup.wait(wait)
                elif not self._is_wanted():
                    self.close()
                else:
                    self._next_beat = time.monotonic() + self.interval
                    try:
                        self.renew(connection)
                        outage.end()
                    except StoreUnavailable as error:
                        self.beat_in(outage.note(error))
                    except Exception:
                        logger.exception("Renewing the lease failed, and will be tried again.")
