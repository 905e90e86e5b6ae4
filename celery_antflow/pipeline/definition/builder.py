"""Checks a list of stages, and turns it into the links of a Celery chain.

A pipeline that splits gets two links of its own. `celery_antflow.split` ends the splitting stage,
and gives each part the links up to `celery_antflow.join`, which begins the joining stage. A
stage's `skip_if` is a link before its tasks, and its `on_success` one after them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.needs import check_name
from celery_antflow.pipeline.definition.stage import Stage
from celery_antflow.pipeline.definition.step import Link, Role, Step, own_task
from celery_antflow.pipeline.definition.unpacking import unpacking
from celery_antflow.send.headers import STAGE_HEADER


def check_stages(stages: object) -> tuple[Stage, ...]:
    if not isinstance(stages, (list, tuple)) or not stages:
        raise ConfigurationError("A pipeline's stages must be a list of one or more Stage objects.")
    names: set[str] = set()
    for stage in stages:
        if not isinstance(stage, Stage):
            raise ConfigurationError(
                f"{stage!r} is not a Stage; wrap it as Stage(name, workers=N, tasks=[...])."
            )
        if stage.name in names:
            raise ConfigurationError(
                f"Stage {stage.name!r} is there twice; give each its own name."
            )
        names.add(stage.name)
    if stages[0].pull:
        raise ConfigurationError(
            f"Stage {stages[0].name!r} is the first, so it has nothing to pull from; remove "
            "pull=True. Its queue_capacity bounds how far input is read ahead."
        )
    stages_of_parts(stages)
    return tuple(stages)


def stages_of_parts(stages: Sequence[Stage]) -> list[Stage]:
    """Return the stages that work on parts. Refuses splits that nest, and a join of nothing."""
    found: list[Stage] = []
    splitting: Stage | None = None
    for stage in stages:
        if stage.join and not splitting:
            raise ConfigurationError(
                f"Stage {stage.name!r} has join=True, but no parts reach it. Give an earlier stage "
                "fan_out=True, or remove join=True."
            )
        if splitting and not stage.join:
            if stage.fan_out:
                raise ConfigurationError(
                    f"Stage {stage.name!r} would split the parts of stage {splitting.name!r}, and "
                    "splits do not nest. Join them first, with join=True on it or on a stage "
                    f"before it, or have {splitting.name!r} return one flat list."
                )
            found.append(stage)
        else:
            splitting = stage if stage.fan_out else None
    return found


def stage_records(stages: Sequence[Stage]) -> list[dict[str, Any]]:
    """Return the stages as a run's record lists them."""
    of_parts = stages_of_parts(stages)
    listed: list[dict[str, Any]] = [{"name": stage.name} for stage in stages]
    for record, stage in zip(listed, stages, strict=True):
        if stage in of_parts:
            record["of_parts"] = True
    implicit_join = {"name": stages[-1].name, "implicit": True}
    return [*listed, implicit_join] if stages[-1] in of_parts else listed


def check_pipeline_name(name: object, stages: Sequence[Stage]) -> str:
    if not (checked := check_name(name, "A pipeline's name")):
        raise ConfigurationError("A pipeline's name must not be empty.")
    for stage in stages:
        check_name(f"{checked}/{stage.name}", f"Stage {stage.name!r} with its pipeline's name")
    return checked


def build_links(
    app: Any, name: str, stages: Sequence[Stage], *, in_run: bool, drops_value: bool = False
) -> list[Link]:
    """Return a signature for each step of each stage, with its `Step` in a header."""
    links: list[Link] = []
    steps = list(_steps(app, stages, Step(name, "", 0, 0, 0, in_run=in_run)))
    last_with_value = len(steps) - (steps[-1].step.role == "on_success")
    for number, (step, signature) in enumerate(steps, 1):
        wants_result = number == last_with_value and not drops_value
        wants_result = wants_result or signature.options.get("ignore_result") is False
        changes: dict[str, Any] = {"number": number, "is_last": number == len(steps)}
        changes["skips_backend"] = in_run and not wants_result
        changes["drops_value"] = drops_value and not step.of_parts
        if step.role == "skip_if":
            last_skipped = _last_skipped(stages, step.stage_number)
            changes["skips_to"] = 1 + sum(each.stage_number <= last_skipped for each, _ in steps)
        links.append(_with_header(app, dataclasses.replace(step, **changes), signature))
    return links


def failure_link(app: Any, stage: Stage, step: Step) -> Link:
    """Return the link that calls the stage's `on_failure`. `step` is any step of the stage."""
    step = dataclasses.replace(step, task_limit=None, attempts=1, skips_to=0)
    link = _function_link(app, stage, step, "on_failure", queue=_queue(app, stage))
    return _with_header(app, *link)


def carrier(app: Any) -> str:
    """Return the serializer by which one of our tasks gets what may be an item's value."""
    conf = app.conf
    is_accepted = conf.result_serializer in conf.accept_content
    return str(conf.result_serializer if is_accepted else conf.task_serializer)


def _with_header(app: Any, step: Step, signature: Any) -> Link:
    signature.set(headers={**(signature.options.get("headers") or {}), STAGE_HEADER: step.header})
    return Link(step, app.signature(dict(signature)))


def _last_skipped(stages: Sequence[Stage], number: int) -> int:
    """An item that skips its split has no parts, so it also skips their stages and their join."""
    while number <= len(stages) and stages[number - 1].fan_out:
        later = (n for n, stage in enumerate(stages, 1) if n > number and stage.join)
        number = next(later, len(stages) + 1)
    return number


def _steps(app: Any, stages: Sequence[Stage], common: Step) -> Iterator[Link]:
    of_parts = stages_of_parts(stages)
    for position, stage in enumerate(stages):
        base = _step_in(common, stages, position, of_parts)
        if stage in of_parts:
            # A part's value is on its way to the joining task, so it travels as that task's input.
            join = next((later for later in stages[position:] if later.join), None)
            base = dataclasses.replace(
                base, value_serializer=_serializer(app, join) if join else None
            )
        if stage.join and stages[position - 1] in of_parts:
            yield _own_link(app, base, "join")
        following = stages[position + 1] if stage is not stages[-1] else None
        onward = _serializer(app, following) if following else carrier(app)
        yield from _users_steps(app, stage, base, onward)
        if stage.fan_out:
            yield _own_link(app, base, "split", serializer=_serializer(app, following or stage))
    if stages[-1] in of_parts:
        # No stage joins the parts. The list becomes the item's value in a stage with no places.
        implicit = dataclasses.replace(common, stage=stages[-1].name, stage_number=len(stages) + 1)
        yield _own_link(app, implicit, "join")


def _users_steps(app: Any, stage: Stage, base: Step, onward: str) -> Iterator[Link]:
    """Yield the steps that run the user's code. `onward` serializes the stage's value."""
    base = dataclasses.replace(
        base,
        call_limits=stage.call_limits,
        attempts=stage.attempts,
        per_stage=stage.retry == "per_stage",
        wait=stage.task_wait_seconds if stage.attempts > 1 else 0,
    )
    signatures = stage.signatures()
    if stage.allow_failed_parts and _is_batched(app, signatures[0]):
        raise ConfigurationError(
            f"Stage {stage.name!r} has allow_failed_parts=True, so its first task cannot have "
            "batch=. Put a task before it that deals with the exceptions."
        )
    if stage.skip_if:
        options = {"queue": _queue(app, stage), "serializer": _serializer(app, stage)}
        priority = signatures[0].options.get("priority")
        yield _function_link(app, stage, base, "skip_if", priority=priority, **options)
    for signature in signatures:
        limit = stage.limit_of(signature.task)
        step = dataclasses.replace(base, task_limit=(signature.task, limit) if limit else None)
        if stage.queue:
            signature.set(queue=stage.queue)
        yield Link(step, unpacking(signature) if stage.unpack_args else signature)
    if stage.on_success:
        yield _function_link(app, stage, base, "on_success", serializer=onward)


def _function_link(app: Any, stage: Stage, step: Step, role: Role, **options: Any) -> Link:
    called = ("skip_if", "on_skip") if role == "skip_if" else (role,)
    step = dataclasses.replace(step, functions=stage.function_names(step.pipeline, *called))
    return _own_link(app, step, role, **options)


def _is_batched(app: Any, signature: Any) -> bool:
    declaration = getattr(app.tasks.get(signature.task), "antflow_declaration", None)
    return bool(declaration and declaration.options.get("batch"))


def _queue(app: Any, stage: Stage) -> str | None:
    """Return the queue of the stage's first task, whose workers have the stage's functions."""
    if stage.queue:
        return stage.queue
    first = stage.signatures()[0]
    task = app.tasks.get(first.task)
    options = {"queue": first.options.get("queue") or getattr(task, "queue", None)}
    with contextlib.suppress(Exception):  # The route may depend on a call's arguments.
        return str(app.amqp.router.route(options, first.task, task_type=task)["queue"].name)
    return None


def _step_in(common: Step, stages: Sequence[Stage], position: int, of_parts: list[Stage]) -> Step:
    """Return what all the steps of one stage share."""
    stage, later = stages[position], stages[position + 1 :]
    next_for_parts = list(itertools.takewhile(of_parts.__contains__, later))
    # An item reserves the stages that it will go through itself, and a part likewise.
    next_for_item = [each for each in later if each not in of_parts]
    return dataclasses.replace(
        common,
        stage=stage.name,
        workers=stage.workers,
        stage_number=position + 1,
        capacity=None if stage.pull or position == 0 else stage.capacity,
        is_reserved=stage.reserve,
        reserves=_reserving(next_for_parts if stage in of_parts else next_for_item),
        reserves_for_part=_reserving(next_for_parts) if stage.fan_out else [],
        of_parts=stage in of_parts,
        allows_failed_parts=stage.allow_failed_parts,
    )


def _reserving(later: Sequence[Stage]) -> list[tuple[str, int]]:
    return [(each.name, each.workers) for each in itertools.takewhile(lambda s: s.reserve, later)]


def _own_link(app: Any, step: Step, role: Role, **options: Any) -> Link:
    signature = app.signature(own_task(role), **{k: v for k, v in options.items() if v is not None})
    return Link(dataclasses.replace(step, role=role), signature)


def _serializer(app: Any, stage: Stage) -> str:
    return serializer_of(app, stage.signatures()[0])


def serializer_of(app: Any, signature: Any) -> str:
    """Return the name of the serializer by which a task gets its arguments."""
    task = app.tasks.get(signature.task, app.Task)
    return str(signature.options.get("serializer") or task.serializer or app.conf.task_serializer)
