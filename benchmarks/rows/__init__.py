"""One module for each group of figures. Its docstring names the work, and `measure` does it."""

from __future__ import annotations

import importlib

from benchmarks.figures import Effort, Figure

NAMES = (
    "mutex",
    "throughput",
    "peers",
    "sending",
    "store",
    "backlog",
    "keys",
    "turns",
    "rates",
    "adaptive",
    "chains",
    "watch",
    "pollers",
    "stream",
    "waiters",
)
#: Each of these takes many minutes, and so runs only when it is named.
ON_REQUEST = ("million", "parts")
#: The rows from which the chart is drawn.
CHARTED = ("mutex", "throughput", "peers", "chains")


def run(name: str, effort: Effort) -> tuple[str | None, list[Figure]]:
    row = importlib.import_module(f"{__name__}.{name}")
    return row.__doc__, list(row.measure(effort))
