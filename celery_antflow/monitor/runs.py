"""Pipelines' runs, read from the store alone, so that the project's code is not needed."""

from __future__ import annotations

from dataclasses import dataclass

from celery import Celery
from celery.app import app_or_default

from celery_antflow.apps import store_for
from celery_antflow.limits.needs import check_name
from celery_antflow.monitor import formatting
from celery_antflow.monitor.queries import PAGE_SIZE, check_page
from celery_antflow.pipeline.client import retries
from celery_antflow.pipeline.results import RunStats, stats_of
from celery_antflow.store.runs import Record, listed, read
from celery_antflow.worker.execution.endings import error_for


@dataclass(frozen=True)
class Failure:
    index: int
    stage: str
    #: Its type and message. The error itself may be of a class that only the project has.
    error: str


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
    store, found = store_for(app_or_default(app)), list[RunStats]()
    for start in range(0, count, PAGE_SIZE):
        if not (batch := listed(store, offset + start, min(PAGE_SIZE, count - start))):
            break
        found += map(stats_of, batch)
    return found


def retry_failed(run_id: str, *, app: Celery | None = None) -> int:
    """Put each failed item of a run back at the start of its stage. Returns how many they are."""
    return retries.retry_failed(app_or_default(app), check_name(run_id, "The id of the run"))


def report(run_id: str, first_index: int = 0, *, app: Celery | None = None) -> RunReport | None:
    """Return a run with its failed items from `first_index` on, or None if there is no such run."""
    store = store_for(app_or_default(app))
    page = read(store, run_id, "failed", first_index)
    if page is None:
        return None
    failures = [_failure(page.run, outcome) for outcome, _ in page.outcomes]
    following = read(store, run_id, "failed", page.next) if failures else None
    return RunReport(
        stats_of(page.run), failures, page.next if following and following.outcomes else None
    )


def _failure(run: Record, outcome: Record) -> Failure:
    error = _error(outcome)
    if "part" in outcome:
        failed = formatting.counted(outcome["failed_parts"], "part")
        error = f"{failed} failed. Part {outcome['part']}: {error}"
    return Failure(outcome["index"], run["stages"][outcome["stage"] - 1]["name"], error)


def _error(outcome: Record) -> str:
    if error := outcome.get("error"):
        # The message can be the error's repr, which names its type already.
        kind, message = error["type"], str(error["message"])
        return message if message.startswith(f"{kind}(") else f"{kind}: {message}"
    if "fate" in outcome:
        dropped = error_for(outcome["name"], outcome)
        return f"{type(dropped).__name__}: {dropped}"
    return f"{outcome['name']} ended without a result."
