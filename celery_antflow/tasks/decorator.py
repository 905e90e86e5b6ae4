"""`@limited_task`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, overload

from celery import shared_task
from celery.local import Proxy

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.batching import Batch
from celery_antflow.tasks.arguments import Arguments
from celery_antflow.tasks.batch_function import for_one_call
from celery_antflow.tasks.coroutines import as_plain_function
from celery_antflow.tasks.declaration import Declaration
from celery_antflow.tasks.guard import refuse_shared_rate
from celery_antflow.tasks.options import (
    check_attributes,
    check_spelling,
    take_our_options,
)
from celery_antflow.tasks.pairs import refuse_bad_pairs
from celery_antflow.tasks.setup import prepare_celery
from celery_antflow.tasks.types import (
    AsyncLimitedTask,
    BatchDecorator,
    BoundDecorator,
    Decorator,
    LimitedTask,
    TaskOptions,
)
from celery_antflow.tasks.wrappers import delay_many

if TYPE_CHECKING:
    from typing_extensions import Unpack

_P = ParamSpec("_P")
_R = TypeVar("_R")


@overload
def limited_task(
    function: Callable[_P, Coroutine[Any, Any, _R]], /, **options: Any
) -> AsyncLimitedTask[_P, _R]: ...
@overload
def limited_task(function: Callable[_P, _R], /, **options: Any) -> LimitedTask[_P, _R]: ...
@overload
def limited_task(
    *, batch: Batch, bind: bool = ..., base: type = ..., **options: Unpack[TaskOptions]
) -> BatchDecorator: ...
@overload
def limited_task(*, bind: Literal[False] = ..., **options: Unpack[TaskOptions]) -> Decorator: ...
@overload
def limited_task(
    *, bind: Literal[True], **options: Unpack[TaskOptions]
) -> BoundDecorator[LimitedTask]: ...
# A base class brings options of its own.
@overload
def limited_task(*, base: type, bind: Literal[False] = ..., **options: Any) -> Decorator: ...
@overload
def limited_task(*, base: type, bind: Literal[True], **options: Any) -> BoundDecorator[Any]: ...


def limited_task(function: Any = None, /, *, app: Any = None, **options: Any) -> Any:
    """Celery's `shared_task`, with limits. It takes `async def` functions too.

    concurrency: at most this many calls run at once, over all workers of the group.
    mutex: names with one holder at a time: text, templates such as "deploy-{env}", or functions.
    semaphore: `Semaphore`s to hold while the call runs.
    throttle: how often calls may start, over all workers: `RateLimit`s, or text such as "100/m".
    on_conflict: what a call does when its mutex is taken: "wait", "skip", "latest" or "replace".
    wait_timeout: seconds that a call may wait before it fails with `WaitTimeout`.
    unique: while a call with the same arguments, or this key, exists, a send returns its result.
    debounce: a `Debounce`, which makes one call of a burst of sends, with the last arguments.
    fair: a `Fair`, by which keys such as tenants take turns in every line.
    ordered: the calls of the mutex run strictly in the order of sending, through retries too.
    batch: a `Batch`, by which calls run together. The function gets each argument as a list.
    send_to: "store" has the sender enter each call in the store, so the broker never has it. That
        is the default with a mutex, and "broker" is the default for counts and rates alone.
    max_deliveries: how often a call may be cut short, as by a crash, before it fails with
        `TooManyDeliveries`. None is no end. The default is `antflow_max_deliveries`.
    on_lease_lost: whether a running call must "stop" or may "continue" when its worker cannot
        reach the store. By default, only calls that hold something exclusive stop.
    keep_failed: seconds for which the store keeps a call that has failed for good. The default is
        `antflow_keep_failed`.
    call_concurrency, call_rate, call_rate_period, call_rate_burst: what the bare
        `concurrency_limit()` and `rate_limit()` mean inside the task.
    app: registers the task as `app.task` does.

    Every other option is Celery's.
    """
    if function is None:
        return functools.partial(limited_task, app=app, **options)
    _check_function(function)
    refuse_shared_rate(options.get("rate_limit"), function.__name__)
    check_spelling(options, function.__name__)
    check_attributes(options.get, function.__name__)
    is_bound = bool(options.get("bind"))
    ours = take_our_options(options)
    options["antflow_declaration"] = Declaration(ours, Arguments(function, is_bound=is_bound))
    refuse_bad_pairs({**ours, "pydantic": options.get("pydantic")}, function.__name__)
    plain = as_plain_function(function)
    if ours.get("batch"):
        plain, function = (for_one_call(each, is_bound=is_bound) for each in (plain, function))
    if inspect.iscoroutinefunction(function):
        options["antflow_coroutine"] = function if is_bound else staticmethod(function)
    options["delay_many"] = delay_many
    prepare_celery()
    return (shared_task if app is None else app.task)(**options)(plain)


def register_function(function: Callable[..., Any], *, app: Any = None, **options: Any) -> Any:
    """Return a task for a module-level function, `async def` too, named as Celery would."""
    name = getattr(function, "__qualname__", "")
    if not inspect.isfunction(function) or not name.isidentifier():
        raise ConfigurationError(
            f"{name or function!r} cannot be a task, because workers could not find it by name. "
            "Use a function defined with `def` at the top level of a module."
        )
    return limited_task(function, app=app, **options)


def _check_function(function: object) -> None:
    # Check the type first: reading any attribute of a task's proxy would finalize its app.
    if issubclass(type(function), Proxy) or hasattr(function, "apply_async"):
        raise ConfigurationError(
            "@limited_task was put on something that is a task already. Use it in place of "
            "@app.task or @shared_task, or limit that task through task_annotations."
        )
    if not callable(function):
        raise ConfigurationError(
            f"@limited_task takes its options by name, as in concurrency=3, but got {function!r}."
        )
