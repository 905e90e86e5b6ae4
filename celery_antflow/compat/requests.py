"""Builds a worker's requests, and reaches what they and the worker's lists of them keep private."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.app import trace
from celery.utils.functional import noop
from celery.utils.imports import symbol_by_name
from celery.worker import request as request_module
from celery.worker import state, strategy
from kombu.utils.encoding import safe_repr


class RequestFactory:
    """Builds a request as a task's strategy does, without its ETA, rate limit and events."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._class_for = functools.cache(self._make_class)

    def build(self, name: str, message: Any) -> Any:
        consumer, app = self._consumer, self._consumer.app
        task = app.tasks[name]
        body, headers, decoded, utc = message.body, message.headers, False, app.uses_utc_timezone()
        if "task" not in headers:
            body, headers, decoded, utc = strategy.proto1_to_proto2(message, message.payload)
        elif "args" in message.payload:
            body, headers, decoded, utc = strategy.hybrid_to_proto2(message, message.payload)
        return self._class_for(name)(
            message,
            app=app,
            task=task,
            hostname=consumer.hostname,
            eventer=consumer.event_dispatcher,
            connection_errors=consumer.connection_errors,
            body=body,
            headers=headers,
            decoded=decoded,
            utc=utc,
        )

    def _make_class(self, name: str) -> Any:
        consumer, task = self._consumer, self._consumer.app.tasks[name]
        return request_module.create_request_cls(
            symbol_by_name(task.Request),
            task,
            consumer.pool,
            consumer.hostname,
            consumer.event_dispatcher,
            app=consumer.app,
        )


def divert_acks(request: Any, on_reject: Callable[..., None] = noop) -> None:
    """Keep the request's ack and reject from the broker, since the store has the call now."""
    request._on_ack, request._on_reject = noop, on_reject


def context_of(request: Any) -> Any:
    return request._context


def has_successors(request: Any) -> bool:
    """Tell whether the call has a link, an errback, a chord or the rest of a chain."""
    _, _, embedded = request._payload
    return any((embedded or {}).values())


def waive_expiry(request: Any) -> None:
    request._expires = request.request_dict["expires"] = None


def want_result(request: Any) -> None:
    request._ignore_result = request.request_dict["ignore_result"] = False


def tracer_of(app: Any) -> Callable[..., Any]:
    """Return the function that a request gives to the pool."""
    tracer: Callable[..., Any]
    tracer = trace.fast_trace_task if app.use_fast_trace_task else trace.trace_task_ret
    return tracer


def note_job(request: Any, handle: Any) -> None:
    """Let `terminate` and `cancel` reach a job that the request did not give to the pool itself."""
    request._apply_result = None if handle is None else weakref.ref(handle)


def announce_revoked(request: Any, reason: str, *, expired: bool) -> None:
    request._announce_revoked(reason, False, None, expired)


def was_revoked(request: Any) -> bool:
    return bool(request._already_revoked)


def forget(request: Any) -> None:
    """Like `task_ready`, but another request with the same task id can still be terminated."""
    state.reserved_requests.discard(request)
    state.active_requests.discard(request)
    if state.requests.get(request.id) is request:
        del state.requests[request.id]


def remember(request: Any) -> None:
    """Let `terminate` find this request by its task id, unless another already has that id."""
    state.requests.setdefault(request.id, request)


def reserve(consumer: Any, request: Any) -> None:
    """Do for a request what a task's strategy does just before it hands it to the pool."""
    state.task_reserved(request)
    # The autoscaler is among these, and grows the pool for reserved requests.
    for callback in consumer.on_task_message:
        callback(request)


def intercept(request: Any, callbacks: Mapping[str, Callable[..., None]]) -> dict[str, Any]:
    """Replace methods of one request, such as `on_failure`. Returns the originals by name."""
    originals = {name: getattr(request, name) for name in callbacks}
    vars(request).update(callbacks)
    return originals


def stop_intercepting(request: Any, names: Iterable[str]) -> None:
    for name in names:
        vars(request).pop(name, None)


def error_in(einfo: Any) -> BaseException:
    """Return the exception of an `ExceptionInfo`, without billiard's wrapper."""
    wrapped = einfo.exception
    error: BaseException = wrapped.exc if isinstance(wrapped, ExceptionWithTraceback) else wrapped
    return error


@contextlib.contextmanager
def naming_error_in_events(request: Any, error: BaseException) -> Iterator[list[str]]:
    """Mend for Celery 5.5 to 5.7. It also yields the types of the events that the block sends.

    An error that has not come from a pool process is still in billiard's wrapper, and Celery's
    events show it as `ExceptionWithTraceback()`.
    """
    send, types = request.send_event, []

    def send_event(event_type: str, **fields: Any) -> None:
        types.append(event_type)
        if "exception" in fields:
            fields["exception"] = safe_repr(error)
        send(event_type, **fields)

    before = vars(request).get("send_event")
    request.send_event = send_event
    try:
        yield types
    finally:
        del request.send_event
        if before:
            request.send_event = before


def screen_messages(task: Any, may_pass: Callable[[Any, Any], bool]) -> None:
    """Let the task's strategy see only the messages for which `may_pass(task, message)` is true."""
    start_strategy = task.start_strategy

    def start_screened_strategy(*args: Any, **options: Any) -> Callable[..., Any]:
        handle = start_strategy(*args, **options)
        return lambda message, *rest: may_pass(task, message) and handle(message, *rest)

    task.start_strategy = start_screened_strategy
