"""Works out the limits of a claimed call, where the store does not have them.

That is so for an `unplanned` call, whose sender lacked the task's code or the rate that a worker
has for it, and for a call that the store has lost.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from celery_antflow.limits.needs import Need, Plan, in_order
from celery_antflow.send.calls import record_call
from celery_antflow.store import protocol
from celery_antflow.store.protocol import CallRecord, PlanRecord
from celery_antflow.store.records import broker_of, queue_of, route
from celery_antflow.tasks.plans import is_limited, plan_for
from celery_antflow.worker import hooks
from celery_antflow.worker.dispatch.task_rates import is_paced_at_start
from celery_antflow.worker.execution.claim import Claim


class Planner:
    """Its methods raise what a key's function does."""

    def __init__(self, consumer: Any, group: str) -> None:
        self._consumer, self._group = consumer, group
        self._is_amqp = consumer.connection.transport.driver_type == "amqp"

    def missing_plan(self, request: Any, claim: Claim) -> PlanRecord | None:
        """Return what the record of an `unplanned` call lacks, if anything."""
        task, entered = request.task, claim.grant["unplanned"]
        shared_rate, is_late = self._shared_rate(request), bool(task.acks_late)
        has_limits = shared_rate or is_limited(task, request.request_dict)
        if not has_limits and is_late == entered.get("acks_late", False):
            return None
        plan, where = self._plan(request), entered["route"]
        if shared_rate:
            plan = replace(plan, needs=in_order((*plan.needs, shared_rate)))
        if any(need.kind == "task" for need in plan.needs):
            where = route(self._group, queue_of(where), broker_of(where))
        record = record_call(request, claim.message, where, plan, is_amqp=self._is_amqp)
        fields = {name: value for name, value in record.items() if name in _PLAN_FIELDS}
        missing = cast("PlanRecord", {**fields, "acks_late": is_late})
        protocol.check_sendable(missing)
        return missing

    def record_to_reclaim(self, request: Any, claim: Claim) -> CallRecord:
        grant, plan = claim.grant, self._plan(request)
        record = record_call(request, claim.message, grant["route"], plan, is_amqp=self._is_amqp)
        record["id"], record["token"] = grant["id"], grant["token"]
        for hook in hooks.before_enter:
            hook(request, record)
        protocol.check_sendable(record)
        return record

    def _plan(self, request: Any) -> Plan:
        headers = request.request_dict
        return plan_for(request.task, request.args, request.kwargs, headers, self._group)

    def _shared_rate(self, request: Any) -> Need | None:
        """Celery's own `rate_limit` acts on what the broker delivers, which this call skipped.

        One rate for all workers stands in for it, and is never more than each worker's own.
        """
        consumer, name = self._consumer, request.task.name
        bucket = None if consumer.disable_rate_limits else consumer.task_buckets.get(name)
        if not bucket or is_paced_at_start(request):
            return None
        return Need("rate", f"{name}/rate_limit", bucket.fill_rate, per=1, burst=1)


_PLAN_FIELDS = frozenset(PlanRecord.__annotations__)
