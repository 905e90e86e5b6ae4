"""Runs a script as a Redis Function where the server allows it, and with EVAL elsewhere."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from redis.exceptions import NoScriptError, ResponseError

from celery_antflow.store.redis import lua
from celery_antflow.store.redis.failures import is_transient

#: Sends a command and returns its reply.
Execute = Callable[..., Any]


class Scripts:
    """Remembers which of the two ways one server offers."""

    def __init__(self, *, may_use_functions: bool) -> None:
        self._uses_functions = may_use_functions

    def command(self, name: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the command that runs a script, provided that the server has it already."""
        if self._uses_functions:
            return "FCALL", lua.library().function(name), *values
        return "EVALSHA", lua.script(name).sha, *values

    def run(self, execute: Execute, name: str, values: tuple[Any, ...]) -> Any:
        if not self._uses_functions:
            return _evaluate(execute, name, values)
        try:
            return _call_function(execute, name, values)
        except ResponseError as error:
            if "user_function" in str(error):
                # Our Lua has run and failed. Any other error is a refusal to run it.
                raise
            refusal = error
        # Redis refuses every function while it is full or read-only, whereas a script may still
        # read, and may still release permits. If the refusal will last, as on Redis 6.2 or under an
        # ACL that forbids functions, we stop asking.
        reply = _evaluate(execute, name, values)
        if not is_transient(refusal) and "Function not found" not in str(refusal):
            self._uses_functions = False
        return reply


def remove_other_libraries(execute: Execute) -> None:
    """Remove other releases' libraries of Functions. A process that still needs one loads it again.

    Only a worker does this, as it starts, or two releases would keep replacing each other.
    """
    # Redis 6.2 has no Functions, an ACL may forbid them, and another worker may have been quicker.
    with contextlib.suppress(ResponseError):
        for library in execute("FUNCTION", "LIST", "LIBRARYNAME", "antflow_*"):
            name = library[library.index(b"library_name") + 1].decode()
            if name != lua.library().name and re.fullmatch("antflow_[0-9a-f]{12}", name):
                execute("FUNCTION", "DELETE", name)


def _call_function(execute: Execute, name: str, values: tuple[Any, ...]) -> Any:
    library = lua.library()
    try:
        return execute("FCALL", library.function(name), *values)
    except ResponseError as error:
        if "Function not found" not in str(error):
            raise
    # REPLACE, since another process may have loaded the same library just now.
    execute("FUNCTION", "LOAD", "REPLACE", library.source)
    return execute("FCALL", library.function(name), *values)


def _evaluate(execute: Execute, name: str, values: tuple[Any, ...]) -> Any:
    source, sha = lua.script(name)
    try:
        return execute("EVALSHA", sha, *values)
    except NoScriptError:
        return execute("EVAL", source, *values)
