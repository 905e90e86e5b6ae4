"""Ends calls that will never run through Celery's own paths, so that nothing waits for them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError, WorkerLostError

from celery_antflow import tracing
from celery_antflow.compat.requests import announce_revoked, context_of, naming_error_in_events
from celery_antflow.errors import AntflowError, ConfigurationError, TooManyDeliveries, WaitTimeout
from celery_antflow.store.protocol import Grant
from celery_antflow.tasks import handlers

logger = logging.getLogger("celery_antflow")

_WHY_REVOKED = {
    "skipped": "skipped: {limit} was taken",
    "superseded": "superseded: a newer call waits for {limit}",
    "duplicate": "duplicate: the call {standing} stands for this one",
    "purged": "purged from the line of {limit}",
}
# Celery runs none of the task's handlers for these.
_REVOKED_BY_CELERY = ("revoked", "expired")


def error_for(name: str, grant: Mapping[str, Any]) -> Exception:
    """Return the error of a call of the task `name`, which the store dropped with a `fate`."""
    fate, limit = grant["fate"], grant.get("limit", "a worker")
    error: Exception
    if fate == "timed_out":
        error = WaitTimeout(f"{name} did not get {limit} within its wait_timeout.")
    elif fate == "too_costly":
        error = ConfigurationError(
            f"The cost of {name} can never fit {limit}, whose size is now {grant['size']:g}; "
            "lower the cost or raise the limit."
        )
    elif fate == "lost":
        error = WorkerLostError("The worker that ran this call died or lost its lease.")
    elif fate == "too_many_deliveries":
        error = TooManyDeliveries(
            f"{name} was started {grant.get('deliveries', 1)} times, and each time it was cut "
            "short by the death of its process or its worker, or by a time limit. Find out why in "
            "the workers' logs, or raise max_deliveries."
        )
    elif fate == "damaged":
        error = AntflowError(
            f"The store's record of this call of {name} is unusable "
            f"({grant.get('problem', 'it is missing')}), so "
            "it cannot run. Send it again, and check that nothing else changes or evicts the "
            "store's keys."
        )
    elif fate == "superseded" and "limit" not in grant:
        error = TaskRevokedError("superseded: a newer call has taken its place")
    else:
        reason = _WHY_REVOKED.get(fate, fate)
        error = TaskRevokedError(reason.format(limit=limit, standing=grant.get("standing")))
    return error


def report(request: Any, grant: Grant) -> Exception | None:
    """Tell Celery of the `fate` of a call that the store dropped. Returns its error if it fails."""
    error = error_for(request.name, grant)
    if isinstance(error, TaskRevokedError):
        logger.info("Dropped %s[%s]: %s", request.name, request.id, error)
        announce_revoked(request, str(error), expired=grant["fate"] == "expired")
        revoke_rest_of_chain(request, str(error))
        if grant["fate"] not in _REVOKED_BY_CELERY:
            handlers.after_drop(request.task, context_of(request), error)
        return None
    if isinstance(error, WorkerLostError) and stored_state(request) in states.READY_STATES:
        return None
    fail(request, error)
    return error


def fail(request: Any, error: BaseException) -> None:
    try:
        raise error
    except BaseException:
        with tracing.gate_failure(request, error), naming_error_in_events(request, error):
            einfo = ExceptionInfo()
            request.on_failure(einfo)
            # Celery runs no handler for a task whose process was lost. This one may even have
            # finished, and have run them.
            if not isinstance(error, WorkerLostError):
                handlers.after_failure(request.task, context_of(request), error, einfo)


def revoke_rest_of_chain(request: Any, reason: str = "revoked") -> None:
    if chain := context_of(request).chain:
        request.task.backend.mark_as_failure(
            request.id,
            TaskRevokedError(reason),
            request=Context(id=request.id, chain=chain, reply_to=request.reply_to),
            store_result=request.store_errors,
            state=states.REVOKED,
        )


def fail_unusable(consumer: Any, grant: Grant, message: Any, error: Exception) -> None:
    """Fail a call whose task is unknown here, or whose message this worker will not decode."""
    logger.error("Cannot run %s[%s]: %r", grant["name"], grant["task_id"], error)
    context = Context(id=grant["task_id"], delivery_info={})
    with contextlib.suppress(Exception):
        context.update(message.headers, reply_to=message.properties.get("reply_to"))
        context.update(message.payload[2])
    consumer.app.backend.mark_as_failure(context.id, error, request=context)
    if consumer.event_dispatcher:
        consumer.event_dispatcher.send(
            "task-failed", uuid=context.id, exception=repr(error), result=None
        )


def stored_state(request: Any) -> str | None:
    """Return the call's state in the result backend, if that keeps one."""
    backend = request.task.backend
    # The rpc backend sends a result to its client alone.
    if request.ignore_result or not backend.persistent:
        return None
    try:
        return str(backend.get_state(request.id))
    except (NotImplementedError, AttributeError):
        return None
