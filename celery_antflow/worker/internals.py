"""The gate's use of what Celery, kombu and billiard keep private, and a check that it is there."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from traceback import walk_tb
from types import TracebackType
from typing import Any

import celery
from billiard.pool import ApplyResult, Pool
from celery.app import trace
from celery.app.amqp import AMQP
from celery.app.routes import Router
from celery.app.task import Context
from celery.app.trace import TraceInfo
from celery.concurrency.asynpool import AsynPool
from celery.platforms import EX_FAILURE
from celery.utils.functional import noop
from celery.utils.imports import symbol_by_name
from celery.worker import request as request_module
from celery.worker import state, strategy
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu.transport.redis import QoS as RedisQoS

from celery_antflow.errors import ConfigurationError

logger = logging.getLogger("celery_antflow")

_RELIED_ON = (
    (
        Request,
        "_on_ack _on_reject _announce_revoked _context execute_using_pool",
    ),
    (Consumer, "_restore_prefetch_count_after_connection_restart add_task_queue cancel_task_queue"),
    (ApplyResult, "_write_to accepted discard"),
    (RedisQoS, "pipe_or_acquire unacked_index_key unacked_key"),
    (trace, "ExceptionInfo"),
    (Pool, "_process_by_pid"),
    (AsynPool, "_event_process_exit"),
    (request_module, "create_request_cls"),
    (strategy, "hybrid_to_proto2 proto1_to_proto2"),
    (state, "requests reserved_requests active_requests task_reserved should_terminate"),
)


#: What `install` wraps in every process, in `tasks/wrappers.py` and `pipeline/`.
WRAPPED = (
    (Context, "as_execution_options"),
    (Router, "route"),
    (TraceInfo, "handle_error_state"),
    (AMQP, "send_task_message"),
)


def check(relied_on: Iterable[tuple[Any, str]] = _RELIED_ON) -> None:
    missing = [
        f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        for owner, names in relied_on
        for name in names.split()
        if not hasattr(owner, name)
    ]
    if missing:
        raise ConfigurationError(
            f"Celery {celery.__version__} has no {', '.join(missing)}, which celery-antflow needs "
            "to enforce limits. Install Celery 5.5 to 5.7, or a newer celery-antflow."
        )


def check_pool(pool: Any) -> None:
    """These exist only once the pool has started."""
    if isinstance(pool._pool, AsynPool):
        check([(pool._pool, "outbound_buffer _active_writes _all_inqueues _busy_workers")])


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


def ack_now(consumer: Any, messages: Sequence[Any]) -> bool:
    """Ack without waiting for a turn of the event loop. False if the connection has gone."""
    try:
        if len(messages) > 1 and isinstance(getattr(messages[0].channel, "qos", None), RedisQoS):
            _ack_in_one_round_trip(messages[0].channel.qos, messages)
        for message in messages:
            if not message.acknowledged:
                message.ack()
            if not consumer._maximum_prefetch_restored:
                consumer._restore_prefetch_count_after_connection_restart(None)
    except Exception as error:
        logger.info(
            "Could not ack a message that the store has; its copy will be ignored: %r", error
        )
        return False
    return True


def _ack_in_one_round_trip(qos: Any, messages: Sequence[Any]) -> None:
    tags = [message.delivery_tag for message in messages]
    with qos.pipe_or_acquire() as pipe:
        pipe.zrem(qos.unacked_index_key, *tags).hdel(qos.unacked_key, *tags).execute()
    for message in messages:
        super(RedisQoS, qos).ack(message.delivery_tag)
        message._state = "ACK"


def context_of(request: Any) -> Any:
    return request._context


def announce_revoked(request: Any, reason: str, *, expired: bool) -> None:
    request._announce_revoked(reason, False, None, expired)


def is_cold_shutdown() -> bool:
    # Celery keeps the exit code there, which can be 0.
    return state.should_terminate is not None and state.should_terminate is not False


def ask_for_cold_shutdown() -> None:
    state.should_terminate = EX_FAILURE


def cold_shutdown_handlers() -> dict[int, Any]:
    """By signal. `REMAP_SIGTERM` adds one, and a worker that is embedded in a thread has none."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGQUIT, signal.SIGTERM)}
    return {
        number: handler
        for number, handler in handlers.items()
        if getattr(handler, "__name__", None) == "worker_Cold"
    }


def reraise_if_from_signal(error: BaseException) -> None:
    """Celery's shutdown handlers can raise on any line, and that is no fault of the call at hand.

    A cold shutdown of the threads pool does, since that pool cannot cancel a task.
    """
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "celery.apps.worker":
            raise error


def was_revoked(request: Any) -> bool:
    return bool(request._already_revoked)


def forget(request: Any) -> None:
    """Like `task_ready`, but another request with the same task id can still be terminated."""
    state.reserved_requests.discard(request)
    state.active_requests.discard(request)
    if state.requests.get(request.id) is request:
        del state.requests[request.id]


def queue_names_by_consumer_tag(task_consumer: Any) -> dict[str, str]:
    return {tag: name for name, tag in task_consumer._active_tags.items()}


def pool_size(consumer: Any) -> int:
    # A cold shutdown stops the pool from a signal handler, which can interrupt the gate anywhere.
    if not consumer.pool.active:
        return 0
    if autoscaler := getattr(consumer.controller, "autoscaler", None):
        return int(autoscaler.max_concurrency)
    pool = consumer.pool
    # Before Celery 5.7, a green pool's `num_processes` counts only its busy greenlets.
    return int(pool._pool.size if pool.is_green else pool.num_processes)


def is_job(handle: object) -> bool:
    """Tell whether `execute_using_pool` gave a job of the prefork pool."""
    return isinstance(handle, ApplyResult)


def process_of(pool: Any, job: Any) -> Any:
    """Return the pool process that has the job, if it is known and has not been reaped."""
    pids = job.worker_pids()
    if not pids:
        return job._write_to
    return pool._pool._process_by_pid(pids[0])[0] if pool._pool else None


def write_jobs_now(pool: Any, hub: Any) -> None:
    """Give idle pool processes their jobs, which would else wait for a poll of their pipes."""
    processes = pool._pool if pool.uses_semaphore else None
    if isinstance(processes, AsynPool) and processes.outbound_buffer and pool.active:
        idle = processes._all_inqueues - processes._busy_workers - processes._active_writes
        hub.consolidate_callback(list(idle)[: len(processes.outbound_buffer)])


def notice_deaths_at_once(pool: Any) -> None:
    """A dying process closes its pipes before it can be reaped. If the pool looks in between, it
    would not look again for 5 s."""
    processes = pool._pool
    if not isinstance(processes, AsynPool):
        return
    on_exit = processes._event_process_exit

    def look_until_reaped(hub: Any, process: Any, pause: float = 0.002) -> None:
        on_exit(hub, process)
        if process in processes._pool and pause < 5:
            hub.call_later(pause, look_until_reaped, hub, process, pause * 2)

    processes._event_process_exit = look_until_reaped


@functools.cache
def skip_tracebacks_of(signal_type: type[BaseException]) -> None:
    """Celery copies and formats the whole traceback of an `Ignore` twice, and sends it to the main
    process, where nobody reads it. That would be over half the cost of a snooze."""
    describe = trace.ExceptionInfo
    frame = sys._getframe()
    stub = TracebackType(None, frame, frame.f_lasti, frame.f_lineno)

    def describe_briefly(exc_info: Any = None, **options: Any) -> Any:
        error_type, error, _ = sys.exc_info()
        if exc_info is None and isinstance(error, signal_type):
            exc_info = (error_type, error, stub)
        return describe(exc_info, **options)

    trace.ExceptionInfo = describe_briefly


def kill(process: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        if process.exitcode is None:
            os.kill(process.pid, signal.SIGKILL)


def withdraw_if_unsent(pool: Any, job: Any) -> bool:
    """Once the event loop has stopped: take back a job that no process was given, or track it.

    On a reconnect the pool forgets every job that it has not seen accepted, and in Celery 5.5
    all others too, though one that it has written to a process still runs.
    """
    if job.ready():
        return False
    if job._write_to is None and not job.accepted():
        job.discard()
        return True
    job._cache[job._job] = job
    if job._write_to is not None and pool._pool and job._write_to.exitcode is None:
        pool._pool._busy_workers.add(job._write_to.inqW_fd)
    return False
