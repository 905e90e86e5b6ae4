"""Sends a task by name."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from celery import Celery
from celery.app import app_or_default
from celery.result import AsyncResult

from celery_antflow.errors import ConfigurationError
from celery_antflow.monitor.broker import connected
from celery_antflow.monitor.names import is_built_in, tasks_called
from celery_antflow.tasks.setup import install_task_support


def execute(
    task: str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    app: Celery | None = None,
    **options: Any,
) -> AsyncResult:
    """Send a task by its full name or the end of it, with `apply_async`'s options."""
    app = app_or_default(app)
    return send(app, full_name(task, app), args, kwargs or {}, **options)


def send(
    app: Celery, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any
) -> AsyncResult:
    # With `celery -b URL` no project code is loaded, so nothing has called `install`.
    install_task_support(app)
    if name not in app.tasks:
        return app.send_task(name, tuple(args), dict(kwargs), **options)
    task = app.tasks[name]
    try:
        if task.typing:
            task.__header__(*args, **kwargs)
    except TypeError as error:
        raise ConfigurationError(f"The arguments do not suit {name}: {error}.") from None
    return task.apply_async(tuple(args), dict(kwargs), **options)


def full_name(task: str, app: Celery) -> str:
    """Look the task up in the project's code, and failing that among the workers' tasks."""
    app.loader.import_default_modules()
    known = set(app.tasks)
    if not tasks_called(task, known):
        with connected(app) as connection:
            replies = app.control.inspect(connection=connection).registered() or {}
        for entries in replies.values():
            # An entry can be `name [rate_limit=...]`.
            known.update(entry.partition(" [")[0] for entry in entries)
    if matches := tasks_called(task, known):
        return matches[0]
    own = [name for name in known if not is_built_in(name)]
    if not own and "." in task:
        # No project code and no worker: there is nothing to check the name against.
        return task
    ends = {name.rpartition(".")[2]: name for name in own} | {name: name for name in own}
    hint = "".join(f" Did you mean {ends[it]}?" for it in difflib.get_close_matches(task, ends, 1))
    raise ConfigurationError(f"Neither this app nor a running worker has a task {task!r}.{hint}")
