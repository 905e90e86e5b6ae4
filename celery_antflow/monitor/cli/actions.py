"""The subcommands that change limits and drop calls."""

from __future__ import annotations

from typing import Any

import click
from celery import Celery

from celery_antflow.monitor import actions, cancellation, formatting, notices, resending
from celery_antflow.monitor.cli.output import fail, note, say
from celery_antflow.monitor.names import check_limit
from celery_antflow.monitor.queries import overview_of


def _in_use(app: Celery, limit: str) -> list[dict[str, Any]]:
    return [it for it in overview_of(app).limits_named(check_limit(limit)) if "declared" in it]


def _note_if_unused(app: Celery, limit: str) -> None:
    # The store has no record of an idle limit, so a misspelt name looks just like one.
    if not _in_use(app, limit):
        note(f"No call seems to use {limit} now. If that is a surprise, see `antflow limits`.")


@click.command("set-limit", context_settings={"ignore_unknown_options": True})
@click.argument("limit")
@click.argument("size", metavar="N", type=float)
@click.option("--for", "lasts", metavar="DURATION", help="Such as 30m or 1h.")
@click.pass_obj
def set_limit(app: Celery, limit: str, size: float, lasts: str | None) -> None:
    """Give a limit a size that overrides the one in the code."""
    duration = None if lasts is None else formatting.parse_duration(lasts)
    actions.set_limit(limit, size, duration=duration, app=app)
    say(notices.resized(limit, size, duration, app))
    _note_if_unused(app, limit)


@click.command("reset-limit")
@click.argument("limit")
@click.pass_obj
def reset_limit(app: Celery, limit: str) -> None:
    """Go back to the size in the code."""
    if not actions.reset_limit(limit, app=app):
        fail(f"No size was set under the name {limit}. `antflow limits` lists those that are.")
    say(notices.reset(limit, app))


@click.command()
@click.argument("limit")
@click.pass_obj
def pause(app: Celery, limit: str) -> None:
    """Let no more calls start under a limit."""
    actions.pause(limit, app=app)
    say(f"{limit} is paused. Calls that have started go on.")
    _note_if_unused(app, limit)


@click.command()
@click.argument("limit")
@click.pass_obj
def resume(app: Celery, limit: str) -> None:
    """Undo `pause`."""
    if not actions.resume(limit, app=app):
        fail(f"Nothing is paused under the name {limit}. `antflow limits` lists what is.")
    say(notices.resumed(limit, app))


@click.command()
@click.argument("target", metavar="TASK_ID|RUN_ID")
@click.option("--terminate", is_flag=True, help="Also kill it if it is running.")
@click.pass_obj
def cancel(app: Celery, target: str, terminate: bool) -> None:
    """Drop a waiting call or a run, or end a stuck holder."""
    outcome = cancellation.cancel(target, terminate=terminate, app=app)
    notice = notices.cancelled(target, outcome)
    if outcome == "running":
        fail(f"{notice} --terminate kills it.")
    say(notice)


@click.command()
@click.argument("limit")
@click.option("--dry-run", is_flag=True, help="Only count the calls.")
@click.pass_obj
def purge(app: Celery, limit: str, dry_run: bool) -> None:
    """Drop every call in a limit's line."""
    count = actions.purge(limit, dry_run=dry_run, app=app)
    calls = formatting.counted(count, "waiting call")
    say(f"{'Would drop' if dry_run else 'Dropping'} {calls} of {limit}.")


@click.command("retry-failed")
@click.argument("target", metavar="[TASK_ID|RUN_ID]", required=False)
@click.option("--task", metavar="NAME", help="Every failed call of this task.")
@click.pass_obj
def retry_failed(app: Celery, target: str | None, task: str | None) -> None:
    """Run failed calls, or the failed items of a pipeline run, again."""
    count = resending.retry_failed(target, task=task, app=app)
    if target is not None and resending.is_run(target, app):
        say(notices.retried_items(target, count))
        return
    notice = notices.resent(count, task_id=target, task=task)
    if not count:
        fail(notice)
    say(notice)


COMMANDS = (set_limit, reset_limit, pause, resume, cancel, purge, retry_failed)
