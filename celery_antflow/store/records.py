"""How needs, plans, tags and routes are written for the scripts."""

from __future__ import annotations

import hashlib

from celery_antflow.limits.needs import SUPERSEDING, Need, Plan
from celery_antflow.store.protocol import CallRecord, NeedRecord

#: In place of a group: any worker that consumes the queue may take the call.
ANY_GROUP = "*"


def need_record(need: Need) -> NeedRecord:
    record: NeedRecord = {"id": need.id, "size": need.size}
    if need.cost != 1:
        record["cost"] = need.cost
    if need.family != need.id:
        record["family"] = need.family
    if need.per is not None:
        record["per"] = need.per
    if need.burst is not None:
        record["burst"] = need.burst
    if need.min_rate is not None:
        record["min_rate"] = need.min_rate
    if need.is_per_call:
        record["per_call"] = True
    if need.is_summed:
        record["summed"] = True
    if need.is_merge_key:
        record["key"] = record["ordered"] = True
    return record


def plan_record(plan: Plan) -> CallRecord:
    record: CallRecord = {
        "needs": [need_record(need) for need in plan.needs if not need.per_worker]
    }
    for need in record["needs"]:
        if need["id"].startswith("task:") and "family" not in need:
            need["per_group"] = True
        if need["id"].startswith("mutex:"):
            if plan.ordered or plan.on_conflict in SUPERSEDING:
                need["key"] = True
            if plan.ordered:
                need["ordered"] = True
    if per_worker := [need_record(need) for need in plan.needs if need.per_worker]:
        record["per_worker"] = per_worker
    if plan.on_conflict != "wait":
        record["conflict"] = plan.on_conflict
    if plan.is_retry:
        record["retry"] = True
    if plan.stamp:
        record["sent"], record["sender"] = plan.stamp
    if plan.wait_timeout is not None:
        record["timeout"], record["timeout_fate"] = plan.wait_timeout * 1000, "timed_out"
    if plan.share:
        record["fair"] = {"key": plan.share.key, "weight": plan.share.weight}
    return record


def tag(*parts: object) -> str:
    """Return a label of fixed width by which calls are found, such as `tag("task", task_id)`."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=10).hexdigest()


def route(group: str, queue: str, broker: str = "") -> str:
    """Return the name for the workers of a group that consume a queue of one broker.

    `broker` is from `send.brokers`. Any broker's workers take a call that has none.
    """
    return f"{group}~{broker}|{queue}" if broker else f"{group}|{queue}"


def queue_of(route: str) -> str:
    return route.partition("|")[2]


def group_of(route: str) -> str:
    return route.partition("|")[0].partition("~")[0]


def broker_of(route: str) -> str:
    return route.partition("|")[0].partition("~")[2]
