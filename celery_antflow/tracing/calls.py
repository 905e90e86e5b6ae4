"""What a trace says of a call."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TracedCall:
    """It can be pickled, so that a pool process can record it for the worker's main process."""

    name: str
    task_id: str
    #: The message's headers that are text, which is where the SDKs put a trace.
    headers: dict[str, str]
    #: Seconds, or None if the call has not come from the store.
    waited: float | None
    #: The limit at which it waited longest.
    limit: str | None
    snoozes: int
    #: How many calls it ran with, itself included, if its task has `batch=`.
    batch_size: int | None
    #: Whether a pool process had begun to run it.
    has_started: bool
    #: When the wait ended, in nanoseconds since the epoch.
    at: int

    @classmethod
    def of_request(cls, request: Any) -> TracedCall:
        """For a request in the worker's main process."""
        return cls._of(request.task, request.request_dict, has_started=bool(request.time_start))

    @classmethod
    def of_running(cls, task: Any) -> TracedCall:
        return cls._of(task, vars(task.request), has_started=True)

    @classmethod
    def _of(cls, task: Any, fields: Mapping[str, Any], *, has_started: bool) -> TracedCall:
        return cls(
            name=task.name,
            task_id=str(fields["id"]),
            headers={name: value for name, value in fields.items() if isinstance(value, str)},
            waited=fields.get("antflow_waited"),
            limit=fields.get("antflow_waited_for"),
            snoozes=fields.get("snoozes", 0),
            batch_size=fields.get("antflow_batch_size"),
            has_started=has_started,
            at=time.time_ns(),
        )

    @property
    def attributes(self) -> dict[str, Any]:
        found = {
            "antflow.wait_seconds": self.waited,
            "antflow.limit": self.limit,
            "antflow.snoozes": self.snoozes or None,
            "antflow.batch_size": self.batch_size,
        }
        return {name: value for name, value in found.items() if value is not None}
