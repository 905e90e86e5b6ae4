"""What a link of an item's chain says of its stage, so that workers need not know the pipeline."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.call_limits import CallLimits
from celery_antflow.limits.needs import Need
from celery_antflow.send.headers import STAGE_HEADER

#: A step is one of the user's tasks, or one of ours: it splits an item, joins it, asks a stage's
#: `skip_if`, or calls its `on_success` or `on_failure`.
Role = Literal["task", "split", "join", "skip_if", "on_success", "on_failure"]
#: Returns its argument. It stands in for a task that raised `Done`, and for a skipped last link.
PASS_TASK = "celery_antflow.pass"

#: Stored headers may also say 2, which is read in the same way.
_FORMAT = 1


@dataclass(frozen=True)
class Step:
    pipeline: str
    stage: str
    #: 0 for the step that joins the parts when no stage does. That step takes no place.
    workers: int
    #: Both count from 1, through the whole pipeline.
    number: int
    stage_number: int
    #: False for `pipeline.s()`, whose outcome is only in the result backend.
    in_run: bool = False
    #: None where items come without a buffer: by `pull`, or into the first stage.
    capacity: int | None = None
    is_reserved: bool = False
    #: The name and size of each reserving stage straight after this one.
    reserves: list[tuple[str, int]] = field(default_factory=list)
    #: The name and size from `task_concurrency_limits`.
    task_limit: tuple[str, int] | None = None
    call_limits: dict[str, Any] = field(default_factory=dict)
    attempts: int = 1
    per_stage: bool = False
    wait: float = 0
    #: Set once the task has replaced itself: the id of the task that ends the step.
    last_task_id: str | None = None
    role: Role = "task"
    #: The step works on a part of an item.
    of_parts: bool = False
    #: In a splitting stage: the reserving stages of the parts, like `reserves`.
    reserves_for_part: list[tuple[str, int]] = field(default_factory=list)
    #: For the step's value, if it ends a part. By default the app's `result_serializer`.
    value_serializer: str | None = None
    #: The run takes the step's value to a later step, so the result backend need not have it.
    skips_backend: bool = False
    #: Nobody will read the item's value, so the run does not keep it.
    drops_value: bool = False
    is_last: bool = False
    allows_failed_parts: bool = False
    #: The stage's functions that this step calls: the name of each, by its option.
    functions: dict[str, str] = field(default_factory=dict)
    #: For "skip_if": the number of the step at which a skipped item goes on.
    skips_to: int = 0

    @staticmethod
    def of(headers: Mapping[str, Any] | None) -> Step | None:
        header = (headers or {}).get(STAGE_HEADER)
        return None if header is None else _parse(str(header))

    @staticmethod
    def of_request(request: Any) -> Step | None:
        """Return the step that a task runs, given its `request`."""
        return Step.of(request.headers if request.is_eager else vars(request))

    @staticmethod
    def of_link(signature: Mapping[str, Any]) -> Step | None:
        return Step.of((signature.get("options") or {}).get("headers"))

    @staticmethod
    def parse(headers: Mapping[str, Any]) -> Step:
        """Like `of`, for a message that is known to be a step."""
        return _parse(str(headers[STAGE_HEADER]))

    @functools.cached_property
    def header(self) -> str:
        given = {
            each.name: value for each in dataclasses.fields(self)
            if (value := getattr(self, each.name)) and value != each.default
        }  # fmt: skip
        return json.dumps(
            {"format": _FORMAT, "workers": self.workers, **given}, separators=(",", ":")
        )

    @property
    def label(self) -> str:
        return f"{self.pipeline}/{self.stage}"

    @functools.cached_property
    def places(self) -> tuple[Need, ...]:
        """What an item holds inside the stage, in the order of taking; its own place is last.

        With reserved places first, an item never sits in this stage while it waits for them.
        """
        own = [(self.stage, self.workers)] if self.workers else []
        return self._places_in([*reversed(self.reserves), *own])

    @property
    def place(self) -> Need | None:
        return self.places[-1] if self.workers else None

    @functools.cached_property
    def places_for_part(self) -> tuple[Need, ...]:
        """What an item in a splitting stage sets aside for its first part, after its `places`.

        Taken earlier, they could all go to items that wait to get into this stage, while the items
        inside need them for their parts.
        """
        return self._places_in(self.reserves_for_part[::-1])

    def _places_in(self, stages: list[tuple[str, int]]) -> tuple[Need, ...]:
        return tuple(Need("stage", f"{self.pipeline}/{name}", size) for name, size in stages)

    @functools.cached_property
    def task_needs(self) -> tuple[Need, ...]:
        if not self.task_limit:
            return ()
        name, size = self.task_limit
        return (Need("task", f"{self.label}/{name}", size),)

    @functools.cached_property
    def limits_inside(self) -> CallLimits:
        return CallLimits.declare(self.label, **self.call_limits)

    @functools.cached_property
    def buffer(self) -> Need | None:
        return Need("buffer", self.label, self.capacity) if self.capacity else None


def own_task(role: Role) -> str:
    """Return the name of our task for a step with this role."""
    return f"celery_antflow.{role}"


class Link(NamedTuple):
    """One link of an item's chain."""

    step: Step
    signature: Any


@functools.lru_cache(maxsize=1024)
def _parse(header: str) -> Step:
    known = {each.name for each in dataclasses.fields(Step)}
    try:
        fields = json.loads(header)
        step = Step(**{name: value for name, value in fields.items() if name in known})
        needs = filter(None, (*step.places, *step.places_for_part, *step.task_needs, step.buffer))
        counts = [step.number, step.stage_number, step.attempts, *(need.size for need in needs)]
        is_sound = all(type(count) is int and count > 0 for count in counts) and step.wait >= 0
        is_sound = is_sound and (step.place is not None or step.role == "join")
        if is_sound and step.limits_inside and fields["format"] in (_FORMAT, 2):
            return step
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise ConfigurationError(
        f"The header {STAGE_HEADER}={header[:200]!r} cannot be read. Only a Pipeline may set it."
    )
