"""A call, or a batch of calls, that the store has handed to this worker."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from celery.exceptions import TaskRevokedError
from kombu.utils.encoding import safe_str

from celery_antflow.apps import store_for
from celery_antflow.permit import Permit
from celery_antflow.send.headers import STAGE_HEADER
from celery_antflow.store.protocol import Grant, How, Leave

_LONGEST_ERROR = 2000


@dataclass(eq=False)
class Claim:
    grant: Grant
    permit: Permit
    #: A batch has none.
    message: bytes = b""
    #: Of a batch: the calls that have not left it yet.
    members: list[Claim] = field(default_factory=list)
    #: Of a member.
    batch: Claim | None = None

    @property
    def calls(self) -> list[Claim]:
        return list(self.members) or [self]

    def leave(self, how: How) -> Leave:
        return {"id": self.grant["id"], "token": self.grant["token"], "how": how}

    def requeue(self) -> dict[Claim, Leave]:
        return {call: call.leave("requeue") for call in self.calls}

    def failure(self, error: BaseException, keep_for: float) -> Leave:
        """Return the leave of a call that has failed for good, or was revoked."""
        described = {"type": type(error).__name__, "message": safe_str(error)[:_LONGEST_ERROR]}
        leave: Leave = {**self.leave("done"), "error": json.dumps(described)}
        if keep_for and not isinstance(error, TaskRevokedError):
            leave["keep_for"] = keep_for * 1000
        return leave


def seconds_to_keep(app: Any, task: Any = None, headers: Any = ()) -> float:
    """Return for how long the store keeps a failed call. Its task may be unknown here."""
    if STAGE_HEADER in headers:
        # A step is sent again with its run, which keeps the failure.
        return 0
    own: float | None = getattr(task, "keep_failed", None)
    return store_for(app).settings.keep_failed if own is None else own
