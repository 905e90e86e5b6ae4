"""What a worker does with a call that the store has handed it: run it, or report its end."""

from __future__ import annotations

import logging
from typing import Any

from celery.exceptions import TaskRevokedError

from celery_antflow.compat.requests import RequestFactory, reserve, waive_expiry, want_result
from celery_antflow.send.calls import tags_of
from celery_antflow.send.envelope import unpack
from celery_antflow.store.protocol import CallRecord, Leave
from celery_antflow.worker import hooks
from celery_antflow.worker.announcer import Announcer
from celery_antflow.worker.dispatch import deliveries, planning
from celery_antflow.worker.dispatch.task_rates import TaskRates
from celery_antflow.worker.execution import endings
from celery_antflow.worker.execution.claim import Claim, seconds_to_keep
from celery_antflow.worker.execution.slots import Slots
from celery_antflow.worker.intake.arrivals import Arrival

logger = logging.getLogger("celery_antflow")

_MOST_TRIES_TO_REPORT = 12
# Reporting an end runs the task's handlers and errbacks here, and those too can kill a worker.
_MOST_DEATHS_WHILE_REPORTING = 50
# Building a request is a good part of a hand-over's time, so a few small ones are kept.
_MOST_KEPT_REQUESTS, _LARGEST_KEPT_MESSAGE = 64, 4096


class ClaimRunner:
    """For one connection to the broker."""

    def __init__(
        self, consumer: Any, slots: Slots, announcer: Announcer, rates: TaskRates, group: str
    ) -> None:
        self._consumer, self._slots, self._announcer = consumer, slots, announcer
        self._rates = rates
        self._planner = planning.Planner(consumer, group)
        self._requests = RequestFactory(consumer)
        self._accepted_content = consumer.task_consumer.accept
        self._kept: dict[str, Arrival] = {}

    def keep(self, arrival: Arrival) -> None:
        """Remember the request of a call that has entered, in case this worker claims it soon."""
        if len(arrival.message) <= _LARGEST_KEPT_MESSAGE:
            self._kept[arrival.record["id"]] = arrival
            if len(self._kept) > _MOST_KEPT_REQUESTS:
                del self._kept[next(iter(self._kept))]

    def run(self, claim: Claim) -> dict[Claim, Leave]:
        """Return the leave of each of the claim's calls that has not gone to the pool."""
        if claim.permit.lost:
            return claim.requeue()
        leaves: dict[Claim, Leave] = {}
        ready: dict[Any, Claim] = {}
        for call in claim.calls:
            try:
                if leave := self._check(call, ready):
                    leaves[call] = leave
            except Exception as error:
                leaves[call] = _after_error(call, error)
        try:
            return leaves | (self._start(claim, ready) if ready else {})
        except Exception as error:
            return leaves | {call: _after_error(call, error) for call in ready.values()}

    def record_to_reclaim(self, claim: Claim) -> CallRecord:
        """Raises what a key's function does."""
        request = self._build_request(claim, unpack(claim.message, self._accepted_content))
        return self._planner.record_to_reclaim(request, claim)

    def _check(self, claim: Claim, ready: dict[Any, Claim]) -> Leave | None:
        """Return the call's leave, or else add its request to those that are `ready` to start."""
        grant, message = claim.grant, None
        if leave := self._check_deliveries(claim):
            return leave
        request = self._take_kept_request(claim)
        if request is None:
            try:
                message = unpack(claim.message, self._accepted_content)
                request = self._build_request(claim, message)
            except Exception as error:
                endings.fail_unusable(self._consumer, grant, message, error)
                return self._failure(claim, error, (message and message.headers) or {})
        request.request_dict.update(
            antflow_waited=grant["waited"] / 1000, antflow_waited_for=grant.get("waited_for")
        )
        if grant.get("expiry_waived"):
            waive_expiry(request)
        if grant.get("wants_result"):
            want_result(request)
        if "fate" in grant:
            return self._report(claim, request)
        if leave := self._check_before_start(claim, request):
            return leave
        ready[request] = claim
        return None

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

    def _build_request(self, claim: Claim, message: Any) -> Any:
        message.delivery_info["redelivered"] |= claim.grant.get("again", False)
        # The store may have lost the record of a call, and with it the task's name.
        return self._requests.build(message.headers.get("task", claim.grant["name"]), message)

    def _report(self, claim: Claim, request: Any) -> Leave:
        self._announcer.ending(request, claim.grant)
        error = endings.report(request, claim.grant)
        self._slots.forget(request)
        leave = self._failure(claim, error, request.request_dict) if error else claim.leave("done")
        if claim.grant["fate"] == "damaged":
            leave["tags"] = tags_of(request)
        return leave

    def _check_before_start(self, claim: Claim, request: Any) -> Leave | None:
        if request.revoked():
            self._announcer.ending(request, claim.grant)
            endings.revoke_rest_of_chain(request)
            return claim.failure(TaskRevokedError("revoked"), keep_for=0)
        return self._plan(claim, request) if "unplanned" in claim.grant else None

    def _plan(self, claim: Claim, request: Any) -> Leave | None:
        """Return a leave if the call must go back for more permits, or can never get them."""
        try:
            plan = self._planner.missing_plan(request, claim)
        except Exception as error:
            self._announcer.ending(request, claim.grant)
            endings.fail(request, error)
            return self._failure(claim, error, request.request_dict)
        return {**claim.leave("plan"), "plan": plan} if plan else None

    def _failure(self, claim: Claim, error: BaseException, headers: Any) -> Leave:
        app = self._consumer.app
        task = app.tasks.get(headers.get("task", claim.grant["name"]))
        return claim.failure(error, seconds_to_keep(app, task, headers))

    def _start(self, claim: Claim, ready: dict[Any, Claim]) -> dict[Claim, Leave]:
        """Give the calls one slot, unless Celery's own `rate_limit` sends them back."""
        first = next(iter(ready))
        if (need := self._rates.need_of(first)) and not self._rates.take_token(first.name):
            return {
                each: {**each.leave("requeue"), "per_worker": [need]} for each in ready.values()
            }
        for request, call in ready.items():
            snoozes = call.grant.get("snoozes", 0)
            request.request_dict.update(antflow_permit=call.permit, snoozes=snoozes)
            reserve(self._consumer, request)
            self._announcer.starting(request)
            for hook in hooks.before_start:
                hook(self._consumer, request)
        if claim.members:
            self._slots.run_batch(ready)
        else:
            self._slots.run(first, claim)
        return {}


def _after_error(claim: Claim, error: Exception) -> Leave:
    """Most likely the result backend is away, and whoever waits for this call must hear."""
    grant = claim.grant
    logger.error("Could not end %s[%s]", grant["name"], grant["task_id"], exc_info=error)
    if "fate" not in grant:
        return {**claim.leave("redeliver"), "delay": _pause(grant.get("deliveries", 0))}
    tries = grant.get("snoozes", 0)
    if tries >= _MOST_TRIES_TO_REPORT:
        return claim.leave("done")
    return {**claim.leave("snooze"), "delay": _pause(tries)}


def _pause(tries: int) -> int:
    return 1000 << min(tries, 8)
