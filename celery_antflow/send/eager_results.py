"""The result of an eager call that has not ended when its `delay()` returns."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from celery import exceptions, states
from celery.result import EagerResult, assert_will_not_block


class PendingResult(EagerResult):
    """`hurry` moves the clock until the call is due. `drop` revokes the call if it still waits."""

    def __init__(
        self, task_id: str, hurry: Callable[[], object], drop: Callable[[], object]
    ) -> None:
        super().__init__(task_id, None, states.PENDING)
        self._hurry, self._drop = hurry, drop
        #: The result that `apply` returned.
        self.outcome: Any = None
        self._has_ended = threading.Event()

    def end(self, outcome: Any) -> None:
        self.outcome = outcome
        self._has_ended.set()

    def get(self, timeout: float | None = None, **options: Any) -> Any:
        if options.get("disable_sync_subtasks", True):
            assert_will_not_block()
        if not self.ready():
            self._hurry()
        if not self._has_ended.wait(timeout):
            raise exceptions.TimeoutError("The operation timed out.")
        return self.outcome.get(**options)

    wait = get

    def revoke(self, *_: object, **__: object) -> None:
        self._drop()

    def ready(self) -> bool:
        return self.outcome is not None

    @property
    def state(self) -> str:
        return str(self.outcome.state if self.ready() else states.PENDING)

    status = state

    @property
    def result(self) -> Any:
        return self.outcome and self.outcome.result

    info = result

    @property
    def traceback(self) -> Any:
        return self.outcome and self.outcome.traceback
