"""Which options of `@limited_task` are this package's, and which look like a misspelling of one."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

from celery import Task

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits import checks
from celery_antflow.settings import check_max_deliveries

SendTo = Literal["broker", "store"]
OnLeaseLost = Literal["stop", "continue"]

#: They say what a bare `concurrency_limit()` or `rate_limit()` means inside the task.
CALL_OPTIONS = ("call_concurrency", "call_rate", "call_rate_period", "call_rate_burst")
_LIMIT_OPTIONS = (
    *("concurrency", "mutex", "semaphore", "throttle", "on_conflict", "wait_timeout"),
    *CALL_OPTIONS,
)
#: Each of these implies `send_to="store"`.
STORE_OPTIONS = ("unique", "debounce", "fair", "ordered", "batch")
OPTIONS = (*_LIMIT_OPTIONS, "send_to", *STORE_OPTIONS)
#: These stay attributes of the task, as Celery's `max_retries` is.
ATTRIBUTES = ("max_deliveries", "on_lease_lost", "keep_failed")
_SPELLINGS = (*OPTIONS, *ATTRIBUTES)


def check_attributes(value_of: Callable[[str], object], owner: str) -> None:
    """Check the options in `ATTRIBUTES`. `value_of` returns None for one that is not set."""
    check_max_deliveries(value_of("max_deliveries"), f"max_deliveries of {owner}")
    checks.choice(value_of("on_lease_lost"), OnLeaseLost, f"on_lease_lost of {owner}")
    if (seconds := value_of("keep_failed")) is not None:
        checks.not_negative(seconds, f"keep_failed of {owner}")


def take_our_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove this package's options from the decorator's, and return them."""
    # A base class may have a feature of its own under a name as common as `unique`.
    base = options.get("base")
    names = [name for name in OPTIONS if name in _LIMIT_OPTIONS or not hasattr(base, name)]
    return {name: options.pop(name) for name in names if name in options}


def check_spelling(options: Mapping[str, Any], owner: str) -> None:
    """Point out near misses, since Celery takes any unknown option as an attribute of the task.

    A misspelt limit is an error. A looser likeness may be an option of the user's own, such as
    `unique_on`, and only gets a warning.
    """
    for name in options.keys() - _SPELLINGS:
        if hasattr(options.get("base"), name) or hasattr(Task, name):
            continue
        # `batch_size` and `ordered_by` are ordinary names for options of one's own.
        starts_with = [
            option
            for option in _SPELLINGS
            if name.startswith(option) and option not in ("batch", "ordered")
        ]
        likely = difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0.75) or starts_with
        if not likely:
            continue
        message = f"{owner} has the unknown option {name}=. Did you mean {likely[0]}=?"
        if difflib.get_close_matches(name, _LIMIT_OPTIONS, cutoff=0.8):
            raise ConfigurationError(message)
        warnings.warn(message, stacklevel=3)
