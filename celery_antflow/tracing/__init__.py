"""Tells OpenTelemetry and Sentry what their Celery integrations cannot see.

Both carry a trace in a message's headers, which the store keeps, and both watch a task only while
it runs in the pool. This package adds the wait before that, and the failures of calls that never
got there. It imports neither SDK unless the program has loaded that SDK's Celery integration.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

from celery import signals

from celery_antflow.compat.wrapping import declare_request_field
from celery_antflow.tracing import opentelemetry, sentry
from celery_antflow.tracing.calls import TracedCall

logger = logging.getLogger("celery_antflow")

#: This process's workers, by node name. There are several only in tests.
_workers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


@functools.cache
def install_tracing() -> None:
    declare_request_field("antflow_waited")
    declare_request_field("antflow_waited_for")
    declare_request_field("antflow_batch_size")
    signals.worker_init.connect(_on_worker_init)
    # A program may load an SDK in a receiver of any of these signals.
    for signal in (signals.worker_init, signals.worker_process_init, signals.worker_ready):
        signal.connect(_watch_runs)


@contextlib.contextmanager
def gate_failure(request: Any, error: BaseException) -> Iterator[None]:
    """Record a failure that the worker's main process reports to Celery inside the block.

    The block runs in the call's trace, so the errbacks that it sends belong to that trace too.
    """
    with contextlib.ExitStack() as stack:
        try:
            call = TracedCall.of_request(request)
            # Neither SDK counts an error that the task lists in `throws`.
            unexpected = None if isinstance(error, tuple(request.task.throws)) else error
            stack.enter_context(sentry.failure(call, error, is_expected=unexpected is None))
            worker = _workers.get(request.hostname)
            stack.enter_context(opentelemetry.failure(call, unexpected, worker and worker.pool))
        except Exception:
            # Whoever waits for the call must still hear that it has failed.
            logger.exception("Could not trace the failure of %s[%s]", request.name, request.id)
        yield


def _on_worker_init(sender: Any, **_: object) -> None:
    _workers[sender.hostname] = sender
    # Receivers run in the order of connecting, and by now the program has connected its own.
    signals.worker_process_init.disconnect(_watch_runs)
    signals.worker_process_init.connect(_watch_runs)


def _watch_runs(**_: object) -> None:
    """Every task pays for a receiver of these signals, so connect only where an SDK is loaded."""
    if opentelemetry.is_loaded() or sentry.is_loaded():
        signals.task_prerun.connect(_before_run)
        signals.task_postrun.connect(_after_run)


def _before_run(task: Any, **_: object) -> None:
    if task.request.antflow_waited is not None:
        call = TracedCall.of_running(task)
        opentelemetry.record_wait(call)
        opentelemetry.describe_run(call)
        sentry.describe_run(call)


def _after_run(task: Any, **_: object) -> None:
    # OpenTelemetry opens and closes the run's span in receivers of the same two signals. If they
    # were connected after ours, the span was not open yet in `_before_run`, and is still open now.
    if opentelemetry.is_loaded() and task.request.antflow_waited is not None:
        opentelemetry.describe_run(TracedCall.of_running(task))
