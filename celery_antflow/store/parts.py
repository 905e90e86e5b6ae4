"""The parts of split items in the store. `lua/pipeline/split.lua` describes their records."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from celery_antflow.errors import StoreUnavailable
from celery_antflow.store.runs import PAGE, Call, Record
from celery_antflow.store.store import Store

#: How many values one script reads. Reading costs far less than storing a call.
_READ_PAGE = 500


class Part(NamedTuple):
    #: Its position in the split's queue, and in the item's list. Both count from 1, and they
    #: differ only when failed parts are retried.
    position: int
    number: int
    call: Call

    @property
    def size(self) -> int:
        return len(self.call.message)


class Page(NamedTuple):
    total: int
    #: The outcome of each failed part, with its `part` number and its `stage`.
    failures: list[Record]
    #: The parts' values and errors, or else the message that began the stage of each failure.
    payloads: list[bytes]


def store_parts(store: Store, parts: Iterable[Part], **owner: Any) -> bool:
    """Queue up to `PAGE` parts for the `owner` that `store_parts.lua` describes.

    Returns False if their item has moved on, or was cancelled.
    """
    records, messages = [], []
    for position, number, call in parts:
        records.append({"position": position, "number": number, "call": call.record})
        messages.append(call.message)
    reply = store.call_twice("store_parts", {"parts": records, **owner}, *messages)
    if "refusal" in reply:
        raise StoreUnavailable(
            f"The store at {store.settings.safe_url} takes no more parts: {reply['refusal']}"
        )
    return bool(reply["stored"])


def read_values(store: Store, call_id: str, start: int) -> Page | None:
    """Return values from part `start` on, for the call that joins them. None if it is over."""
    return _read(store, {"id": call_id, "from": start, "count": _READ_PAGE})


def failed_parts(store: Store, run_id: str, split: str) -> Iterator[tuple[Record, bytes]]:
    """Yield each failure of a split, with the message that began the stage where it failed."""
    start = 1
    while page := _read(store, {"run": run_id, "split": split, "from": start, "count": PAGE}):
        yield from zip(page.failures, page.payloads, strict=True)
        start += len(page.payloads)
        if start > page.total:
            return


def _read(store: Store, arguments: Record) -> Page | None:
    head, *payloads = store.run("read_parts", arguments)
    reply = json.loads(head)
    return Page(int(reply["total"]), list(reply["failures"]), payloads) if reply else None
