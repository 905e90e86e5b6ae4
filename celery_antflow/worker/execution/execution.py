"""Runs one request in the pool, and finds out how it ended."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable
from typing import Any

from celery.exceptions import (
    Ignore,
    Reject,
    Retry,
    TaskRevokedError,
    Terminated,
    TimeLimitExceeded,
    WorkerLostError,
)
from kombu.utils.encoding import safe_str

from celery_antflow import tracing
from celery_antflow.compat import pools
from celery_antflow.compat.requests import (
    divert_acks,
    error_in,
    intercept,
    stop_intercepting,
    was_revoked,
)
from celery_antflow.compat.shutdown import is_cold_shutdown
from celery_antflow.permit import Permit
from celery_antflow.store.protocol import How, Leave
from celery_antflow.tasks.snooze import Snooze

logger = logging.getLogger("celery_antflow")

_PAUSE_AFTER_POOL_ERROR = 5
# The process has died with whatever a tracing SDK had recorded of the run.
_PROCESS_FAILURES = (TimeLimitExceeded, WorkerLostError)
_POOLS_THAT_CAN_KILL = ("prefork", "gevent", "asyncio")


class Execution:
    """`on_end` is called once, from any thread. A plain task has no `permit`."""

    def __init__(
        self, request: Any, pool: Any, permit: Permit | None, on_end: Callable[[Execution], None]
    ) -> None:
        self.request = request
        self.permit = permit
        self.began = time.monotonic()
        #: Seconds in the task's own process, if it returned.
        self.runtime = 0.0
        #: Whether another call waits for its permits, so that its end should be reported at once.
        self.is_awaited = False
        self.error: BaseException | None = None
        #: The pool process that was killed or lost under this call.
        self.doomed_pid: int | None = None
        self._pool = pool
        self._pool_kind = pools.kind_of(pool.__class__)
        self._on_end = on_end
        self._handle: Any = None
        self._doomed_process: Any = None
        self._has_ended = False
        self._has_result = False
        self._ends_with_result = False
        self._is_fenced = False
        self._is_cancelled = False
        self._is_being_cancelled = False
        self._was_cut_short = False
        self._was_refused_by_pool = False
        self._is_rejected_for_requeue = False

    def start(self) -> None:
        request = self.request
        self._celery_hooks = intercept(request, self._hooks())
        if self.permit:
            divert_acks(request, self._on_reject)
        is_in_pool = False
        try:
            self._handle = request.execute_using_pool(self._pool)
            # The prefork pool, once closed, returns no handle and never runs the task.
            is_in_pool = self._handle is not None or self._pool_kind != "prefork"
        except TaskRevokedError as error:
            self.error = error
        except Exception:
            if not self.permit or request.time_start:
                raise
            logger.exception("The pool did not take %s[%s]", request.name, request.id)
            self._was_refused_by_pool = True
        finally:
            if not is_in_pool:
                self._end()
        # A thread or a greenlet keeps its slot until a little after its result, so we wait for
        # its end if the handle can tell us. The solo pool has given the result by now.
        if is_in_pool and not pools.call_when_done(self._handle, self._end):
            self._ends_with_result = True
            if self._has_result:
                self._end()

    def _hooks(self) -> dict[str, Callable[..., None]]:
        """Return the request's methods to intercept. A plain task gets as few as possible."""
        hooks: dict[str, Callable[..., None]] = {
            "on_success": self._on_success,
            "on_failure": self._on_failure,
        }
        if self.permit and self._pool_kind in _POOLS_THAT_CAN_KILL:
            hooks.update(on_timeout=self._on_timeout, cancel=self._cancel)
        elif self._pool_kind == "gevent":
            hooks.update(cancel=self._cancel)
        return hooks

    @property
    def snooze(self) -> float | None:
        return self.error.seconds if isinstance(self.error, Snooze) else None

    @property
    def is_still_dying(self) -> bool:
        # Celery marks a call that it cancels as RETRY, which must come before its final state.
        if self._is_being_cancelled:
            return True
        return self._doomed_process is not None and self._doomed_process.exitcode is None

    @property
    def is_running(self) -> bool:
        """Whether its code may be running, though the pool was stopped."""
        if self._has_ended:
            return self.is_still_dying
        if not pools.is_prefork_job(self._handle):
            return True
        process = pools.process_of(self._pool, self._handle)
        return process is not None and process.exitcode is None

    def withdraw_if_unsent(self) -> None:
        if pools.is_prefork_job(self._handle) and pools.withdraw_if_unsent(
            self._pool, self._handle
        ):
            self._end()

    def fence(self) -> bool:
        """Stop it, from any thread, if its pool can. False if it must be tried again."""
        if self._is_fenced or self._has_ended:
            return True
        handle = self._handle
        if stop := pools.stopper_of(self._pool, handle):
            self._is_fenced = True
            stop()
        # A prefork job can be stopped only once a process has it.
        return self._is_fenced or not pools.is_prefork_job(handle)

    def leave(self, permit: Permit) -> Leave:
        """Return how the call leaves the store, as Celery would have settled its message."""
        leave: Leave = {"id": permit.call_id, "token": token_of(permit), "how": self._how()}
        if self._was_refused_by_pool:
            leave["delay"] = _PAUSE_AFTER_POOL_ERROR * 1000
        elif leave["how"] == "snooze":
            leave["delay"] = (self.snooze or 0) * 1000
        elif was_revoked(self.request):
            leave["error"] = describe(TaskRevokedError("revoked"))
        elif self.error is not None and not isinstance(self.error, (Ignore, Retry)):
            leave["error"] = describe(self.error)
        return leave

    def _how(self) -> How:
        request = self.request
        if self._was_refused_by_pool:
            return "redeliver"
        if not request.time_start and self.error is None:
            return "requeue"
        if was_revoked(request):
            return "done"
        if self.snooze is not None:
            return "snooze"
        if self._is_rejected_for_requeue:
            return "reject" if isinstance(self.error, Reject) else "redeliver"
        if self._was_cut_short:
            return "stopped"
        if not request.acknowledged:
            return "stopped" if self._was_stopped_by_worker() else "lost"
        return "done"

    def dismantle(self) -> None:
        """Break the reference cycles, so that the message is freed at once."""
        stop_intercepting(self.request, self._celery_hooks)
        if self.permit:
            divert_acks(self.request)
        self._handle = None

    def _on_success(self, outcome: Any, **options: Any) -> None:
        try:
            if pools.is_killed_greenlet(outcome) and self._was_stopped_by_worker():
                self._was_cut_short = True
            else:
                self.runtime = outcome[2] or 0
                self._celery_hooks["on_success"](outcome, **options)
        finally:
            self._note_result()

    def _on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        self.error = error_in(exc_info)
        is_from_task = options.get("return_ok", False)
        try:
            if not is_from_task and pools.is_prefork_job(self._handle):
                self.doomed_pid = self.request.worker_pid
                if _ends_its_process(self.error):
                    self._doomed_process = pools.process_of(self._pool, self._handle)
            if not is_from_task and self.permit and self._was_stopped_by_worker():
                self._was_cut_short = True
            elif not is_from_task and self.permit and isinstance(self.error, _PROCESS_FAILURES):
                with tracing.gate_failure(self.request, self.error):
                    self._celery_hooks["on_failure"](exc_info, *args, **options)
            elif self.permit or self.snooze is None:
                self._celery_hooks["on_failure"](exc_info, *args, **options)
        finally:
            if not is_from_task:
                self._note_result()

    def _on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft and self.error is None:
            self.error = TimeLimitExceeded(timeout)
        self._celery_hooks["on_timeout"](soft, timeout)

    def _cancel(self, *args: Any, **options: Any) -> None:
        self._is_cancelled = self._is_being_cancelled = True
        try:
            self._celery_hooks["cancel"](*args, **options)
        finally:
            self._is_being_cancelled = False

    def _on_reject(self, logger: object, errors: object, requeue: bool) -> None:
        self._is_rejected_for_requeue = requeue

    def _was_stopped_by_worker(self) -> bool:
        return self._is_fenced or self._is_cancelled or is_cold_shutdown()

    def _note_result(self) -> None:
        self._has_result = True
        if self._ends_with_result:
            self._end()

    def _end(self, _: object = None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_end(self)


def token_of(permit: Permit) -> str:
    return f"{permit.token:016d}"


def describe(error: BaseException) -> str:
    return json.dumps({"type": type(error).__name__, "message": safe_str(error)[:2000]})


def _ends_its_process(error: BaseException) -> bool:
    return isinstance(error, (TimeLimitExceeded, Terminated, WorkerLostError))
