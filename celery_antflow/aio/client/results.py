"""`aget`: awaiting the value of an `AsyncResult`."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from celery import exceptions, states
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult, EagerResult, ResultSet

from celery_antflow.aio.client import pacing, watchers
from celery_antflow.aio.client.readers import Ending
from celery_antflow.compat.results import known_meta, remember
from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks


class ResultTimeout(exceptions.TimeoutError, asyncio.TimeoutError):
    """Code that is written for Celery's `get` catches it, and so does code written for asyncio."""


async def aget(result: Any, timeout: float | None = None) -> Any:
    """Return what `result.get()` would, or raise what it would, with no thread to wait in.

    `result` is any `AsyncResult`, or the result of a group. After `timeout` seconds this raises
    Celery's `TimeoutError`. Neither that nor a cancellation revokes the call.
    """
    seconds = None if timeout is None else checks.not_negative(timeout, "timeout")
    await pacing.take_turn()
    loop = asyncio.get_running_loop()
    woken = loop.create_future()
    timer = None if seconds is None else loop.call_later(seconds, pacing.wake, woken)
    try:
        with _Wait(result, seconds, functools.partial(pacing.wake, woken)):
            await woken
    finally:
        if timer:
            timer.cancel()
    return _value_of(result)


def wait_until_known(result: Any, timeout: float | None) -> None:
    """The same wait for a thread. After it, `result.get()` has no need to wait."""
    woken = threading.Event()
    with _Wait(result, timeout, woken.set):
        woken.wait(timeout)


class _Wait:
    """Over when the result's calls have all ended, or one of them or of their parents fails.

    A wait is made of few objects, since a full pass of the garbage collector stops the loop for
    as long as it takes to visit those of all the waits.
    """

    __slots__ = ("_calls", "_endings", "_is_over", "_missing", "_timeout", "_wake")

    def __init__(self, result: Any, timeout: float | None, wake: Callable[[], object]) -> None:
        if not isinstance(result, (AsyncResult, ResultSet)):
            raise ConfigurationError(
                f"aget() takes an AsyncResult, not {result!r:.80}. Pass what `await task.adelay()` "
                "returns, or app.AsyncResult(task_id)."
            )
        self._timeout, self._wake = timeout, wake
        self._missing = {str(call.id): None for call in _calls_of(result) if _is_unknown(call)}
        self._endings: dict[str, Ending] = {}
        calls = list(_calls_before_value(result))
        self._is_over = not self._missing or any(map(_has_failed, calls))
        self._calls = () if self._is_over else tuple(filter(_is_unknown, calls))
        if any(isinstance(call.backend, DisabledBackend) for call in self._calls):
            raise ConfigurationError("There are no results to await; set Celery's result_backend.")

    def __enter__(self) -> None:
        if self._is_over:
            self._wake()
        for call in self._calls:
            watchers.watch(call, self)

    def __call__(self, task_id: str, ending: Ending) -> None:
        self._endings[task_id] = ending
        self._missing.pop(task_id, None)
        has_failed = isinstance(ending, Exception) or ending["status"] in states.PROPAGATE_STATES
        if has_failed or not self._missing:
            self._is_over = True
            self._wake()

    def __exit__(self, error_type: object, *_: object) -> None:
        is_over, unreadable = self._is_over, None
        for call in self._calls:
            watchers.unwatch(call, self)
            ending = self._endings.get(str(call.id))
            if isinstance(ending, Exception):
                unreadable = ending
            elif ending:
                remember(call, ending)
        if error_type is None and unreadable:
            raise unreadable
        if error_type is None and not is_over:
            raise ResultTimeout(f"The result was not ready within {self._timeout:g} s.")


def _calls_of(result: Any) -> Iterator[Any]:
    if isinstance(result, ResultSet):
        for member in result.results:
            yield from _calls_of(member)
    else:
        yield result


def _calls_before_value(result: Any) -> Iterator[Any]:
    """Yield the result's calls and those ahead of them in a chain, whose failure ends the rest."""
    while result is not None:
        if isinstance(result, ResultSet):
            for member in result.results:
                yield from _calls_before_value(member)
        else:
            yield result
        result = result.parent


def _is_unknown(call: Any) -> bool:
    return not isinstance(call, EagerResult) and not call.ignored and known_meta(call) is None


def _has_failed(call: Any) -> bool:
    return bool((meta := known_meta(call)) and meta["status"] in states.PROPAGATE_STATES)


def _value_of(result: Any) -> Any:
    for call in filter(_has_failed, _calls_before_value(result)):
        if isinstance(call, EagerResult):
            call.get(disable_sync_subtasks=False)
        call.maybe_throw()
    return _values_of(result)


def _values_of(result: Any) -> Any:
    if isinstance(result, ResultSet):
        return list(map(_values_of, result.results))
    return (meta := known_meta(result)) and meta["result"]
