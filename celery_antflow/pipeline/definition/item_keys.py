"""A pipeline's `fair`, `mutex` and `on_conflict`, which are worked out once for each item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.needs import Need, Plan
from celery_antflow.pipeline.definition.builder import stages_of_parts
from celery_antflow.pipeline.definition.stage import Stage
from celery_antflow.pipeline.step_calls import place_record
from celery_antflow.store import records, runs
from celery_antflow.tasks.arguments import Arguments
from celery_antflow.tasks.declaration import Declaration


class ItemKeys:
    """Reads the options as a task's, for a task whose one parameter is `item`."""

    def __init__(self, name: str, stages: Sequence[Stage], **options: Any) -> None:
        self._name = name
        self._owner = f"pipeline {name!r}"
        if isinstance(options.get("mutex"), (list, tuple, set, frozenset)):
            raise ConfigurationError(f"The mutex of {self._owner} must be one name, not a list.")
        if options.get("mutex") is None and options.get("on_conflict", "wait") != "wait":
            raise ConfigurationError(f"on_conflict of {self._owner} needs a mutex.")
        #: The options that are set.
        self.options = [each for each in ("fair", "mutex") if options.get(each) is not None]
        arguments = Arguments(lambda item: None, is_bound=False)
        arguments.function_name = self._owner
        self._declaration = Declaration(options, arguments)
        self._last_split = max((n for n, each in enumerate(stages, 1) if each.fan_out), default=0)
        self._room = _room(stages[: self._last_split])

    def plan(self, item: Any) -> Plan:
        """Return the item's mutex and share. Raises what a key's function does."""
        plan = self._declaration.plan(self._owner, "default", (item,), {})
        if len(plan.needs) > 1:
            raise ConfigurationError(f"The mutex of {self._owner} came out as several names.")
        return plan

    def record(self, plan: Plan) -> runs.Record:
        """Return an item's `keys`, which `lua/pipeline/keys.lua` describes."""
        keys: runs.Record = {}
        for mutex in plan.needs:
            keys.update(
                mutex={**place_record(mutex), "ordered": True},
                tag=records.tag("item", self._name, mutex.id),
            )
            if plan.on_conflict != "wait":
                keys["conflict"] = plan.on_conflict
        if plan.share:
            keys["fair"] = records.plan_record(plan)["fair"]
            if self._last_split:
                room = Need("buffer", self._name, self._room, key=plan.share.key)
                keys.update(room=place_record(room), last_split=self._last_split)
        return keys


def _room(stages: Sequence[Stage]) -> int:
    """Return how many items these stages and their buffers hold."""
    for_items = [stage for stage in stages if stage not in stages_of_parts(stages)]
    buffered = sum(stage.capacity for stage in for_items[1:] if not stage.pull)
    return sum(stage.workers for stage in for_items) + buffered
