"""`aget`: awaiting the value of an `AsyncResult`."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

from celery import exceptions, states
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult, EagerResult, ResultSet

from celery_antflow.aio.client import pacing, watchers
from celery_antflow.aio.client.readers import Ending
from celery_antflow.aio.client.twins import Pause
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
    await pacing.take_turn()
    with _Wait(result, timeout) as pause:
        await pause.wait()
    return _value_of(result)


def wait_until_known(result: Any, timeout: float | None) -> None:
    """The same wait for a thread. After it, `result.get()` has no need to wait."""
    with _Wait(result, timeout) as pause:
        pause.block()


class _Wait:
    """Over when the result's calls have all ended, or one of them or of their parents fails."""

    def __init__(self, result: Any, timeout: float | None) -> None:
        if not isinstance(result, (AsyncResult, ResultSet)):
            raise ConfigurationError(
                f"aget() takes an AsyncResult, not {result!r:.80}. Pass what `await task.adelay()` "
                "returns, or app.AsyncResult(task_id)."
            )
        self._result = result
        self._seconds = math.inf if timeout is None else checks.not_negative(timeout, "timeout")
        self._calls = [call for call in _calls_before_value(result) if _is_unknown(call)]
        self._missing = {str(call.id) for call in _calls_of(result) if _is_unknown(call)}
        self._endings: dict[str, Ending] = {}
        self._over: Future[None] = Future()

    def __enter__(self) -> Pause:
        self._withdrawals = []
        if not self._missing or any(map(_has_failed, _calls_before_value(self._result))):
            self._over.set_result(None)
        elif any(isinstance(call.backend, DisabledBackend) for call in self._calls):
            raise ConfigurationError("There are no results to await; set Celery's result_backend.")
        else:
            self._withdrawals = [watchers.watch(call, self._on_end) for call in self._calls]
        return Pause(self._seconds, until=self._over)

    def __exit__(self, error_type: object, *_: object) -> None:
        for withdraw in self._withdrawals:
            withdraw()
        is_over = self._over.done()
        for call in self._calls:
            if isinstance(ending := self._endings.get(str(call.id)), dict):
                remember(call, ending)
        if error_type is None:
            if not is_over:
                raise ResultTimeout(f"The result was not ready within {self._seconds:g} s.")
            self._over.result()

    def _on_end(self, task_id: str, ending: Ending) -> None:
        self._endings[task_id] = ending
        self._missing.discard(task_id)
        with contextlib.suppress(InvalidStateError):  # It was over already.
            if isinstance(ending, Exception):
                self._over.set_exception(ending)
            elif not self._missing or ending["status"] in states.PROPAGATE_STATES:
                self._over.set_result(None)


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
