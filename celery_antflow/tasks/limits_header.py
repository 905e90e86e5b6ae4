"""The header that carries the limits for one call.

`antflow_limits` is JSON, as text or as a table. Only `v` is required:

    {"v": 1, "mutex": ["deploy-prod"],
     "semaphore": [{"name": "db", "size": 10, "cost": 1, "key": null, "scope": "global"}]}

Where a person can set only headers, as in django-celery-beat's admin, a sender also takes
`antflow_mutex` and `antflow_semaphore` there, for `mutex=` and `semaphore=`.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.needs import Need, in_order
from celery_antflow.limits.shared import Semaphore
from celery_antflow.tasks.declaration import listed, mutex_needs
from celery_antflow.tasks.options import OPTIONS

LIMITS_HEADER = "antflow_limits"
FORMAT = 1

PER_CALL_OPTIONS = frozenset({"mutex", "semaphore"})
_TASK_ONLY_OPTIONS = frozenset(OPTIONS) - PER_CALL_OPTIONS
# A retry carries the header as an option, so that `retry(headers=...)` cannot drop it.
_OUR_OPTIONS = frozenset({*OPTIONS, LIMITS_HEADER})
_OUR_HEADERS = frozenset({LIMITS_HEADER, "antflow_mutex", "antflow_semaphore"})


def is_awaited(options: Mapping[str, Any]) -> bool:
    """Tell whether these options make a call that must not be merged into another.

    A canvas, a link, or a caller who chose the id is waiting for this very call.
    """
    return any(map(options.get, ("task_id", "link", "link_error", "chain", "chord", "group_id")))


def has_call_limits(options: Mapping[str, Any]) -> bool:
    """Tell whether these options of a call ask for a mutex or a semaphore."""
    is_in_options = any(options.get(name) for name in (*PER_CALL_OPTIONS, LIMITS_HEADER))
    return is_in_options or not _OUR_HEADERS.isdisjoint(options.get("headers") or ())


def move_limits_to_headers(options: dict[str, Any]) -> None:
    """Check a call's `mutex=` and `semaphore=`, and replace them with the header."""
    headers = options.get("headers") or {}
    if _OUR_OPTIONS.isdisjoint(options) and _OUR_HEADERS.isdisjoint(headers):
        return
    # A stamp travels as an option too, under any name.
    stamps = options.get("stamped_headers") or ()
    if misplaced := sorted(_TASK_ONLY_OPTIONS.intersection(options).difference(stamps)):
        raise ConfigurationError(
            f"{misplaced[0]}= cannot be set for one call; only mutex= and semaphore= can. "
            "Set it on the task, with @limited_task or task_annotations."
        )
    headers = dict(headers)
    needs = in_order(
        [
            *needs_in_header(headers.pop(LIMITS_HEADER, None)),
            *needs_in_header(options.pop(LIMITS_HEADER, None)),
            *_needs(headers.pop("antflow_mutex", None), headers.pop("antflow_semaphore", None)),
            *_needs(options.pop("mutex", None), options.pop("semaphore", None)),
        ]
    )
    if needs:
        headers[LIMITS_HEADER] = _encode(needs)
    options["headers"] = headers or None


def restore_scheduled_limits(app: Any, task_name: str, options: dict[str, Any]) -> None:
    """django-celery-beat drops unknown options of `beat_schedule`, but names the entry."""
    entry_name = (options.get("headers") or {}).get("periodic_task_name")
    entry = app.conf.beat_schedule.get(entry_name) if isinstance(entry_name, str) else None
    if entry and entry.get("task") == task_name:
        for name in PER_CALL_OPTIONS.intersection(entry.get("options") or ()):
            options.setdefault(name, entry["options"][name])


def needs_in_header(header: object) -> tuple[Need, ...]:
    if header is None:
        return ()
    # Long ones stay out of the cache, which must not grow with what senders send.
    is_short_text = isinstance(header, str) and len(header) < 1024
    return _decode_cached(header) if is_short_text else _decode(header)


def _encode(needs: tuple[Need, ...]) -> str:
    record: dict[str, Any] = {"v": FORMAT}
    for need in needs:
        entry: object = need.name
        if need.kind == "semaphore":
            scope = "worker" if need.per_worker else None
            fields = {"size": need.size, "cost": need.cost, "key": need.key, "scope": scope}
            entry = {"name": need.name} | {k: v for k, v in fields.items() if v is not None}
        record.setdefault(need.kind, []).append(entry)
    return json.dumps(record, separators=(",", ":"))


def _decode(header: object) -> tuple[Need, ...]:
    try:
        record = json.loads(header) if isinstance(header, (str, bytes)) else header
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, Mapping) or "v" not in record:
        raise ConfigurationError(
            f"The {LIMITS_HEADER} header must be JSON such as "
            f'{{"v": {FORMAT}, "mutex": ["deploy-prod"]}}, not {header!r:.80}.'
        )
    _check_format(record, {"mutex", "semaphore"}, f"The {LIMITS_HEADER} header")
    return _needs(record.get("mutex"), record.get("semaphore"))


_decode_cached = functools.lru_cache(maxsize=256)(_decode)


def _needs(mutexes: object, semaphores: object) -> tuple[Need, ...]:
    return in_order(chain(mutex_needs(listed(mutexes)), map(_semaphore_need, listed(semaphores))))


def _semaphore_need(semaphore: object) -> Need:
    # A signature that has been through JSON holds what `Semaphore.__json__` returned.
    if isinstance(semaphore, Mapping) and "name" in semaphore and "size" in semaphore:
        record = semaphore
        _check_format(record, {"name", "size", "cost", "key", "scope"}, "A call's semaphore")
        limit = Semaphore(record["name"], record["size"], scope=record.get("scope", "global"))
        limit = limit.cost(record.get("cost", 1))
        semaphore = limit if record.get("key") is None else limit.key(record["key"])
    if not isinstance(semaphore, Semaphore):
        raise ConfigurationError(
            "semaphore= takes a Semaphore, such as Semaphore('db', 10), or a list of them, "
            f"not {semaphore!r:.80}."
        )
    return replace(semaphore.fixed_need(), is_per_call=True)


def _check_format(record: Mapping[str, Any], fields: set[str], what: str) -> None:
    if record.get("v", FORMAT) != FORMAT:
        raise ConfigurationError(
            f"{what} is in format {record['v']!r:.20}, and this release reads format {FORMAT}. "
            "Upgrade celery-antflow on workers before senders."
        )
    if unknown := record.keys() - fields - {"v"}:
        raise ConfigurationError(
            f"{what} has the unknown field {unknown.pop()!r:.40}. "
            f"The fields are: {', '.join(sorted(fields))}."
        )
