"""Puts a task's limits around the calls that do not come through a worker's gate."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

from celery import Task
from celery.app.annotations import resolve_all
from celery.app.task import Context

from celery_antflow import running
from celery_antflow.apps import current_worker, is_installed
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.shared import RateLimit
from celery_antflow.tasks import local_calls
from celery_antflow.tasks.arguments import Arguments
from celery_antflow.tasks.declaration import Declaration
from celery_antflow.tasks.options import ATTRIBUTES
from celery_antflow.tasks.plans import is_limited
from celery_antflow.tasks.strategies import has_own_strategy

# Celery's tasks that call another task directly, and cannot await it. `chunks` is built on them.
_CELERY_CALLERS = ("celery.map", "celery.starmap")


def adopt(task_class: Any) -> None:
    """Read a task's `antflow` annotation, and guard the task if it has limits. Idempotent."""
    refuse_shared_rate(task_class.rate_limit, task_class.__name__)
    annotation = getattr(task_class, "antflow", None)
    if annotation is not None and vars(task_class).get("_antflow_read") is not annotation:
        task_class.antflow_declaration = _annotated(task_class, annotation)
        task_class._antflow_read = annotation
    # A call of any task can bring limits, and the task's own strategy may take it past the gate.
    may_skip_gate = (
        has_own_strategy(task_class) and task_class.__bound__ and is_installed(task_class.app)
    )
    if may_skip_gate or getattr(task_class, "antflow_declaration", None) is not None:
        guard(task_class)


def refuse_shared_rate(rate_limit: object, owner: str) -> None:
    if isinstance(rate_limit, RateLimit):
        raise ConfigurationError(
            f"rate_limit of {owner} is Celery's own option, which counts on each worker apart and "
            "takes text such as '10/s'. For a rate over all workers, pass the RateLimit as "
            "throttle= to @limited_task."
        )


def guard(task_class: Any) -> None:
    """Give the class a `__call__` that takes its limits. Idempotent.

    Any `__call__` that the class or its bases had runs inside the new one.
    """
    if "_antflow_guarded" in vars(task_class):
        return
    own_call = vars(task_class).get("__call__")
    is_customised = any(
        "__call__" in vars(base) for base in task_class.__mro__ if base not in (Task, object)
    )

    def call_original(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if own_call is not None:
            return own_call(task, *args, **kwargs)
        return super(task_class, task).__call__(*args, **kwargs)

    def run_body(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The request is pushed already. Celery's `__call__` would hide it behind a copy.
        return call_original(task, args, kwargs) if is_customised else task.run(*args, **kwargs)

    def call(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        if task._antflow_guarded is not task_class:  # a subclass's guard has run already
            return call_original(task, args, kwargs)
        request = task.request
        # Celery's tracer makes the first call under a request. Any later one is the body's own.
        if not request.called_directly and not request.antflow_entered:
            request.antflow_entered = True
            # A task's own `Strategy` can hand a call to the pool without passing the gate.
            if request.is_eager or (
                request.antflow_permit is None and (request.antflow_limits or is_limited(task, {}))
            ):
                return local_calls.call_eagerly(
                    task, args, kwargs, lambda: run_body(task, args, kwargs)
                )
            return run_body(task, args, kwargs)
        if getattr(task, "antflow_declaration", None) is None and not hasattr(
            task, "antflow_coroutine"
        ):
            return call_original(task, args, kwargs)
        return _call_directly(task, args, kwargs, lambda: run_body(task, args, kwargs))

    task_class._antflow_guarded = task_class
    task_class._antflow_own_call = own_call
    task_class.__call__ = call


def has_own_call(task_class: Any) -> bool:
    """Tell whether the user gave the class, or one of its bases, a `__call__`."""
    bases = (vars(base) for base in task_class.__mro__ if base not in (Task, object))
    return any(base.get("_antflow_own_call", base.get("__call__")) for base in bases)


def _call_directly(
    task: Any, args: tuple[Any, ...], kwargs: dict[str, Any], body: Callable[[], Any]
) -> Any:
    caller = running.task()
    # Celery calls an errback directly, with the failed call's request first.
    is_errback = bool(args) and isinstance(args[0], Context)
    if is_errback and caller is None and current_worker():
        # The worker's main thread must not wait for a permit that only it can give back.
        threading.Thread(target=local_calls.call_directly, args=(task, args, kwargs, body)).start()
        return None
    is_from_celery = is_errback or (caller is not None and caller.name in _CELERY_CALLERS)
    if hasattr(task, "antflow_coroutine") and not is_from_celery:
        return local_calls.await_directly(task, args, kwargs)
    return local_calls.call_directly(task, args, kwargs, body)


def _annotated(task_class: Any, annotation: object) -> Declaration:
    # Celery keeps only the last annotation that matches, so one for "*" would hide the task's own.
    # Merge them all instead.
    found = resolve_all(task_class.app.annotations, task_class) if task_class.__bound__ else ()
    options: dict[str, Any] = {}
    for given in [*(each.get("antflow", {}) for each in found), annotation]:
        if not isinstance(given, Mapping):
            raise ConfigurationError(
                f"The antflow annotation of {task_class.name} must be a dict of options, such as "
                f"{{'concurrency': 4}}, not {given!r}."
            )
        options.update(given)
    for name in options.keys() & ATTRIBUTES:
        setattr(task_class, name, options.pop(name))
    declared = vars(task_class).get("antflow_declaration")
    if options.get("batch") and not (declared and declared.batch):
        raise ConfigurationError(
            f"An annotation gives {task_class.name} batch=, but its function takes one call's "
            "arguments. Write it to take lists, and pass batch= to @limited_task."
        )
    if declared:
        return Declaration({**declared.options, **options}, declared.arguments)
    is_bound = not isinstance(inspect.getattr_static(task_class, "run"), staticmethod)
    return Declaration(options, Arguments(task_class.run, is_bound=is_bound))
