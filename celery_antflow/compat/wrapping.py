"""Every method of Celery that this package wraps in all processes, senders included.

Each function takes a decorator, which is given Celery's method and returns the one to use. Tasks
can have any base class, so the wrappers go on Celery's own classes. They therefore run for every
app in the process, and must leave alone the calls of an app that lacks `install`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery import Celery, Task, group
from celery.app.control import Control
from celery.app.routes import Router
from celery.app.task import Context
from celery.app.trace import TraceInfo
from celery.backends.base import Backend
from celery.worker.request import Request

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def wrap_bind(decorator: Decorator) -> None:
    """`Task.bind(cls, app)` runs once for each task, and applies its annotations."""
    Task.bind = classmethod(decorator(Task.bind.__func__))


def wrap_apply(decorator: Decorator) -> None:
    """`Task.apply` runs a call in the caller's thread, as eager mode does."""
    Task.apply = decorator(Task.apply)


def wrap_apply_async(decorator: Decorator) -> None:
    """`Task.apply_async` is behind `delay`. In eager mode it calls `apply`, with a new task id."""
    Task.apply_async = decorator(Task.apply_async)


def wrap_send_group(decorator: Decorator) -> None:
    """`group.apply_async` sends each member in turn, also for the header of a chord."""
    group.apply_async = decorator(group.apply_async)


def wrap_send_task(decorator: Decorator) -> None:
    """`Celery.send_task` is behind `delay`, `apply_async`, `retry`, canvases and beat."""
    Celery.send_task = decorator(Celery.send_task)


def wrap_revoke(decorator: Decorator) -> None:
    """`Control.revoke` is behind `terminate`, and the `revoke` of results and of groups."""
    Control.revoke = decorator(Control.revoke)


def wrap_revoke_by_stamps(decorator: Decorator) -> None:
    Control.revoke_by_stamped_headers = decorator(Control.revoke_by_stamped_headers)


def wrap_route(decorator: Decorator) -> None:
    """`Router.route` returns a call's options, merged with those from `task_routes`."""
    Router.route = decorator(Router.route)


def wrap_execution_options(decorator: Decorator) -> None:
    """`Context.as_execution_options` returns the options with which a retry is sent."""
    Context.as_execution_options = decorator(Context.as_execution_options)


def wrap_handle_error_state(decorator: Decorator) -> None:
    """`TraceInfo.handle_error_state` records a task's failure or retry, in the task's process."""
    TraceInfo.handle_error_state = decorator(TraceInfo.handle_error_state)


def wrap_store_result(decorator: Decorator) -> None:
    """`Backend.store_result` writes each state of a task. The rpc backend has its own."""
    Backend.store_result = decorator(Backend.store_result)


def wrap_on_failure(decorator: Decorator) -> None:
    """`Request.on_failure` runs in a worker's main process, also when a pool process is lost.

    From Celery 5.7 on, it then sends the retry that `retry_on_worker_lost` asks for.
    """
    Request.on_failure = decorator(Request.on_failure)


def wrap_send_task_message(app: Any, decorator: Decorator) -> None:
    """`app.amqp.send_task_message` publishes one app's finished messages. Idempotent."""
    amqp = app.amqp
    applied = vars(amqp).setdefault("antflow_decorators", [])
    if decorator not in applied:
        applied.append(decorator)
        amqp.send_task_message = decorator(amqp.send_task_message)


def declare_request_field(name: str, default: object = None) -> None:
    """Give `task.request` a field of ours.

    Celery takes any undeclared attribute for a custom header. It would show in `request.headers`,
    which `retry` sends on, and which tasks often pass to their children.
    """
    setattr(Context, name, default)
