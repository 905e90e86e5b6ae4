"""Runs one request in the pool, and finds out how it ended."""

from __future__ import annotations

import contextlib
import enum
import logging
import threading
import time
from collections.abc import Callable, Iterator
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

from celery_antflow import tracing
from celery_antflow.compat import pools
from celery_antflow.compat.requests import (
    divert_acks,
    error_in,
    intercept,
    naming_error_in_events,
    stop_intercepting,
    was_revoked,
)
from celery_antflow.compat.shutdown import is_cold_shutdown
from celery_antflow.errors import ConfigurationError
from celery_antflow.store.protocol import Leave
from celery_antflow.tasks.snooze import Snooze
from celery_antflow.worker.execution import endings
from celery_antflow.worker.execution.claim import Claim, seconds_to_keep

logger = logging.getLogger("celery_antflow")

_PAUSE_AFTER_POOL_ERROR = 5
# The process has died with whatever a tracing SDK had recorded of the run.
_PROCESS_FAILURES = (TimeLimitExceeded, WorkerLostError)
_POOLS_THAT_CAN_KILL = ("prefork", "gevent", "asyncio")
_NO_HANDLE_YET = object()


class Phase(enum.Enum):
    IN_POOL = enum.auto()
    #: The pool has given its result. A thread or a greenlet keeps its slot a little longer.
    REPORTED = enum.auto()
    ENDED = enum.auto()


class Outcome(enum.Enum):
    #: Whether Celery has acked or revoked the request tells the rest.
    LEFT_TO_CELERY = enum.auto()
    #: The pool did not take it.
    REFUSED = enum.auto()
    #: Celery has rejected it, and wants it delivered again.
    REQUEUED = enum.auto()
    #: The worker stopped it before it finished, and Celery has recorded no end.
    CUT_SHORT = enum.auto()


class Stop(enum.Enum):
    """Why the worker stops a call. The call may still finish first."""

    #: By Celery, in a shutdown or on the loss of the broker.
    CANCELLED = enum.auto()
    PERMITS_LOST = enum.auto()
    #: A newer call has `on_conflict="replace"`.
    REPLACED = enum.auto()


class Execution:
    """`on_end` is called once, from any thread. A plain task has no `claim`."""

    def __init__(
        self, request: Any, pool: Any, claim: Claim | None, on_end: Callable[[Execution], None]
    ) -> None:
        self.request = request
        self.claim = claim
        self.phase = Phase.IN_POOL
        self.outcome = Outcome.LEFT_TO_CELERY
        self.stopped_for: Stop | None = None
        #: A newer call wants it stopped. In a batch it runs on until that is true of all.
        self.is_replaced = False
        self.began = time.monotonic()
        #: Seconds in the task's own process, if it returned.
        self.runtime = 0.0
        self.error: BaseException | None = None
        #: The pool process that was killed or lost under this call.
        self.doomed_pid: int | None = None
        self._pool = pool
        self._pool_kind = pools.kind_of(pool.__class__)
        self._on_end = on_end
        self._handle: Any = _NO_HANDLE_YET
        #: Each must be true, after the end, before the call may leave.
        self._last_conditions: list[Callable[[], bool]] = []
        self._celery_hooks = intercept(request, self._hooks())
        if claim:
            divert_acks(request, self._on_reject)

    def start(self) -> None:
        request = self.request
        try:
            self.follow(request.execute_using_pool(self._pool))
        except BaseException as error:
            try:
                self._on_error_at_start(error)
            finally:
                self._end()

    def follow(self, handle: Any) -> None:
        """Wait for the end of the pool's job that runs this call."""
        self._handle = handle
        if pools.can_tell_when_done(handle):
            pools.call_when_done(handle, self._end)
        # The solo pool has given the result by now. The prefork pool, once closed, returns no
        # handle and never runs the task.
        elif self.phase is Phase.REPORTED or (handle is None and self._pool_kind == "prefork"):
            self._end()

    def on_refusal(self, error: Exception) -> None:
        request = self.request
        logger.error("The pool did not take %s[%s]", request.name, request.id, exc_info=error)
        self.outcome = Outcome.REFUSED
        self._end()

    @property
    def snooze(self) -> float | None:
        return self.error.seconds if isinstance(self.error, Snooze) else None

    @property
    def is_still_dying(self) -> bool:
        return not all(is_met() for is_met in self._last_conditions)

    @property
    def is_running(self) -> bool:
        """Whether its code may be running, though the pool was stopped."""
        if self.phase is Phase.ENDED:
            return self.is_still_dying
        if not pools.is_prefork_job(self._handle):
            return True
        process = pools.process_of(self._pool, self._handle)
        return process is not None and process.exitcode is None

    @property
    def was_stopped_by_worker(self) -> bool:
        return self.stopped_for is not None or is_cold_shutdown()

    def withdraw_if_unsent(self) -> None:
        if pools.is_prefork_job(self._handle) and pools.withdraw_if_unsent(
            self._pool, self._handle
        ):
            self._end()

    def stop(self, reason: Stop) -> bool:
        """Stop it, from any thread, if its pool can. False if it must be tried again."""
        handle = self._handle
        if self.stopped_for is reason or self.phase is not Phase.IN_POOL:
            return True
        # Without permits there is no time for its `finally` blocks.
        if stop := pools.stopper_of(self._pool, handle, may_clean_up=reason is Stop.REPLACED):
            self.stopped_for = reason
            stop()
            return True
        # A prefork job can be stopped only once a process has it.
        return not (handle is _NO_HANDLE_YET or pools.is_prefork_job(handle))

    def leave(self, claim: Claim) -> Leave:
        """Return how the call leaves the store, as Celery would have settled its message."""
        request, error = self.request, self.error
        if self.outcome is Outcome.REFUSED:
            return {**claim.leave("redeliver"), "delay": _PAUSE_AFTER_POOL_ERROR * 1000}
        if not request.time_start and error is None:
            return claim.leave("requeue")
        if was_revoked(request):
            return claim.failure(TaskRevokedError("revoked"), keep_for=0)
        if self.snooze is not None:
            return {**claim.leave("snooze"), "delay": self.snooze * 1000}
        if self.outcome is Outcome.REQUEUED:
            return claim.leave("reject" if isinstance(error, Reject) else "redeliver")
        if self.outcome is Outcome.CUT_SHORT or not request.acknowledged:
            if self.stopped_for is Stop.REPLACED:
                return {**claim.leave("drop"), "fate": "superseded"}
            return claim.leave("stopped" if self.was_stopped_by_worker else "lost")
        if error is None or isinstance(error, (Ignore, Retry)):
            return claim.leave("done")
        keep_for = seconds_to_keep(request.app, request.task, request.request_dict)
        return claim.failure(error, keep_for)

    def dismantle(self) -> None:
        """Break the reference cycles, so that the message is freed at once."""
        # `BatchJob` intercepts `terminate`.
        stop_intercepting(self.request, [*self._celery_hooks, "terminate"])
        if self.claim:
            divert_acks(self.request)
        self._handle = None

    def _hooks(self) -> dict[str, Callable[..., None]]:
        """Return the request's methods to intercept. A plain task gets as few as possible."""
        hooks: dict[str, Callable[..., None]] = {
            "on_success": self._on_success,
            "on_failure": self._on_failure,
        }
        if self.claim and self._pool_kind in _POOLS_THAT_CAN_KILL:
            hooks.update(on_timeout=self._on_timeout, cancel=self._cancel)
        elif self._pool_kind == "gevent":
            hooks.update(cancel=self._cancel)
        return hooks

    def _on_error_at_start(self, error: BaseException) -> None:
        request = self.request
        if isinstance(error, TaskRevokedError):
            self.error = error
        elif request.time_start or not isinstance(error, Exception):
            # The solo pool ran the task, and this comes from there.
            raise error
        elif isinstance(error, RecursionError):
            endings.fail(request, _too_deep(request.name))
            request.acknowledge()
        elif self.claim:
            self.on_refusal(error)
        else:
            raise error

    def _on_success(self, result: Any, **options: Any) -> None:
        try:
            if pools.is_killed_greenlet(result) and self.was_stopped_by_worker:
                self.outcome = Outcome.CUT_SHORT
            else:
                self.runtime = result[2] or 0
                self._celery_hooks["on_success"](result, **options)
        finally:
            self._note_result()

    def _on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        self.error = error = error_in(exc_info)
        if options.get("return_ok"):
            # The task raised it, and `_on_success` has passed it on.
            if self.claim or self.snooze is None:
                self._celery_hooks["on_failure"](exc_info, *args, **options)
            return
        try:
            self._wait_for_doomed_process(error)
            if self.claim and (self.was_stopped_by_worker or self._may_be_bystander(error)):
                self.outcome = Outcome.CUT_SHORT
            else:
                with self._reporting_from_outside(error):
                    self._celery_hooks["on_failure"](exc_info, *args, **options)
        finally:
            self._note_result()

    def _may_be_bystander(self, error: BaseException) -> bool:
        """Any call of a batch may have killed the process. The store halves it to find which."""
        is_shared = self.request.request_dict.get("antflow_batch_size", 1) > 1
        return bool(
            isinstance(error, WorkerLostError) and is_shared and self.request.task.acks_late
        )

    def _wait_for_doomed_process(self, error: BaseException) -> None:
        if not pools.is_prefork_job(self._handle):
            return
        self.doomed_pid = self.request.worker_pid
        is_dying = isinstance(error, (*_PROCESS_FAILURES, Terminated))
        if is_dying and (process := pools.process_of(self._pool, self._handle)):
            self._last_conditions.append(lambda: process.exitcode is not None)

    @contextlib.contextmanager
    def _reporting_from_outside(self, error: BaseException) -> Iterator[None]:
        """Go around Celery's handling of an error that the task's tracer never saw."""
        if not (self.claim and isinstance(error, _PROCESS_FAILURES)):
            yield
            return
        request = self.request
        with tracing.gate_failure(request, error), naming_error_in_events(request, error) as events:
            yield
        # Celery 5.7 can find that the lost process had succeeded, or can retry its call.
        if {"task-succeeded", "task-retried"} & set(events):
            self.error = None

    def _on_timeout(self, soft: bool, timeout: float) -> None:
        error = TimeLimitExceeded(timeout)
        if not soft and self.error is None:
            self.error = error
        with naming_error_in_events(self.request, error):
            self._celery_hooks["on_timeout"](soft, timeout)

    def _cancel(self, *args: Any, **options: Any) -> None:
        self.stopped_for = self.stopped_for or Stop.CANCELLED
        # Celery marks a call that it cancels as RETRY, which must come before its final state.
        marked = threading.Event()
        self._last_conditions.append(marked.is_set)
        try:
            self._celery_hooks["cancel"](*args, **options)
        finally:
            marked.set()

    def _on_reject(self, logger: object, errors: object, requeue: bool) -> None:
        if requeue:
            self.outcome = Outcome.REQUEUED

    def _note_result(self) -> None:
        if self.phase is Phase.IN_POOL:
            self.phase = Phase.REPORTED
            if self._handle is not _NO_HANDLE_YET and not pools.can_tell_when_done(self._handle):
                self._end()

    def _end(self, _: object = None) -> None:
        if self.phase is not Phase.ENDED:
            self.phase = Phase.ENDED
            self._on_end(self)


def _too_deep(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"An argument of {name} is nested too deeply for Python to pass it to a pool process. "
        "Flatten it, or send it as text."
    )
