"""What `async def` tasks and the asyncio pool need of Celery's internals."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import celery
from celery import Task
from celery.worker import state

from celery_antflow.compat.wrapping import Decorator

Function = Callable[..., Any]

#: Before Celery 5.7, `Request.on_timeout` sends no `task-failed` event and no `task_failure`
#: signal. The prefork pool makes up for that by calling `on_failure` too.
HARD_LIMIT_NEEDS_ON_FAILURE = celery.VERSION[:2] < (5, 7)


def replace_function(task: Any, replace: Callable[[Function], Function]) -> Function:
    """Replace the function that a task was made from, inside the wrappers that Celery put on it.

    Those are `autoretry_for` and `pydantic=True`, and both expect a value, not a coroutine.
    Return the original function, which is bound to the task if it takes `self`.
    """
    attribute = "_orig_run" if hasattr(task, "_orig_run") else "run"
    run: Function = getattr(task, attribute)
    code = getattr(run, "__code__", None)
    if code is None or "task_fun" not in code.co_freevars or not _is_celerys(run):
        setattr(task, attribute, replace(run))
        return run
    # The wrapper for pydantic keeps the function, and the task's options for it, in its closure.
    assert run.__closure__ is not None
    cell = run.__closure__[code.co_freevars.index("task_fun")]
    function: Function = cell.cell_contents
    cell.cell_contents = replace(function)
    return types.MethodType(function, task) if isinstance(run, types.MethodType) else function


def _is_celerys(function: Function) -> bool:
    return bool(function.__globals__["__name__"] == "celery.app.base")


def wrap_update_state(decorator: Decorator) -> None:
    """`Task.update_state` stores a state of the task's own choosing, such as its progress."""
    Task.update_state = decorator(Task.update_state)


def wrap_receivers(signal: Any, decorator: Decorator) -> None:
    """Decorate each receiver of a signal as it is called, whenever it was connected."""
    receivers_for = signal._live_receivers
    signal._live_receivers = lambda sender: [decorator(each) for each in receivers_for(sender)]


def stop_if_asked() -> None:
    """Raise Celery's own exit if a signal has told the worker to shut down."""
    state.maybe_shutdown()


def ended_child_pids(pool: Any) -> list[int]:
    """Return the processes of a prefork pool that have ended, and are not replaced yet."""
    return [process.pid for process in pool._pool._pool if process.exitcode is not None]


def threads_of(executor: ThreadPoolExecutor) -> int:
    return executor._max_workers


def request_of(accept_callback: Any) -> Any:
    """Return the `Request` that gave a job to the pool. Celery passes only its methods."""
    return accept_callback.__self__


class _SnapshotWeakSet(weakref.WeakSet[Any]):
    data: set[weakref.ref[Any]]

    def __iter__(self) -> Iterator[Any]:
        return (item for reference in self.data.copy() if (item := reference()) is not None)


def let_threads_change_request_sets() -> None:
    """Let the main thread loop over the worker's requests while pool threads add and remove them.

    Mend for Celery 5.5 to 5.7, where `inspect active`, a cold shutdown and a reconnect would
    fail with "Set changed size during iteration". With thousands of calls, they often do.
    """
    for requests in (state.active_requests, state.reserved_requests):
        requests.__class__ = _SnapshotWeakSet
