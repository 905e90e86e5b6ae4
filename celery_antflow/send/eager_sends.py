"""`unique` and `debounce` in eager mode, where a send runs its call in the sender's own thread.

Sends can still meet there: one comes from the running task or from another thread, or a debounce
waits for the clock of the `antflow` fixture. Without that fixture a debounce does not wait, just
as eager mode ignores a countdown.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from celery import exceptions, states
from celery.result import EagerResult, assert_will_not_block, denied_join_result

from celery_antflow.apps import store_for
from celery_antflow.limits.merging import Debounce, MergeRule, Unique
from celery_antflow.store import clock
from celery_antflow.store.store import Store

#: A send's `apply`, with its arguments and options. It returns the `EagerResult`.
Run = functools.partial[Any]


@dataclass
class _Call:
    key: str
    task_id: str
    run: Run
    #: On the store's clock: when it may start, and the latest to which a send can move that.
    due: float = -math.inf
    deadline: float = math.inf
    outcome: Any = None
    has_ended: threading.Event = field(default_factory=threading.Event)


class EagerCalls:
    """The eager calls of one store that have a key and have not ended."""

    def __init__(self, store: Store) -> None:
        self._store = weakref.proxy(store)
        self._lock = threading.Lock()
        self._waiting: dict[str, _Call] = {}
        self._running: dict[str, _Call] = {}

    def send(self, key: str, rule: MergeRule, run: Run) -> Any:
        """Return the result of the call that this send makes or joins."""
        # A snooze or a throttle may have moved the clock past a debounce that still waits.
        self._run_if_due(key)
        with self._lock:
            if isinstance(rule, Unique) and rule.until == "finished" and key in self._running:
                return _PendingResult(self._running[key], self)
            call = self._waiting.setdefault(key, _Call(key, run.keywords["task_id"], run))
            if isinstance(rule, Debounce):
                call.run = run
                self._postpone(call, rule)
        self._run_if_due(key)
        return call.outcome or _PendingResult(call, self)

    def advance(self, seconds: float) -> None:
        """Move the clock, stopping on the way to run each debounced call as it falls due."""
        end = self._now() + seconds
        while (call := self._next_to_start()) and call.due <= end:
            self._move_clock_to(call.due)
            self._run_if_due(call.key)
        self._move_clock_to(end)

    def wait_for(self, call: _Call, timeout: float | None) -> None:
        if not call.has_ended.is_set():
            self.advance(max(call.due - self._now(), 0))
        if not call.has_ended.wait(timeout):
            raise exceptions.TimeoutError("The operation timed out.")

    def _postpone(self, call: _Call, rule: Debounce) -> None:
        if clock.skips_sleeps(self._store):
            call.deadline = min(call.deadline, self._now() + (rule.max_wait or math.inf))
            call.due = min(call.deadline, self._now() + rule.seconds)

    def _next_to_start(self) -> _Call | None:
        with self._lock:
            free = [call for key, call in self._waiting.items() if key not in self._running]
        return min(free, key=lambda call: call.due, default=None)

    def _run_if_due(self, key: str) -> None:
        """Run the key's waiting call, and then any call that was sent during that run."""
        while True:
            with self._lock:
                call = self._waiting.get(key)
                if call is None or key in self._running or call.due > self._now():
                    return
                self._running[key] = self._waiting.pop(key)
            try:
                with denied_join_result():
                    call.outcome = call.run(task_id=call.task_id)
            except BaseException as error:
                call.outcome = EagerResult(call.task_id, error, states.FAILURE)
                raise
            finally:
                with self._lock:
                    del self._running[key]
                call.has_ended.set()

    def _now(self) -> float:
        return clock.monotonic(self._store)

    def _move_clock_to(self, moment: float) -> None:
        if (seconds := moment - self._now()) > 0:
            clock.advance(self._store.settings.store_url, seconds)


class _PendingResult(EagerResult):
    """The result of an eager call that had not ended when it was sent."""

    def __init__(self, call: _Call, calls: EagerCalls) -> None:
        super().__init__(call.task_id, None, states.PENDING)
        self._call, self._calls = call, calls

    def get(self, timeout: float | None = None, **options: Any) -> Any:
        """Wait for the call. If it waits for a debounce, move the clock so that it runs."""
        if options.get("disable_sync_subtasks", True):
            assert_will_not_block()
        self._calls.wait_for(self._call, timeout)
        return self._call.outcome.get(**options)

    wait = get

    def ready(self) -> bool:
        return self._call.outcome is not None

    @property
    def state(self) -> str:
        return str(self._call.outcome.state if self.ready() else states.PENDING)

    status = state

    @property
    def result(self) -> Any:
        return self._call.outcome and self._call.outcome.result

    info = result

    @property
    def traceback(self) -> Any:
        return self._call.outcome and self._call.outcome.traceback


_by_store: weakref.WeakKeyDictionary[Store, EagerCalls] = weakref.WeakKeyDictionary()


def eager_calls(store: Store) -> EagerCalls:
    return _by_store.get(store) or _by_store.setdefault(store, EagerCalls(store))


def send(task: Any, run: Run) -> Any:
    """Apply the task's `unique` or `debounce` to one send, and return the result for its sender."""
    declaration = task.antflow_declaration
    values = declaration.arguments.bind(run.keywords["args"] or (), run.keywords["kwargs"] or {})
    key = declaration.merge_key.need(task.name, values)
    return eager_calls(store_for(task.app)).send(key.id, declaration.merge_key.rule, run)
