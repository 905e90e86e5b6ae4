"""`Unique` and `Debounce`: the rules by which several sends become one call."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks
from celery_antflow.limits.keys import KeySource, check_key


@dataclass(frozen=True)
class Unique:
    """While a call of the task with this key exists, another send returns that call's result.

    key: by default, all of the call's arguments.
    until: with "started", a send during the run makes one more call, which starts after it.
    period: the key also lasts for this many seconds after the call was sent, unless it fails.
    """

    key: KeySource | None = None
    until: Literal["finished", "started"] = "finished"
    period: float | timedelta | None = None

    def __post_init__(self) -> None:
        check_key(self.key, "Unique")
        if self.until not in ("finished", "started"):
            raise ConfigurationError(
                f"until of Unique must be 'finished' or 'started', not {self.until!r}."
            )
        if self.remembered_for and self.until == "started":
            raise ConfigurationError(
                "Unique has both until='started' and period=. The one frees the key when the call "
                "starts, and the other keeps it after the call has ended. Keep one."
            )

    @property
    def remembered_for(self) -> float:
        """The `period` in seconds, or 0."""
        return 0 if self.period is None else _seconds(self.period, "period of Unique")


@dataclass(init=False, eq=False)
class Debounce:
    """The call starts once no send with its key has come for `seconds`, with the last arguments.

    key: by default, all of the call's arguments.
    max_wait: seconds after the first send at which the call starts, even if sends keep coming.
    """

    seconds: float
    key: KeySource | None
    max_wait: float | None

    def __init__(
        self,
        seconds: float | timedelta,
        key: KeySource | None = None,
        max_wait: float | timedelta | None = None,
    ) -> None:
        check_key(key, "Debounce")
        self.seconds = _seconds(seconds, "The seconds of Debounce")
        self.key = key
        self.max_wait = None if max_wait is None else _seconds(max_wait, "max_wait of Debounce")
        if self.max_wait is not None and self.max_wait < self.seconds:
            raise ConfigurationError(
                f"max_wait of Debounce is {self.max_wait:g}, which is less than its seconds "
                f"({self.seconds:g}). Raise max_wait, or lower the seconds."
            )


MergeRule = Unique | Debounce


def _seconds(value: object, what: str) -> float:
    return checks.positive(checks.seconds(value), what)
