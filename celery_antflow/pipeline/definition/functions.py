"""A stage's `skip_if` and callbacks, by the names under which a step's header refers to them.

A header can name only what a `Stage` or a `Pipeline` was given in this process, so a message can
never make a worker call any other function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from celery_antflow.errors import ConfigurationError

CALLBACKS = ("on_success", "on_failure", "on_skip")
OPTIONS = ("skip_if", *CALLBACKS)

_known: dict[str, Callable[..., Any]] = {}


def register(function: Callable[..., Any], fallback: str | None = None) -> str | None:
    """Return the function's name. One that has none, such as a lambda, gets the `fallback`."""
    if inspect.isfunction(function) and function.__qualname__.isidentifier():
        name = f"{function.__module__}.{function.__qualname__}"
    elif fallback:
        name = fallback
    else:
        return None
    _known[name] = function
    return name


def find(name: str) -> Callable[..., Any]:
    if name not in _known:
        raise ConfigurationError(
            f"This worker does not know the function {name}. Build its Stage and its Pipeline in "
            "a module that workers import."
        )
    return _known[name]
