"""Pipelines under `task_always_eager`: each item goes through the stages in the caller's thread."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from celery.exceptions import Ignore, TaskRevokedError

from celery_antflow.blocks.local_permits import LocalPermits
from celery_antflow.compat.wrapping import wrap_apply
from celery_antflow.limits.needs import Need, Plan
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.client.launcher import Launcher
from celery_antflow.pipeline.definition.step import Link, Step
from celery_antflow.pipeline.parts import check_parts
from celery_antflow.store import clock, runs

#: How far a part has come: the number of its next stage, and its value so far.
_Progress = tuple[int, Any]
#: Changes to the stages' counts of parts, by the stage's number and the count's name.
_Counts = collections.Counter[tuple[int, str]]


class EagerLauncher(Launcher):
    """Runs an item at once and stores only its outcome, so the run can be read like any other."""

    batch_size = 1

    def opening(self, **flags: bool) -> runs.Record:
        opening = super().opening(**flags)
        for stage in opening["stages"]:
            # No worker is needed, so none should be reported as missing.
            stage.pop("routes", None)
        return opening

    def resume(self, index: int, stage_number: int, value: Any) -> runs.Entry:
        """In a stage of parts, `value` is the list of their `_Progress` from an earlier try."""
        counts: _Counts = collections.Counter()
        if self._first_step(stage_number).of_parts:
            last = self._last_stage_of_parts(stage_number)
            counts.subtract((number, "failed") for number, _ in value if number <= last)
        entry = self._run_item(index, stage_number, value, counts)
        entry.counts = [(number, name, change) for (number, name), change in counts.items()]
        return entry

    def callback(self) -> None:
        return None

    def fill(self, entries: Sequence[runs.Entry] = (), **changes: Any) -> runs.Record:
        reply = super().fill(entries, **changes)
        if reply.get("completed") and self._on_complete is not None:
            self._on_complete.delay(self.run_id)
        return reply

    def _run_item(self, index: int, number: int, value: Any, counts: _Counts) -> runs.Entry:
        while True:
            first_message, last = b"", number
            try:
                if self._first_step(number).of_parts:
                    last = self._last_stage_of_parts(number)
                    if failure := self._run_parts(index, value, last, counts):
                        return failure
                    value = [part_value for _, part_value in value]
                else:
                    first_message = self._as_input(value)
                    value = self._run_stage(number, value)
                if last == len(self.stages):
                    outcome = {"state": "succeeded", "stage": last}
                    payload = payloads.encode_value(self.app, value)
                    return runs.Entry(index, outcome=outcome, payload=payload)
            except Exception as error:
                return self.failure(index, number, error, first_message)
            number = last + 1
            if self._first_step(number).of_parts:
                value = [(number, element) for element in value]

    def _run_parts(
        self, index: int, parts: list[_Progress], last: int, counts: _Counts
    ) -> runs.Entry | None:
        """Take each part as far as it gets. Returns the item's failure, if any part failed."""
        failures = []
        for position, (first, _) in enumerate(parts):
            for number in range(first, last + 1):
                try:
                    value = self._run_stage(number, parts[position][1])
                except Exception as error:
                    counts[number, "failed"] += 1
                    failures.append((position + 1, number, error))
                    break
                parts[position] = number + 1, value
                counts[last, "parts_done"] += number == last
        if not failures:
            return None
        part, number, first_error = failures[0]
        entry = self.failure(index, number, first_error, self._as_input(parts))
        splitting = max(n for n in range(1, number) if self.stages[n - 1].fan_out)
        details = {"part": part, "failed_parts": len(failures), "split_stage": splitting}
        entry.outcome = {**(entry.outcome or {}), **details}
        return entry

    def _first_step(self, stage_number: int) -> Step:
        return self._from(stage_number)[0].step

    def _last_stage_of_parts(self, stage_number: int) -> int:
        links = itertools.takewhile(lambda link: link.step.of_parts, self._from(stage_number))
        return max(link.step.stage_number for link in links)

    def _as_input(self, value: Any) -> bytes:
        """Return `value` as the body of a message, where `retry_failed` looks for it."""
        return payloads.encode([[value], {}, {}], self.app.conf.task_serializer)

    def _run_stage(self, number: int, value: Any) -> Any:
        links = [
            link
            for link in self._links
            if link.step.stage_number == number and link.step.role == "task"
        ]
        step, _ = links[0]
        with _holding(self.app, step, step.places[-1:]):
            for together in [links] if step.per_stage else [[link] for link in links]:
                value = self._attempt(step, together, value)
        return list(check_parts(step.stage, value)) if self.stages[number - 1].fan_out else value

    def _attempt(self, step: Step, links: list[Link], given: Any) -> Any:
        for _ in range(step.attempts - 1):
            try:
                return functools.reduce(_apply, links, given)
            except (Ignore, TaskRevokedError):
                raise
            except Exception:
                clock.sleep(self.store, step.wait)
        return functools.reduce(_apply, links, given)


def _apply(value: Any, link: Link) -> Any:
    _, signature = link
    result = signature.delay(value)
    if result.successful():
        return result.result
    if isinstance(result.result, Exception):
        raise result.result
    raise Ignore(f"{signature.task} ended without a result.")


@contextlib.contextmanager
def _holding(app: Any, step: Step, needs: tuple[Need, ...]) -> Iterator[None]:
    hold = LocalPermits(
        app, Plan(needs), label=step.label, task_id=None, urgent=False, reentrant=True
    )
    hold.take()
    try:
        yield
    except BaseException:
        hold.give_back(is_failing=True)
        raise
    hold.give_back(is_failing=False)


@functools.cache
def limit_applied_steps() -> None:
    """Make `apply()` of a link, as in `pipeline.s(item).apply()`, take its stage's limits."""
    wrap_apply(_holding_stage_limits)


def _holding_stage_limits(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def apply(self: Any, *args: Any, **options: Any) -> Any:
        step = Step.of(options.get("headers"))
        if step is None:
            return original(self, *args, **options)
        if step.in_run:
            # Otherwise `task_eager_propagates` would turn a retry into the item's error.
            options["throw"] = False
        with _holding(self.app, step, (step.places[-1], *step.task_needs)):
            return original(self, *args, **options)

    return apply
