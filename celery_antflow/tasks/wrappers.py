"""What this package adds to the methods of Celery that define, send and apply tasks.

Signals cannot do this work: `apply()` sends none before it drops unknown options, and an error
in `before_task_publish` is only logged, so a call with a bad limit would be sent without it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from celery import states
from celery.exceptions import TaskRevokedError
from celery.result import EagerResult

from celery_antflow.apps import is_installed
from celery_antflow.compat import wrapping
from celery_antflow.compat.apps import app_of, tasks_so_far
from celery_antflow.errors import ConfigurationError
from celery_antflow.send import eager_sends, revoking, to_store
from celery_antflow.send.headers import (
    AFTER_HEADER,
    AWAITED_HEADER,
    COPY_HEADER,
    DELIVERY_HEADER,
    PARENT_HEADER,
    delivery_id,
    predecessor,
)
from celery_antflow.tasks.coroutines import adopt_async_task
from celery_antflow.tasks.first_attempt import FIRST_HEADER
from celery_antflow.tasks.guard import adopt, guard
from celery_antflow.tasks.limits_header import (
    LIMITS_HEADER,
    PER_CALL_OPTIONS,
    has_call_limits,
    is_awaited,
    move_limits_to_headers,
    restore_scheduled_limits,
)
from celery_antflow.tasks.local_calls import Dropped
from celery_antflow.tasks.plans import is_ordered, is_superseding, merge_key_of

ADD_INSTALL = "Add celery_antflow.install(app) where the Celery app is created."
_MAY_WAIT = "antflow_may_wait"


def wrap_celery() -> None:
    for header in (AFTER_HEADER, AWAITED_HEADER, COPY_HEADER, FIRST_HEADER, PARENT_HEADER):
        wrapping.declare_request_field(header)
    wrapping.wrap_bind(_wrap_bind)
    wrapping.wrap_apply(_wrap_apply)
    wrapping.wrap_apply_async(_wrap_apply_async)
    wrapping.wrap_send_task(_wrap_send_task)
    wrapping.wrap_send_group(_wrap_send_group)
    wrapping.wrap_revoke(_wrap_revoke)
    wrapping.wrap_revoke_by_stamps(_wrap_revoke_by_stamps)
    wrapping.wrap_route(_wrap_route)
    wrapping.wrap_execution_options(_wrap_execution_options)


def delay_many(task: Any, calls: Iterable[Sequence[Any]]) -> list[Any]:
    """Send one call for each tuple of arguments, in few round trips. Return their results."""
    return to_store.send_many(task, map(_check_args, calls))


def _check_args(args: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(args, (list, tuple)):
        raise TypeError(
            "delay_many() takes a tuple of arguments for each call, as in [(1,), (2,)], not "
            f"{args!r:.40}."
        )
    return args


def _wrap_bind(original: Any) -> Any:
    @functools.wraps(original)
    def bind(cls: Any, app: Any) -> Any:
        # Another thread can call the task as soon as it is bound, so it is guarded first. Binding
        # applies the annotations, which may add limits, so those are read afterwards.
        adopt(cls)
        result = original(cls, app)
        adopt(cls)
        return result

    return bind


def _wrap_send_task(original: Any) -> Any:
    _, _, *parameters = inspect.signature(original).parameters

    @functools.wraps(original)
    def send_task(self: Any, name: str, *args: Any, **options: Any) -> Any:
        if getattr(self, "antflow_stamps_messages", False):
            options.update(zip(parameters, args, strict=False))
            return _send(self, name, functools.partial(original, self, name), options)
        options.pop(FIRST_HEADER, None)
        if is_ordered(options.get("task_type")):
            raise ConfigurationError(f"This app would lose the order of {name}. {ADD_INSTALL}")
        if any(options.get(option) is not None for option in PER_CALL_OPTIONS):
            raise ConfigurationError(f"This app would ignore a call's limits. {ADD_INSTALL}")
        if LIMITS_HEADER in options:
            move_limits_to_headers(options)
        return original(self, name, *args, **options)

    return send_task


def _wrap_send_group(original: Any) -> Any:
    @functools.wraps(original)
    def apply_async(self: Any, *args: Any, **options: Any) -> Any:
        send = functools.partial(original, self, *args, **options)
        # The fourth argument is `producer`.
        if args[3:] or options.get("producer") or options.get("connection"):
            return send()
        return to_store.send_group(self.tasks, send)

    return apply_async


def _send(app: Any, name: str, send: Callable[..., Any], options: dict[str, Any]) -> Any:
    restore_scheduled_limits(app, name, options)
    move_limits_to_headers(options)
    task = options.get("task_type") or tasks_so_far(app).get(name)
    options["headers"] = _with_our_headers(app, task, options)
    # A task that is unknown here may have `unique` or `debounce` on its workers.
    if (task is None or merge_key_of(task)) and is_awaited(options):
        options["headers"][AWAITED_HEADER] = True
    if task is not None and to_store.goes_to_store(task, options):
        return to_store.send_to_store(app, task, send, options)
    return send(**options)


def _with_our_headers(app: Any, task: Any, options: dict[str, Any]) -> dict[str, Any]:
    headers = {**(options.get("headers") or {}), DELIVERY_HEADER: delivery_id()}
    if (first := options.pop(FIRST_HEADER, None)) and options.get("retries"):
        headers[FIRST_HEADER] = first
    if not (sender := app.current_worker_task):
        return headers
    if call_id := predecessor(sender.request, options):
        headers[AFTER_HEADER] = call_id
    if merge_key_of(task) and sender.name == task.name and sender.request.antflow_permit:
        headers[PARENT_HEADER] = sender.request.antflow_permit.call_id
    return headers


def _wrap_revoke(original: Any) -> Any:
    @functools.wraps(original)
    def revoke(self: Any, task_id: Any, *args: Any, **options: Any) -> Any:
        if is_installed(self.app):
            revoking.revoke_ids(self.app, task_id)
        return original(self, task_id, *args, **options)

    return revoke


def _wrap_revoke_by_stamps(original: Any) -> Any:
    @functools.wraps(original)
    def revoke_by_stamped_headers(self: Any, headers: Any, *args: Any, **options: Any) -> Any:
        if is_installed(self.app):
            revoking.revoke_stamps(self.app, headers)
        return original(self, headers, *args, **options)

    return revoke_by_stamped_headers


def _wrap_route(original: Any) -> Any:
    @functools.wraps(original)
    def route(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An entry of `task_routes` can hold any option of a call.
        options = original(self, *args, **kwargs)
        if is_installed(self.app) or has_call_limits(options):
            move_limits_to_headers(options)
        return options

    return route


def _wrap_apply_async(original: Any) -> Any:
    @functools.wraps(original)
    def apply_async(self: Any, *args: Any, **options: Any) -> Any:
        if eager_sends.may_wait(self) and app_of(self).conf.task_always_eager:
            # By the time of `apply`, an id that the caller chose looks like any other.
            by_position = zip(("args", "kwargs", "task_id", "producer", "link"), args, strict=False)
            options[_MAY_WAIT] = not is_awaited({**options, **dict(by_position)})
        return original(self, *args, **options)

    return apply_async


def _wrap_apply(original: Any) -> Any:
    @functools.wraps(original)
    def apply(self: Any, *args: Any, **options: Any) -> Any:
        app = app_of(self)
        if is_installed(app) or has_call_limits(options) or hasattr(self, "antflow_declaration"):
            move_limits_to_headers(options)
        if options.pop(_MAY_WAIT, False):
            options.update(zip(("args", "kwargs"), args, strict=False))
            return eager_sends.send(self, functools.partial(apply, self, **options))
        if is_superseding(self):
            first = options.pop(FIRST_HEADER, None) or delivery_id()
            options["headers"] = {**(options.get("headers") or {}), FIRST_HEADER: first}
        if is_installed(app) or LIMITS_HEADER in (options.get("headers") or ()):
            task = tasks_so_far(app).get(self.name, self)
            adopt_async_task(task)
            # A plain task too may have limits for this call, or snooze.
            guard(type(task))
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
        if first := self.antflow_first or self.antflow_id:
            options[FIRST_HEADER] = first
        return options

    return as_execution_options
