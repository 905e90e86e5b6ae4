"""`Batch`: the rule by which calls gather in the store and run together."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

from celery_antflow.limits import checks
from celery_antflow.limits.keys import KeySource, check_key


@dataclass(init=False)
class Batch:
    """Calls run together once there are `size` of them, or the oldest has waited `max_wait`.

    The task's function gets each argument as a list, and returns one value for each call.

    key: only calls with the same key share a batch. It is written like a mutex's name.
    """

    size: int
    max_wait: float
    key: KeySource | None

    def __init__(
        self, size: int, max_wait: float | timedelta, key: KeySource | None = None
    ) -> None:
        self.size = checks.count(size, "The size of Batch")
        self.max_wait = checks.not_negative(checks.seconds(max_wait), "max_wait of Batch")
        self.key = check_key(key, "Batch")


@dataclass(frozen=True)
class Gathering:
    """What `Batch` comes to for one call."""

    size: int
    max_wait: float
    key: str | None
