"""How the command line and Flower's pages write limits, numbers and times."""

from __future__ import annotations

import itertools
import re
from datetime import datetime

from celery_antflow.errors import ConfigurationError
from celery_antflow.monitor.views import CallStatus, LimitStatus
from celery_antflow.pipeline.results import RunStats

_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))
_DURATION_PART = r"(\d+(?:\.\d+)?)([smhd])"


def duration(seconds: float | None) -> str:
    """Return the two largest units, such as `4m 10s`."""
    if seconds is None:
        return "-"
    for (name, size), (next_name, next_size) in itertools.pairwise(_UNITS):
        if seconds >= size:
            return f"{int(seconds // size)}{name} {int(seconds % size // next_size)}{next_name}"
    return f"{seconds:.1f}s" if seconds < 10 else f"{int(seconds)}s"


def number(value: float) -> str:
    return f"{round(value, 2):,.14g}"


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def size(limit: LimitStatus) -> str:
    if limit.size is None:
        return "-"
    return _rate(limit.size, limit.per) if limit.per else number(limit.size)


def _rate(units: float, per: float) -> str:
    period = next((name for name, seconds in _UNITS if seconds == per), None)
    return f"{number(units)}/{period or f'{number(per)}s'}"


def usage(limit: LimitStatus) -> str:
    """Return how full a limit is, such as `2 of 10`."""
    return "not in use" if limit.size is None else f"{number(limit.used)} of {size(limit)}"


def arguments(call: CallStatus) -> str:
    """Return the arguments that a call has, such as `('acme', 7) {'full': True}`."""
    return " ".join(it for it in (call.args, call.kwargs) if it and it not in ("()", "[]", "{}"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as `1h30m`."""
    if not re.fullmatch(f"({_DURATION_PART})+", text):
        raise ConfigurationError(f"{text!r} is not a duration such as 90s, 30m, 1h30m or 2d.")
    seconds_in = dict(_UNITS)
    return sum(float(count) * seconds_in[unit] for count, unit in re.findall(_DURATION_PART, text))


def notes(limit: LimitStatus) -> str:
    """Return what is unusual about a limit."""
    found = ["paused"] if limit.paused else []
    if limit.override is not None:
        until = f" until {moment(limit.override_until)}" if limit.override_until else ""
        code = f" (code: {number(limit.declared)})" if limit.declared is not None else ""
        found.append(f"set by an operator{until}{code}")
    if limit.current_rate is not None and limit.per:
        found.append(f"adaptive, now {_rate(limit.current_rate, limit.per)}")
    if limit.backoff_until:
        found.append(f"backing off until {moment(limit.backoff_until)}")
    return "; ".join(found)


def progress(run: RunStats) -> str:
    ends = {"failed": run.failed, "cancelled": run.cancelled}
    others = "".join(f", {count:,} {end}" for end, count in ends.items() if count)
    state = "; done" if run.is_done else "; being cancelled" if run.is_cancelling else ""
    return f"{run.succeeded:,} of {run.total:,} succeeded{others}{state}"
