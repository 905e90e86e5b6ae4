"""Turns what users pass as a task into a signature, and checks its app."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from celery import Task
from celery.canvas import Signature

from celery_antflow.apps import is_installed
from celery_antflow.errors import ConfigurationError
from celery_antflow.tasks.decorator import register_function
from celery_antflow.tasks.limits_header import move_limits_to_headers

#: The shared task of each function that a stage was given.
_tasks: dict[Callable[..., Any], Any] = {}


def as_task(given: object) -> Any:
    """Return a task or one task's signature. A function is registered as a shared task."""
    if isinstance(given, Signature):
        if given.subtask_type:
            raise ConfigurationError(
                f"A {given.subtask_type} is not one task; give each by itself."
            )
        if "task_id" in given.options:
            raise ConfigurationError(f"Every call would share the id of {given.task}; remove it.")
        move_limits_to_headers(dict(given.options))  # only to check them
        return given.clone()
    if isinstance(given, Task):
        return given
    if not inspect.isfunction(given):
        raise ConfigurationError(
            f"{given!r} is not a task, a signature or a module-level function."
        )
    if given not in _tasks:
        _tasks[given] = register_function(given)
    return _tasks[given]


def register_functions(sender: Any, **_: object) -> None:
    """Give a finalized app any of the stages' functions that it lacks."""
    for function in _tasks:
        name, module = function.__name__, function.__module__
        is_current = getattr(sys.modules.get(module), name, None) is function
        if is_current and sender.gen_task_name(name, module) not in sender.tasks:
            register_function(function, app=sender, shared=False)


def signature_of(task: Any) -> Any:
    """Return a fresh signature for what `as_task` returned. A shared task is the current app's."""
    return task.clone() if isinstance(task, Signature) else task.s()


def require_install(app: Any, user: str) -> None:
    if not is_installed(app):
        raise ConfigurationError(
            f"{user} needs celery_antflow.install(app) where the Celery app is created. If it is "
            "there, import that module first."
        )
