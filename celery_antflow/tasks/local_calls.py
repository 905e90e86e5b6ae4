"""Calls that pass no gate: direct ones, `apply()` and eager mode. They wait in the caller."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from celery.exceptions import Ignore, TaskRevokedError

from celery_antflow import running
from celery_antflow.apps import current_worker, store_for
from celery_antflow.blocks.local_permits import LocalPermits
from celery_antflow.compat import stacks
from celery_antflow.errors import CallDropped
from celery_antflow.limits.needs import Plan, in_order, summed
from celery_antflow.permit import Permit
from celery_antflow.store import clock
from celery_antflow.tasks import handlers
from celery_antflow.tasks.first_attempt import FIRST_HEADER
from celery_antflow.tasks.limits_header import LIMITS_HEADER
from celery_antflow.tasks.plans import plan_for
from celery_antflow.tasks.snooze import Snooze

#: A header of an eager call whose batch has been charged for it. See `batch_permits`.
PAID = "antflow_paid"

#: The permits of this process's calls under "replace", by task and mutex. Such a call cannot be
#: killed, so a newer one marks its permit as lost.
_replaceable: weakref.WeakValueDictionary[tuple[Any, str], Permit] = weakref.WeakValueDictionary()


class Dropped(Ignore):
    """Ends an eager call that was dropped, without the callbacks of a failure."""


def call_eagerly(
    task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], body: Callable[[], Any]
) -> Any:
    """Run a call whose request is pushed, as by `apply()`, and which has no permit yet."""
    request = task.request
    headers = dict(request.headers or {})
    # A worker keeps the limits out of `request.headers`, so that a task that passes its headers to
    # a child does not pass on its limits too. Do the same here.
    request.antflow_limits = headers.pop(LIMITS_HEADER, None) or request.antflow_limits
    request.antflow_first = headers.pop(FIRST_HEADER, None) or request.antflow_first
    is_paid = headers.pop(PAID, False)
    if len(headers) < len(request.headers or ()):
        request.headers = headers or None
    for_plan = {
        LIMITS_HEADER: request.antflow_limits,
        FIRST_HEADER: request.antflow_first,
        "retries": request.retries,
    }
    plan = local_plan(task, args, kwargs, for_plan)
    call = _LocalCall(task, plan, is_nested=len(stacks.tasks()) > 1, is_paid=is_paid)
    try:
        call.hold.take()
    except CallDropped as dropped:
        handlers.after_drop(task, request, TaskRevokedError(str(dropped)))
        raise Dropped(str(dropped)) from None
    return call.run(request, body)


def call_directly(
    task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], body: Callable[[], Any]
) -> Any:
    call = _LocalCall(task, local_plan(task, args, kwargs, {}), is_nested=bool(stacks.tasks()))
    with stacks.pushed(task, **_direct_request(args, kwargs)) as request:
        call.hold.take()
        return call.run(request, body)


async def await_directly(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    call = _LocalCall(task, local_plan(task, args, kwargs, {}), is_nested=bool(stacks.tasks()))
    with stacks.pushed(task, **_direct_request(args, kwargs)) as request:
        context = running.CallContext()
    with context.entered():
        await call.hold.take_async()
        return await call.run_async(request, lambda: task.antflow_coroutine(*args, **kwargs))


@contextlib.contextmanager
def batch_permits(task: Any, plans: Sequence[Plan]) -> Iterator[None]:
    """Hold what an eager batch of these calls needs. Each call then finds its limits held."""
    plan = replace(plans[0], needs=in_order(summed(plans)))
    hold = _LocalCall(task, plan, is_nested=bool(stacks.tasks())).hold
    hold.take()
    try:
        yield
    finally:
        hold.give_back(is_failing=True)  # Each call has checked the permit for itself.


def local_plan(
    task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], headers: Mapping[str, Any]
) -> Plan:
    worker = current_worker()
    group = worker.group if worker else task.app.conf.get("antflow_worker_group") or "default"
    return plan_for(task, args, kwargs, headers, group)


def _direct_request(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {"args": args, "kwargs": kwargs, "snoozes": 0, "antflow_entered": True}


class _LocalCall:
    """One call's permits, and the loop that runs its body again after each snooze."""

    def __init__(self, task: Any, plan: Plan, *, is_nested: bool, is_paid: bool = False) -> None:
        self._task = task
        if plan.gathering:  # By itself, the call is a batch of one.
            plan = replace(plan, needs=in_order(summed([plan])))
        self._throttles = Plan(tuple(need for need in plan.needs if need.per is not None))
        if is_paid:
            plan = replace(plan, needs=tuple(need for need in plan.needs if need.per is None))
        # A caller that already holds a slot or a permit goes ahead of calls that have not started.
        self.hold = self._hold(plan, urgent=is_nested or bool(running.permits_held()))
        replaced = plan.needs if plan.on_conflict == "replace" else ()
        self._rivalries = [(task, need.id) for need in replaced if need.kind == "mutex"]
        for rivalry in () if plan.is_retry else self._rivalries:
            if (older := _replaceable.get(rivalry)) and older not in running.permits_held():
                older.taken_back = True

    def run(self, request: Any, body: Callable[[], Any]) -> Any:
        """Run the body, again after each snooze, and give back the permits that were taken."""
        try:
            self._begin(request)
            while True:
                try:
                    result = body()
                    break
                except Snooze as snooze:
                    seconds = snooze.seconds
                clock.sleep(store_for(self._task.app), seconds)
                self._hold(self._throttles, urgent=True).take()
                request.snoozes += 1
        except BaseException:
            self.hold.give_back(is_failing=True)
            raise
        self.hold.give_back(is_failing=False)
        return result

    async def run_async(self, request: Any, body: Callable[[], Any]) -> Any:
        try:
            self._begin(request)
            while True:
                try:
                    result = await body()
                    break
                except Snooze as snooze:
                    seconds = snooze.seconds
                await self._sleep(seconds)
                await self._hold(self._throttles, urgent=True).take_async()
                request.snoozes += 1
        except BaseException:
            await self.hold.give_back_async(is_failing=True)
            raise
        await self.hold.give_back_async(is_failing=False)
        return result

    def _begin(self, request: Any) -> None:
        request.antflow_permit = self.hold.permit or request.antflow_permit
        if self.hold.holding:
            _replaceable.update(dict.fromkeys(self._rivalries, self.hold.holding.permit))

    async def _sleep(self, seconds: float) -> None:
        store = store_for(self._task.app)
        if store.is_in_memory:
            await asyncio.to_thread(clock.sleep, store, seconds)
        else:
            await asyncio.sleep(seconds)

    def _hold(self, plan: Plan, urgent: bool) -> LocalPermits:
        task, current = self._task, running.task()
        task_id = None if current is None else current.request.id
        return LocalPermits(
            task.app, plan, label=task.name, task_id=task_id, urgent=urgent, reentrant=True
        )
