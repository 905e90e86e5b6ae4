"""Works out the key by which `unique` or `debounce` tells that two sends are the same call."""

from __future__ import annotations

import contextlib
import hashlib
import json
import pickle
from collections.abc import Callable, Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.keys import key_text
from celery_antflow.limits.merging import Debounce, MergeRule, Unique
from celery_antflow.limits.needs import Need
from celery_antflow.tasks.arguments import Arguments, Values
from celery_antflow.tasks.remembered_results import keep_results_for_their_period


class MergeKey:
    """A task's `unique` or `debounce`, compiled for the task's parameters."""

    def __init__(self, rule: MergeRule, arguments: Arguments) -> None:
        self.rule = rule
        if isinstance(rule, Unique) and rule.remembered_for:
            keep_results_for_their_period()
        self._option = "unique" if isinstance(rule, Unique) else "debounce"
        self._key: Callable[[Values], str]
        if rule.key is None:
            self._key = _AllArguments(arguments.defaults).digest
        else:
            what = f"The {self._option} key of {arguments.function_name}"
            self._key = arguments.key(rule.key, what)

    @classmethod
    def from_options(cls, options: Mapping[str, Any], arguments: Arguments) -> MergeKey | None:
        unique, debounce = options.get("unique"), options.get("debounce")
        owner = arguments.function_name
        if debounce is not None and not isinstance(debounce, Debounce):
            raise ConfigurationError(
                f"debounce of {owner} must be a Debounce, such as Debounce(5, key='{{doc_id}}'), "
                f"not {debounce!r}."
            )
        if unique is None or unique is False:
            return cls(debounce, arguments) if debounce else None
        if not isinstance(unique, Unique):
            unique = Unique(None if unique is True else unique)
        return cls(unique, arguments)

    def need(self, task_name: str, values: Values) -> Need:
        """Return the limit that keeps calls with one key from overlapping.

        It is a semaphore of one and not a mutex, because `on_conflict` must not apply to it.
        """
        name = f"{task_name}/{self._option}"
        return Need("semaphore", name, key=self._key(values), is_merge_key=True)


class _AllArguments:
    """The key that is the same exactly when two calls would get the same arguments."""

    def __init__(self, defaults: Values) -> None:
        self._defaults = defaults
        self._default_texts = {}
        for name, default in defaults.items():
            with contextlib.suppress(ConfigurationError):  # No message can carry it.
                self._default_texts[name] = _text(default)

    def digest(self, values: Values) -> str:
        """Arguments can be long or secret, and a key shows in listings, so only a hash is kept."""
        given = {name: value for name, value in values.items() if not self._is_default(name, value)}
        return hashlib.blake2b(_text(given).encode(), digest_size=16).hexdigest()

    def _is_default(self, name: str, value: object) -> bool:
        if name not in self._defaults:
            return False
        return value is self._defaults[name] or _text(value) == self._default_texts.get(name)


def _text(value: object) -> str:
    return ascii(_comparable(value))


def _comparable(value: object) -> object:
    """Return a form that is equal before and after a trip through a message.

    Calls that are confused would be lost, so whatever JSON lacks becomes a tuple with its type.
    """
    if value is None or type(value) in (str, bool, int, float):
        return value
    if isinstance(value, Mapping):
        items = ((k if type(k) is str else (_text(k),), _comparable(v)) for k, v in value.items())
        return dict(sorted(items, key=ascii))
    if isinstance(value, (list, tuple)):
        return [_comparable(item) for item in value]
    if isinstance(value, (str, int, float)):  # such as an `IntEnum`, which JSON makes plain
        return json.loads(json.dumps(value))
    if isinstance(value, (set, frozenset)):
        return "set", sorted(map(_text, value))
    if not isinstance(value, (date, time, Decimal, UUID)):
        # Its text may leave out some of its state, as a model's does.
        with contextlib.suppress(Exception):  # A direct call can pass anything.
            return "pickle", pickle.dumps(value, protocol=4)
    return type(value).__name__, key_text(value)
