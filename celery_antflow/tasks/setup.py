"""Sets an app's tasks up, and checks them when a worker starts."""

from __future__ import annotations

import functools
import logging
from typing import Any

from celery import signals

from celery_antflow.aio import event_loop
from celery_antflow.apps import is_installed
from celery_antflow.compat import pools, stacks
from celery_antflow.compat.apps import tasks_so_far
from celery_antflow.compat.neighbours import is_batch_task
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.shared import Limit
from celery_antflow.tasks.coroutines import (
    adopt_async_task,
    has_async_handlers,
    prepare_for_coroutines,
)
from celery_antflow.tasks.guard import adopt
from celery_antflow.tasks.options import ATTRIBUTES, OPTIONS, check_attributes
from celery_antflow.tasks.plans import is_limited
from celery_antflow.tasks.strategies import batch_error
from celery_antflow.tasks.wrappers import ADD_INSTALL, wrap_celery

logger = logging.getLogger(__name__)


@functools.cache
def prepare_celery() -> None:
    """Do what a limited task needs even where nobody calls `install`."""
    wrap_celery()
    prepare_for_coroutines()
    signals.worker_init.connect(_refuse_worker_without_gate)


def install_task_support(app: Any) -> None:
    prepare_celery()
    app.antflow_stamps_messages = True
    for task in list(tasks_so_far(app).values()):
        adopt(type(task))


def check_tasks(app: Any, pool_cls: Any) -> None:
    """Raise `ConfigurationError` if this worker cannot run the app's tasks."""
    pools.kind_of(pool_cls)
    for task in list(app.tasks.values()):
        adopt(type(task))
        _warn_of_stray_options(task)
        check_attributes({name: getattr(task, name, None) for name in ATTRIBUTES}.get, task.name)
        if is_batch_task(type(task)) and is_limited(task, {}) and _is_routed_here(app, task):
            raise batch_error(task.name)
    event_loop.obstacle = _obstacle_to_event_loop(pool_cls)
    for task in app.tasks.values():
        if not event_loop.obstacle:
            adopt_async_task(task)
        elif hasattr(task, "antflow_coroutine") and _is_routed_here(app, task):
            raise ConfigurationError(f"{task.name} is an `async def` task. {event_loop.obstacle}")
        elif has_async_handlers(task) and _is_routed_here(app, task):
            raise ConfigurationError(
                f"{task.name} has an `async def` handler. {event_loop.obstacle}"
            )


def _obstacle_to_event_loop(pool_cls: Any) -> str | None:
    if getattr(pool_cls, "is_green", False):
        return (
            "An asyncio event loop cannot share a thread with the "
            f"{pool_cls.__module__.rpartition('.')[2]} pool. Run such tasks on a worker with "
            "worker_pool='celery_antflow:AsyncioPool', --pool=threads or --pool=prefork."
        )
    if not stacks.can_be_carried():
        return "Coroutines cannot see their requests while USE_FAST_LOCALS is set. Unset it."
    return None


def _is_routed_here(app: Any, task: Any) -> bool:
    queues = app.amqp.queues
    if queues.consume_from is queues:
        return True
    try:
        options = {"queue": getattr(task, "queue", None)}
        queue = app.amqp.router.route(options, task.name, task_type=task)["queue"]
    except Exception:  # The route depends on a call's arguments, or names only an exchange.
        return True
    return queue.name in queues.consume_from


def _warn_of_stray_options(task: Any) -> None:
    # Not an error: the attribute may belong to a base class with a lock of its own.
    for option in OPTIONS:
        if isinstance(vars(type(task)).get(option), (str, int, float, list, tuple, Limit)):
            logger.warning(
                "%s sets %s as a plain Celery option, which limits nothing. Pass it to "
                "@limited_task, or put it under 'antflow' in task_annotations.",
                task.name,
                option,
            )


def _refuse_worker_without_gate(sender: Any, **_: object) -> None:
    if is_installed(sender.app):
        return
    for name, task in sender.app.tasks.items():
        if getattr(task, "antflow_declaration", None) or getattr(task, "antflow", None):
            # Celery logs any `Exception` from a signal's receiver, and carries on.
            raise SystemExit(f"{name} has limits, which this worker would ignore. {ADD_INSTALL}")
