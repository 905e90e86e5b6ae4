"""Reads the Lua files, and puts in place of `--! include name` the file `lua/lib/name.lua`."""

from __future__ import annotations

import functools
import hashlib
import re
from importlib.resources import files
from typing import NamedTuple

_INCLUDE = re.compile(r"^--! include (\w+)$", re.MULTILINE)


class Script(NamedTuple):
    source: bytes
    sha: str


@functools.cache
def load(name: str) -> Script:
    included: set[str] = set()

    def expand(path: str) -> str:
        if path in included:
            return ""
        included.add(path)
        text = (files(__package__) / "lua" / f"{path}.lua").read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: expand(f"lib/{match[1]}"), text)

    source = expand(name).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest())
