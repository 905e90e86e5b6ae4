"""What a call asks of one limit, and the one order in which limits are taken."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.batching import Gathering
from celery_antflow.limits.fairness import Share
from celery_antflow.limits.merging import MergeRule

MAX_NAME_BYTES = 1024
MAX_LIMITS_PER_CALL = 32
MAX_MESSAGE_BYTES = 16 * 1024 * 1024

#: "task" is `concurrency=`, "calls" is `call_concurrency=`, "buffer" a stage's `queue_capacity`.
Kind = Literal["stage", "buffer", "mutex", "semaphore", "rate", "task", "calls"]
OnConflict = Literal["wait", "skip", "latest", "replace"]
#: Under these, a newer call supersedes an older one.
SUPERSEDING = ("latest", "replace")

_PUNCTUATION = re.compile(r"[\\\[\]@]")


def check_name(text: object, what: str) -> str:
    """Return `text` if it can name a limit or be a key."""
    if not isinstance(text, str):
        raise ConfigurationError(f"{what} must be text, not {type(text).__name__}.")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise ConfigurationError(
            f"{what} holds a lone surrogate ({text[:40]!a}); pass valid Unicode text."
        ) from None
    if size > MAX_NAME_BYTES:
        raise ConfigurationError(
            f"{what} is {size:,} bytes long and the bound is {MAX_NAME_BYTES:,}; "
            "use an id or a hash in its place."
        )
    return text


def _escape(text: str) -> str:
    return _PUNCTUATION.sub(r"\\\g<0>", text)


@dataclass(frozen=True)
class Need:
    """`cost` units of one limit, with the size that the call's code declares for it."""

    kind: Kind
    name: str
    #: Permits; for a rate, units in each `per` seconds.
    size: float = 1
    cost: float = 1
    key: str | None = None
    per: float | None = None
    #: Makes a rate a leaky bucket. Without it, no span of `per` seconds admits more than `size`.
    burst: float | None = None
    #: Each worker has a count of its own, and a call takes it together with its pool slot.
    per_worker: bool = False
    #: What metrics call this limit, where the name is unbounded (a mutex's template).
    family_name: str | None = None
    #: Set for an adaptive rate: how far it may fall below `size`, which is then its ceiling.
    min_rate: float | None = None
    #: It was named for one call, not declared in code, so there may be any number of such names.
    is_per_call: bool = field(default=False, compare=False)
    #: It stands for the key of `unique` or `debounce`, and is taken before any capacity.
    is_merge_key: bool = False
    #: The calls of a batch add up their costs. Otherwise the batch pays the cost once.
    is_summed: bool = False
    #: The limit as operators write it, such as `semaphore:tenant[acme]`.
    id: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        check_name(self.name, f"The name of a {self.kind} limit")
        # A mutex has no key, so nothing in its name can be mistaken for one.
        label = self.name if self.kind == "mutex" else _escape(self.name)
        if self.key is not None:
            label += f"[{_escape(check_name(self.key, f'The key of {self.kind} {self.name!r}'))}]"
        object.__setattr__(self, "id", f"{self.kind}:{label}")

    @property
    def family(self) -> str:
        """The id without its key. An operator's value for a family covers all its keys."""
        if self.family_name is not None:
            return f"{self.kind}:{self.family_name}"
        return self.id if self.key is None else f"{self.kind}:{_escape(self.name)}"

    @property
    def capacity(self) -> float:
        """The largest cost that can ever fit."""
        return self.size if self.burst is None else self.burst


def _place_in_order(need: Need) -> tuple[int, str]:
    # Keyed limits come before shared ones. One tenant's backlog then waits at that tenant's own
    # limit, and stays out of the lines that all tenants share.
    is_shared = need.key is None
    places = {
        "buffer": 0,
        "stage": 1,
        "mutex": 2,
        "semaphore": 8 if is_shared else 3,
        "rate": 5 if is_shared else 4,
        "task": 6,
        "calls": 7,
    }
    return -1 if need.is_merge_key else places[need.kind], need.id


def in_order(needs: Iterable[Need]) -> tuple[Need, ...]:
    """Check a call's needs and put them in the order of acquisition.

    A limit named twice is taken once, at the larger cost. A need that costs nothing is left out,
    so that the call does not wait behind that limit's line, pause or back-off. A summed one stays,
    since a call shares a batch only with calls that have the same limits.
    """
    merged: dict[str, Need] = {}
    for need in needs:
        if need.cost == 0 and not need.is_summed:
            continue
        if need.cost > need.capacity > 0:
            raise ConfigurationError(
                f"A cost of {need.cost:g} can never fit {need.id}, which admits at most "
                f"{need.capacity:g} at once; lower the cost or raise the limit."
            )
        first = merged.setdefault(need.id, need)
        if need.per != first.per:
            raise ConfigurationError(
                f"{need.id} is given with per={first.per:g} and with per={need.per:g}, but one "
                "name is one bucket. Give each period's RateLimit a name of its own."
            )
        if need is not first:
            is_summed = first.is_summed or need.is_summed
            merged[need.id] = replace(first, cost=max(first.cost, need.cost), is_summed=is_summed)
        # Inside the loop, so that a million needs are refused as quickly as one too many.
        if len(merged) > MAX_LIMITS_PER_CALL:
            raise ConfigurationError(
                f"This call takes {len(merged)} limits or more, and the bound is "
                f"{MAX_LIMITS_PER_CALL}; use fewer, wider limits."
            )
    if len(merged) < 2:
        return tuple(merged.values())
    return tuple(sorted(merged.values(), key=_place_in_order))


@dataclass(frozen=True)
class Plan:
    """All that one call must get before it starts."""

    #: As `in_order` returns them.
    needs: tuple[Need, ...] = ()
    on_conflict: OnConflict = "wait"
    wait_timeout: float | None = None
    #: The task's `unique` or `debounce`. Where it is set, one need stands for its key.
    merge: MergeRule | None = None
    #: Its key and weight, if the task has `fair`.
    share: Share | None = None
    #: The task has `ordered=True`, so calls get its mutex strictly in the order of sending.
    ordered: bool = False
    #: Set if the task has `batch`.
    gathering: Gathering | None = None
    #: It is Celery's retry of a call.
    is_retry: bool = False
    #: For "latest" and "replace": when the call was first sent, and by which process.
    stamp: tuple[str, str] | None = None

    @property
    def merge_key(self) -> Need:
        return next(need for need in self.needs if need.is_merge_key)


def summed(plans: Sequence[Plan]) -> list[Need]:
    """Return what a batch of these calls needs. They all have the same limits."""
    return [
        replace(needs[0], cost=sum(need.cost for need in needs), is_summed=False)
        if needs[0].is_summed
        else needs[0]
        for needs in zip(*(plan.needs for plan in plans), strict=True)
    ]
