"""Ending an item before its last stage."""

from __future__ import annotations

from typing import Any

from celery.exceptions import Ignore


class Done(Ignore):
    """Raise it in a pipeline's task to end the item with `value`. Later stages are skipped.

    In a stage of parts it ends that part, and the join gets `value`. Outside a pipeline, the task
    succeeds with `value`.
    """

    # An `Ignore`, because Celery records nothing for one and `autoretry_for` lets it through.

    __module__ = "celery_antflow"  # Pickles name this path.

    def __init__(self, value: Any = None) -> None:
        super().__init__()
        self.value = value
