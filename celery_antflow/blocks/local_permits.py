"""Takes permits in the calling thread or asyncio task, and gives them back."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace
from typing import Any

from celery_antflow import running
from celery_antflow.aio import awaiting, event_loop
from celery_antflow.apps import current_worker, store_for
from celery_antflow.errors import LeaseLost
from celery_antflow.limits import charges
from celery_antflow.limits.needs import Plan
from celery_antflow.permit import Permit
from celery_antflow.store.leases import permits

logger = logging.getLogger(__name__)


class LocalPermits:
    """The permits of one `with` block or direct call, from taking them to giving them back.

    If it is `reentrant`, it does not wait for a limit that the caller already holds. An `urgent`
    one goes ahead of calls that have been granted a permit and have not started yet.
    """

    def __init__(
        self,
        app: Any,
        plan: Plan,
        *,
        label: str,
        task_id: str | None,
        urgent: bool,
        reentrant: bool,
    ) -> None:
        self._app = app
        self._names = ", ".join(need.id for need in plan.needs)
        #: The permit taken, or else the one by which the caller already held these limits.
        self.permit: Permit | None = None
        self.holding: running.Holding | None = None
        self._taken: Permit | None = None
        self._awaited_before: set[awaiting.Work] = set()
        if reentrant and (held := running.permits_held()):
            missing = []
            for need in plan.needs:
                # A rate is charged each time, even if the caller has been charged for it before.
                if need.per is None and (permit := running.holder_of(need, held, app)):
                    self.permit = permit
                else:
                    missing.append(need)
            plan = replace(plan, needs=tuple(missing))
        if reentrant and plan.wait_timeout is None and plan.on_conflict != "skip":
            _warn_of_waiting_for_parent(app, plan, label)
        self._plan = plan
        worker = current_worker()
        self._request: dict[str, Any] = {
            "label": label,
            # Celery keeps an id as it was given, which may be a UUID.
            "task_id": task_id and str(task_id),
            "urgent": urgent,
            "node": worker and worker.node,
        }

    def take(self) -> None:
        if self._plan.needs:
            if running.is_on_event_loop():
                _warn_of_blocking_the_loop(self._request["label"], self._plan)
            self._store = store_for(self._app)
            try:
                if event_loop.must_not_block():
                    # The permit's holder may need this very thread to give it back.
                    self._taken = event_loop.run(self._acquire_async)
                else:
                    self._taken = permits.acquire(self._store, self._plan, **self._request)
                self._keep(self._taken)
            except BaseException:
                self.abandon()
                raise

    async def take_async(self) -> None:
        if self._plan.needs:
            self._store = store_for(self._app)
            self._keep(await self._acquire_async())
            if work := awaiting.current_work():
                self._awaited_before = work.awaited.copy()

    def give_back(self, *, is_failing: bool) -> None:
        try:
            taken = self._forget()
            was_kept = taken is None or permits.release(self._store, taken)
            self._raise_if_lost(was_kept, is_failing)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Give up the permits from any state, since a soft time limit can strike on any line."""
        self._forget()
        if self._taken:
            permits.abandon(self._store, self._taken)

    async def give_back_async(self, *, is_failing: bool) -> None:
        taken = self._forget()
        if taken is None:
            was_kept = True
        elif self._release_later(taken, is_failing):
            was_kept = not taken.lost
        else:
            was_kept = await permits.release_async(self._store, taken)
        self._raise_if_lost(was_kept, is_failing)

    def _release_later(self, taken: Permit, is_failing: bool) -> bool:
        """If the block has given up on work that still runs, keep the permit until that stops."""
        work = awaiting.current_work()
        if work is None:
            return False
        left = [
            each for each in work.awaited - self._awaited_before if is_failing or each.is_cancelled
        ]
        if left:
            work.after(left, lambda: asyncio.create_task(permits.release_async(self._store, taken)))
        return bool(left)

    async def _acquire_async(self) -> Permit:
        return await permits.acquire_async(self._store, self._plan, **self._request)

    def _keep(self, permit: Permit) -> None:
        charges.in_store.note(self._plan.needs, permit.token)
        if any(need.per is None for need in self._plan.needs):
            self.holding = running.remember(running.Holding(permit))
            self.permit = permit
        else:
            self.permit = self.permit or permit

    def _forget(self) -> Permit | None:
        if self.holding is None:
            return None
        self.holding.has_ended = True
        return self.holding.permit

    def _raise_if_lost(self, was_kept: bool, is_failing: bool) -> None:
        is_borrowed_and_lost = self.holding is None and self.permit is not None and self.permit.lost
        # If the block is already raising an error, `LeaseLost` would only hide it.
        if (is_borrowed_and_lost or not was_kept) and not is_failing:
            raise LeaseLost(
                f"The permit for {self._names} was lost while it was in use, so someone else may "
                "have held it too. This process was frozen or cut off from the store for a whole "
                "antflow_lease, or an operator took the permit back."
            )


def _warn_of_waiting_for_parent(app: Any, plan: Plan, label: str) -> None:
    # A child task does not share its parent's permit, since all the children would get in at once.
    inherited = running.permits_of_ancestors()
    for need in plan.needs:
        if need.per is None and need.size == 1 and running.holder_of(need, inherited, app):
            logger.warning(
                "%s waits for %r, which is held by the asyncio task or thread that started it. "
                "If that one awaits it, neither will finish: take the limit in only one of them.",
                label,
                need.id,
            )


_warned_of_blocking: set[str] = set()


def _warn_of_blocking_the_loop(label: str, plan: Plan) -> None:
    held = [need.id for need in plan.needs if need.per is None]
    if held and plan.wait_timeout is None and label not in _warned_of_blocking:
        _warned_of_blocking.add(label)
        logger.warning(
            "%s takes %r in a coroutine without awaiting it. A wait would stop the event loop, "
            "for ever if the holder is on that loop: use `async with`, or asyncio.to_thread.",
            label,
            held[0],
        )
