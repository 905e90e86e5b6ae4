"""Waiting without a process."""

from __future__ import annotations

from datetime import timedelta

from celery.exceptions import Ignore

from celery_antflow.limits import checks


class Snooze(Ignore):
    """Raise it to start the call again from the top in `seconds`.

    The call keeps its permits and frees its pool slot. It costs no retry.
    """

    # An `Ignore`, because Celery records nothing for one and `autoretry_for` lets it through.

    __module__ = "celery_antflow"  # Pickles name this path, which every release has.

    def __init__(self, seconds: float | timedelta | str) -> None:
        self.seconds = checks.pause(seconds, "Snooze's seconds")
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"Snooze for {self.seconds:g} s"
