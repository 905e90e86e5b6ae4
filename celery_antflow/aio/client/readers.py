"""Finds out which of many calls have ended, without asking the result backend about each."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from celery import states
from celery.backends.base import BaseKeyValueStoreBackend
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import SecurityError
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_antflow.aio import django_connections
from celery_antflow.compat.results import known_meta

#: What Celery's backends keep about a call that has ended, or why that cannot be read.
Ending = dict[str, Any] | Exception
Endings = Iterator[tuple[str, Ending]]

_UNREADABLE = (ContentDisallowed, DecodeError, SecurityError, ValueError)
_IDS_IN_ONE_READ = 500
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
# Nothing can interrupt a reader that listens, so this is also how long a new call may wait.
_SECONDS_TO_LISTEN = 0.02
_SECONDS_BETWEEN_FULL_READS = 10


class Reader:
    """One thread uses it. After an error, that thread closes it and makes another."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        #: An `AsyncResult` for each call that is watched, by its id.
        self.results: dict[str, Any] = {}

    def add(self, results: dict[str, Any]) -> None:
        self.results.update(results)

    def discard(self, ids: Iterable[str]) -> None:
        for task_id in ids:
            del self.results[task_id]

    def read(self, woken: threading.Event) -> Endings:
        """Yield calls that have ended. It may wait a little for them, until it is woken."""
        raise NotImplementedError

    def close(self) -> None:
        django_connections.close()


def reader_for(backend: Any) -> Reader:
    if isinstance(backend, RedisBackend):
        return _RedisListener(backend)
    return _ReplyListener(backend) if isinstance(backend, RPCBackend) else _Poller(backend)


class _Poller(Reader):
    """Asks the backend about the calls in bulk, and less often while none of them ends."""

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._new: set[str] = set()
        self._pause = _SHORTEST_PAUSE
        self._due_at = 0.0

    def add(self, results: dict[str, Any]) -> None:
        super().add(results)
        self._new.update(results)

    def read(self, woken: threading.Event) -> Endings:
        new, self._new, began = self._new, set(), time.monotonic()
        if began < self._due_at:
            yield from _read_ended(self._backend, list(new))
            woken.wait(self._due_at - time.monotonic())
            return
        found = dict(_read_ended(self._backend, list(self.results)))
        self._pause = _SHORTEST_PAUSE if found else min(self._pause * 1.5, _LONGEST_PAUSE)
        # However many calls are out, reading takes no more than a quarter of the time.
        self._due_at = time.monotonic() + max(self._pause, 3 * (time.monotonic() - began))
        yield from found.items()


class _RedisListener(Reader):
    """Celery publishes each state of a call on a channel that has the name of its key."""

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._pubsub = backend.client.pubsub()
        self._ids: dict[bytes, str] = {}
        self._read_in_full_at = time.monotonic()

    def add(self, results: dict[str, Any]) -> None:
        super().add(results)
        if ids := {self._backend.get_key_for_task(task_id): task_id for task_id in results}:
            self._ids.update(ids)
            self._pubsub.subscribe(*ids)

    def discard(self, ids: Iterable[str]) -> None:
        if channels := list(map(self._backend.get_key_for_task, ids)):
            super().discard(map(self._ids.pop, channels))
            self._pubsub.unsubscribe(*channels)

    def read(self, woken: threading.Event) -> Endings:
        subscribed: list[str] = []
        deadline = time.monotonic() + _SECONDS_TO_LISTEN
        while (left := deadline - time.monotonic()) > 0 and (
            message := self._pubsub.get_message(timeout=0 if subscribed else left)
        ):
            task_id = self._ids.get(message["channel"])
            if task_id and message["type"] == "subscribe":
                subscribed.append(task_id)
            elif task_id and message["type"] == "message":
                yield from _if_ended(task_id, self._backend.decode_result, message["data"])
        # Redis does not repeat what it announced before a subscription began. And a connection can
        # die without a sign, so all are read now and then.
        if time.monotonic() > self._read_in_full_at + _SECONDS_BETWEEN_FULL_READS:
            subscribed, self._read_in_full_at = list(self.results), time.monotonic()
        yield from _read_ended(self._backend, subscribed)

    def close(self) -> None:
        self._pubsub.close()


class _ReplyListener(Reader):
    """`rpc://` sends each result once, to the backend of the thread that sent the call."""

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._ended: list[Any] = []

    def add(self, results: dict[str, Any]) -> None:
        super().add(results)
        for result in results.values():
            result.then(self._ended.append)

    def discard(self, ids: Iterable[str]) -> None:
        for task_id in ids:
            self._backend.remove_pending_result(self.results.pop(task_id))

    def read(self, woken: threading.Event) -> Endings:
        deadline = time.monotonic() + _SECONDS_TO_LISTEN
        with contextlib.suppress(socket.timeout):
            while not self._ended and (left := deadline - time.monotonic()) > 0:
                self._backend.result_consumer.drain_events(timeout=left)
        while self._ended:
            result = self._ended.pop()
            yield result.id, known_meta(result)

    def close(self) -> None:
        # The consumer stays, since the broker would delete the queue with results still to come.
        self.discard(list(self.results))


def _read_ended(backend: Any, ids: list[str]) -> Endings:
    for start in range(0, len(ids), _IDS_IN_ONE_READ):
        some = ids[start : start + _IDS_IN_ONE_READ]
        if isinstance(backend, BaseKeyValueStoreBackend) and backend.supports_native_join:
            # One result that cannot be read fails the whole read. Then each is read by itself.
            with contextlib.suppress(*_UNREADABLE):
                yield from backend.get_many(some, interval=0, max_iterations=1)
                continue
        for task_id in _may_have_ended(backend, some):
            yield from _if_ended(task_id, backend.get_task_meta, task_id)


def _if_ended(task_id: str, read: Any, source: object) -> Endings:
    try:
        meta = read(source)
    except _UNREADABLE as error:
        yield task_id, error
    else:
        if meta["status"] in states.READY_STATES:
            yield task_id, meta


def _may_have_ended(backend: Any, ids: list[str]) -> list[str]:
    """Celery has no bulk read for SQL databases, so this asks their table with one query."""
    if model := getattr(backend, "TaskModel", None):  # django-celery-results
        rows = model.objects.filter(task_id__in=ids, status__in=states.READY_STATES)
        return list(rows.values_list("task_id", flat=True))
    if table := getattr(backend, "task_cls", None):  # SQLAlchemy
        has_ended = table.task_id.in_(ids) & table.status.in_(states.READY_STATES)
        with contextlib.closing(backend.ResultSession()) as session:
            return [task_id for (task_id,) in session.query(table.task_id).filter(has_ended)]
    return ids
