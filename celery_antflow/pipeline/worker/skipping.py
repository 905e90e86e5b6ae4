"""Cuts links out of a running step's chain, for `skip_if` and `Done`."""

from __future__ import annotations

import math
from typing import Any

from celery_antflow.pipeline.definition.builder import carrier
from celery_antflow.pipeline.definition.step import PASS_TASK, Step
from celery_antflow.pipeline.worker.running import RunningStep
from celery_antflow.send.capture import queue_of
from celery_antflow.tasks.limits_header import LIMITS_HEADER


def pass_on(value: Any) -> Any:
    return value


def chain_from(app: Any, request: Any, step: Step, number: float) -> list[Any]:
    """Return the request's chain without the pipeline's links before the step `number`."""
    chain = list(request.chain or ())  # The next link is its last element.
    while chain and not step.is_last:
        later = Step.of_link(chain[-1])
        if later and later.number >= number:
            break
        link = chain.pop()
        if later and later.is_last and not later.in_run:
            # In `pipeline.s()`, this link's id is the chain's result, and others may wait for it.
            return [*chain, _passing(app, link, request)]
    return chain


def chain_after_done(app: Any, request: Any, step: Step) -> list[Any]:
    if not step.in_run:
        return chain_from(app, request, step, math.inf)
    later_steps = ((link, Step.of_link(link)) for link in request.chain or ())
    return [
        link
        for link, later in later_steps
        if later and (later.role, later.stage_number) == ("on_success", step.stage_number)
    ]


def replace_after_done(app: Any, request: Any, value: Any, running: RunningStep | None) -> None:
    """Have a task that returns `value` take this one's id, so that Celery sees it succeed."""
    options = request.as_execution_options()
    options.pop(LIMITS_HEADER, None)
    options.update(
        queue=queue_of(app, request.delivery_info),
        serializer=(running and running.step.value_serializer) or carrier(app),
        shadow=request.shadow or request.task,
        ignore_result=request.ignore_result,
        replaced_task_nesting=request.replaced_task_nesting + 1,
        expires=None,
    )
    if running:
        chain = chain_after_done(app, request, running.step)
        options.update(task_id=running.last_task_id, chain=chain)
    app.tasks[PASS_TASK].apply_async((value,), add_to_parent=False, **options)


def _passing(app: Any, link: Any, request: Any) -> dict[str, Any]:
    """Return a link that ends as `link` would, with its input as its result."""
    kept = ("task_id", "reply_to", "link", "link_error", "chord", "group_id", "group_index")
    options = {name: value for name, value in link["options"].items() if name in kept}
    # No route of the user's names this task, and the running step's queue has a worker.
    options["queue"] = queue_of(app, request.delivery_info)
    return {"task": PASS_TASK, "args": (), "kwargs": {}, "options": options}
