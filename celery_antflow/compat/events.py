"""Gets between a worker and the dispatcher that sends its events to monitors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from celery_antflow.compat.control import after_command

#: Takes an event's type and fields, and returns the type to send. It may change the fields.
Rewrite = Callable[[str, dict[str, Any]], str]


def _wants_task_events(dispatcher: Any) -> bool:
    groups = dispatcher.groups
    return bool(dispatcher.enabled and (not groups or "task" in groups))


def once_task_events_are_on(dispatcher: Any, callback: Callable[[], None]) -> None:
    """Call back now, or else when a monitor turns this dispatcher's task events on."""
    if _wants_task_events(dispatcher):
        callback()
    else:
        _follow_enable_events()
        dispatcher.antflow_on_enable = callback


@functools.cache
def _follow_enable_events() -> None:
    def call_back(state: Any, **_: Any) -> None:
        dispatcher = state.consumer.event_dispatcher
        if dispatcher and (callback := vars(dispatcher).pop("antflow_on_enable", None)):
            callback()

    after_command("enable_events", call_back)


class EventFilter:
    """Passes each event of one connection's dispatcher through `rewrite`, until it is closed."""

    def __init__(self, consumer: Any, rewrite: Rewrite) -> None:
        self._dispatcher = dispatcher = consumer.event_dispatcher
        self._rewrite = rewrite
        self._send, self._flush = dispatcher.send, dispatcher.flush
        self._lock = threading.RLock()
        dispatcher.send, dispatcher.flush = self._rewrite_and_send, self._flush_alone
        # Each task's strategy keeps the `send` that it was built with.
        consumer.update_strategies()

    def send(self, event_type: str, *args: Any, **fields: Any) -> Any:
        """Send an event as it is."""
        with self._lock:
            return self._send(event_type, *args, **fields)

    def close(self) -> None:
        self._dispatcher.send, self._dispatcher.flush = self._send, self._flush

    def _rewrite_and_send(self, event_type: str, *args: Any, **fields: Any) -> Any:
        event_type = self._rewrite(event_type, fields)
        return self.send(event_type, *args, **fields)

    def _flush_alone(self, *args: Any, **options: Any) -> None:
        """Mend for Celery 5.5 and 5.6, which lose an event that a thread adds during a flush."""
        with self._lock:
            self._flush(*args, **options)
