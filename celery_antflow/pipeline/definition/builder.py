"""Checks a list of stages, and turns it into the links of a Celery chain.

A pipeline that splits gets two links of its own. `celery_antflow.split` ends the splitting stage,
and gives each part the links up to `celery_antflow.join`, which begins the joining stage.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from celery_antflow.errors import ConfigurationError
from celery_antflow.limits.needs import check_name
from celery_antflow.pipeline.definition.stage import Stage
from celery_antflow.pipeline.definition.step import JOIN_TASK, SPLIT_TASK, Link, Role, Step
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
    listed: list[dict[str, Any]] = [
        {"name": stage.name, "of_parts": True} if stage in of_parts else {"name": stage.name}
        for stage in stages
    ]
    implicit_join = {"name": stages[-1].name, "implicit": True}
    return [*listed, implicit_join] if stages[-1] in of_parts else listed


def check_pipeline_name(name: object, stages: Sequence[Stage]) -> str:
    if not (checked := check_name(name, "A pipeline's name")):
        raise ConfigurationError("A pipeline's name must not be empty.")
    for stage in stages:
        check_name(f"{checked}/{stage.name}", f"Stage {stage.name!r} with its pipeline's name")
    return checked


def build_links(app: Any, name: str, stages: Sequence[Stage], *, in_run: bool) -> list[Link]:
    """Return a signature for each step of each stage, with its `Step` in a header."""
    links: list[Link] = []
    steps = list(_steps(app, name, stages, in_run))
    for number, (unnumbered, signature) in enumerate(steps, 1):
        wants_result = number == len(steps) or signature.options.get("ignore_result") is False
        step = dataclasses.replace(
            unnumbered, number=number, skips_backend=in_run and not wants_result
        )
        signature.set(
            headers={**(signature.options.get("headers") or {}), STAGE_HEADER: step.header}
        )
        links.append(Link(step, app.signature(dict(signature))))
    return links


def _steps(app: Any, name: str, stages: Sequence[Stage], in_run: bool) -> Iterator[Link]:
    of_parts = stages_of_parts(stages)
    common = Step(name, "", 0, 0, 0, in_run=in_run)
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
        for signature in stage.signatures():
            limit = stage.limit_of(signature.task)
            step = dataclasses.replace(
                base,
                task_limit=(signature.task, limit) if limit else None,
                call_limits=stage.call_limits,
                attempts=stage.attempts,
                per_stage=stage.retry == "per_stage",
                wait=stage.task_wait_seconds if stage.attempts > 1 else 0,
            )
            yield Link(step, signature.set(queue=stage.queue) if stage.queue else signature)
        if stage.fan_out:
            following = stages[min(position + 1, len(stages) - 1)]
            yield _own_link(app, base, "split", serializer=_serializer(app, following))
    if stages[-1] in of_parts:
        # No stage joins the parts. The list becomes the item's value in a stage with no places.
        implicit = dataclasses.replace(common, stage=stages[-1].name, stage_number=len(stages) + 1)
        yield _own_link(app, implicit, "join")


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
    )


def _reserving(later: Sequence[Stage]) -> list[tuple[str, int]]:
    return [(each.name, each.workers) for each in itertools.takewhile(lambda s: s.reserve, later)]


def _own_link(app: Any, step: Step, role: Role, **options: Any) -> Link:
    signature = app.signature(SPLIT_TASK if role == "split" else JOIN_TASK, **options)
    return Link(dataclasses.replace(step, role=role), signature)


def _serializer(app: Any, stage: Stage) -> str:
    return serializer_of(app, stage.signatures()[0])


def serializer_of(app: Any, signature: Any) -> str:
    """Return the name of the serializer by which a task gets its arguments."""
    task = app.tasks.get(signature.task, app.Task)
    return str(signature.options.get("serializer") or task.serializer or app.conf.task_serializer)
