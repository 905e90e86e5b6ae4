"""Limits on a block of code. Each works as `with` and as `async with`."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from celery_antflow import running
from celery_antflow.blocks.local_permits import LocalPermits
from celery_antflow.compat import stacks
from celery_antflow.compat.apps import current_app
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks, process_rates
from celery_antflow.limits.needs import Need, Plan, in_order
from celery_antflow.limits.shared import Limit, RateLimit, Semaphore, mutex_need
from celery_antflow.permit import Permit
from celery_antflow.store import rates


def mutex(name: object, *, timeout: float | None = None) -> PermitBlock:
    """Hold the mutex of this name, the same that a task's `mutex=` option takes.

    A thread or asyncio task that already holds it passes at once. After `timeout` seconds (0
    tries once) it raises `WaitTimeout`.
    """
    needs = (mutex_need(name),)
    return PermitBlock(lambda: needs, _checked_timeout(timeout), reentrant=True)


def concurrency_limit(*semaphores: Semaphore, timeout: float | None = None) -> PermitBlock:
    """Hold these semaphores, or with none a place in the task's or stage's `call_concurrency`.

    After `timeout` seconds (0 tries once) it raises `WaitTimeout`.
    """
    _check_types(semaphores, Semaphore, "concurrency_limit")
    needs = in_order(semaphore.fixed_need() for semaphore in semaphores)
    return PermitBlock(
        lambda: needs if semaphores else _required_call_limits("concurrency"),
        _checked_timeout(timeout),
    )


def rate_limit(*limits: RateLimit, timeout: float | None = None) -> RateBlock:
    """Spend from these rate limits in one step, or with none from the `call_rate` in force.

    After `timeout` seconds (0 tries once) it raises `WaitTimeout`, having spent nothing.
    """
    _check_types(limits, RateLimit, "rate_limit")
    shared = in_order([limit.fixed_need() for limit in limits if limit.scope != "process"])
    local = [limit.fixed_need() for limit in limits if limit.scope == "process"]
    return RateBlock(
        shared if limits else None, in_order(local) if local else (), _checked_timeout(timeout)
    )


def call_rate_has_capacity(amount: float = 1) -> bool:
    """Say whether the task's or stage's `call_rate` has `amount` to spare now. Takes nothing."""
    amount = checks.not_negative(amount, "call_rate_has_capacity's amount")
    needs = [replace(need, cost=amount) for need in _call_limits("rate") if amount]
    return not needs or rates.has_capacity(running.store(), needs)


class PermitBlock:
    """Holds permits for a block. Several threads or asyncio tasks may be inside one at once."""

    def __init__(
        self, needs: Callable[[], tuple[Need, ...]], timeout: float | None, reentrant: bool = False
    ) -> None:
        self._needs = needs
        self._timeout = timeout
        self._reentrant = reentrant
        #: The entries that have not exited yet, each with the thread or task that made it.
        self._open: dict[LocalPermits, object] = {}

    def __enter__(self) -> Permit:
        permits = _permits_for(self._needs(), self._timeout, self._reentrant)
        try:
            permits.take()
            return self._opened(permits)
        except BaseException:
            self._abandon(permits)
            raise

    async def __aenter__(self) -> Permit:
        permits = _permits_for(self._needs(), self._timeout, self._reentrant)
        await permits.take_async()
        return self._opened(permits)

    def __exit__(self, error_type: object, *_: object) -> None:
        permits = None
        try:
            permits = self._innermost()
            del self._open[permits]
            permits.give_back(is_failing=error_type is not None)
        except BaseException:
            self._abandon(permits or self._innermost())
            raise

    async def __aexit__(self, error_type: object, *_: object) -> None:
        permits = self._innermost()
        del self._open[permits]
        await permits.give_back_async(is_failing=error_type is not None)

    def _opened(self, permits: LocalPermits) -> Permit:
        self._open[permits] = running.this_owner()
        # A block whose costs are all 0 holds nothing, and so has no token to fence with.
        return permits.permit or Permit(token=0)

    def _innermost(self) -> LocalPermits:
        owner, owners = running.this_owner(), self._open.copy()
        # The caller may have no entry of its own: a generator that is inside the block can be
        # closed by another thread or task.
        mine = [permits for permits in owners if owners[permits] == owner]
        return (mine or list(owners))[-1]

    def _abandon(self, permits: LocalPermits) -> None:
        self._open.pop(permits, None)
        permits.abandon()


class RateBlock:
    """Spends on entry, and has nothing to give back. `shared=None` means the `call_rate`."""

    def __init__(
        self, shared: tuple[Need, ...] | None, local: tuple[Need, ...], timeout: float | None
    ) -> None:
        self._shared = shared
        self._local = local
        self._timeout = timeout

    def __enter__(self) -> None:
        shared = self._shared_needs()
        # The quick try could hang for longer than the caller's time-out, if there is one.
        may_try_quickly = shared and self._timeout is None and not self._local
        if may_try_quickly and rates.spend_at_once(running.store(), shared):
            return
        began = time.monotonic()
        if self._local:
            process_rates.take(self._local, self._timeout)
        try:
            self._in_store(began).take()
        except BaseException:
            self._refund()
            raise

    async def __aenter__(self) -> None:
        began = time.monotonic()
        if self._local:
            await process_rates.take_async(self._local, self._timeout)
        try:
            await self._in_store(began).take_async()
        except BaseException:
            self._refund()
            raise

    def __exit__(self, *_: object) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        pass

    def _shared_needs(self) -> tuple[Need, ...]:
        return _required_call_limits("rate") if self._shared is None else self._shared

    def _in_store(self, began: float) -> LocalPermits:
        waited = time.monotonic() - began if self._local else 0
        return _permits_for(self._shared_needs(), self._timeout and max(self._timeout - waited, 0))

    def _refund(self) -> None:
        for need in self._local:
            process_rates.adjust(need, -need.cost)


def _permits_for(
    needs: tuple[Need, ...], timeout: float | None, reentrant: bool = False
) -> LocalPermits:
    task = running.task()
    return LocalPermits(
        current_app() if task is None else task.app,
        Plan(needs, wait_timeout=timeout),
        label="A with block" if task is None else task.name,
        task_id=None if task is None else task.request.id,
        urgent=True,
        reentrant=reentrant,
    )


def _call_limits(kind: Literal["concurrency", "rate"]) -> tuple[Need, ...]:
    """Return the call limits of the innermost task that has any: its own and its stage's."""
    for task in reversed(stacks.tasks()):
        declaration = getattr(task, "antflow_declaration", None)
        sources = (
            task.request.antflow_call_limits,
            declaration and declaration.call_limits(task.name),
        )
        if needs := [need for source in sources if (need := getattr(source, kind, None))]:
            return in_order(needs)
    return ()


def _required_call_limits(kind: Literal["concurrency", "rate"]) -> tuple[Need, ...]:
    if needs := _call_limits(kind):
        return needs
    task = running.task()
    where = "no task is running here" if task is None else f"{task.name} has no call_{kind}"
    example = "Semaphore('api', 5)" if kind == "concurrency" else "RateLimit('api', 100, per=60)"
    raise ConfigurationError(
        f"{kind}_limit() was given no limit, and {where}. Set call_{kind}= on the task or its "
        f"stage, or pass a limit, as in {kind}_limit({example})."
    )


def _checked_timeout(timeout: object) -> float | None:
    return None if timeout is None else checks.not_negative(timeout, "timeout")


def _check_types(limits: tuple[Any, ...], wanted: type[Limit], function: str) -> None:
    for limit in limits:
        if not isinstance(limit, wanted):
            raise ConfigurationError(
                f"{function}() takes {wanted.__name__} objects, not {limit!r}. A Semaphore goes "
                "to concurrency_limit(), a RateLimit to rate_limit(), and a name to mutex()."
            )
