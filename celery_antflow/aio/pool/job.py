"""One call on the asyncio pool: how it starts, is stopped, and is reported to Celery."""

from __future__ import annotations

import enum
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from billiard.einfo import ExceptionInfo
from celery.exceptions import SoftTimeLimitExceeded, Terminated, TimeLimitExceeded, WorkerLostError
from greenlet import getcurrent

from celery_antflow.aio import event_loop
from celery_antflow.aio.coroutine_run import CoroutineRun
from celery_antflow.aio.pool.threads import suspend_until
from celery_antflow.compat.coroutines import HARD_LIMIT_NEEDS_ON_FAILURE, request_of

_R = TypeVar("_R")


@dataclass(frozen=True)
class Callbacks:
    """The methods of Celery's `Request` by which a pool reports on a call."""

    accepted: Callable[[int, float], object]
    returned: Callable[[Any], object]
    failed: Callable[[Any], object]
    timed_out: Callable[[bool, float], object]


class _State(enum.Enum):
    QUEUED = enum.auto()
    #: It was taken out of the queue, and will never start.
    WITHDRAWN = enum.auto()
    #: In the tracer, before the task's function.
    STARTING = enum.auto()
    IN_FUNCTION = enum.auto()
    #: The function has ended, so it is too late to stop the call.
    FINISHING = enum.auto()


class _Stopped(BaseException):
    """Unwinds the tracer, which would store an `Exception` as the result, or retry on it."""


class Job:
    """The handle that `AsyncioPool.apply_async` returns. Any thread may stop it."""

    def __init__(
        self, task: Any, trace: Callable[[], Any], callbacks: Callbacks, *, is_async: bool
    ) -> None:
        #: Done once the call's code has stopped and Celery has been told. Celery's threads pool
        #: has this name for it.
        self.f: Future[None] = Future()
        self.shares_thread = is_async
        self._task = task
        self._trace = trace
        self._callbacks = callbacks
        self._request = request_of(callbacks.accepted)
        self._state = _State.QUEUED
        self._coroutine: CoroutineRun[Any] | None = None
        self._stop_reason: BaseException | None = None
        self._undelivered_soft_limit: BaseException | None = None
        # Reentrant, since a shutdown's signal handler can interrupt `stop` and call it again.
        self._lock = threading.RLock()
        self._hard_limit_reported: Future[None] = Future()

    def run(self, on_start: Callable[[], object]) -> None:
        """Take the call through Celery's tracer, in the thread or greenlet that it was given."""
        with self._lock:
            if self._state is _State.WITHDRAWN:
                return
            self._state = _State.STARTING
        event_loop.pool_jobs[getcurrent()] = self
        try:
            report = self._attempt(on_start)
            report()
        finally:
            del event_loop.pool_jobs[getcurrent()]
            self.f.set_result(None)

    def withdraw(self) -> bool:
        """End the job without a word to Celery, unless it has started."""
        with self._lock:
            if self._state is not _State.QUEUED:
                return False
            self._state = _State.WITHDRAWN
        self.f.set_result(None)
        return True

    def terminate(self, signum: int | None = None) -> None:
        """Celery calls this for `revoke(terminate=True)`, and when it cancels the call."""
        if signum == signal.SIGUSR1:  # As on prefork, whose soft time limit is this signal.
            self.raise_soft_limit(None)
        else:
            self.stop(Terminated(signum))

    def abort(self) -> None:
        """Stop the call because its permits are lost."""
        if not self.withdraw():
            self.stop(Terminated("Its permits were lost."))

    def stop(self, reason: BaseException) -> bool:
        """Cancel the call's coroutine, and discard its outcome. False if it is too late.

        A plain function cannot be interrupted. Its job ends when it returns.
        """
        with self._lock:
            if not self._can_be_stopped:
                return False
            self._stop_reason = reason
            if self._coroutine:
                self._coroutine.stop()
            return True

    def raise_soft_limit(self, seconds: float | None) -> bool:
        """Raise `SoftTimeLimitExceeded` in the call's coroutine. False if it is too late."""
        with self._lock:
            if not self._can_be_stopped:
                return False
            if self._coroutine:
                self._coroutine.raise_soft_limit(SoftTimeLimitExceeded(seconds))
            else:
                self._undelivered_soft_limit = SoftTimeLimitExceeded(seconds)
            return True

    def report_soft_limit(self, seconds: float) -> None:
        if not self.f.done():
            self._callbacks.timed_out(True, seconds)

    def report_hard_limit(self, seconds: float) -> None:
        """Fail the call in Celery, even if its code still runs. The job does not end before."""
        try:
            self._callbacks.timed_out(False, seconds)
            if HARD_LIMIT_NEEDS_ON_FAILURE:
                self._callbacks.failed(_info_of(TimeLimitExceeded(seconds)))
        finally:
            self._hard_limit_reported.set_result(None)

    def wait_for(self, run: CoroutineRun[_R]) -> _R:
        """Start one of the call's coroutines, and return its value."""
        with self._lock:
            self._raise_if_stopped()
            run.start()
            self._coroutine = run
            if self._undelivered_soft_limit and self._can_be_stopped:
                run.raise_soft_limit(self._undelivered_soft_limit)
                self._undelivered_soft_limit = None
        self._wait_until(run.outcome)
        has_failed = run.outcome.exception() is not None
        self._coroutine = None
        if has_failed:
            self._raise_if_stopped()
        return run.outcome.result()

    def call_function(self, task: Any, function: Callable[[], _R]) -> _R:
        """Call a task's function. If it is this call's own, note when it ends."""
        if task is not self._task or self._state is not _State.STARTING:
            return function()
        self._state = _State.IN_FUNCTION
        try:
            self._raise_if_stopped()
            return function()
        finally:
            with self._lock:
                self._state = _State.FINISHING
            if self._stop_reason:
                raise _Stopped

    @property
    def _can_be_stopped(self) -> bool:
        return self._stop_reason is None and self._state is not _State.FINISHING

    def _wait_until(self, future: Future[Any]) -> None:
        if self.shares_thread:
            suspend_until(future)
        future.exception()

    def _raise_if_stopped(self) -> None:
        # Once the function has ended, Celery's signal handlers must be able to run to their end.
        if self._stop_reason and self._state is not _State.FINISHING:
            raise _Stopped

    def _attempt(self, on_start: Callable[[], object]) -> Callable[[], object]:
        """Run the tracer, and return the function that tells Celery how the call ended."""
        report: Callable[[], object]
        try:
            # It may have been revoked, or have expired, while it waited for a slot or a thread.
            if self._request.revoked():
                self.stop(Terminated())
            else:
                self._callbacks.accepted(os.getpid(), time.monotonic())
            self._raise_if_stopped()
            on_start()
            report = functools.partial(self._callbacks.returned, self._trace())
        except _Stopped:
            report = self._report_stop
        except Exception:
            report = functools.partial(self._callbacks.failed, ExceptionInfo())
        except BaseException as error:
            # `sys.exit()` would have ended a prefork process. Here other calls share the process.
            lost = WorkerLostError(f"The task raised {error!r}.")
            report = functools.partial(self._callbacks.failed, _info_of(lost))
        with self._lock:
            self._state = _State.FINISHING
        return self._report_stop if self._stop_reason else report

    def _report_stop(self) -> None:
        assert self._stop_reason is not None
        if isinstance(self._stop_reason, TimeLimitExceeded):
            self._wait_until(self._hard_limit_reported)
        else:
            self._callbacks.failed(_info_of(self._stop_reason))


def watch_function(task: Any) -> None:
    """Put `Job.call_function` around the task's `run`. Idempotent."""
    run = task.run
    if hasattr(run, "antflow_is_watched"):
        return

    @functools.wraps(run)
    def watched(*args: Any, **kwargs: Any) -> Any:
        job = event_loop.pool_jobs.get(getcurrent())
        if not isinstance(job, Job):
            return run(*args, **kwargs)
        return job.call_function(task, functools.partial(run, *args, **kwargs))

    vars(watched)["antflow_is_watched"] = True
    task.run = watched


def _info_of(error: BaseException) -> Any:
    try:
        raise error
    except BaseException:
        return ExceptionInfo()
