"""The subcommands that only look."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, get_args

import click
from celery import Celery

from celery_antflow.errors import StoreUnavailable
from celery_antflow.monitor import formatting, live, queries, runs
from celery_antflow.monitor.cli import tables
from celery_antflow.monitor.cli.output import (
    fail,
    json_option,
    note,
    say,
    say_json,
    until_interrupted,
)
from celery_antflow.monitor.names import is_limit
from celery_antflow.monitor.queues import queues
from celery_antflow.monitor.views import State
from celery_antflow.monitor.why import why

_page_option = click.option("--page", type=click.IntRange(1, 10**9), default=1, help="From 1.")
_page_size_option = click.option(
    "--page-size", type=click.IntRange(1, 10**9), default=50, show_default=True
)


def _show_page(
    read: Callable[..., list[Any]],
    as_table: Callable[[list[Any]], list[str]],
    plural: str,
    *,
    page: int,
    page_size: int,
    as_json: bool,
) -> None:
    rows = read(offset=(page - 1) * page_size, count=page_size + 1)
    if as_json:
        say_json(rows[:page_size])
    elif rows:
        for line in as_table(rows[:page_size]):
            say(line)
    else:
        note(f"No {plural}." if page == 1 else f"No more {plural}.")
    if len(rows) > page_size:
        note(f"There are more: --page {page + 1}")


@click.command("list")
@click.option("--limit", metavar="LIMIT", help="Only its holders and its line.")
@click.option("--state", type=click.Choice(get_args(State)))
@click.option("--search", metavar="TEXT", help="In ids, task names, keys, arguments and errors.")
@_page_option
@_page_size_option
@json_option
@click.pass_obj
def list_calls(
    app: Celery, /, limit: str | None, state: State | None, search: str | None, **paging: Any
) -> None:
    """List calls with their state and message."""
    read = functools.partial(queries.list_calls, limit, state, search=search, app=app)
    _show_page(read, tables.calls, "calls", **paging)


@click.command("limits")
@_page_option
@_page_size_option
@json_option
@click.pass_obj
def list_limits(app: Celery, /, **paging: Any) -> None:
    """List the limits in use, longest wait first."""
    _show_page(functools.partial(queries.limits, app=app), tables.limits, "limits in use", **paging)


@click.command("queues")
@json_option
@click.pass_obj
def list_queues(app: Celery, as_json: bool) -> None:
    """List the queues with calls that lack only a worker."""
    found = queues(app=app)
    if as_json:
        say_json(found)
    elif found:
        for line in tables.queues(found):
            say(line)
    else:
        note("No call in the store lacks only a worker.")


@click.command("runs")
@_page_option
@_page_size_option
@json_option
@click.pass_obj
def list_runs(app: Celery, /, **paging: Any) -> None:
    """List pipeline runs and their stages."""
    _show_page(functools.partial(runs.runs, app=app), tables.runs, "runs", **paging)


@click.command("why")
@click.argument("subject", metavar="TASK_ID|LIMIT")
@json_option
@click.pass_obj
def explain(app: Celery, subject: str, as_json: bool) -> None:
    """Say what a call waits for, and who holds that."""
    found = why(subject, app=app)
    if as_json:
        say_json(found)
    if found is None and is_limit(subject):
        fail(f"Nobody holds or waits for {subject}. `antflow limits` lists those in use.")
    if found is None:
        fail(
            f"The store holds no call {subject}. It is over, has no limits, or has not left the "
            "broker; `antflow doctor` checks that workers are there to take it."
        )
    for line in [] if as_json else tables.explanation(found):
        say(line)


@click.command()
@click.option(
    "--interval", type=click.FloatRange(0.1, 3600), default=1, help="Seconds between looks."
)
@click.option("--once", is_flag=True, help="Print one view and exit, as it does off a terminal.")
@json_option
@click.pass_obj
def top(app: Celery, interval: float, once: bool, as_json: bool) -> None:
    """Watch limits and runs, live."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def view() -> list[str]:
        seen = live.top(app=app)
        limits = tables.limits(seen.limits) if seen.limits else ["No limits in use."]
        return limits + (["", *tables.runs(seen.runs)] if seen.runs else [])

    console = Console()
    if as_json:
        say_json(live.top(app=app))
    elif once or not console.is_terminal:
        for line in view():
            say(line)
    else:
        lines = view()
        with Live(console=console, screen=True, auto_refresh=False) as screen, until_interrupted():
            while True:
                title = f"antflow top  {time.strftime('%X')}  (Ctrl-C leaves)"
                text = Text("\n".join([title, "", *lines]), no_wrap=True, overflow="ellipsis")
                screen.update(text, refresh=True)
                time.sleep(interval)
                try:
                    lines = view()
                except StoreUnavailable as error:
                    lines = [str(error)]


@click.command()
@click.option("--watch", is_flag=True, help="Print calls as they block, not those blocked now.")
@json_option
@click.pass_obj
def events(app: Celery, watch: bool, as_json: bool) -> None:
    """Print blocked calls, one on each line."""
    with until_interrupted():
        for event in live.events(watch=watch, app=app):
            if as_json:
                say_json(event, indent=None)
            else:
                call = f"{event.name}[{event.task_id}]"
                say(f"{formatting.moment(event.time)}  {event.reason}  {call}  {event.message}")


COMMANDS = (list_calls, list_limits, list_queues, list_runs, explain, top, events)
