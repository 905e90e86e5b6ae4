"""Turns a Celery request into the record with which its call enters the store."""

from __future__ import annotations

import math
import time
from typing import Any

from celery.worker.request import Request
from kombu.utils.functional import maybe_list

from celery_antflow.apps import store_for
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.batching import Gathering
from celery_antflow.limits.needs import MAX_MESSAGE_BYTES, SUPERSEDING, Plan
from celery_antflow.send.brokers import broker_mark, kind_of
from celery_antflow.send.envelope import pack_message
from celery_antflow.send.headers import (
    AFTER_HEADER,
    COPY_HEADER,
    DELIVERY_HEADER,
    STAGE_HEADER,
    sent_by,
)
from celery_antflow.send.merging import merge_record
from celery_antflow.store import records
from celery_antflow.store.protocol import BatchRecord, CallRecord, PlanRecord
from celery_antflow.tasks.plans import plan_for

#: A route's group begins with this if the call is a broadcast, for one worker alone.
ONE_WORKER = "@"


def record_call(
    request: Any, message: bytes, route: str, plan: Plan, *, is_amqp: bool
) -> CallRecord:
    """Return the record of a call, whether or not it came through the broker."""
    if len(message) > MAX_MESSAGE_BYTES:
        raise ConfigurationError(
            f"The message of this call is {len(message):,} bytes long, and the bound for a limited "
            f"call is {MAX_MESSAGE_BYTES:,}; pass a reference to the data in its place."
        )
    record = records.plan_record(plan)
    record["id"] = _call_id(request, route, is_amqp)
    record["task_id"] = str(request.id).encode(errors="backslashreplace").decode()
    record["name"], record["route"], record["tags"] = request.type, route, tags_of(request)
    if priority := _priority(request.delivery_info["priority"]):
        # The store serves the lowest number first, as Redis does. RabbitMQ serves the highest.
        record["priority"] = -priority if is_amqp else priority
    if route.startswith(ONE_WORKER):
        record["abandon"] = 2 * store_for(request.app).settings.lease * 1000
    if request.task.acks_late:
        record["acks_late"] = True
    if request.request_dict.get("retries"):
        record["retry"] = True
    if plan.gathering:
        record["batch"] = batch_record(plan.gathering, record)
    if "conflict" in record:
        _note_order(request, record)
    # A pipeline waits for each of its steps, and holds their places before any key.
    if plan.merge and STAGE_HEADER not in request.request_dict:
        record["merge"] = merge_record(
            request, plan.merge, plan.merge_key, records.broker_of(route)
        )
    if request.request_dict.get(COPY_HEADER):
        record["copied"] = True
    note_expiry(request, record)
    return record


def record_for_store(app: Any, task: Any, message: Any, queue: str) -> tuple[CallRecord, bytes]:
    """Return the record and the packed message of a call that skips the broker."""
    # The request has the arguments as a worker would decode them, so keys come out the same.
    request = Request(message, app=app, task=task)
    plan = plan_for(task, request.args, request.kwargs, request.request_dict, "default")
    route = records.route(records.ANY_GROUP, queue, broker_mark(app))
    is_amqp = kind_of(app) == "amqp"
    packed = pack_message(message)
    record = record_call(request, packed, route, plan, is_amqp=is_amqp)
    note_eta(request, record)
    return record, packed


def batch_record(gathering: Gathering, call: CallRecord) -> BatchRecord:
    """Return how a call gathers with others, given the rest of its record."""
    route = call["route"]
    limits = [
        (need["id"], None if need.get("summed") else need.get("cost"))
        for need in (*call["needs"], *call.get("per_worker", ()))
    ]
    tag = records.tag(
        *("batch", call["name"], gathering.key, call.get("priority"), limits),
        call["fair"]["key"] if "fair" in call else None,
        # A call shares a batch whether it came through the broker or not.
        route
        if route.startswith(ONE_WORKER)
        else (records.broker_of(route), records.queue_of(route)),
    )
    return {"tag": tag, "size": gathering.size, "max_wait": gathering.max_wait * 1000}


def note_eta(request: Any, record: CallRecord) -> None:
    """For a call that skips the broker: the store waits out its ETA, as a worker would have."""
    if request.eta and (delay := (request.eta.timestamp() - time.time()) * 1000) > 0:
        record["delay"] = delay
        if record.get("timeout_fate") == "expired":
            # The time-out counts from the end of the delay, and may be below 0.
            record["timeout"] -= delay


def note_expiry(request: Any, record: PlanRecord) -> None:
    if request.expires:
        left = max(request.expires.timestamp() - time.time(), 0) * 1000
        if left < record.get("timeout", math.inf):
            record["timeout"], record["timeout_fate"] = left, "expired"


def tags_of(request: Any) -> list[str]:
    return [task_tag(request.id), *stamp_tags(request.stamps)]


def task_tag(task_id: object) -> str:
    # Celery's JSON keeps a `uuid.UUID` as one, and it must find the same call as its text does.
    return records.tag("task", str(task_id))


def stamp_tags(stamps: dict[str, Any]) -> list[str]:
    return [
        records.tag("stamp", header, value)
        for header, values in stamps.items()
        for value in maybe_list(values) or ()
    ]


def _note_order(request: Any, record: CallRecord) -> None:
    """Add what `on_conflict` needs to know of the calls that were sent before this one."""
    headers = request.request_dict
    if after := headers.get(AFTER_HEADER):
        record["after"] = str(after)
    elif record["conflict"] in SUPERSEDING and (stamp := sent_by(headers)):
        record.setdefault("sent", stamp[0])  # A retry's plan has the stamp of its first attempt.
        record.setdefault("sender", stamp[1])


def _call_id(request: Any, route: str, is_amqp: bool) -> str:
    """Return what is the same for every delivery of one message to one queue, and for no other."""
    headers, message = request.request_dict, request.message
    # A sender without the package stamps nothing, or copies an old stamp when it retries.
    stamp = headers.get(DELIVERY_HEADER) or (message.body if is_amqp else message.delivery_tag)
    queue = records.queue_of(route)
    if route.startswith(ONE_WORKER):
        queue = records.route(records.group_of(route), queue)
    return records.tag(stamp, request.id, request.type, headers.get("retries"), queue)


def _priority(given: Any) -> int:
    try:
        return max(0, min(int(given or 0), 255))
    except (TypeError, ValueError, OverflowError):
        return 0
