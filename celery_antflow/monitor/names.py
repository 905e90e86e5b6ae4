"""Checks the names of limits and tasks that operators type."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import get_args

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.needs import Kind

_KEY = re.compile(r"(?<!\\)\[(?:\\.|[^\\\]])*\]", re.DOTALL)


def is_built_in(task: str) -> bool:
    """Tell whether every app has this task, with or without the project's code."""
    return task.startswith(("celery.", "celery_antflow."))


def tasks_called(task: str, names: Collection[str]) -> list[str]:
    """Return the name that is `task` or ends in it, if any. It raises if several do."""
    if task in names:
        return [task]
    found = sorted(it for it in names if it.endswith(f".{task}") and not is_built_in(it))
    if len(found) > 1:
        raise ConfigurationError(f"{task!r} could be {' or '.join(found)}; give the full name.")
    return found


def is_limit(text: str) -> bool:
    kind, colon, _ = text.partition(":")
    return bool(colon) and kind in get_args(Kind)


def check_limit(text: str) -> str:
    if not isinstance(text, str) or not is_limit(text):
        raise ConfigurationError(
            f"{text!r} is not a limit. Write it as `antflow limits` prints it, such as "
            "mutex:deploy-prod, task:shop.deploy, semaphore:tenant[acme] or rate:openai-requests."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigurationError(f"The limit {text!a} is not valid Unicode text.") from None
    if text.startswith("mutex:"):
        return text
    # An `@` in a key is stored as `\@`. Keys are often email addresses, and a shell removes the
    # backslash from what the operator pastes, so a bare `@` is accepted too.
    return _KEY.sub(lambda key: re.sub(r"(\\.)|@", lambda at: at[1] or r"\@", key[0]), text)
