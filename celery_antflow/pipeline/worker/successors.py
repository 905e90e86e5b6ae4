"""In the process that runs a step: tells the store what follows it.

Celery would send a chain's next link, a retry or a replacement to the broker. While the message
was there, no call would hold the item's place. So the message goes to the store instead, as the
step's *report*. The store keeps it with the step's call, and enters it when that call leaves. If
no message follows, the report has the item's value or its error.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from celery import signals, states
from celery.app.task import Context
from celery.exceptions import Retry
from celery.utils.serialization import get_pickleable_exception
from kombu.exceptions import EncodeError

from celery_antflow.compat import wrapping
from celery_antflow.errors import ConfigurationError
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.definition.done import Done
from celery_antflow.pipeline.definition.step import Step
from celery_antflow.pipeline.definition.unpacking import SPREAD_HEADER
from celery_antflow.pipeline.worker.applying import prepare_request
from celery_antflow.pipeline.worker.running import RunningStep, running_step, running_steps
from celery_antflow.pipeline.worker.skipping import replace_after_done
from celery_antflow.send.capture import Catcher
from celery_antflow.send.headers import STAGE_HEADER


@functools.cache
def hand_over_steps() -> None:
    for name in (STAGE_HEADER, SPREAD_HEADER, "antflow_has_skipped", "antflow_subject"):
        wrapping.declare_request_field(name)
    signals.task_prerun.connect(_on_start)
    signals.task_postrun.connect(_on_end)
    wrapping.wrap_handle_error_state(_reporting_errors)
    wrapping.wrap_on_failure(_diverting_retry_of_lost_process)


def _on_start(task: Any, args: Any, **_: object) -> None:
    request = task.request
    if (step := Step.of_request(request)) is None:
        return
    request.antflow_call_limits = step.limits_inside
    if request.is_eager:
        prepare_request(request, step)
    elif request.antflow_permit is not None:
        _watch(RunningStep(task.app, request, step))
    if step.allows_failed_parts and step.role == "task" and args and isinstance(args[0], list):
        # The task gets exceptions, and a retry must send what stood for them.
        request.args = [list(args[0]), *args[1:]]
        args[0][:] = payloads.with_errors(task.app, args[0])


def _watch(running: RunningStep) -> None:
    """From now on, divert to the store any message that continues this step."""
    running_steps[running.last_task_id] = running
    wrapping.wrap_send_task_message(running.app, _diverting_successors)


def _on_end(task: Any, state: str | None, retval: Any, **_: object) -> None:
    running = running_step(task.request) if running_steps else None
    if running is None:
        if isinstance(retval, Done) and not task.request.is_eager:
            replace_after_done(task.app, task.request, retval.value, None)
        return
    try:
        if isinstance(retval, Done):
            replace_after_done(task.app, task.request, retval.value, running)
        elif state == states.SUCCESS and _ends_its_item(running):
            serializer = running.step.value_serializer or running.app.conf.result_serializer
            payload = b"" if running.step.drops_value else payloads.encode(retval, serializer)
            running.report({"succeeded": True}, payload=payload)
    except Exception as error:  # The value cannot be serialized, or is too long.
        running.report_error(error)
    finally:
        del running_steps[running.last_task_id]


def _ends_its_item(running: RunningStep) -> bool:
    """Tell whether it is the last step, or has cut its chain short.

    Celery's state is SUCCESS even after an error in sending the next link, and that fails the item.
    """
    is_unfollowed = running.step.in_run and not running.has_reported
    return is_unfollowed and not any(map(Step.of_link, running.request.chain or ()))


def _reporting_errors(original: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a failure into a retry if the store will try the step again.

    Otherwise Celery would mark the rest of the chain as failed, and it sends no signal before that.
    """

    @functools.wraps(original)
    def handle_error_state(self: Any, task: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        running = running_step(request) if self.state == states.FAILURE else None
        if running and not running.has_reported and running.report_error(self.retval):
            error = get_pickleable_exception(self.retval)
            self.state, self.retval = states.RETRY, Retry(exc=error, when=running.step.wait)
        return original(self, task, request, *args, **kwargs)

    return handle_error_state


def _diverting_retry_of_lost_process(original: Callable[..., Any]) -> Callable[..., Any]:
    """With `retry_on_worker_lost`, the worker's main process sends the step's retry."""

    @functools.wraps(original)
    def on_failure(self: Any, *args: Any, **kwargs: Any) -> Any:
        fields = self.request_dict
        is_started_step = STAGE_HEADER in fields and fields.get("antflow_permit") is not None
        if not (is_started_step and getattr(self.task, "retry_on_worker_lost", False)):
            return original(self, *args, **kwargs)
        # If the store is away, the retry cannot be sent, and Celery handles the loss as usual.
        running = RunningStep(self.app, Context(fields), Step.parse(fields), may_wait=False)
        _watch(running)
        try:
            return original(self, *args, **kwargs)
        finally:
            running_steps.pop(running.last_task_id, None)

    return on_failure


def _diverting_successors(send: Callable[..., Any]) -> Callable[..., Any]:
    def send_task_message(producer: Any, name: str, message: Any, **options: Any) -> Any:
        # A message that is being caught already, such as a part's, has its own way into the store.
        may_continue_a_step = running_steps and not isinstance(producer, Catcher)
        found = may_continue_a_step and _step_continued_by(message, options.get("headers"))
        if not found:
            return send(producer, name, message, **options)
        running, step = found
        options["headers"] = {**(options.get("headers") or {}), STAGE_HEADER: step.header}
        if step.role in ("split", "on_success"):
            # No route of the user's names this task, and the queue of the last one has a worker.
            options.update(queue=running.queue, exchange=None, routing_key=None)
        catcher = Catcher(running.app, producer.connection)
        send(catcher, name, message, **options)
        try:
            call = running.call_of(catcher.captured, step)
        except ConfigurationError as error:
            # The message is too long. Celery fails the sending task only for an `EncodeError`.
            raise EncodeError(str(error)) from None
        running.report({"call": call.record}, call.message)
        return None

    return send_task_message


def _step_continued_by(
    message: Any, headers: Mapping[str, Any] | None
) -> tuple[RunningStep, Step] | None:
    """Return the running step that this message continues, and the message's own step."""
    _, _, embedded = message.body
    if embedded["chord"] and (running := _ended_by(_links_of(embedded["chord"]))):
        raise ConfigurationError(
            f"A task of stage {running.step.stage!r} cannot replace itself with a group or a "
            "chord, since an item is in one place at a time. Use a task or a chain, or split the "
            "item with fan_out=True."
        )
    # A retry, or the last task of a replacement, has the id of the task that it stands for.
    if running := running_steps.get(message.headers["id"]):
        return running, running.step
    # An earlier task of a replacement carries the last one in its chain.
    if running := _ended_by(embedded["chain"] or ()):
        return running, dataclasses.replace(running.step, last_task_id=running.last_task_id)
    # Otherwise it may be a later link of the chain.
    step, running = Step.of(headers), running_steps.get(message.headers["parent_id"])
    if (
        step
        and running
        and step.pipeline == running.step.pipeline
        and step.number > running.step.number
    ):
        return running, step
    return None


def _links_of(signature: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    is_chain = signature.get("subtask_type") == "chain"
    return list(signature["kwargs"]["tasks"]) if is_chain else [signature]


def _ended_by(links: Any) -> RunningStep | None:
    """Return the running step whose replacement ends with one of these links."""
    ids = ((link.get("options") or {}).get("task_id", "") for link in links)
    return next(filter(None, map(running_steps.get, ids)), None)
