"""A file in which tasks note when they ran, so that measuring adds no traffic to Redis."""

from __future__ import annotations

import functools
import itertools
import os
import statistics
import struct
import time
from pathlib import Path
from typing import NamedTuple

_LAYOUT = struct.Struct("qdd")


class Entry(NamedTuple):
    number: int
    #: On the monotonic clock, which all processes share.
    start: float
    end: float


def median_gap_ms(entries: list[Entry]) -> float:
    return 1000 * statistics.median(b.start - a.end for a, b in itertools.pairwise(entries))


class Journal:
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def __len__(self) -> int:
        return self._path.stat().st_size // _LAYOUT.size

    def note(self, number: int, seconds: float = 0) -> None:
        """Take `seconds`, and write that down."""
        start = time.monotonic()
        if seconds:
            time.sleep(seconds)
        os.write(self._descriptor, _LAYOUT.pack(number, start, time.monotonic()))

    def clear(self) -> None:
        self._path.write_bytes(b"")

    def wait_for(self, count: int) -> list[Entry]:
        """Return all entries in order of their start, once there are at least `count`."""
        deadline = time.monotonic() + 300
        while len(self) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Only {len(self)} of {count} tasks ran.")
            time.sleep(0.02)
        written = self._path.read_bytes()[: len(self) * _LAYOUT.size]
        return sorted(map(Entry._make, _LAYOUT.iter_unpack(written)), key=lambda entry: entry.start)

    @functools.cached_property
    def _descriptor(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND)
