"""The headers by which the store tells one sending of a call from another, and treats each."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

from celery_antflow.tasks.first_attempt import stamp_in

#: Differs for each message that is sent, though a retry or a replacement keeps its task id.
DELIVERY_HEADER = "antflow_id"
#: The store's id of the limited call that sent this one as its successor.
AFTER_HEADER = "antflow_after"
#: The store's id of the running unique call that sent this one, which must not join it.
PARENT_HEADER = "antflow_parent"
#: Something waits for this very call, so `unique` and `debounce` must not merge it into another.
AWAITED_HEADER = "antflow_awaited"
#: The sender tried the store first and got no answer, so the store may get this call twice.
COPY_HEADER = "antflow_copy"
#: The call is a pipeline's step. It goes through the store even if its task has no limits.
STAGE_HEADER = "antflow_stage"


class _Sender:
    def __init__(self) -> None:
        self.name = os.urandom(4).hex()
        self.last_sent = 0


_sender = _Sender()
os.register_at_fork(after_in_child=_sender.__init__)  # type: ignore[misc]


def delivery_id() -> str:
    # The time never goes back within a process, even if its clock is set back.
    _sender.last_sent = sent = max(time.time_ns() // 1000, _sender.last_sent + 1)
    return f"{sent:016d}-{_sender.name}-{os.urandom(4).hex()}"


def sent_by(headers: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return when the message was sent and by which process, if it says so."""
    return stamp_in(headers.get(DELIVERY_HEADER))


def predecessor(running: Any, options: Mapping[str, Any]) -> str | None:
    """Return the `AFTER_HEADER` for a call that is sent with `options` from the `running` request.

    Celery sends a chain's next link, a callback and a replacement just before the running call
    ends, so they can arrive while it still holds its permits. A plain link passes the header on,
    since it too can end before the limited call that it follows has left.
    """
    permit = running.antflow_permit
    call_id: str | None = permit.call_id if permit else running.antflow_after
    if not call_id:
        return None
    task_id = options.get("task_id")
    chord_id = running.chord and running.chord.get("options", {}).get("task_id")
    is_successor = (
        options.get("parent_id") == running.id
        or (task_id and task_id in (running.id, chord_id))
        or options.get("replaced_task_nesting")
    )
    return call_id if is_successor else None
