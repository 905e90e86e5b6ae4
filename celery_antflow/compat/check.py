"""The start-up check that this version of Celery still has everything that `compat` relies on.

A test compares these tables with the code, so a private name cannot be used without being listed.
"""

from __future__ import annotations

import dis
import inspect
import pkgutil
from collections.abc import Mapping

import celery

from celery_antflow.errors import ConfigurationError

#: Names that any process needs, by the module or class that has them.
IN_EVERY_PROCESS = {
    "celery:Celery": "_tasks fixups send_task",
    "celery:Task": "_get_app start_strategy apply apply_async bind",
    "celery._state": "_task_stack default_app get_current_app task_join_will_block",
    "celery.app.amqp:AMQP": "send_task_message",
    "celery.app.routes:Router": "route",
    "celery.app.task:Context": "as_execution_options",
    "celery.app.trace:TraceInfo": "handle_error_state",
    "celery.backends.base:Backend": "store_result",
    "celery.result:AsyncResult": "_cache _maybe_set_cache",
    "celery.utils.dispatch.signal:Signal": "_live_receivers",
    "concurrent.futures:ThreadPoolExecutor": "_max_workers",
}

IN_WORKERS = {
    "billiard.pool:ApplyResult": "_cache _job _write_to accepted discard",
    "billiard.einfo:ExceptionWithTraceback": "exc",
    "billiard.pool:Pool": "_pool _process_by_pid maintain_pool",
    "billiard.pool:Worker": "inqW_fd outqR_fd",
    "celery.app.trace": "ExceptionInfo build_tracer fast_trace_task trace_task_ret",
    "celery.concurrency.asynpool": "_get_job_writer",
    "celery.concurrency.asynpool:AsynPool": (
        "_active_writers _active_writes _all_inqueues _busy_workers _event_process_exit "
        "_flush_writer _sentinel_poll _track_child_process outbound_buffer"
    ),
    "celery.concurrency.base:BasePool": "_pool flush forking_enable is_green uses_semaphore",
    "celery.events.dispatcher:EventDispatcher": "flush send",
    "celery.worker.consumer:Consumer": (
        "_maximum_prefetch_restored _restore_prefetch_count_after_connection_restart "
        "_limit_move_to_pool _limit_post_eta _limit_task apply_eta_task "
        "add_task_queue cancel_task_queue on_task_message on_task_request update_strategies"
    ),
    "celery.worker.control:Panel": "data",
    "celery.worker.request": "create_request_cls",
    "celery.worker.request:Request": (
        "_already_revoked _announce_revoked _apply_result _context _expires _ignore_result _on_ack "
        "_on_reject _payload cancel execute_using_pool on_accepted on_failure on_success "
        "on_timeout send_event terminate"
    ),
    "celery.worker.state": (
        "active_requests requests reserved_requests should_terminate task_reserved"
    ),
    "celery.worker.strategy": "hybrid_to_proto2 proto1_to_proto2",
    "celery.worker.worker": "sleep",
    "kombu:Consumer": "_active_tags",
    "kombu:Message": "_state",
    "kombu.asynchronous:Hub": "consolidate_callback readers",
    "kombu.transport.redis:Channel": "_in_poll _lookup active_fanout_queues",
    "kombu.transport.redis:QoS": "pipe_or_acquire restore_by_tag unacked_index_key unacked_key",
}


def check(relied_on: Mapping[str, str] = IN_WORKERS) -> None:
    """Raise `ConfigurationError` if any of these names is gone."""
    missing = [
        f"{owner}.{name}"
        for owner, names in relied_on.items()
        for name in names.split()
        if not _has(owner, name)
    ]
    if missing:
        raise ConfigurationError(
            f"Celery {celery.__version__} has no {', '.join(missing)}, which celery-antflow needs "
            "to enforce limits. Install Celery 5.5 to 5.7, or a newer celery-antflow."
        )


def _has(path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return defines(owner, name)


def defines(owner: object, name: str) -> bool:
    """Tell whether a module or class has the name, or one of its methods sets it on an object."""
    if hasattr(owner, name):
        return True
    methods = (inspect.unwrap(each) for each in vars(owner).values() if inspect.isfunction(each))
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for method in methods
        if name in method.__code__.co_names
        for step in dis.get_instructions(method)
    )
