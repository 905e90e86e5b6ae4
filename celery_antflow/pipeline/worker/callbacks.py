"""The tasks that call a stage's `skip_if` and its callbacks, with the arguments that AntFlow gives.

Each is a step of its own. So a skipped item takes none of the limits of the stage's tasks, a task's
value is stored before a callback begins, and `on_failure` is called even if a worker has died.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celery import Task
from celery.exceptions import Ignore

from celery_antflow.aio import event_loop
from celery_antflow.apps import store_for
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.definition import functions
from celery_antflow.pipeline.definition.step import Step
from celery_antflow.pipeline.results import PipelineResult
from celery_antflow.pipeline.worker.running import running_step
from celery_antflow.pipeline.worker.skipping import chain_from
from celery_antflow.store import runs

logger = logging.getLogger("celery_antflow")


@dataclass(frozen=True)
class Subject:
    """What a callback is about. In eager mode, a step's request has it as `antflow_subject`."""

    index: int
    item: Any
    #: The part's position in its item's list, from 0.
    part: int | None = None
    #: After a failure: the error, and the input of the stage.
    error: BaseException | None = None
    stage_input: Any = None


def skip_if(task: Task, value: Any) -> Any:
    step = _step_of(task)
    if _call(step, "skip_if", functions.find(step.functions["skip_if"]), value):
        if "on_skip" in step.functions:
            _call_back(step, "on_skip", _subject(task), value, value)
        task.request.chain = chain_from(task.app, task.request, step, step.skips_to)
        task.request.antflow_has_skipped = True
    return value


def on_success(task: Task, value: Any) -> Any:
    _call_back(_step_of(task), "on_success", _subject(task), value, value)
    return value


def on_failure(task: Task, _: object) -> None:
    step, subject = _step_of(task), _subject(task)
    value = subject.stage_input
    if step.allows_failed_parts and isinstance(value, list):
        value = payloads.with_errors(task.app, value)
    _call_back(step, "on_failure", subject, subject.error, value)


def _step_of(task: Task) -> Step:
    if (step := Step.of_request(task.request)) is None:
        raise Ignore
    return step


def _subject(task: Task) -> Subject:
    if task.request.is_eager:
        subject: Subject = task.request.antflow_subject
        return subject
    app, running = task.app, running_step(task.request)
    found = running and running.through_outage(
        lambda: runs.read_item(store_for(app), running.owner["id"])
    )
    if not found:
        # Another worker has taken this call over, and has finished it.
        raise Ignore
    return Subject(
        found.number,
        payloads.decode(app, found.given),
        found.part,
        payloads.error_of(app, found.failure, found.payload) if found.failure else None,
        payloads.stage_input(app, found.first_message) if found.first_message else None,
    )


def _call_back(step: Step, option: str, subject: Subject, outcome: Any, value: Any) -> None:
    item = PipelineResult(subject.index, subject.item)
    fields = {**item.metadata, "id": item.id, "value": value, "_sequence_id": subject.index}
    if subject.part is not None:
        fields["_part"] = subject.part
    _call(step, option, lambda: functions.find(step.functions[option])(item.id, outcome, fields))


def _call(step: Step, option: str, function: Callable[..., Any], *args: Any) -> Any:
    """As in AntFlow, an error is only logged, and counts as False."""
    try:
        result = function(*args)
        return bool(event_loop.run(lambda: result) if inspect.iscoroutine(result) else result)
    except Exception:
        logger.exception("%s of stage %r raised an error", option, step.label)
        return False
