"""Pipelines under `task_always_eager`: each item goes through the stages in the caller's thread.

This file stands in for the store's part: attempts, parts and counts. `tests/workers/pipeline`
runs one table of cases here and on workers.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from celery.exceptions import Ignore, TaskRevokedError

from celery_antflow.errors import CallDropped
from celery_antflow.limits.needs import Plan
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.client.launcher import Launcher
from celery_antflow.pipeline.definition.builder import failure_link
from celery_antflow.pipeline.definition.step import Link
from celery_antflow.pipeline.parts import check_parts
from celery_antflow.pipeline.worker.applying import apply_step, holding
from celery_antflow.pipeline.worker.callbacks import Subject
from celery_antflow.store import clock, runs

#: Changes to the stages' counts, by the stage's number and the count's name.
_Counts = collections.Counter[tuple[int, str]]


@dataclasses.dataclass
class _Progress:
    """How far an item or a part has come."""

    #: What is left of its chain, from the start of a stage.
    links: list[Link]
    value: Any
    #: What the first of those stages has failed with.
    error: Exception | None = None

    @property
    def stage(self) -> int:
        """The number of the stage at which it stands, or 0 once it has succeeded."""
        return self.links[0].step.stage_number if self.links else 0


class EagerLauncher(Launcher):
    """Runs an item at once and stores only its outcome, so the run can be read like any other."""

    batch_size = 1

    def opening(self, **flags: bool) -> runs.Record:
        opening = super().opening(**flags)
        for stage in opening["stages"]:
            # No worker is needed, so none should be reported as missing.
            stage.pop("routes", None)
        return opening

    def resume(self, index: int, stage_number: int, value: Any, item: Any) -> runs.Entry:
        """In a stage of parts, `value` lists each part's stage and value from an earlier try."""
        counts: _Counts = collections.Counter()
        progress = _Progress(self._from(stage_number), value)
        if progress.links[0].step.of_parts:
            counts.subtract((number, "failed") for number, _ in value if number)
        try:
            plan = self._keys.plan(item)
            with holding(self.app, self.name, plan):
                entry = self._run_item(Subject(index, item), progress, counts)
            if plan.on_conflict in ("latest", "replace"):
                entry.keys = self._keys.record(plan)
        except CallDropped:
            fate = "skipped" if plan.on_conflict == "skip" else "superseded"
            why = {"fate": fate, "limit": plan.needs[0].id, "name": self.name}
            entry = runs.Entry(index, outcome={"state": "cancelled", "stage": stage_number, **why})
        except Exception as error:
            entry = self.failure(index, stage_number, error, self._as_input(value))
        entry.counts = [(number, name, change) for (number, name), change in counts.items()]
        return entry

    def callbacks(self) -> dict[str, runs.Call]:
        return {}

    def fill(self, entries: Sequence[runs.Entry] = (), **changes: Any) -> runs.Record:
        reply = super().fill(entries, **changes)
        if reply.get("completed") and self._on_complete is not None:
            self._on_complete.delay(self.run_id)
        return reply

    def _run_item(self, subject: Subject, item: _Progress, counts: _Counts) -> runs.Entry:
        while item.links:
            if item.links[0].step.of_parts:
                if failure := self._run_parts(subject, item, counts):
                    return failure
                continue
            self._run_stage(subject, item, counts, last=len(self.stages))
            if item.error:
                first_message = self._as_input(item.value)
                return self.failure(subject.index, item.stage, item.error, first_message)
            if item.links and item.links[0].step.of_parts:
                item.value = [(item.stage, element) for element in item.value]
        payload = b"" if self.drops_values else payloads.encode_value(self.app, item.value)
        outcome = {"state": "succeeded", "stage": len(self.stages)}
        return runs.Entry(subject.index, outcome=outcome, payload=payload)

    def _run_parts(self, subject: Subject, item: _Progress, counts: _Counts) -> runs.Entry | None:
        """Take each part as far as it gets, and join them. Returns the item's failure, if any."""
        join, *later = itertools.dropwhile(lambda link: link.step.of_parts, item.links)
        last = join.step.stage_number - 1
        parts = [_Progress(self._for_part(first) if first else [], v) for first, v in item.value]
        for position, part in enumerate(parts):
            while part.links and not part.error:
                self._run_stage(dataclasses.replace(subject, part=position), part, counts, last)
                counts[last, "parts_done"] += not part.links
            if part.error:
                counts[part.stage, "failed"] += 1
        failures = [(number, part) for number, part in enumerate(parts, 1) if part.error]
        if not failures or join.step.allows_failed_parts:
            item.links, item.value = later, [self._value_of(part) for part in parts]
            return None
        number, first = failures[0]
        for_retry = self._as_input([(part.stage, part.value) for part in parts])
        entry = self.failure(subject.index, first.stage, first.error or Ignore(), for_retry)
        splitting = max(n for n in range(1, first.stage) if self.stages[n - 1].fan_out)
        details = {"part": number, "failed_parts": len(failures), "split_stage": splitting}
        entry.outcome = {**(entry.outcome or {}), **details}
        return entry

    def _value_of(self, part: _Progress) -> Any:
        if part.error is None:
            return part.value
        failure = self.failure(0, part.stage, part.error)
        return payloads.failed_part(failure.outcome or {}, failure.payload)

    def _run_stage(self, subject: Subject, at: _Progress, counts: _Counts, last: int) -> None:
        """Move an item or a part on to its next stage, of which `last` is the last, or fail it."""
        step, stage = at.links[0].step, self.stages[at.stage - 1]
        with holding(self.app, step.label, Plan(step.places[-1:])):
            try:
                at.value, at.links, has_skipped = self._attempt(subject, at.links, at.value)
            except Exception as error:
                at.error = error
                if stage.on_failure:
                    failed = dataclasses.replace(subject, error=error, stage_input=at.value)
                    apply_step([failure_link(self.app, stage, step)], None, failed)
                return
        for number in range(step.stage_number + (not has_skipped), at.stage or last + 1):
            is_whole = not step.of_parts and self._from(number)[0].step.of_parts
            counts[number, "items_skipped" if is_whole else "skipped"] += 1

    def _attempt(
        self, subject: Subject, first_links: list[Link], given: Any
    ) -> tuple[Any, list[Link], bool]:
        links, value, failures, has_skipped = first_links, given, 0, False
        while links and (step := links[0].step).stage_number == first_links[0].step.stage_number:
            if step.role == "split":
                return list(check_parts(step.stage, value)), links[1:], False
            try:
                value, links, has_skipped = apply_step(links, value, subject)
                failures = failures if step.per_stage else 0
            except Exception as error:
                failures += 1
                if failures >= step.attempts or isinstance(error, (Ignore, TaskRevokedError)):
                    raise
                clock.sleep(self.store, step.wait)
                if step.per_stage:
                    links, value = first_links, given
        return value, links, has_skipped

    def _as_input(self, value: Any) -> bytes:
        """Return `value` as the body of a message, where `retry_failed` looks for it."""
        return payloads.encode([[value], {}, {}], self.app.conf.task_serializer)
