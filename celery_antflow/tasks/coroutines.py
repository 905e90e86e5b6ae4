"""Gives an `async def` task the plain `run` that Celery's tracer and wrappers expect."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any

from celery import signals

from celery_antflow.aio import event_loop
from celery_antflow.aio.client.methods import add_async_methods
from celery_antflow.aio.off_loop import keep_methods_off_the_loop
from celery_antflow.compat.coroutines import replace_function, wrap_receivers
from celery_antflow.tasks.guard import guard, has_own_call

Function = Callable[..., Any]

_HANDLERS = ("before_start", "on_success", "on_failure", "on_retry", "after_return")
_SIGNALS_OF_A_CALL = (
    signals.task_prerun,
    signals.task_postrun,
    signals.task_success,
    signals.task_failure,
    signals.task_retry,
    signals.task_revoked,
    signals.task_internal_error,
)


def is_async(task: Any) -> bool:
    """Tell whether the task is an `async def`, with or without plain decorators on it."""
    return _has_coroutine_inside(task.run)


def as_plain_function(function: Function) -> Function:
    """Return a function that runs an `async def` on the event loop and returns its value."""
    if inspect.iscoroutinefunction(function):
        return _wrap_coroutine_function(function)
    return _wrap_decorated(function) if _has_coroutine_inside(function) else function


def adopt_async_task(task: Any, *, despite_own_call: bool = False) -> None:
    """Do for an `async def` under `@app.task` what `@limited_task` does. Idempotent.

    Without the asyncio pool, people run such tasks from a base class's `__call__`, which expects
    `run` to return a coroutine. Such a class is left as it is, unless `despite_own_call`.
    """
    _await_handlers(task)
    is_done = hasattr(task.run, "antflow_is_plain") or hasattr(task, "antflow_is_adopted")
    if is_done or not is_async(task) or (has_own_call(type(task)) and not despite_own_call):
        return
    task.antflow_is_adopted = True
    function = replace_function(task, functools.partial(_wrap_for, task))
    if inspect.iscoroutinefunction(function):
        # The guard's `__call__` keeps `await task(...)` working.
        task.antflow_coroutine = function
        guard(type(task))


def has_async_handlers(task: Any) -> bool:
    return any(_has_coroutine_inside(getattr(task, name)) for name in _HANDLERS)


def _await_handlers(task: Any) -> None:
    for name in _HANDLERS:
        # On the instance, so that `await super().on_failure(...)` still finds a coroutine.
        if name not in vars(task) and _has_coroutine_inside(handler := getattr(task, name)):
            setattr(task, name, as_plain_function(handler))


@functools.cache
def prepare_for_coroutines() -> None:
    """Make the changes to Celery that all the process's apps share."""
    add_async_methods()
    keep_methods_off_the_loop()
    for signal in _SIGNALS_OF_A_CALL:
        wrap_receivers(signal, _as_plain_receiver)


def _as_plain_receiver(receiver: Function) -> Function:
    return as_plain_function(receiver) if inspect.iscoroutinefunction(receiver) else receiver


def _has_coroutine_inside(function: Function) -> bool:
    return inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction))


def _wrap_for(task: Any, function: Function) -> Function:
    plain = as_plain_function(function)
    if inspect.iscoroutinefunction(function):
        return plain

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        # Only the caller knows whether this decorator gives it a value or something to await.
        return (function if task.request.called_directly else plain)(*args, **kwargs)

    return run


def _wrap_coroutine_function(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return event_loop.run(lambda: function(*args, **kwargs))

    # Celery's check of a call's arguments does not follow `__wrapped__`.
    vars(run).update(__signature__=inspect.signature(function), antflow_is_plain=True)
    vars(run).pop("_is_coroutine_marker", None)
    return run


def _wrap_decorated(function: Function) -> Function:
    """A plain decorator on an `async def` may run the coroutine itself, or only return it."""

    async def call_in_thread(*args: Any, **kwargs: Any) -> Any:
        result = await asyncio.to_thread(function, *args, **kwargs)
        return await result if inspect.iscoroutine(result) else result

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if event_loop.must_not_block():
            return event_loop.run(lambda: call_in_thread(*args, **kwargs))
        result = function(*args, **kwargs)
        return event_loop.run(lambda: result) if inspect.iscoroutine(result) else result

    vars(run)["antflow_is_plain"] = True
    return run
