"""Runs failed calls again, or the failed items of a run."""

from __future__ import annotations

import contextlib
import logging
from typing import Any
from uuid import UUID

from celery import Celery
from celery.app import app_or_default
from celery.worker.request import Request
from kombu.serialization import prepare_accept_content

from celery_antflow.apps import store_for
from celery_antflow.errors import AntflowError, ConfigurationError
from celery_antflow.limits.needs import Plan, check_name
from celery_antflow.monitor.names import tasks_called
from celery_antflow.pipeline.client import retries
from celery_antflow.send import envelope
from celery_antflow.send.calls import ONE_WORKER, record_call, record_for_store
from celery_antflow.send.headers import AWAITED_HEADER, DELIVERY_HEADER, delivery_id
from celery_antflow.store import records, runs
from celery_antflow.store.failed import FailedCalls
from celery_antflow.store.overview import Record
from celery_antflow.store.protocol import CallRecord
from celery_antflow.tasks.limits_header import LIMITS_HEADER

logger = logging.getLogger("celery_antflow")


def retry_failed(
    task_id: str | UUID | None = None,
    *,
    task: str | None = None,
    run_id: str | None = None,
    app: Celery | None = None,
) -> int:
    """Send a failed call again, or all those of a `task`, oldest first. Returns how many.

    Given a run's id, in either place, it puts each failed item back at the start of its stage.
    """
    app = app_or_default(app)
    if sum(given is not None for given in (task_id, task, run_id)) != 1:
        raise ConfigurationError("Give one of a task id, a run id and the name of a task.")
    if task is not None:
        return _resend_all(app, _calls_of(task, app))
    given = task_id if run_id is None else run_id
    target = check_name(str(given) if isinstance(given, UUID) else given, "The id to retry")
    if run_id is not None or is_run(target, app):
        return retries.retry_failed(app, target)
    return _resend_all(app, list(FailedCalls(store_for(app)).calls([target])))


def is_run(target: str, app: Celery) -> bool:
    return runs.read(store_for(app), target) is not None


def _calls_of(task: str, app: Celery) -> list[Record]:
    failed = FailedCalls(store_for(app))
    # The list moves on while it is read, so an id can come twice.
    calls = list(failed.calls(reversed(dict.fromkeys(failed.ids()))))
    app.loader.import_default_modules()
    names = tasks_called(task, {*app.tasks, *(call["name"] for call in calls)})
    return [call for call in calls if call["name"] in names]


def _resend_all(app: Celery, calls: list[Record]) -> int:
    app.loader.import_default_modules()
    for call in calls:
        if call.get("keeps_order") and call["name"] not in app.tasks:
            raise ConfigurationError(
                f"The calls of {call['name']} must keep their order, which takes that task's code. "
                "Name your app with -A, or import the task. Nothing was sent."
            )
    count = 0
    for call in calls:
        try:
            count += _resend(app, call)
        except (ValueError, TypeError) as error:
            # The others can still go.
            logger.warning("%s stays failed, as its message is damaged: %r", call["task_id"], error)
    return count


def _resend(app: Celery, call: Record) -> bool:
    store = store_for(app)
    with FailedCalls(store).taking(call) as stored:
        if not stored:
            return False
        message = _as_new(envelope.unpack(stored, prepare_accept_content(app.conf.accept_content)))
        record, packed = _record(app, call, message)
        record["resent"] = True
        _forget_results(app, call, message)
        store.call("send", {"calls": [record]}, packed)
    return True


def _as_new(message: Any) -> Any:
    """Make the message a first attempt that is sent now. Its body, which may be signed, is kept."""
    headers = message.headers
    for name in [it for it in headers if it.startswith("antflow_") and it != LIMITS_HEADER]:
        del headers[name]
    # Its id must get a result, so it cannot join another call under `unique` or `debounce`.
    headers.update({DELIVERY_HEADER: delivery_id(), AWAITED_HEADER: True})
    headers.update(retries=0, eta=None, expires=None)
    message.properties.pop("expiration", None)
    message.delivery_info["redelivered"] = False
    return message


def _record(app: Celery, call: Record, message: Any) -> tuple[CallRecord, bytes]:
    """Plan the call here if its code is at hand, so that calls keep the order of resending."""
    route, task = call["route"], app.tasks.get(call["name"])
    if task and not route.startswith(ONE_WORKER):
        try:
            record, packed = record_for_store(app, task, message, records.queue_of(route))
        except Exception as error:  # A key function is the user's code.
            logger.debug("A worker will work out the limits of %s: %r", call["task_id"], error)
        else:
            # A call of another deployment that shares the store stays with that deployment.
            if records.broker_of(record["route"]) == records.broker_of(route):
                return record, packed
    packed = envelope.pack_message(message)
    headers = {**message.headers, "id": call["task_id"], "task": call["name"]}
    # The arguments are not needed, and this process may be unable to decode them.
    request = Request(
        message, app=app, task=task or app.Task, headers=headers, body=((), {}, {}), decoded=True
    )
    is_amqp = app.connection_for_write().get_transport_cls().driver_type == "amqp"
    record = record_call(request, packed, route, Plan(), is_amqp=is_amqp)
    # The first worker to claim it only plans it, so that worker's death should not fail it.
    record["unplanned"] = record["acks_late"] = True
    return record, packed


def _forget_results(app: Celery, call: Record, message: Any) -> None:
    """Celery has stored the failure for the call, and for the rest of its chain."""
    task_ids = [call["task_id"]]
    # This process may be unable to decode the body.
    with contextlib.suppress(Exception):
        task_ids += [link["options"]["task_id"] for link in message.payload[2]["chain"]]
    backend = getattr(app.tasks.get(call["name"]), "backend", app.backend)
    try:
        for task_id in task_ids:
            backend.forget(task_id)
    except NotImplementedError:
        pass  # There is no backend, or one such as rpc that stores nothing.
    except Exception as error:
        raise AntflowError(
            f"{call['task_id']} stays failed, since the result backend could not forget its "
            f"failure ({error!r}). Try again when the backend is back."
        ) from error
