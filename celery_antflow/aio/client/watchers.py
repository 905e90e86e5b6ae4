"""One thread for each result backend, which watches all the calls that the process waits for."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from celery.backends.rpc import RPCBackend

from celery_antflow.aio.client.readers import Ending, Reader, reader_for

_IDLE_SECONDS = 5.0
_PAUSE_AFTER_ERROR = 0.5
_SECONDS_WITHOUT_BACKEND = 30

#: It is called on the watcher's thread, with a call's id and its ending.
OnEnd = Callable[[str, Ending], object]


@dataclass(slots=True)
class _Watch:
    result: Any
    waiters: set[OnEnd] = field(default_factory=set)


class _Watcher:
    """Its thread and its connections last only while someone waits, and a little longer."""

    def __init__(self, key: object, result: Any) -> None:
        self._key = key
        self._app, self._backend = result.app, result.backend
        self._watches: dict[str, _Watch] = {}
        #: The ids that have come or gone since the reader was last told.
        self._changed: set[str] = set()
        self._woken = threading.Event()
        self._failing_since: float | None = None
        threading.Thread(target=self._serve, name="antflow-results", daemon=True).start()

    def add(self, result: Any, on_end: OnEnd) -> None:
        task_id = str(result.id)
        if task_id not in self._watches:
            self._watches[task_id] = _Watch(result)
            self._note_change(task_id)
        self._watches[task_id].waiters.add(on_end)

    def remove(self, task_id: str, on_end: OnEnd) -> None:
        if watch := self._watches.get(task_id):
            watch.waiters.discard(on_end)
            if not watch.waiters:
                del self._watches[task_id]
                self._note_change(task_id)

    def _note_change(self, task_id: str) -> None:
        self._changed.add(task_id)
        self._woken.set()

    def _serve(self) -> None:
        while not self._retire_if_unneeded():
            try:
                with contextlib.closing(reader_for(self._own_backend())) as reader:
                    self._read_until_idle(reader)
            except Exception as error:
                self._on_error(error)

    def _own_backend(self) -> Any:
        # Celery makes a backend for each thread, since some of their clients cannot be shared.
        return self._app.backend if _key_of(self._app.backend) == self._key else self._backend

    def _read_until_idle(self, reader: Reader) -> None:
        with _lock:
            self._changed.update(self._watches)
        while self._update(reader) or self._woken.wait(_IDLE_SECONDS):
            if reader.results:
                for task_id, ending in reader.read(self._woken):
                    self._end(task_id, ending)
                self._failing_since = None

    def _update(self, reader: Reader) -> bool:
        """Tell the reader of the changes, and return whether it has anything to watch."""
        with _lock:
            self._woken.clear()
            changed, self._changed = self._changed, set()
            wanted = {key: self._watches[key].result for key in changed if key in self._watches}
        # An id that has gone and come again starts afresh, since its call may have ended between.
        reader.discard([task_id for task_id in changed if task_id in reader.results])
        reader.add(wanted)
        return bool(reader.results)

    def _end(self, task_id: str, ending: Ending) -> None:
        with _lock:
            watch = self._watches.pop(task_id, None)
            self._note_change(task_id)
        for on_end in watch.waiters if watch else ():
            on_end(task_id, ending)

    def _on_error(self, error: Exception) -> None:
        """The calls go on meanwhile, so a short outage of the backend must not fail their waits."""
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() < self._failing_since + _SECONDS_WITHOUT_BACKEND:
            time.sleep(_PAUSE_AFTER_ERROR)
            return
        self._failing_since = None
        with _lock:
            ids = list(self._watches)
        for task_id in ids:
            self._end(task_id, error)

    def _retire_if_unneeded(self) -> bool:
        with _lock:
            if not self._watches:
                del _watchers[self._key]
            return not self._watches


# It guards `_watchers`, and each one's watches. Reentrant, since the garbage collector can close an
# abandoned coroutine, and so end its wait, on any line.
_lock = threading.RLock()
_watchers: dict[object, _Watcher] = {}


def _after_fork() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.RLock()
    _watchers.clear()


os.register_at_fork(after_in_child=_after_fork)


def watch(result: Any, on_end: OnEnd) -> None:
    key = _key_of(result.backend)
    with _lock:
        watcher = _watchers.get(key) or _watchers.setdefault(key, _Watcher(key, result))
        watcher.add(result, on_end)


def unwatch(result: Any, on_end: OnEnd) -> None:
    with _lock:
        if watcher := _watchers.get(_key_of(result.backend)):
            watcher.remove(str(result.id), on_end)


def _key_of(backend: Any) -> object:
    """Backends with the same key can read each other's results."""
    return backend if isinstance(backend, RPCBackend) else (backend.app, type(backend), backend.url)
