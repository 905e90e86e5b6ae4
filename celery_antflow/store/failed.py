"""The calls that have failed for good, which the store keeps for a while by task id."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from celery_antflow.store.overview import Overview, Record, catch_up, in_batches
from celery_antflow.store.store import Store

_BATCH = 100
#: For how long a process that dies while it resends a call keeps others from resending it.
_RESERVATION_MS = 60_000


class FailedCalls:
    """Gives records like those of `Overview.calls`, whose `state` is "failed"."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def count(self) -> int:
        catch_up(self._store)
        return int(self._command("ZCARD", "failed-order"))

    def ids(self, offset: int = 0) -> Iterator[str]:
        """Yield task ids, the latest failure first."""
        catch_up(self._store)
        for start in itertools.count(offset, _BATCH):
            ids = self._command("ZREVRANGE", "failed-order", start, start + _BATCH - 1)
            yield from map(bytes.decode, ids)
            if len(ids) < _BATCH:
                return

    def calls(self, task_ids: Iterable[str]) -> Iterator[Record]:
        for batch in in_batches(task_ids):
            # A worker writes an id that is not valid Unicode in the same way.
            fields = [task_id.encode(errors="backslashreplace") for task_id in batch]
            stored = list(filter(None, self._command("HMGET", "failed", *fields)))
            now = Overview(self._store).now() if stored else 0
            for call in map(json.loads, stored):
                # The store clears out those whose time is up only now and then.
                if call["expires"] > now:
                    as_any_call = {"id": call["task_id"], "since": call["failed"], "holds": []}
                    yield {**call, **as_any_call, "state": "failed", "now": now}

    def find(self, task_id: str) -> Record | None:
        return next(self.calls([task_id]), None)

    @contextlib.contextmanager
    def taking(self, call: Record) -> Iterator[bytes | None]:
        """Give the call's message to one process only, and forget the call if all goes well.

        It gives None if another process has the call, or has taken it since it was read.
        """
        task_id = call["task_id"]
        reservation = f"resending:{task_id}"
        if not self._command("SET", reservation, "", "NX", "PX", _RESERVATION_MS):
            yield None
            return
        try:
            is_same = (self.find(task_id) or {}).get("failed") == call["failed"]
            message = self._command("HGET", "failed-messages", task_id) if is_same else None
            yield message
            if message:
                # By now the call may have failed again, and that failure stays.
                self._store.call("forget_failed", {"task_id": task_id, "failed": call["failed"]})
        finally:
            self._command("DEL", reservation)

    def _command(self, name: str, key: str, *arguments: object) -> Any:
        with self._store.explaining():
            return self._store.client.execute_command(name, self._store.key(key), *arguments)
