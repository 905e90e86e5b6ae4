"""The two tasks that a pipeline adds to its chain in order to split an item, and to join it.

They are steps of their own, so that the work of the user's task is stored before they begin, and
so that they can run again after a crash whatever that task's `acks_late` says.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from celery import Task
from celery.exceptions import Ignore

from celery_antflow.apps import store_for
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.definition.step import Link, Step
from celery_antflow.pipeline.parts import check_parts
from celery_antflow.pipeline.step_calls import capture, place_record
from celery_antflow.pipeline.worker.running import RunningStep, running_step
from celery_antflow.store import parts, runs


def split(task: Task, value: Any) -> Any:
    """Store a call for each element of `value`, and the call that will join their values."""
    running = running_step(task.request)
    if running is None:
        raise Ignore
    elements = check_parts(running.step.stage, value)
    links = [_link(task.app, signature) for signature in reversed(task.request.chain or ())]
    if not (links and links[0].step.of_parts):
        # No stage works on the parts, so the list goes on as it is.
        return elements
    count = next(i for i, link in enumerate(links) if link.step.role == "join")
    task.request.chain = None
    with task.app.connection_for_write() as connection:
        join = _call(running, connection, links[count:], None, queue=running.queue)
        _store(running, _parts(running, connection, links[:count], elements), len(elements))
    needs = [place_record(need) for need in running.step.places]
    opening = {"count": len(elements), "join": join.record, "needs": needs}
    running.report({"split": opening}, join.message)
    return None


def _link(app: Any, signature: Any) -> Link:
    return Link(Step.parse(signature["options"]["headers"]), app.signature(signature))


def _call(
    running: RunningStep, connection: Any, links: Sequence[Link], value: Any, **options: Any
) -> runs.Call:
    (step, first), *rest = links
    captured = capture(running.app, connection, first, value, rest, **options)
    return running.call_of(captured, step)


def _parts(
    running: RunningStep, connection: Any, links: Sequence[Link], elements: Sequence[Any]
) -> Iterator[parts.Part]:
    for number, element in enumerate(elements, 1):
        yield parts.Part(number, number, _call(running, connection, links, element))


def _store(running: RunningStep, unstored: Iterator[parts.Part], count: int) -> None:
    store = store_for(running.app)
    for page in runs.batches(unstored):
        attempt = functools.partial(parts.store_parts, store, page, count=count, **running.owner)
        if not running.through_outage(attempt):
            # The run was cancelled, or another worker has taken this call over.
            return


def join(task: Task, _: object) -> list[Any]:
    """Return the values of the item's parts, in order."""
    running = running_step(task.request)
    if running is None:
        raise Ignore
    store, values = store_for(task.app), list[Any]()
    while True:
        attempt = functools.partial(parts.read_values, store, running.owner["id"], len(values) + 1)
        if (page := running.through_outage(attempt)) is None:
            # Another worker has taken this call over, and has joined the parts already.
            raise Ignore
        failures = {failure["part"]: failure for failure in page.failures}
        for number, payload in enumerate(page.payloads, len(values) + 1):
            if number in failures:
                values.append(payloads.failed_part(failures[number], payload))
            else:
                values.append(payloads.decode(task.app, payload))
        if len(values) >= page.total:
            return values
