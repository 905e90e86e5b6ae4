"""Decides what each free pool slot gets: a prefetched plain task, or a claim from the store.

It does no I/O, and knows nothing of threads, clocks or Celery. The gate tells it what has happened,
and carries out what it decides.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Plain = TypeVar("Plain")
Claim = TypeVar("Claim")


class Exchange(enum.Enum):
    """How the last batch stands. A worker has at most one on its way to the store."""

    ANSWERED = enum.auto()
    #: The slots that it asked to fill are kept free for its claims.
    AWAITED = enum.auto()
    #: The store is failing, so plain tasks may have every slot.
    OVERDUE = enum.auto()


class Backlog(enum.Enum):
    """What the worker knows of the store's calls for it."""

    #: There are none, and the store will wake the worker when there are.
    EMPTY = enum.auto()
    #: There may be ready calls. The worker asks when it has a free slot.
    READY = enum.auto()
    #: The store has woken the worker. It asks at once, since there may be an ending to report.
    WOKEN = enum.auto()


class Source(enum.Enum):
    BROKER = enum.auto()
    STORE = enum.auto()


@dataclass
class Decision(Generic[Plain]):
    #: The plain tasks to start.
    plain: list[Plain]
    #: How many slots a batch should ask the store to fill, or None if no batch is to be sent.
    slots: int | None


class Dispatcher(Generic[Plain, Claim]):
    """Every `free` argument is the number of pool slots in which nothing runs."""

    def __init__(self) -> None:
        self.exchange = Exchange.ANSWERED
        self.backlog = Backlog.EMPTY
        self._plain: deque[Plain] = deque()
        #: Granted and not started. They wait only if their slots went elsewhere in the meantime.
        self._claims: deque[Claim] = deque()
        self._asked_slots = 0
        self._seats = 0
        #: Who gets a slot that both want. They take turns, so that neither can starve the other.
        self._next_source = Source.BROKER

    @property
    def claims(self) -> tuple[Claim, ...]:
        return tuple(self._claims)

    @property
    def has_tasks_in_hand(self) -> bool:
        return bool(self._plain or self._claims)

    @property
    def has_only_plain_tasks(self) -> bool:
        """Whether no slot is owed to the store, and nothing is to be asked of it."""
        is_settled = self.exchange is Exchange.ANSWERED and self.backlog is Backlog.EMPTY
        return is_settled and not (self._claims or self._seats)

    def take_plain(self, most: int) -> list[Plain]:
        return [self._plain.popleft() for _ in range(min(most, len(self._plain)))]

    def on_plain_task(self, task: Plain) -> None:
        self._plain.append(task)

    def on_wake(self) -> None:
        self.backlog = Backlog.WOKEN

    def on_store_failure(self) -> None:
        if self.exchange is Exchange.AWAITED:
            self.exchange = Exchange.OVERDUE

    def on_reply(self, claims: Iterable[Claim], *, has_more: bool, seats: int) -> None:
        """`seats` are slots to keep free for calls that the store will hand over later."""
        self.exchange = Exchange.ANSWERED
        self._claims.extend(claims)
        self._seats = seats
        # A wake-up that came while the batch was on its way may be newer than this reply.
        if self.backlog is not Backlog.WOKEN:
            self.backlog = Backlog.READY if has_more else Backlog.EMPTY

    def on_broker_loss(self) -> None:
        """The broker delivers the prefetched tasks again, to this worker or another."""
        self._plain.clear()

    def decide(self, free: int, *, has_changes: bool) -> Decision[Plain]:
        """Share out the slots. `has_changes`: the worker has something to tell the store."""
        spare = self.spare_slots(free)
        count = self._share_for_plain(spare, has_changes)
        slots = spare - count if self._should_send(spare - count, has_changes) else None
        if count != (slots or 0):
            self._next_source = Source.STORE if count > (slots or 0) else Source.BROKER
        if slots is not None:
            self.exchange, self._asked_slots = Exchange.AWAITED, slots
            if self.backlog is Backlog.WOKEN:
                self.backlog = Backlog.READY
        return Decision(self.take_plain(count), slots)

    def has_decision(self, free: int, *, has_changes: bool) -> bool:
        """Tell whether `decide` would start or send anything."""
        spare = self.spare_slots(free)
        count = self._share_for_plain(spare, has_changes)
        return count > 0 or self._should_send(spare, has_changes)

    def next_claim(self, free: int) -> Claim | None:
        """Return a claim to start now."""
        return self._claims.popleft() if self._claims and free > 0 else None

    def spare_slots(self, free: int) -> int:
        """Return how many of the free slots are not promised to a claim."""
        asked = self._asked_slots if self.exchange is Exchange.AWAITED else 0
        return max(free - len(self._claims) - self._seats - asked, 0)

    def _share_for_plain(self, spare: int, has_changes: bool) -> int:
        # A call that leaves or enters can make one ready.
        may_have_calls = self.backlog is not Backlog.EMPTY or has_changes
        if may_have_calls and self.exchange is not Exchange.OVERDUE:
            spare = (spare + (self._next_source is Source.BROKER)) // 2
        return min(spare, len(self._plain))

    def _should_send(self, slots: int, has_changes: bool) -> bool:
        if self.exchange is not Exchange.ANSWERED:
            return False
        is_worth_asking = self.backlog is Backlog.READY and slots > 0
        return has_changes or is_worth_asking or self.backlog is Backlog.WOKEN
