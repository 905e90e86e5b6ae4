"""The four methods of Celery that this package wraps, and a worker's checks at start-up.

Signals cannot do this work: `apply()` sends none before it drops unknown options, and an error
in `before_task_publish` is only logged, so a call with a bad limit would be sent without it.
"""

from __future__ import annotations

import functools
from typing import Any

from celery import Celery, Task, signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from celery.result import EagerResult

from celery_antflow.calls import stacks
from celery_antflow.errors import ConfigurationError
from celery_antflow.stores import is_installed
from celery_antflow.tasks.guard import adopt, guard
from celery_antflow.tasks.local_calls import Dropped
from celery_antflow.tasks.publishing import (
    DELIVERY_HEADER,
    LIMITS_HEADER,
    PER_CALL_OPTIONS,
    delivery_id,
    move_limits_to_headers,
    restore_scheduled_limits,
)

_ADD_INSTALL = "Add celery_antflow.install(app) where the Celery app is created."


def install_task_support(app: Any) -> None:
    wrap_celery()
    app.antflow_stamps_messages = True
    # Not `app.tasks`, which would load the configuration.
    for task in list(app._tasks.values()):
        adopt(type(task))


def check_tasks(app: Any, pool_cls: Any) -> None:
    """Raise `ConfigurationError` if this worker cannot run the app's tasks."""
    for task in list(app.tasks.values()):
        adopt(type(task))
    name = next((n for n, task in app.tasks.items() if hasattr(task, "antflow_coroutine")), None)
    if name is not None and getattr(pool_cls, "is_green", False):
        raise ConfigurationError(
            f"{name} is an `async def` task, and an asyncio event loop cannot share a thread with "
            f"the {pool_cls.__module__.rpartition('.')[2]} pool. Start this worker with "
            "--pool=threads (for many calls at once) or --pool=prefork."
        )
    if name is not None and not stacks.can_be_carried():
        raise ConfigurationError(
            f"{name} is an `async def` task, which cannot see its request while USE_FAST_LOCALS "
            "is set. Unset that environment variable."
        )


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _refuse_worker_without_gate(sender: Any, **_: object) -> None:
    if is_installed(sender.app):
        return
    for name, task in sender.app.tasks.items():
        if getattr(task, "antflow_declaration", None) or getattr(task, "antflow", None):
            # Celery logs any `Exception` from a signal's receiver, and carries on.
            raise SystemExit(f"{name} has limits, which this worker would ignore. {_ADD_INSTALL}")


@functools.cache
def wrap_celery() -> None:
    """Tasks can have any base class, so the wrappers go on Celery's own."""
    Task.bind = classmethod(_wrap_bind(Task.bind.__func__))
    Task.apply = _wrap_apply(Task.apply)
    Celery.send_task = _wrap_send_task(Celery.send_task)
    Context.as_execution_options = _wrap_execution_options(Context.as_execution_options)


def _wrap_bind(original: Any) -> Any:
    @functools.wraps(original)
    def bind(cls: Any, app: Any) -> Any:
        result = original(cls, app)
        adopt(cls)
        return result

    return bind


def _wrap_send_task(original: Any) -> Any:
    @functools.wraps(original)
    def send_task(self: Any, name: str, *args: Any, **options: Any) -> Any:
        if getattr(self, "antflow_stamps_messages", False):
            restore_scheduled_limits(self, name, options)
            move_limits_to_headers(options)
            options["headers"] = {**(options.get("headers") or {}), DELIVERY_HEADER: delivery_id()}
        elif any(options.get(option) is not None for option in PER_CALL_OPTIONS):
            raise ConfigurationError(f"This app would ignore a call's limits. {_ADD_INSTALL}")
        elif LIMITS_HEADER in options:
            move_limits_to_headers(options)
        return original(self, name, *args, **options)

    return send_task


def _wrap_apply(original: Any) -> Any:
    @functools.wraps(original)
    def apply(self: Any, *args: Any, **options: Any) -> Any:
        app = self._get_app()
        move_limits_to_headers(options)
        if is_installed(app) or LIMITS_HEADER in (options.get("headers") or ()):
            # A plain task too may have limits for this call, or snooze.
            guard(type(app._tasks.get(self.name, self)))
        result = original(self, *args, **options)
        if isinstance(result, EagerResult) and isinstance(result.result, Dropped):
            reason = TaskRevokedError(*result.result.args)
            return EagerResult(result.id, reason, states.REVOKED, name=self.name)
        return result

    return apply


def _wrap_execution_options(original: Any) -> Any:
    @functools.wraps(original)
    def as_execution_options(self: Any) -> Any:
        options = original(self)
        if self.antflow_limits is not None:
            options[LIMITS_HEADER] = self.antflow_limits
        return options

    return as_execution_options
