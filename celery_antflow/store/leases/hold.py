"""One request for permits by a `with` block or a direct call, which waits in its own process."""

from __future__ import annotations

import math
import socket
from collections.abc import Callable
from typing import Any

from celery_antflow.errors import CallDropped, ConfigurationError, StoreUnavailable, WaitTimeout
from celery_antflow.limits.needs import Plan
from celery_antflow.permit import Permit
from celery_antflow.store import clock
from celery_antflow.store.leases import process_lease
from celery_antflow.store.leases.identity import current_worker
from celery_antflow.store.leases.process_lease import ProcessLease
from celery_antflow.store.outage import Outage
from celery_antflow.store.protocol import NeedRecord
from celery_antflow.store.records import need_record
from celery_antflow.store.store import Store

_WHY_DROPPED = {
    "skipped": "{limit} was taken, and on_conflict is 'skip'",
    "superseded": "a newer call took its place at {limit} under on_conflict",
}
# The lease's thread hands the permit over. Another attempt is needed only at a further rate.
_PAUSE_AFTER_SKIP = 0.05


class Hold:
    """The state of one request, from its first attempt until it has a permit or gives up.

    Its owner makes attempts until one returns a permit. Between them it waits until `notify` is
    called, or `retry_in` seconds have passed. An attempt is either `attempt`, which is a round
    trip of its own, or `request` and then `take_reply`, for a round trip that several holds share.
    One thread at a time may use it.
    """

    def __init__(
        self,
        store: Store,
        plan: Plan,
        notify: Callable[[], object],
        outage: Outage,
        *,
        label: str,
        task_id: str | None,
        urgent: bool,
        node: str | None,
    ) -> None:
        self._store, self._plan, self._notify, self._outage = store, plan, notify, outage
        self._is_rates_only = all(need.per is not None for need in plan.needs)
        self._call: dict[str, Any] = {"name": label, "needs": _need_records(plan, node)}
        if task_id:
            self._call["task_id"] = task_id
        if urgent or self._is_rates_only:
            self._call["urgent"] = True
        if plan.on_conflict != "wait":
            self._call["conflict"] = plan.on_conflict
        if plan.stamp:
            self._call["sent"], self._call["sender"] = plan.stamp
        if plan.is_retry:
            self._call["retry"] = True
        if plan.share:
            self._call["fair"] = {"key": plan.share.key, "weight": plan.share.weight}
        timeout = math.inf if plan.wait_timeout is None else plan.wait_timeout
        self._deadline = clock.monotonic(store) + timeout
        #: The lease under which the store may have this request.
        self.lease: ProcessLease | None = None
        #: Whether a request failed, and so might still reach the store later.
        self.is_in_doubt = False
        self._grant: dict[str, Any] | None = None
        self._pause = math.inf
        self._is_last_attempt = False
        #: Seconds until the rate that it waits for has room, as the last attempt found.
        self._rate_wait: float | None = None

    @property
    def id(self) -> str:
        return str(self._call["id"])

    @property
    def has_grant(self) -> bool:
        return self._grant is not None

    @property
    def retry_in(self) -> float | None:
        """Seconds after which to make another attempt, even if `notify` has not been called."""
        seconds = min(self._pause, self._deadline - clock.monotonic(self._store))
        return None if seconds == math.inf else max(seconds, 0)

    def skip_rate_wait(self) -> None:
        """In a test with the `antflow` fixture, move the clock in place of waiting for a rate."""
        if self._rate_wait is None:
            return
        seconds = min(self._rate_wait, max(self._deadline - clock.monotonic(self._store), 0))
        if clock.skip_wait(self._store, seconds):
            self._pause = _PAUSE_AFTER_SKIP

    def attempt(self) -> Permit | None:
        self._begin_attempt()
        return self._despite_outage(lambda: self._take_rates() or self._ask())

    def request(self) -> dict[str, Any]:
        """Begin an attempt, and return its arguments for the store."""
        self._begin_attempt()
        self._join_lease()
        return {"call": self._call, "once": self._is_last_attempt}

    def take_reply(self, reply: dict[str, Any]) -> Permit | None:
        return self._despite_outage(lambda: self._read(reply))

    def take_error(self, error: StoreUnavailable) -> None:
        """End an attempt that the store did not answer. Raises if the owner should give up."""
        self.is_in_doubt = True
        self._pause = self._outage.note(error)
        # A worker's calls wait for the store. A web request must not hang on it for ever.
        is_too_long = self._outage.duration > self._store.settings.lease and not current_worker()
        if self._is_last_attempt or not error.transient or is_too_long:
            raise error

    def take_grant(self) -> Permit | None:
        """Return the permit, if the store has granted it and no round trip is needed to use it."""
        if self._grant and self.lease and self.lease.is_good and not self.lease.is_closed:
            return self._accept(self.lease, self._grant)
        return None

    def abandon(self) -> None:
        """Have the lease's renewals take it out of its line, or give back a late grant."""
        if self.lease:
            self.lease.forget(self.id, is_in_doubt=True)
            self.lease = None

    def _begin_attempt(self) -> None:
        self._is_last_attempt = clock.monotonic(self._store) >= self._deadline
        self._pause, self._rate_wait = math.inf, None

    def _despite_outage(self, action: Callable[[], Permit | None]) -> Permit | None:
        try:
            permit = action()
        except StoreUnavailable as error:
            self.take_error(error)
            return None
        self._outage.end()
        return permit

    def _take_rates(self) -> Permit | None:
        """Rates that have room can be charged without a lease, since nothing is given back."""
        if self.lease or not self._is_rates_only:
            return None
        token = self._store.run("take_rates", {"needs": self._call["needs"], "token": True})
        return Permit(int(token)) if token else None

    def _join_lease(self) -> ProcessLease:
        """Register with the process's lease, or again if that has been closed or lost since."""
        if not self.lease or self.lease.is_closed or not self.id.startswith(self.lease.id):
            self.abandon()
            lease, hold_id, number = process_lease.register(self._store, self._on_news)
            self._call.update(id=hold_id, hold=number)
            self.lease, self._grant = lease, None
        return self.lease

    def _ask(self) -> Permit | None:
        lease = self._join_lease()
        if self._grant:
            return self._renew_and_accept(lease, self._grant)
        arguments = {**lease.credentials(), "call": self._call, "once": self._is_last_attempt}
        reply = self._store.call("hold", arguments)
        lease.take_reply(arguments["lease"], reply)
        return self._read(reply)

    def _read(self, reply: dict[str, Any]) -> Permit | None:
        assert self.lease is not None
        if "lost" in reply:
            self._pause = 0  # The next attempt is under the new lease.
            return None
        self._grant = self._grant or reply.get("grant")
        if self._grant:
            return self._renew_and_accept(self.lease, self._grant)
        self._raise_unless_it_may_wait(self.lease, reply["waiting"])
        if "retry_after" in reply["waiting"]:
            self._rate_wait = reply["waiting"]["retry_after"] / 1000
        return None

    def _on_news(self, grant: dict[str, Any] | None) -> None:
        self._grant = grant or self._grant
        self._notify()

    def _raise_unless_it_may_wait(self, lease: ProcessLease, waiting: dict[str, Any]) -> None:
        limit = waiting["limit"]
        if self._plan.on_conflict == "skip" and limit.startswith("mutex:"):
            raise self._dropped({"fate": "skipped", "limit": limit})
        if self._is_last_attempt:
            self._leave_lease(lease)
            raise WaitTimeout(
                f"{self._call['name']} did not get {limit} within {self._plan.wait_timeout:g} s.",
                max(waiting.get("retry_after", 1000) / 1000, 0.001),
            )

    def _renew_and_accept(self, lease: ProcessLease, grant: dict[str, Any]) -> Permit | None:
        # A permit under a lease that is overdue would count as lost from the start.
        if grant["slots"] and not lease.is_good:
            lease.renew(self._store)
        return self._accept(lease, grant)

    def _accept(self, lease: ProcessLease, grant: dict[str, Any]) -> Permit | None:
        if "fate" in grant:
            self._leave_lease(lease)
            raise self._dropped(grant)
        if not grant["slots"]:  # Only rates, which leave nothing to give back.
            self._leave_lease(lease)
            return Permit(int(grant["token"]))
        permit = lease.permit(grant, lease.validity.epoch)
        # Checked last, since a permit made after the lease was lost would not know that it was.
        if grant["id"].startswith(lease.id):
            return permit
        self._pause = 0
        return None

    def _leave_lease(self, lease: ProcessLease) -> None:
        """For a request that the store has already removed."""
        lease.forget(self.id)
        self.lease = None

    def _dropped(self, grant: dict[str, Any]) -> Exception:
        name, limit = self._call["name"], grant.get("limit")
        if grant["fate"] == "too_costly":
            return ConfigurationError(
                f"The cost of {name} can never fit {limit}, whose size is now {grant['size']:g}; "
                "lower the cost or raise the limit."
            )
        why = _WHY_DROPPED.get(grant["fate"], "an operator dropped it from the line of {limit}")
        return CallDropped(f"{name} did not run: {why.format(limit=limit)}.")


def _need_records(plan: Plan, node: str | None) -> list[NeedRecord]:
    records = [need_record(need) for need in plan.needs]
    for need, record in zip(plan.needs, records, strict=True):
        if need.per_worker:
            record["id"], record["family"] = (
                f"{need.id}@{node or socket.gethostname()}",
                need.family,
            )
    return records
