"""Checks of the numbers that users give, with errors that name the option."""

from __future__ import annotations

import contextlib
import math
import time
from datetime import timedelta
from decimal import Decimal
from email.utils import mktime_tz, parsedate_tz
from numbers import Integral, Real
from typing import Any, get_args

from celery_antflow.errors import ConfigurationError

# The store's JSON keeps 14 digits.
_LARGEST = 10**12


def choice(value: object, choices: Any, what: str) -> Any:
    """Return `value` if it is None or one of the `Literal` type `choices`."""
    if value is not None and value not in get_args(choices):
        *others, last = map(repr, get_args(choices))
        raise ConfigurationError(f"{what} must be {', '.join(others)} or {last}, not {value!r}.")
    return value


def count(value: object, what: str) -> int:
    """Return `value` if it is a whole number, 1 or more."""
    return whole_number(value, what, least=1)


def whole_number(value: object, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigurationError(f"{what} must be a whole number, {least} or more, not {value!r}.")
    return int(number(value, what))


def number(value: object, what: str) -> float:
    """Return `value` if it is a finite number."""
    if isinstance(value, bool) or not isinstance(value, (int, float, Decimal, Real)):
        raise ConfigurationError(f"{what} must be a number, not {value!r}.")
    result = value if isinstance(value, int) else float(value)
    if abs(result) > _LARGEST or math.isnan(result):
        raise ConfigurationError(f"{what} must be a number within {_LARGEST:,}, not {value!r}.")
    return result


def positive(value: object, what: str) -> float:
    result = number(value, what)
    if result <= 0:
        raise ConfigurationError(f"{what} must be a number above 0, not {value!r}.")
    return result


def seconds(value: object) -> object:
    """Let a `timedelta` stand for its seconds in any of these checks."""
    return value.total_seconds() if isinstance(value, timedelta) else value


def pause(value: object, what: str) -> float:
    """Return the seconds in a number, a `timedelta`, or the text of a `Retry-After` header."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = _retry_after(value)
    return not_negative(seconds(value), what)


def _retry_after(header: str) -> float:
    date = parsedate_tz(header)
    return float(header) if date is None else max(mktime_tz(date) - time.time(), 0)


def not_negative(value: object, what: str) -> float:
    result = number(value, what)
    if result < 0:
        raise ConfigurationError(f"{what} must be a number, 0 or more, not {value!r}.")
    return result
