"""Reads a run's input into the store: all at once for `submit`, as there is room for `stream`."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, TypeVar

from kombu.exceptions import EncodeError

from celery_antflow.aio.client.twins import Pause, Steps, block_on
from celery_antflow.errors import ConfigurationError, StoreUnavailable
from celery_antflow.pipeline.client.launcher import Launcher
from celery_antflow.pipeline.client.progress import REFRESH_SECONDS, Display
from celery_antflow.pipeline.client.run import check_owner, read, result_of, through_outage
from celery_antflow.pipeline.payloads import decode
from celery_antflow.pipeline.results import PipelineResult, stats_of
from celery_antflow.store import runs

_T = TypeVar("_T")

#: Feeding stops after this long, so that results are read meanwhile.
_LONGEST_FEEDING = 0.05
#: In a busy run, results gather for this long, since a read for each would cost more than a step.
_GATHERING_SECONDS = 0.02


class NotYet(Exception):
    """Raised by an input whose next item has not come, so that results are read meanwhile."""


class _OtherItems(ConfigurationError):
    """A run's id was submitted again with other items."""


def submit(launcher: Launcher, items: Iterable[Any]) -> Steps[None]:
    """Store every item, and only then let them start.

    Another `submit` with the same run id may have stored some of the items, or may be doing so.
    This one checks that they are the same, and adds the rest.
    """
    alive_for = launcher.store.settings.lease * 1000
    opening = launcher.opening(held=True)
    reply = launcher.fill(open=opening, attend=alive_for, callbacks=launcher.callbacks())
    run, unread = reply["run"], enumerate(items)
    check_owner(launcher, run)
    count = 0
    while known := list(itertools.islice(unread, min(runs.PAGE, run.get("total", 0) - count))):
        _check_same(launcher, [(index, _encoded(launcher, index, item)) for index, item in known])
        count += len(known)
        yield Pause(0)  # A long input must not keep a thread from the other coroutines.
    if run.get("sealed"):
        # A cancel can seal a run that lacks some of its items.
        count += not run.get("stopped") and next(unread, None) is not None
    else:
        with _discarding_after_error(launcher):
            entries = (launcher.entry(n, item, _encoded(launcher, n, item)) for n, item in unread)
            for batch in runs.batches(entries, launcher.batch_size):
                reply = _fill(launcher, batch, attend=alive_for)
                if reply["run"].get("stopped"):
                    return
                if reply["added"] < len(batch):
                    _check_same(launcher, [(entry.index, entry.given) for entry in batch])
                count += len(batch)
                yield Pause(0)
        run = _fill(launcher, [], seal=True, total=count)["run"]
    if run.get("total", 0) != count:
        raise _other_items(launcher, "it has another number of items")


def _check_same(launcher: Launcher, items: list[tuple[int, bytes]]) -> None:
    app, stored = (
        launcher.app,
        runs.read_inputs(launcher.store, launcher.run_id, items[0][0], len(items)),
    )
    for (index, given), known in zip(items, stored, strict=True):
        # Equal dicts can be written in different orders.
        if not known or (given != known and decode(app, given) != decode(app, known)):
            raise _other_items(launcher, f"item {index} differs")


@contextlib.contextmanager
def _discarding_after_error(launcher: Launcher) -> Iterator[None]:
    try:
        yield
    except (StoreUnavailable, _OtherItems):
        raise
    except BaseException:
        with contextlib.suppress(StoreUnavailable):
            runs.stop(launcher.store, launcher.run_id, "discard")
        raise


def _other_items(launcher: Launcher, difference: str) -> _OtherItems:
    return _OtherItems(
        f"Run {launcher.run_id!r} exists already with other items: {difference}. Give these items "
        "a run_id of their own, such as one that includes their version."
    )


def _encoded(launcher: Launcher, index: int, item: Any) -> bytes:
    try:
        return launcher.encode(item)
    except EncodeError as error:
        raise ConfigurationError(
            f"Item {index} cannot be serialized, so nothing was submitted: {error}"
        ) from error


def _fill(launcher: Launcher, entries: list[runs.Entry], **changes: Any) -> runs.Record:
    if "run" not in (reply := launcher.fill(entries, **changes)):
        raise runs.no_such_run(launcher.run_id)
    return reply


class Stream:
    """Feeds a run no further ahead than its first `queue_capacity`, and reads its results."""

    def __init__(self, launcher: Launcher, items: Iterable[Any], *, progress: bool) -> None:
        self._launcher = launcher
        self._expected = len(items) if isinstance(items, Sized) else None
        self._unread = enumerate(items)
        self._display = Display(self._expected) if progress else None
        #: Items that have no result yet, as the caller gave them.
        self._in_flight: dict[int, Any] = {}
        #: In ms: how long after each heartbeat the store counts this client as alive.
        self._alive_for = launcher.store.settings.lease * 1000
        self._given_up = threading.Event()

    def give_up(self) -> None:
        """From any thread: stop waiting for a store that is away."""
        self._given_up.set()

    def rounds(self) -> Generator[list[PipelineResult], None, None]:
        """Yield the results that have come, which may be none, about once a second or sooner."""
        launcher = self._launcher
        opening = launcher.opening(streamed=True)
        run = launcher.fill(open=opening, attend=self._alive_for, callbacks=launcher.callbacks())[
            "run"
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._sending_heartbeats())
            news = stack.enter_context(contextlib.closing(runs.News(launcher.store)))
            if self._display:
                stack.callback(self._display.close)
            cursor = 0
            while True:
                with contextlib.suppress(NotYet):
                    self._feed(run)
                page = self._read(cursor)
                run, cursor = page.run, page.next
                if self._display:
                    self._display.show(stats_of(run))
                yield self._results(page)
                if page.is_last and run["done"] and run.get("sealed"):
                    break
                if page.is_last and not self._room(run):
                    news.wait([run], REFRESH_SECONDS if self._display else math.inf)
                    if self._is_busy(run):
                        time.sleep(_GATHERING_SECONDS)
        # Any items that are left were sent after the run was cancelled, and were never stored.
        cancelled = [
            {"index": index, "state": "cancelled", "stage": 1} for index in self._in_flight
        ]
        yield self._results(runs.Page(run, [(outcome, [b""]) for outcome in cancelled], cursor))

    def _is_busy(self, run: runs.Record) -> bool:
        """Tell whether the workers have enough items that a late read cannot hold them up."""
        ahead: int = len(self._in_flight) if run.get("sealed") else run.get("unplaced", 0)
        return ahead >= runs.PAGE

    def _room(self, run: runs.Record) -> int:
        """Return how many more items to read from the input now."""
        if run.get("sealed"):
            return 0
        capacity = self._launcher.stages[0].capacity
        room: int = capacity - run.get("unplaced", 0)
        # A list's items are all at hand, so while plenty are waiting, let the next batch grow.
        if self._expected is not None and room < capacity // 4:
            return 0
        return max(0, min(room, self._launcher.batch_size))

    def _feed(self, run: runs.Record) -> None:
        room, until = self._room(run), time.monotonic() + _LONGEST_FEEDING
        # A generator may block on its next item, so each of its items is sent by itself.
        count = 1 if self._expected is None else room
        while room > 0 and time.monotonic() < until:
            taken = list(itertools.islice(self._unread, count))
            self._in_flight.update(taken)
            for batch in runs.batches(itertools.starmap(self._entry, taken), count):
                self._send(batch)
            if len(taken) < count or taken[-1][0] + 1 == self._expected:
                self._send([], seal=True)
                return
            room -= count

    def _send(self, entries: list[runs.Entry], **changes: Any) -> None:
        self._patiently(lambda: _fill(self._launcher, entries, **changes))

    def _read(self, cursor: int) -> runs.Page:
        return self._patiently(lambda: read(self._launcher, "ended", cursor, ["payload"]))

    def _patiently(self, attempt: Callable[[], _T]) -> _T:
        return block_on(through_outage(attempt, self._given_up.is_set))

    def _entry(self, index: int, item: Any) -> runs.Entry:
        try:
            return self._launcher.entry(index, item, self._launcher.encode(item))
        except EncodeError as error:
            return self._launcher.failure(index, 1, error)

    def _results(self, page: runs.Page) -> list[PipelineResult]:
        app, in_flight = self._launcher.app, self._in_flight
        return [
            result_of(app, page.run, outcome, in_flight.pop(outcome["index"]), payload)
            for outcome, (payload,) in page.outcomes
            if outcome["index"] in in_flight
        ]

    @contextlib.contextmanager
    def _sending_heartbeats(self) -> Iterator[None]:
        """Keep telling the store that this client lives. Leaving early cancels unbegun items."""
        launcher, has_left = self._launcher, threading.Event()

        def send_heartbeats() -> None:
            while not has_left.wait(launcher.store.settings.lease / 3):
                with contextlib.suppress(StoreUnavailable):
                    launcher.fill(attend=self._alive_for)

        threading.Thread(target=send_heartbeats, name="antflow-run", daemon=True).start()
        try:
            yield
        except BaseException:
            with contextlib.suppress(StoreUnavailable):
                runs.stop(launcher.store, launcher.run_id, "unbegun")
            raise
        finally:
            has_left.set()
