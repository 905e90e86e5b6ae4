"""What a worker does with a call that the store has handed it: run it, or report its end."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from celery.exceptions import TaskRevokedError

from celery_antflow.compat.requests import RequestFactory, reserve
from celery_antflow.permit import Permit
from celery_antflow.send.calls import tags_of
from celery_antflow.send.envelope import unpack
from celery_antflow.store.protocol import Grant, How, Leave
from celery_antflow.worker import hooks
from celery_antflow.worker.announcer import Announcer
from celery_antflow.worker.dispatch import deliveries
from celery_antflow.worker.dispatch.planning import missing_plan
from celery_antflow.worker.dispatch.task_rates import TaskRates
from celery_antflow.worker.execution import endings
from celery_antflow.worker.execution.execution import describe
from celery_antflow.worker.execution.slots import Slots
from celery_antflow.worker.intake.arrivals import Arrival

logger = logging.getLogger("celery_antflow")

_MOST_TRIES_TO_REPORT = 12
# Reporting an end runs the task's handlers and errbacks here, and those too can kill a worker.
_MOST_DEATHS_WHILE_REPORTING = 50
# Building a request is a good part of a hand-over's time, so a few small ones are kept.
_MOST_KEPT_REQUESTS, _LARGEST_KEPT_MESSAGE = 64, 4096


@dataclass
class Claim:
    grant: Grant
    permit: Permit
    message: bytes

    def leave(self, how: How) -> Leave:
        return {"id": self.grant["id"], "token": self.grant["token"], "how": how}

    def failure(self, error: BaseException) -> Leave:
        return {**self.leave("done"), "error": describe(error)}


class ClaimRunner:
    """For one connection to the broker."""

    def __init__(
        self, consumer: Any, slots: Slots, announcer: Announcer, rates: TaskRates, group: str
    ) -> None:
        self._consumer, self._slots, self._announcer = consumer, slots, announcer
        self._rates, self._group = rates, group
        self._requests = RequestFactory(consumer)
        self._kept: dict[str, Arrival] = {}

    def keep(self, arrival: Arrival) -> None:
        """Remember the request of a call that has entered, in case this worker claims it soon."""
        if len(arrival.message) <= _LARGEST_KEPT_MESSAGE:
            self._kept[arrival.record["id"]] = arrival
            if len(self._kept) > _MOST_KEPT_REQUESTS:
                del self._kept[next(iter(self._kept))]

    def run(self, claim: Claim) -> Leave | None:
        """Return its leave, unless the call has gone to the pool."""
        grant = claim.grant
        if claim.permit.lost:
            return claim.leave("requeue")
        try:
            return self._run(claim)
        except Exception:
            # Most likely the result backend is away, and whoever waits for this call must hear.
            logger.exception("Could not end %s[%s]", grant["name"], grant["task_id"])
        if "fate" not in grant:
            return {**claim.leave("redeliver"), "delay": _pause(grant.get("deliveries", 0))}
        tries = grant.get("snoozes", 0)
        if tries >= _MOST_TRIES_TO_REPORT:
            return claim.leave("done")
        return {**claim.leave("snooze"), "delay": _pause(tries)}

    def _run(self, claim: Claim) -> Leave | None:
        grant, message = claim.grant, None
        if leave := self._check_deliveries(claim):
            return leave
        request = self._take_kept_request(claim)
        if request is None:
            try:
                message = unpack(claim.message, self._consumer.task_consumer.accept)
                message.delivery_info["redelivered"] |= grant.get("again", False)
                # The store may have lost the record of a call, and with it the task's name.
                request = self._requests.build(message.headers.get("task", grant["name"]), message)
            except Exception as error:
                endings.fail_unusable(self._consumer, grant, message, error)
                return claim.failure(error)
        request.request_dict.update(
            antflow_waited=grant["waited"] / 1000, antflow_waited_for=grant.get("waited_for")
        )
        if "fate" in grant:
            return self._report(claim, request)
        leave = self._check_before_start(claim, request)
        if not leave:
            self._start(claim, request)
        return leave

    def _check_deliveries(self, claim: Claim) -> Leave | None:
        """It comes before the message is opened, since that may be what kills the worker."""
        grant = claim.grant
        if "deliveries" not in grant:
            return None
        task = self._consumer.app.tasks.get(grant["name"])
        if "fate" in grant:
            is_hopeless = grant["deliveries"] > _MOST_DEATHS_WHILE_REPORTING
            return claim.leave("done") if is_hopeless else None
        if task and deliveries.has_too_many(task, grant):
            return {**claim.leave("drop"), "fate": "too_many_deliveries"}
        if task and deliveries.must_wait_to_run_alone(task, grant):
            return {**claim.leave("requeue"), "per_worker": [deliveries.LAST_DELIVERY]}
        return None

    def _take_kept_request(self, claim: Claim) -> Any:
        arrival = self._kept.pop(claim.grant["id"], None)
        is_unchanged = arrival and arrival.message == claim.message and "again" not in claim.grant
        return arrival.request if arrival and is_unchanged else None

    def _report(self, claim: Claim, request: Any) -> Leave:
        self._announcer.ending(request, claim.grant)
        endings.report(request, claim.grant)
        self._slots.forget(request)
        if claim.grant["fate"] == "damaged":
            return {**claim.leave("done"), "tags": tags_of(request)}
        return claim.leave("done")

    def _check_before_start(self, claim: Claim, request: Any) -> Leave | None:
        if request.revoked():
            self._announcer.ending(request, claim.grant)
            endings.revoke_rest_of_chain(request)
            return claim.failure(TaskRevokedError("revoked"))
        if "unplanned" in claim.grant and (leave := self._plan(claim, request)):
            return leave
        if (need := self._rates.need_of(request)) and not self._rates.take_token(request.name):
            return {**claim.leave("requeue"), "per_worker": [need]}
        return None

    def _plan(self, claim: Claim, request: Any) -> Leave | None:
        """Return a leave if the call must go back for more permits, or can never get them."""
        try:
            plan = missing_plan(self._consumer, request, claim.grant["unplanned"], self._group)
        except Exception as error:
            self._announcer.ending(request, claim.grant)
            endings.fail(request, error)
            return claim.failure(error)
        return {**claim.leave("plan"), "plan": plan} if plan else None

    def _start(self, claim: Claim, request: Any) -> None:
        grant = claim.grant
        request.request_dict.update(antflow_permit=claim.permit, snoozes=grant.get("snoozes", 0))
        reserve(self._consumer, request)
        self._announcer.starting(request)
        for hook in hooks.before_start:
            hook(self._consumer, request)
        self._slots.run(request, claim.permit, is_awaited="awaited" in grant)


def _pause(tries: int) -> int:
    return 1000 << min(tries, 8)
