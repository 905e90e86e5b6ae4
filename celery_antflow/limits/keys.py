"""How a value is written in a key, so that it reads the same in every process."""

from __future__ import annotations

import datetime
import enum
import json
import string
from collections.abc import Callable, Mapping
from typing import Any

from celery_antflow.errors import ConfigurationError

#: Literal text, then the field, format and conversion of the placeholder after it, if any.
TemplatePart = tuple[str, str | None, str | None, str | None]
#: Text, a template such as "sync-{repo}", or a function of the task's arguments.
KeySource = str | Callable[..., object]


def check_key(key: KeySource | None, owner: str) -> KeySource | None:
    if not (key is None or callable(key) or (isinstance(key, str) and key)):
        raise ConfigurationError(
            f"The key of {owner} must be text, a template such as 'sync-{{repo}}' or a function "
            f"of the task's arguments, not {key!r}."
        )
    return key


def key_text(value: object) -> str:
    """Return the same text for a value before and after its trip through a message."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    plain = _plain(value)
    if isinstance(plain, str):
        return plain
    return json.dumps(plain, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def _plain(value: object) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return {key_text(name): _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(key_text, value))
    text = str(value)
    if not isinstance(value, str) and " at 0x" in text:
        raise ConfigurationError(
            f"{text} cannot be part of a key: its text holds a memory address, which differs "
            "between processes. Use one of its attributes, such as an id."
        )
    return text


def parse_template(template: str, what: str) -> list[TemplatePart]:
    try:
        return list(string.Formatter().parse(template))
    except ValueError as error:
        raise ConfigurationError(
            f"{what} is {template!r}, which is not a valid template ({error}). "
            "Write a literal brace twice."
        ) from None
