"""What a run tells of its items and its stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from celery_antflow.limits.reasons import waiting_for_worker
from celery_antflow.store import records

_STATES = ("waiting", "running", "snoozed", "failed", "cancelled")


@dataclass(frozen=True)
class PipelineResult:
    """How one item ended."""

    #: The item's position in the input, from 0.
    index: int
    item: Any
    #: What the last task returned.
    value: Any = None
    #: What the item failed with. A cancelled item has Celery's `TaskRevokedError`.
    error: BaseException | None = None
    #: Where the item failed or was cancelled.
    stage: str | None = None

    @property
    def is_success(self) -> bool:
        return self.error is None

    @property
    def id(self) -> Any:
        """As in AntFlow: the item's "id" if it is a dict that has one, and otherwise `index`."""
        return self.item.get("id", self.index) if isinstance(self.item, dict) else self.index

    @property
    def sequence_id(self) -> int:
        """AntFlow's name for `index`."""
        return self.index

    @property
    def metadata(self) -> dict[str, Any]:
        """As in AntFlow: the other fields of an item that is a dict with an "id"."""
        fields = self.item if isinstance(self.item, dict) and "id" in self.item else {}
        return {name: value for name, value in fields.items() if name not in ("id", "value")}


@dataclass(frozen=True)
class StageStats:
    """Where a run's items stand in one stage, or their parts if it `counts_parts`."""

    #: For a place here, for one of a task's own limits, or for a worker.
    waiting: int
    running: int
    #: Asleep in their place: after `Snooze`, or until a retry.
    snoozed: int
    #: Have been through the stage.
    succeeded: int
    failed: int
    cancelled: int
    #: Says so if no worker consumes one of the stage's queues.
    message: str | None
    #: How many have reached the stage or may still do so, of those stored or split off so far.
    total: int = 0
    #: The stage comes after a split and before its join.
    counts_parts: bool = False
    #: Have passed the stage by: through `skip_if`, or by ending in an earlier stage.
    skipped: int = 0


@dataclass(frozen=True)
class RunStats:
    id: str
    pipeline: str
    started: datetime
    #: Items stored so far.
    total: int
    succeeded: int
    failed: int
    cancelled: int
    is_done: bool
    #: The client of `run` or `stream` died before it had read all its input.
    is_cut_short: bool
    stages: Mapping[str, StageStats]
    #: It was cancelled, and some of its tasks still run.
    is_cancelling: bool = False


def stats_of(run: Mapping[str, Any]) -> RunStats:
    """Read a run as the store describes it, with counts of zero left out."""
    return RunStats(
        id=run["id"],
        pipeline=run["pipeline"],
        started=datetime.fromtimestamp(run["started"] / 1000, timezone.utc),
        **{name: int(run.get(name, 0)) for name in ("total", "succeeded", "failed", "cancelled")},
        is_done=run["done"],
        is_cut_short=run["done"] and not run.get("sealed"),
        stages=_stages_of(run),
        is_cancelling=bool(run.get("stopped")) and not run["done"],
    )


def _stages_of(run: Mapping[str, Any]) -> dict[str, StageStats]:
    """The store counts what is in each stage. Whatever is further on has succeeded there.

    An item that has split is in no stage's count. The splitting stage has it as `in_parts`, or as
    `ended_in_parts` if a part failed or was cancelled. The last stage of the parts has the parts
    that succeeded as `parts_done`. An `implicit` stage is the step that joins the parts when none
    of the user's stages does. What is further on and has not succeeded is counted as `skipped`, or
    as `items_skipped` where whole items have passed a stage of parts by.
    """
    found: dict[str, StageStats] = {}
    items_further_on, parts_further_on = run.get("succeeded", 0), 0
    items_to_come, parts_to_come = _counts_to_come(run["stages"])
    for position, stage in reversed(list(enumerate(run["stages"]))):
        counts = {state: int(stage.get(state, 0)) for state in _STATES}
        if stage.get("of_parts"):
            succeeded = parts_further_on + stage.get("parts_done", 0)
            parts_further_on = succeeded + sum(counts.values())
            total = parts_further_on + parts_to_come[position]
        else:
            succeeded = items_further_on + stage.get("in_parts", 0) + stage.get("ended_in_parts", 0)
            items_further_on, parts_further_on = succeeded + sum(counts.values()), 0
            total = items_further_on + items_to_come[position]
        queues = ", ".join(sorted(set(map(records.queue_of, stage["unstaffed"]))))
        if not stage.get("implicit"):
            found[stage["name"]] = StageStats(
                **counts,
                succeeded=int(succeeded - stage.get("skipped", 0)),
                skipped=int(stage.get("skipped", 0) + stage.get("items_skipped", 0)),
                message=waiting_for_worker(queues) if queues and not run["done"] else None,
                total=int(total + stage.get("items_skipped", 0)),
                counts_parts=stage.get("of_parts", False),
            )
    return dict(reversed(found.items()))


def _counts_to_come(stages: Sequence[Mapping[str, Any]]) -> tuple[list[int], list[int]]:
    """Return, for each stage, how many items and how many parts are on their way to it."""
    items, parts = [0], [0]
    for stage in stages:
        here = sum(stage.get(state, 0) for state in ("waiting", "running", "snoozed"))
        if stage.get("of_parts"):
            items.append(items[-1])
            parts.append(parts[-1] + here)
        else:
            items.append(items[-1] + here + stage.get("in_parts", 0))
            parts.append(0)
    return items, parts
