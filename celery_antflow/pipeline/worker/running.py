"""The steps that this process is running, and their reports to the store."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from celery_antflow.apps import store_for
from celery_antflow.errors import StoreUnavailable
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.definition.step import Step
from celery_antflow.pipeline.step_calls import call_of
from celery_antflow.send.capture import Captured, queue_of
from celery_antflow.store import runs
from celery_antflow.store.outage import Outage

_T = TypeVar("_T")


@dataclass
class RunningStep:
    app: Any
    request: Any
    step: Step
    #: False in a worker's main process, which has other calls to look after.
    may_wait: bool = True
    #: The store has been told what follows the step.
    has_reported: bool = False
    #: This start of the task has written a state to the result backend.
    has_written_state: bool = False

    @property
    def last_task_id(self) -> str:
        """The id of the task that ends the step: another one's, if this task replaced itself."""
        return self.step.last_task_id or str(self.request.id)

    @property
    def queue(self) -> str:
        return queue_of(self.app, self.request.delivery_info)

    @property
    def owner(self) -> dict[str, str]:
        """Names this start of the call, so that the store can tell it from a later one."""
        permit = self.request.antflow_permit
        return {"id": permit.call_id, "token": f"{permit.token:016d}"}

    def call_of(self, captured: Captured, step: Step) -> runs.Call:
        """Return the call of a later step. The first in a process asks the store for its route."""
        return self.through_outage(lambda: call_of(self.app, captured, step, after=self.step))

    def report(self, report: Mapping[str, Any], message: bytes = b"", payload: bytes = b"") -> bool:
        """Tell the store what follows the step. Returns whether a failure will be tried again."""
        store = store_for(self.app)
        if self.request.antflow_has_skipped:
            report = {**report, "skipped": True}
        is_repeated = self.through_outage(
            lambda: runs.report_step(store, self.owner, report, message, payload)
        )
        self.has_reported = True
        return is_repeated

    def report_error(self, error: BaseException) -> bool:
        summary, payload = payloads.encode_error(self.app, error)
        return self.report({"error": summary}, payload=payload)

    def through_outage(self, attempt: Callable[[], _T]) -> _T:
        """Wait for a store that is away, since giving up would throw the step's work away."""
        outage = Outage("A pipeline's step waits to record its end.", longest_pause=1)
        while True:
            try:
                return attempt()
            except StoreUnavailable as error:
                if not self.may_wait:
                    raise
                time.sleep(outage.note(error))


#: By `last_task_id`. Not by thread, because an `async def` task sends its retry from another one.
running_steps: dict[str, RunningStep] = {}


def running_step(request: Any) -> RunningStep | None:
    step = Step.of(vars(request))
    running = running_steps.get(step.last_task_id or request.id) if step else None
    return running if running and running.request is request else None
