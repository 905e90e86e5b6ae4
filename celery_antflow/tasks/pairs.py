"""The options of a task that cannot work together, and why. Any pair not listed here works."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.merging import Unique

_OWN_KEYS = "Each call would hold a key of its own, so no two could share a batch."

_REASONS = {
    ("unique=", "debounce="): (
        "A debounce already makes one call of all the sends that come before it starts."
    ),
    ("ordered=True", "debounce="): (
        "A debounce gives a later send's arguments to an earlier call, ahead of those between."
    ),
    ("ordered=True", "Unique(until='started')"): (
        "A send would join a waiting call, and so run ahead of the calls that came between them."
    ),
    (
        "ordered=True",
        "on_conflict=",
    ): "Every call of an ordered task must run, and this drops some.",
    ("ordered=True", "send_to='broker'"): "Two workers can take messages in either order.",
    ("ordered=True", "batch="): (
        "One call of a batch can fail and be retried after a later one has succeeded."
    ),
    ("batch=", "unique="): _OWN_KEYS,
    ("batch=", "debounce="): _OWN_KEYS,
    (
        "batch=",
        "on_conflict=",
    ): "The calls of a batch share their mutex, and would drop each other.",
    ("batch=", "pydantic=True"): (
        "Celery would check one call's arguments against the lists that the function takes."
    ),
}


def refuse_bad_pairs(options: Mapping[str, Any], owner: str) -> None:
    """`options` are this package's, each valid by itself, and any of Celery's."""
    used = set(_features(options))
    for (one, other), reason in _REASONS.items():
        if one in used and other in used:
            raise ConfigurationError(f"{owner} has both {one} and {other}. {reason} Keep one.")


def _features(options: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{name}=" for name in ("unique", "debounce", "batch") if options.get(name))
    yield from (f"{name}=True" for name in ("ordered", "pydantic") if options.get(name))
    if options.get("on_conflict") not in (None, "wait"):
        yield "on_conflict="
    if options.get("send_to") == "broker":
        yield "send_to='broker'"
    if isinstance(unique := options.get("unique"), Unique) and unique.until == "started":
        yield "Unique(until='started')"
