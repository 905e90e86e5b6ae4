"""Calls a batch task's function once with lists, and gives each call its share of the outcome.

Every call of a batch goes through Celery's tracer by itself, one after the other, so each gets its
own result, retry, links and handlers. The first to reach the function runs it for them all.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from celery.exceptions import Retry

from celery_antflow import running
from celery_antflow.errors import ConfigurationError

Function = Callable[..., Any]
#: The `args` and `kwargs` of one call.
Call = tuple[Sequence[Any], Mapping[str, Any]]

_IN_FUNCTION = "antflow_in_batch_function"


class SharedRun:
    """The one run of a task's function that the `calls` of a batch share."""

    def __init__(self, task_name: str, calls: Sequence[Call]) -> None:
        self.task_name = task_name
        self._calls = calls
        #: By a call's position: returns its value, or raises its error.
        self._shares: dict[int, Callable[[], Any]] = {}

    @contextlib.contextmanager
    def member(self, position: int) -> Iterator[None]:
        """Trace the call at this position inside the block. Take the calls in their order."""
        token = _member.set([(self, position)])
        try:
            yield
        finally:
            _member.reset(token)

    def share_of(self, position: int, function: _ListFunction, own: Sequence[Any]) -> Any:
        if not self._shares:
            # Any call before this one has ended without reaching the function.
            self._run(function, own, first=position)
        return self._shares[position]()

    def _run(self, function: _ListFunction, own: Sequence[Any], first: int) -> None:
        rows = {}
        for position, (args, kwargs) in enumerate(self._calls[first:], first):
            try:
                rows[position] = function.row((*own, *args), kwargs)
            except TypeError as error:
                self._shares[position] = _share(error)
        if rows:
            try:
                with _deferring_retries():
                    shares = function.shares(function.call(list(rows.values())), len(rows))
            except Exception as error:
                shares = [_share(error)] * len(rows)
            self._shares.update(zip(rows, shares, strict=True))


# The call that is being traced. The function takes it out of the list, so that a direct call from
# the task's own code or handlers is not taken for it.
_member: ContextVar[list[tuple[SharedRun, int]]] = ContextVar("antflow_batch_member")


def for_one_call(function: Function, *, is_bound: bool) -> Function:
    """Return a function that takes one call's arguments, and returns that call's value.

    Outside `SharedRun.member`, and always for an `async def`, the call is a batch of one.
    """
    lists = _ListFunction(function, is_bound)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        member, task = _member.get([]), running.task()
        if member and task is not None and member[0][0].task_name == task.name:
            batch, position = member.pop()
            return batch.share_of(position, lists, args[:is_bound])
        return lists.shares(lists.call([lists.row(args, kwargs)]), 1)[0]()

    @functools.wraps(function)
    async def run_async(*args: Any, **kwargs: Any) -> Any:
        return lists.shares(await lists.call([lists.row(args, kwargs)]), 1)[0]()

    wrapper: Function = run_async if inspect.iscoroutinefunction(function) else run
    # Celery's check of a call's arguments does not follow `__wrapped__`.
    vars(wrapper)["__signature__"] = lists.signature
    return wrapper


class _ListFunction:
    """The user's function. A *row* is the value of each of its parameters in one call."""

    def __init__(self, function: Function, is_bound: bool) -> None:
        self.signature = inspect.signature(function)
        self._function = function
        self._listed = list(self.signature.parameters)[is_bound:]
        parameters = self.signature.parameters.values()
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise ConfigurationError(
                f"{function.__name__} has batch=, so it gets a list for each parameter and cannot "
                "take *args or **kwargs. Name every parameter."
            )

    def row(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        row = self.signature.bind(*args, **kwargs)
        row.apply_defaults()
        return row

    def call(self, rows: list[inspect.BoundArguments]) -> Any:
        first = rows[0]
        first.arguments.update(
            {name: [row.arguments[name] for row in rows] for name in self._listed}
        )
        return self._function(*first.args, **first.kwargs)

    def shares(self, returned: Any, count: int) -> list[Callable[[], Any]]:
        values = [None] * count if returned is None else returned
        is_list = isinstance(values, (list, tuple))
        if not is_list or len(values) != count:
            found = f"a list of {len(values)}" if is_list else f"a {type(values).__name__}"
            raise ConfigurationError(
                f"{self._function.__name__} got a batch of {count} and returned {found}. Return a "
                "list with one value or exception for each call, in order, or None."
            )
        return [_share(value) for value in values]


def _share(value: Any) -> Callable[[], Any]:
    if isinstance(value, _DeferredRetry):
        return value.send
    if not isinstance(value, Exception):
        return lambda: value
    traceback = value.__traceback__

    def fail() -> NoReturn:
        # Raising an error lengthens its traceback, and many calls can share one error.
        raise value.with_traceback(traceback)

    return fail


class _DeferredRetry(Retry):
    """What `retry` gives inside the function. Each call that gets it then sends its own retry."""

    def __init__(self, retry: Function, options: Mapping[str, Any]) -> None:
        super().__init__(exc=options.get("exc"))
        self.send = functools.partial(retry, **{**options, "throw": True})


@contextlib.contextmanager
def _deferring_retries() -> Iterator[None]:
    """The function runs under one call's request, and Celery would retry that call alone."""
    task = running.task()
    if "retry" not in vars(task):
        task.retry = functools.partial(_retry, task, task.retry)
        task.replace = functools.partial(_replace, task, task.replace)
    fields = vars(task.request)
    fields[_IN_FUNCTION] = True
    try:
        yield
    finally:
        del fields[_IN_FUNCTION]


def _retry(task: Any, retry: Function, *args: Any, **options: Any) -> Any:
    if _IN_FUNCTION not in vars(task.request):
        return retry(*args, **options)
    if args or options.get("args") is not None or options.get("kwargs") is not None:
        raise ConfigurationError(
            f"{task.name} has batch=, and each call is retried with its own arguments. Give "
            "retry() no args or kwargs, and pass its other options by name."
        )
    deferred = _DeferredRetry(retry, options)
    if options.get("throw", True):
        raise deferred
    return deferred


def _replace(task: Any, replace: Function, *args: Any, **options: Any) -> Any:
    if _IN_FUNCTION in vars(task.request):
        raise ConfigurationError(
            f"{task.name} has batch=, so it cannot replace itself. Link the next task to each call."
        )
    return replace(*args, **options)
