"""The call that is running in this thread or asyncio task, and the permits that it holds."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from celery.utils.threads import get_ident

from celery_antflow.apps import store_for
from celery_antflow.compat import stacks
from celery_antflow.compat.apps import current_app
from celery_antflow.limits.needs import Need
from celery_antflow.permit import Permit
from celery_antflow.store.store import Store


def current_permit() -> Permit | None:
    """Return the running call's permit, or None if no call that has limits is running here."""
    for task in reversed(stacks.tasks()):
        permit: Permit | None = task.request.antflow_permit
        if permit is not None:
            return permit
    return None


def task() -> Any:
    """Return the innermost task that is running here, or None."""
    tasks = stacks.tasks()
    return tasks[-1] if tasks else None


def store() -> Store:
    """Return the store of the running task's app, or else of the current app."""
    current = task()
    return store_for(current_app() if current is None else current.app)


def _this_thread() -> object:
    return os.getpid(), get_ident()


def this_owner() -> object:
    """Return what identifies the caller: its asyncio task, or else its thread or greenlet."""
    try:
        return asyncio.current_task() or _this_thread()
    except RuntimeError:
        return _this_thread()


def is_on_event_loop() -> bool:
    return isinstance(this_owner(), asyncio.Task)


@dataclass(eq=False)
class Holding:
    """A permit, and the thread or asyncio task that may use it again without waiting."""

    permit: Permit
    owner: object = field(default_factory=this_owner)
    has_ended: bool = False

    def is_mine(self) -> bool:
        return not self.has_ended and self.owner in (this_owner(), _this_thread())


# An asyncio task inherits this variable from the task that starts it, but must not share its
# permits. That is why each holding names its owner.
_holdings: ContextVar[tuple[Holding, ...]] = ContextVar("antflow_holdings", default=())


def remember(holding: Holding) -> Holding:
    _holdings.set((*(other for other in _holdings.get() if not other.has_ended), holding))
    return holding


def permits_held() -> list[Permit]:
    """Return the permits that the caller may use again without waiting."""
    return [holding.permit for holding in _holdings.get() if holding.is_mine()] + _from_gate()


def permits_of_ancestors() -> list[Permit]:
    """Return what is still held by the asyncio tasks or threads from which this one started."""
    return [h.permit for h in _holdings.get() if not h.has_ended and not h.is_mine()]


def holder_of(need: Need, permits: list[Permit], app: Any) -> Permit | None:
    """Return which of the permits covers the need in this app's store and namespace, if any."""
    named = (permit for permit in permits if need.id in permit.slots)
    return next((permit for permit in named if permit.realm == store_for(app).settings.realm), None)


def _from_gate() -> list[Permit]:
    """Return the permit with which the worker started this thread's call.

    A coroutine gets it from `CallContext` instead, so that its child tasks do not get it too.
    """
    tasks = stacks.tasks()
    if not tasks or stacks.is_carried():
        return []
    requests = tasks[0].request_stack.stack
    permit = requests[0].antflow_permit if requests else None
    return [] if permit is None else [permit]


@dataclass(frozen=True)
class CallContext:
    """The current requests and permits, saved so that a coroutine can carry on the same call."""

    snapshot: stacks.Snapshot = field(default_factory=stacks.snapshot)
    permits: list[Permit] = field(default_factory=permits_held)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        holdings = [remember(Holding(permit)) for permit in self.permits]
        try:
            with stacks.carrying(self.snapshot):
                yield
        finally:
            for holding in holdings:
                holding.has_ended = True
