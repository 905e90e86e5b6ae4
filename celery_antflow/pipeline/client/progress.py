"""Shows a run's stages on standard error: bars on a terminal, plain lines anywhere else."""

from __future__ import annotations

import math
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from celery_antflow.limits.reasons import printable
from celery_antflow.pipeline.results import RunStats, StageStats

#: How often the counts are worth reading.
REFRESH_SECONDS = 0.2
_SECONDS_BETWEEN_LINES = 2.0


class Display:
    def __init__(self, expected: int | None) -> None:
        self._expected = expected
        self._console = Console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[details]}", markup=False),
            console=self._console,
            redirect_stdout=Console().is_terminal,
        )
        self._rows: dict[str, TaskID] = {}
        self._printed: dict[str, str] = {}
        self._printed_at = -math.inf

    def show(self, stats: RunStats) -> None:
        unread = 0 if stats.is_done else max((self._expected or 0) - stats.total, 0)
        is_due = stats.is_done or time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES
        for name, stage in stats.stages.items():
            ended = stage.succeeded + stage.skipped + stage.failed + stage.cancelled
            # Nobody knows how many parts an item has until it is split.
            total = stage.total if stage.counts_parts else stage.total + unread
            label = f"{name} (parts)" if stage.counts_parts else name
            if self._console.is_terminal:
                self._draw(label, ended, total, _details(stage))
            elif is_due:
                self._print(label, f"{ended}/{total} {_details(stage)}".rstrip())

    def close(self) -> None:
        if self._rows:
            self._bars.stop()

    def _draw(self, name: str, ended: int, total: int, details: str) -> None:
        if name not in self._rows:
            self._rows[name] = self._bars.add_task(printable(name), details="")
            self._bars.start()
        self._bars.update(self._rows[name], completed=ended, total=total, details=details)

    def _print(self, name: str, text: str) -> None:
        if self._printed.get(name) != text:
            self._printed[name], self._printed_at = text, time.monotonic()
            self._console.out(f"{printable(name)}: {text}", highlight=False)


def _details(stage: StageStats) -> str:
    states = ("running", "snoozed", "waiting", "skipped", "failed", "cancelled")
    counts = ", ".join(f"{count} {state}" for state in states if (count := getattr(stage, state)))
    return printable(". ".join(filter(None, [counts, stage.message])))
