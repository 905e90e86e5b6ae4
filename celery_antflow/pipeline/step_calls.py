"""Turns a link of an item's chain into the call with which it enters the store."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any

from celery.worker.request import Request

from celery_antflow.limits.fairness import Share
from celery_antflow.limits.needs import Need, Plan
from celery_antflow.pipeline.definition.step import Link, Step
from celery_antflow.send.brokers import broker_mark
from celery_antflow.send.calls import note_eta, record_call
from celery_antflow.send.capture import Captured, Catcher
from celery_antflow.store import records, runs
from celery_antflow.store.protocol import CallRecord, NeedRecord
from celery_antflow.tasks.plans import plan_for


def capture(
    app: Any, connection: Any, signature: Any, value: Any, rest: Sequence[Link] = (), **options: Any
) -> Captured:
    """Return the message that calls `signature` with `value`, and then the `rest` of its chain."""
    task = app.tasks.get(signature.task, app.Task)
    ignores = signature.options.get("ignore_result", task.ignore_result)
    catcher = Catcher(app, connection)
    signature.apply_async(
        (value,),
        producer=catcher,
        task_id=str(uuid.uuid4()),
        chain=[_with_new_id(link.signature) for link in reversed(rest)] or None,
        # The worker goes by the header. The option would have this process's backend subscribe to
        # a result that nobody here will read.
        headers={**(signature.options.get("headers") or {}), "ignore_result": ignores},
        ignore_result=True,
        add_to_parent=False,
        **options,
    )
    return catcher.captured


def _with_new_id(signature: Any) -> dict[str, Any]:
    """Celery 5.5 cannot fail a chain whose links have no ids."""
    return {**signature, "options": {**signature.options, "task_id": str(uuid.uuid4())}}


def call_of(
    app: Any, captured: Captured, step: Step | None = None, after: Step | None = None
) -> runs.Call:
    """Return the call for a message that skips the broker. `after` is the step that it follows."""
    message = captured.open()
    task = app.tasks.get(message.headers["task"], app.Task)
    request = Request(message, app=app, task=task)
    plan, route = _plan_of(request), route_of(app, captured.queue)
    record = record_call(request, captured.packed, route, plan or Plan(), is_amqp=captured.is_amqp)
    if plan is None:
        # The first worker to claim it only plans it, so that worker's death should not fail it.
        record["unplanned"] = record["acks_late"] = True
    note_eta(request, record)
    if step:
        add_step(record, step, after)
    if step and step.role == "skip_if" and (share := _share_of_next_link(app, message)):
        # This call takes the stage's place, so it stands in line as the stage's task would.
        record["fair"] = records.plan_record(Plan(share=share))["fair"]
    return runs.Call(record, captured.packed)


def _plan_of(request: Any) -> Plan | None:
    """Return the task's own limits, or None if a worker must work them out."""
    task = request.task
    # Only a worker knows whether it applies Celery's `rate_limit`.
    if task is request.app.Task or task.rate_limit:
        return None
    try:
        return plan_for(task, request.args, request.kwargs, request.request_dict, "default")
    except Exception:
        # If the worker meets the same error, it fails this step, and not the one that sends it.
        return None


def _share_of_next_link(app: Any, message: Any) -> Share | None:
    args, _, embedded = message.payload
    try:
        link = app.signature(embedded["chain"][-1]).clone(args)
        return plan_for(app.tasks.get(link.task), link.args, link.kwargs, {}, "default").share
    except Exception:  # The link itself will fail, unless it is skipped.
        return None


def route_of(app: Any, queue: str) -> str:
    return records.route(records.ANY_GROUP, queue, broker_mark(app))


def amend_record(request: Any, record: CallRecord) -> None:
    """For a link that came through the broker, as the first of `pipeline.s()` does."""
    if step := Step.of(request.request_dict):
        add_step(record, step, None)


def add_step(record: CallRecord, step: Step, after: Step | None) -> None:
    """Add the step's places and its `item` to a call's record."""
    # The task's limit in this stage is narrower than any that the task declares for itself.
    own = [*map(records.need_record, step.task_needs), *record["needs"]]
    item: runs.Record = {"step": step.number, "stage": step.stage_number}
    if step.place:
        item["place"] = step.place.id
    if step.role == "join" and step.allows_failed_parts:
        item["allows_failures"] = True
    if "batch" in record and step.task_needs:
        record["batch"]["tag"] = records.tag(record["batch"]["tag"], step.label)
    if step.attempts > 1:
        item.update(attempts=step.attempts, per_stage=step.per_stage, wait=step.wait * 1000)
    if record.get("timeout_fate") == "timed_out":
        item["timeout"] = record["timeout"]
    record["needs"], record["item"] = [*_places(step, after, item), *own], item


def _places(step: Step, after: Step | None, item: runs.Record) -> list[NeedRecord]:
    """Return the places to take, in order. `carry` takes one over from the call before."""
    places = (*step.places, *step.places_for_part)
    if after is None or step.place is None:
        return [place_record(need) for need in places]
    if after.stage_number == step.stage_number or step.is_reserved:
        return [place_record(need, carry=True) for need in places]
    # The item gives up each place on its way in only when it is granted the next.
    way_in = [place_record(step.buffer, until_held=step.place.id)] if step.buffer else []
    entrance = (step.buffer or step.place).id
    if after.place and after.of_parts == step.of_parts and step.role != "join":
        way_in.insert(0, place_record(after.place, carry=True, until_held=entrance))
    else:
        # Between an item and its parts, the store decides who keeps the upstream place.
        item["entrance"] = entrance
    return [*way_in, *map(place_record, places)]


def place_record(need: Need, *, carry: bool = False, until_held: str | None = None) -> NeedRecord:
    record: NeedRecord = {**records.need_record(need), "place": True}
    if carry:
        record["carry"] = True
    if until_held:
        record["until_held"] = until_held
    return record
