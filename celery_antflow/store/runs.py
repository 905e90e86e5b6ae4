"""Pipelines' runs in the store. `lua/pipeline/run.lua` describes their records."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from celery_antflow.errors import AntflowError, StoreUnavailable
from celery_antflow.store.protocol import CallRecord
from celery_antflow.store.store import Store

#: The most items in one script, so that none keeps the store busy for long.
PAGE = 50
_BATCH_BYTES = 1024 * 1024
_LONGEST_BLOCK_SECONDS = 1.0

Record = dict[str, Any]
Order = Literal["input", "failed", "ended"]


class Call(NamedTuple):
    """A call that is ready to enter the store."""

    record: CallRecord
    message: bytes


@dataclass
class Entry:
    """An item on its way into a run, with either the call that begins it or its outcome."""

    index: int
    #: The item as the caller gave it, serialized.
    given: bytes = b""
    call: CallRecord | None = None
    outcome: Record | None = None
    #: The call's message. With a failure, the message from which a retry starts.
    message: bytes = b""
    #: The outcome's value or error.
    payload: bytes = b""
    #: For an item that is put back: the `number` of its failure.
    after: int | None = None
    #: In eager mode: the item's keys, if a newer item can supersede it.
    keys: Record | None = None
    #: In eager mode: a stage's number, a count's name and its change.
    counts: list[tuple[int, str, int]] | None = None

    @property
    def size(self) -> int:
        return len(self.given) + len(self.message) + len(self.payload)


class Page(NamedTuple):
    run: Record
    #: Each outcome with the fields that were asked for.
    outcomes: list[tuple[Record, list[bytes]]]
    next: int

    @property
    def is_last(self) -> bool:
        """For the order "ended": whether it reaches the latest ending."""
        return bool(self.next >= self.run["endings"])


class Item(NamedTuple):
    """The item that a call stands for, or whose part it stands for."""

    #: Its position in the input, and the part's in the item's list. Both count from 0.
    number: int
    part: int | None
    given: bytes
    #: For the call of `on_failure`: the outcome, its error, and the message that began the stage.
    failure: Record | None
    payload: bytes
    first_message: bytes


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


_S = TypeVar("_S", bound=_Sized)


def batches(entries: Iterable[_S], count: int = PAGE) -> Iterator[list[_S]]:
    """Group entries or parts, so that no script gets more than `count`, or too many bytes."""
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += entry.size
        if len(batch) >= count or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def without_none(**fields: Any) -> Record:
    return {name: value for name, value in fields.items() if value is not None}


def fill(
    store: Store,
    run_id: str,
    entries: Sequence[Entry] = (),
    *,
    callbacks: Mapping[str, Call] | None = None,
    **changes: Any,
) -> Record:
    """Run `fill_run.lua`, which lists the `changes`."""
    items = [
        without_none(
            index=entry.index,
            call=entry.call,
            outcome=entry.outcome,
            after=entry.after,
            keys=entry.keys,
            counts=entry.counts,
        )
        for entry in entries
    ]
    named = [{"name": name, "call": call.record} for name, call in (callbacks or {}).items()]
    arguments = without_none(id=run_id, items=items or None, callbacks=named or None, **changes)
    payloads = [part for entry in entries for part in (entry.given, entry.message, entry.payload)]
    payloads += (call.message for call in (callbacks or {}).values())
    reply: Record = store.call_twice("fill_run", arguments, *payloads)
    if "refusal" in reply:
        raise StoreUnavailable(
            f"The store at {store.settings.safe_url} takes no more items: {reply['refusal']}"
        )
    return reply


def read(
    store: Store,
    run_id: str,
    order: Order | None = None,
    start: int = 0,
    fields: Sequence[str] = (),
) -> Page | None:
    """Return a run's state and, given an `order`, a page of outcomes. None if there is no run."""
    arguments = without_none(id=run_id, order=order, count=PAGE, fields=fields, **{"from": start})
    try:
        head, *parts = store.run("read_run", arguments)
    except StoreUnavailable:
        # The first try may only have met a stale connection.
        head, *parts = store.run("read_run", arguments)
    if not (reply := json.loads(head)):
        return None
    width = len(fields)
    outcomes = [
        (outcome, parts[i * width : (i + 1) * width]) for i, outcome in enumerate(reply["outcomes"])
    ]
    return Page(reply["run"], outcomes, int(reply["next"]))


def require(
    store: Store,
    run_id: str,
    order: Order | None = None,
    start: int = 0,
    fields: Sequence[str] = (),
) -> Page:
    """Like `read`, but raises `AntflowError` if there is no such run."""
    if (page := read(store, run_id, order, start, fields)) is None:
        raise no_such_run(run_id)
    return page


def no_such_run(run_id: str) -> AntflowError:
    return AntflowError(
        f"The store has no run {run_id!r}. A finished run is kept for Celery's result_expires."
    )


def read_pages(store: Store, run_id: str, order: Order, fields: Sequence[str]) -> Iterator[Page]:
    start = 0
    while (page := require(store, run_id, order, start, fields)).next != start:
        yield page
        start = page.next


def read_item(store: Store, call_id: str) -> Item | None:
    """Return None if the call is over."""
    head, *payloads = store.run("read_item", {"id": call_id})
    if not (found := json.loads(head)):
        return None
    given, payload, first_message = payloads
    return Item(
        found["index"], found.get("part"), given, found.get("failure"), payload, first_message
    )


def read_inputs(store: Store, run_id: str, start: int, count: int) -> list[bytes]:
    """Return `count` stored items from the index `start` on, with no bytes for a missing one."""
    fields = [f"input:{index}" for index in range(start, start + count)]
    with store.explaining():
        found: Any = store.client.hmget(store.key(f"run-items:{run_id}"), fields)
    return [given or b"" for given in found]


def stop(store: Store, run_id: str, which: Literal["all", "unbegun", "discard"]) -> bool:
    """Cancel a run's items, and return whether there is such a run."""
    return bool(store.call_twice("stop_run", {"id": run_id, "which": which})["found"])


def listed(store: Store, offset: int, count: int) -> list[Record]:
    return list(store.call_twice("list_runs", {"offset": offset, "count": count}))


def report_step(
    store: Store,
    owner: Mapping[str, str],
    report: Mapping[str, Any],
    message: bytes,
    payload: bytes,
) -> bool:
    """Say what follows the step whose id and token are `owner`. True if a failure is retried."""
    script = "report_step", {**owner, "report": report}, message, payload
    return bool(json.loads(store.try_quickly(*script) or store.run(*script)).get("again"))


class News:
    """Waits for runs to change, on a connection of its own so that nobody queues behind it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._connection = store.connection(timeout=5)
        read_timeout = store.settings.store_options.get("socket_timeout") or float("inf")
        self._longest = min(_LONGEST_BLOCK_SECONDS, read_timeout / 2)

    def wait(self, read: Iterable[Record], seconds: float) -> set[str]:
        """Return the ids of the runs with news since they were `read`. Waits a second at most."""
        block, prefix = (
            max(1, int(min(seconds, self._longest) * 1000)),
            self._store.key("run-news:"),
        )
        # Of a run that is listed twice, the older reading counts.
        seen = ((prefix + run["id"], run.get("news", "0-0")) for run in read)
        last_seen = dict(sorted(seen, key=lambda pair: [-int(n) for n in pair[1].split("-")]))
        # The caller reads the run next, and that read reports a store that is away.
        with contextlib.suppress(StoreUnavailable):
            streams = self._connection.execute(
                "XREAD", "BLOCK", block, "STREAMS", *last_seen, *last_seen.values()
            )
            return {key.decode().removeprefix(prefix) for key in dict(streams or ())}
        return set()

    def close(self) -> None:
        self._connection.close()
