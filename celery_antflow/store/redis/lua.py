"""Builds two things from the Lua files: a script for EVAL, and a library of Redis Functions.

Both have every file at the same lines, so one table turns a line in an error into a file and a
line. `lua/loader.lua` says how the files find one another.
"""

from __future__ import annotations

import bisect
import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

_STORE = Path(__file__).parents[1]
_LOADER = "loader"
# Comments and indentation are a third of the text, which `memory://` compiles at each call.
_UNNEEDED = re.compile(r"^ *(--.*)?", re.MULTILINE)
# How Redis Functions, scripts and fakeredis each name a line.
_PLACE = re.compile(r"""@?(?:user_function|user_script|\[string "[^"]*"\]): ?(\d+)""")


class Script(NamedTuple):
    source: bytes
    sha: str


class Library(NamedTuple):
    #: It has a hash of the source in it, so that two releases can share a server.
    name: str
    source: bytes

    def function(self, script: str) -> str:
        return f"{self.name}_{script}"


class _File(NamedTuple):
    #: As `require` names it, such as `core.call`.
    module: str
    text: str


@functools.cache
def script(name: str) -> Script:
    module = _scripts()[name]
    source = f"\n{_definitions()}return load()('{module}', KEYS, ARGV)".encode()
    return Script(source, _sha(source))


@functools.cache
def library() -> Library:
    name = f"antflow_{_sha(_definitions().encode())[:12]}"
    # While Redis loads a library, Lua's own functions are out of reach. So a call loads it.
    registrations = "".join(
        f"redis.register_function('{name}_{script}', function(keys, arguments)"
        f" run = run or load() return run('{module}', keys, arguments, true) end)\n"
        for script, module in _scripts().items()
    )
    return Library(name, f"#!lua name={name}\n{_definitions()}local run\n{registrations}".encode())


def locate(text: str) -> str:
    """Return an error's text with each place in the Lua given as a file and a line."""
    files = _files()
    # The first line is the library's name, and the second begins the table of sources.
    starts = [3]
    for file in files:
        starts.append(starts[-1] + file.text.count("\n") + 1)

    def place(found: re.Match[str]) -> str:
        line = int(found[1])
        number = bisect.bisect_right(starts, line) - 1
        if not 0 <= number < len(files):
            return found[0]
        return f"{files[number].module.replace('.', '/')}.lua:{line - starts[number] + 1}"

    return _PLACE.sub(place, text)


@functools.cache
def _files() -> list[_File]:
    return [
        _File(".".join(path.relative_to(root).with_suffix("").parts), path.read_text("utf-8"))
        for root, pattern in ((_STORE / "lua", "**/*.lua"), (_STORE, "migrations/**/*.lua"))
        for path in sorted(root.glob(pattern))
    ]


@functools.cache
def _scripts() -> dict[str, str]:
    """Return the module of each script, by its name. They are in folders called `scripts`."""
    modules = (file.module for file in _files() if ".scripts." in f".{file.module}")
    return {module.rpartition(".")[2]: module for module in modules}


@functools.cache
def _definitions() -> str:
    sources = "".join(
        f"['{file.module}'] = function(require, ...) {_UNNEEDED.sub('', file.text)}end,\n"
        for file in _files()
    )
    load = f"local function load() return SOURCES['{_LOADER}'](nil, SOURCES) end\n"
    return f"local SOURCES = {{\n{sources}}}\n{load}"


def _sha(source: bytes) -> str:
    return hashlib.sha1(source, usedforsecurity=False).hexdigest()
