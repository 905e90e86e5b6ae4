"""Pipelines' runs, read from the store alone, so that the project's code is not needed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from celery import Celery
from celery.app import app_or_default
from celery.utils.saferepr import saferepr

from celery_antflow.apps import store_for
from celery_antflow.limits.needs import Need
from celery_antflow.monitor import formatting
from celery_antflow.monitor.queries import PAGE_SIZE, check_page, overview_of
from celery_antflow.monitor.views import error_text
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.results import RunStats, stats_of
from celery_antflow.store.runs import Record, listed, read
from celery_antflow.worker.execution.endings import error_for

_LONGEST_INPUT = 1024


@dataclass(frozen=True)
class Failure:
    index: int
    stage: str
    #: Its type and message. The error itself may be of a class that only the project has.
    error: str
    #: As Celery shows a task's arguments.
    input: str
    #: Of the step that failed.
    task_id: str | None


@dataclass(frozen=True)
class RunReport:
    stats: RunStats
    #: One page of the failed items, in input order.
    failures: list[Failure]
    #: The index from which the next page begins, if there is one.
    next_index: int | None


def runs(*, offset: int = 0, count: int = PAGE_SIZE, app: Celery | None = None) -> list[RunStats]:
    """Return a page of runs: those with items in flight, then the others, newest first."""
    check_page(offset, count)
    app = app_or_default(app)
    store, found = store_for(app), list[RunStats]()
    for start in range(0, count, PAGE_SIZE):
        if not (batch := listed(store, offset + start, min(PAGE_SIZE, count - start))):
            break
        found += (_stats(run, app) for run in batch)
    return found


def report(run_id: str, first_index: int = 0, *, app: Celery | None = None) -> RunReport | None:
    """Return a run with its failed items from `first_index` on, or None if there is no such run."""
    app = app_or_default(app)
    store = store_for(app)
    page = read(store, run_id, "failed", first_index, ["input"])
    if page is None:
        return None
    failures = [
        _failure(page.run, outcome, _shown(given, app)) for outcome, (given,) in page.outcomes
    ]
    following = read(store, run_id, "failed", page.next) if failures else None
    return RunReport(
        _stats(page.run, app), failures, page.next if following and following.outcomes else None
    )


def _stats(run: Record, app: Celery) -> RunStats:
    """Return a run's figures, in which a stage also says if an operator holds it up."""
    stats = stats_of(run)
    stages = dict(stats.stages)
    for name, stage in stats.stages.items():
        if not stage.waiting:
            continue
        limit = overview_of(app).limit(Need("stage", f"{stats.pipeline}/{name}").id) or {}
        if limit.get("paused"):
            stages[name] = replace(stage, message="Waiting for this stage, which is paused")
        elif limit.get("size") == 0:
            stages[name] = replace(stage, message="Waiting for this stage, whose size is set to 0")
    return replace(stats, stages=stages)


def _shown(given: bytes, app: Celery) -> str:
    try:
        return str(saferepr(payloads.decode(app, given), _LONGEST_INPUT))
    except Exception as error:  # It may need a serializer or a class that only the project has.
        return f"(cannot be read here: {type(error).__name__})"


def _failure(run: Record, outcome: Record, given: str) -> Failure:
    error = _error(outcome)
    if "part" in outcome:
        failed = formatting.counted(outcome["failed_parts"], "part")
        error = f"{failed} failed. Part {outcome['part']}: {error}"
    stage = run["stages"][outcome["stage"] - 1]["name"]
    return Failure(outcome["index"], stage, error, given, outcome.get("task_id"))


def _error(outcome: Record) -> str:
    if error := outcome.get("error"):
        return error_text(error)
    if "fate" in outcome:
        dropped = error_for(outcome["name"], outcome)
        return f"{type(dropped).__name__}: {dropped}"
    return f"{outcome['name']} ended without a result."
