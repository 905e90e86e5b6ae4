"""Runs the calls of a batch as one job of the pool, and passes the pool's reports on to each."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from billiard.einfo import ExceptionInfo
from celery import states
from celery.app.task import Context
from kombu.serialization import loads, prepare_accept_content

from celery_antflow.compat.apps import current_app
from celery_antflow.compat.requests import intercept, note_job, stop_intercepting, tracer_of
from celery_antflow.tasks.batch_function import Call, SharedRun
from celery_antflow.worker.execution import endings
from celery_antflow.worker.execution.execution import Execution, Phase

logger = logging.getLogger("celery_antflow")


class _Member(NamedTuple):
    """What Celery's tracer takes for one call, after the task's name."""

    task_id: str
    fields: dict[str, Any]
    body: Any
    content_type: str | None
    content_encoding: str | None


class BatchJob:
    """To the pool it stands in for a `Request`."""

    def __init__(self, executions: Sequence[Execution], pool: Any) -> None:
        self._executions, self._pool = executions, pool
        self._requests = [each.request for each in executions]
        self._to_terminate: set[str] = set()
        self.id = self._requests[0].id

    def start(self) -> None:
        first, requests = self._requests[0], self._requests
        for request in requests:
            request.request_dict["antflow_batch_size"] = len(requests)
            intercept(request, {"terminate": functools.partial(self._terminate, request.id)})
        hard, soft = zip(*(request.time_limits for request in requests), strict=True)
        try:
            handle = self._pool.apply_async(
                trace_batch,
                args=(first.type, tracer_of(first.app), [_member(each) for each in requests]),
                accept_callback=self.on_accepted,
                timeout_callback=self.on_timeout,
                callback=self.on_success,
                error_callback=self.on_failure,
                soft_timeout=_longest(soft, first.task.soft_time_limit),
                timeout=_longest(hard, first.task.time_limit),
                correlation_id=self.id,
            )
        except Exception as error:
            for execution in self._executions:
                execution.on_refusal(error)
            return
        except BaseException:
            # The solo pool ran the batch, and the worker is being shut down.
            self._follow(None)
            raise
        self._follow(handle)

    def revoked(self) -> bool:
        """Each call was checked as it joined the job."""
        return False

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self._tell_each(lambda request: request.on_accepted(pid, time_accepted))

    def on_success(self, results: Any) -> None:
        if not isinstance(results, list):
            # gevent has killed the job.
            results = [results] * len(self._requests)
        by_request = dict(zip(self._requests, results, strict=True))
        self._tell_each(lambda request: request.on_success(by_request[request]))

    def on_failure(self, exc_info: Any) -> None:
        self._spare_those_that_succeeded()
        self._tell_each(lambda request: request.on_failure(exc_info))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._spare_those_that_succeeded()
        self._tell_each(lambda request: request.on_timeout(soft, timeout))

    def _follow(self, handle: Any) -> None:
        for execution in self._executions:
            note_job(execution.request, handle)
            execution.follow(handle)

    def _spare_those_that_succeeded(self) -> None:
        """The job may have been cut short between the endings of two calls."""

        def spare(request: Any) -> None:
            if endings.stored_state(request) == states.SUCCESS:
                request.on_success((False, None, 0))

        # The backend is often the store, and that is away when calls lose their permits.
        if not self._executions[0].was_stopped_by_worker:
            self._tell_each(spare)

    def _tell_each(self, tell: Callable[[Any], None]) -> None:
        for execution in self._executions:
            if execution.phase is Phase.IN_POOL:
                try:
                    tell(execution.request)
                except Exception:
                    request = execution.request
                    logger.exception("Could not report on %s[%s]", request.name, request.id)

    def _terminate(self, task_id: str, pool: Any, signal: Any = None) -> None:
        """Killing the job for one call would take the others with it."""
        self._to_terminate.add(task_id)
        if not self._to_terminate.issuperset(request.id for request in self._requests):
            logger.info("%s runs in a batch, which goes on until all its calls are named.", task_id)
            return
        for request in self._requests:
            stop_intercepting(request, ["terminate"])
        self._tell_each(lambda request: request.terminate(pool, signal))


def trace_batch(name: str, trace: Callable[..., Any], members: list[_Member]) -> list[Any]:
    """In the pool: take each call through Celery's tracer, and return what that returns."""
    app = current_app()
    accept = prepare_accept_content(app.conf.accept_content)
    batch = SharedRun(name, [_arguments(member, accept) for member in members])
    if app.tasks[name].track_started:
        # Their own tracers would say so only after the function has run.
        _mark_as_started(app.tasks[name], members[1:])
    results = []
    for position, member in enumerate(members):
        try:
            with batch.member(position):
                results.append(trace(name, *member))
        except Exception:
            results.append((True, ExceptionInfo(), None))
    return results


def _member(request: Any) -> _Member:
    # The tracer reads the arguments from the body, so they need not be sent twice.
    fields = {**request.request_dict, "args": None, "kwargs": None}
    return _Member(request.id, fields, request.body, request.content_type, request.content_encoding)


def _arguments(member: _Member, accept: Any) -> Call:
    body = member.body
    if member.content_type:
        body = loads(body, member.content_type, member.content_encoding, accept=accept)
    return body[0], body[1]


def _mark_as_started(task: Any, members: list[_Member]) -> None:
    for member in members:
        request = Context(member.fields)
        if not (task.ignore_result or request.ignore_result):
            process = {"pid": os.getpid(), "hostname": request.hostname}
            task.backend.store_result(member.task_id, process, states.STARTED, request=request)


def _longest(limits: Sequence[float | None], default: float | None) -> float | None:
    """Return the time limit that gives every call at least its own."""
    seconds = [limit or default or 0 for limit in limits]
    return max(seconds) if all(seconds) else None
