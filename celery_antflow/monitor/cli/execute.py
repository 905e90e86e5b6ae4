"""`execute`: sends a task, and with `--wait` follows it to its end."""

from __future__ import annotations

import contextlib
import json
import signal
import time
from typing import Any

import click
from celery import Celery, states
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult

from celery_antflow.errors import ConfigurationError, StoreUnavailable
from celery_antflow.monitor import submission
from celery_antflow.monitor.cancellation import cancel
from celery_antflow.monitor.cli.output import Exit, fail, note, say, say_json
from celery_antflow.monitor.queries import status

_POLL_SECONDS = 0.25


def _parse_arguments(_ctx: Any, _option: Any, text: str) -> list[Any] | dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}.") from None
    if not isinstance(arguments, (list, dict)):
        raise click.BadParameter("give a JSON object of keyword arguments, or an array.")
    return arguments


@click.command()
@click.argument("task")
@click.option(
    "--args",
    "arguments",
    metavar="JSON",
    default="[]",
    callback=_parse_arguments,
    help="An object of keyword arguments, or an array of positional ones.",
)
@click.option("--mutex", multiple=True, help="A mutex for this call. May be given again.")
@click.option("--queue", help="In place of the task's route.")
@click.option("--priority", type=click.IntRange(0, 255), help="As the broker counts it.")
@click.option("--wait", is_flag=True, help="Print the result, and exit by the call's outcome.")
@click.option("--timeout", type=click.FloatRange(0), help="Seconds after which --wait gives up.")
@click.pass_obj
def execute(
    app: Celery,
    /,
    task: str,
    arguments: list[Any] | dict[str, Any],
    mutex: tuple[str, ...],
    wait: bool,
    timeout: float | None,
    **options: Any,
) -> None:
    """Send a task and print its id.

    TASK is its full name, or the end of it if only one task ends so.
    """
    if timeout is not None and not wait:
        raise ConfigurationError("--timeout needs --wait.")
    name = submission.full_name(task, app)
    if wait:
        _check_has_result(app, name)
    args, kwargs = ([], arguments) if isinstance(arguments, dict) else (arguments, {})
    options = {key: value for key, value in options.items() if value is not None}
    if mutex:
        options["mutex"] = list(mutex)
    result = submission.send(app, name, args, kwargs, **options)
    if not wait:
        say(result.id)
        return
    # CI systems cancel a job with SIGTERM, so treat it like Ctrl-C.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        say(result.id)
        is_over = _follow(app, result, timeout)
    except KeyboardInterrupt:
        fail(f"Interrupted. {_give_up(app, result.id)}", Exit.INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, handler)
    if not is_over:
        fail(f"No result after {timeout:g} s. {_give_up(app, result.id)}", Exit.TIMED_OUT)
    if result.state == states.REVOKED:
        fail(f"Revoked: {result.result}", Exit.REVOKED)
    if result.state == states.FAILURE:
        fail(f"Failed: {type(result.result).__name__}: {result.result}")
    say_json(result.result, indent=None)


def _check_has_result(app: Celery, name: str) -> None:
    if isinstance(app.backend, DisabledBackend):
        raise ConfigurationError(
            "--wait reads the outcome from the result backend, and there is none. "
            "Set result_backend, or run `celery --result-backend URL antflow ...`."
        )
    if name in app.tasks and app.tasks[name].ignore_result:
        raise ConfigurationError(f"--wait needs a result, and {name} has ignore_result set.")


def _follow(app: Celery, result: AsyncResult, timeout: float | None) -> bool:
    """Say what the call waits for whenever that changes. Returns whether it ended in time."""
    started, said = time.monotonic(), None
    while not result.ready():
        if timeout is not None and time.monotonic() - started >= timeout:
            return False
        # The call survives an outage of the store, so keep waiting through one.
        with contextlib.suppress(StoreUnavailable):
            if (call := status(result.id, app=app)) and call.message != said:
                note(said := call.message)
        time.sleep(_POLL_SECONDS)
    return True


def _give_up(app: Celery, task_id: str) -> str:
    call = status(task_id, app=app)
    outcome = "running" if call and call.has_started else cancel(task_id, app=app)
    if outcome == "ended":
        return "The call has just ended."
    if outcome == "running":
        return f"The call has started, and goes on. To end it: antflow cancel --terminate {task_id}"
    return "The call is cancelled." if call else "The call is revoked, unless it has started."
