"""A run as any process sees it: the store has all of its state."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from celery_antflow.aio.client.twins import Pause, Steps, async_twin, blocking, waiting
from celery_antflow.errors import ConfigurationError, StoreUnavailable, WaitTimeout
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.client import retries
from celery_antflow.pipeline.client.launcher import Launcher
from celery_antflow.pipeline.client.news import pause_until_news
from celery_antflow.pipeline.client.progress import REFRESH_SECONDS, Display
from celery_antflow.pipeline.results import PipelineResult, RunStats, stats_of
from celery_antflow.store import runs
from celery_antflow.store.outage import Outage

_T = TypeVar("_T")


class Run:
    """Made by `Pipeline.submit` and `Pipeline.attach`. Each method has a twin for asyncio."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.id = launcher.run_id

    def __repr__(self) -> str:
        return f"<Run {self.id!r} of pipeline {self._launcher.name!r}>"

    @blocking
    def stats(self) -> RunStats:
        return stats_of(read(self._launcher).run)

    @waiting
    def results(
        self, timeout: float | None = None, *, progress: bool = False
    ) -> Steps[list[PipelineResult]]:
        """Wait for the run to be done, and return every item's result in input order.

        Raises `WaitTimeout` after `timeout` seconds; the run goes on.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            run = yield from self._wait(deadline, Display(None) if progress else None)
            if self._launcher.drops_values:
                return []
            results = yield from self._results("input")
            # Results are missing if someone has retried failed items meanwhile; then wait again.
            if len(results) >= run.get("total", 0):
                return results

    @waiting
    def failures(self) -> Steps[list[PipelineResult]]:
        """Return the items that have failed so far, in input order."""
        return (yield from self._results("failed"))

    @blocking
    def cancel(self) -> None:
        """Cancel every item that has not ended. A task that is running finishes first."""
        if not runs.stop(self._launcher.store, self.id, "all"):
            raise runs.no_such_run(self.id)

    @blocking
    def retry_failed(self) -> int:
        """Put each failed item back at the start of the stage where it failed. Returns how many.

        Of an item that failed in its parts, only the failed parts run again.
        """
        self._check_same_stages(read(self._launcher).run)
        return retries.retry(self._launcher)

    astats = async_twin(stats)
    aresults = async_twin(results)
    afailures = async_twin(failures)
    acancel = async_twin(cancel)
    aretry_failed = async_twin(retry_failed)

    def _check_same_stages(self, run: runs.Record) -> None:
        then, now = (_layout(each["stages"]) for each in (run, self._launcher.opening()))
        if then != now:
            raise ConfigurationError(
                f"Run {self.id!r} began with the stages {then}, which have changed. Submit the "
                "items of its failures() as a new run."
            )

    def _wait(self, deadline: float, display: Display | None) -> Steps[runs.Record]:
        launcher = self._launcher
        try:
            while True:
                page = yield from through_outage(
                    lambda: read(launcher), lambda: time.monotonic() >= deadline
                )
                if display:
                    display.show(stats_of(page.run))
                if page.run["done"]:
                    return page.run
                if (remaining := deadline - time.monotonic()) <= 0:
                    raise WaitTimeout(_not_done(stats_of(page.run)))
                longest = min(remaining, REFRESH_SECONDS if display else math.inf)
                with pause_until_news(launcher.store, page.run, longest) as pause:
                    yield pause
        finally:
            if display:
                display.close()

    def _results(self, order: runs.Order) -> Steps[list[PipelineResult]]:
        app, results = self._launcher.app, list[PipelineResult]()
        for page in runs.read_pages(self._launcher.store, self.id, order, ["input", "payload"]):
            results += (
                result_of(app, page.run, outcome, payloads.decode(app, given), payload)
                for outcome, (given, payload) in page.outcomes
            )
            yield Pause(0)  # A long run must not keep a thread from the other coroutines.
        return results


def read(
    launcher: Launcher, order: runs.Order | None = None, start: int = 0, fields: Sequence[str] = ()
) -> runs.Page:
    page = runs.require(launcher.store, launcher.run_id, order, start, fields)
    check_owner(launcher, page.run)
    return page


def check_owner(launcher: Launcher, run: runs.Record) -> None:
    if run["pipeline"] != launcher.name:
        raise ConfigurationError(
            f"Run {launcher.run_id!r} belongs to pipeline {run['pipeline']!r}, not to "
            f"{launcher.name!r}. Run ids are shared by all pipelines of a namespace."
        )


def result_of(
    app: Any, run: runs.Record, outcome: runs.Record, item: Any, payload: bytes
) -> PipelineResult:
    if outcome["state"] == "succeeded":
        return PipelineResult(outcome["index"], item, payloads.decode(app, payload))
    stage = run["stages"][outcome["stage"] - 1]["name"]
    error = payloads.error_of(app, outcome, payload)
    return PipelineResult(outcome["index"], item, error=error, stage=stage)


def through_outage(attempt: Callable[[], _T], has_given_up: Callable[[], bool]) -> Steps[_T]:
    """Repeat `attempt` through an outage of the store, since the run outlives that too."""
    outage = Outage("Still waiting for a pipeline's run.", longest_pause=1)
    while True:
        try:
            return attempt()
        except StoreUnavailable as error:
            if not error.transient or has_given_up():
                raise
            yield Pause(outage.note(error))


def _layout(stages: Sequence[runs.Record]) -> list[str]:
    return [
        f"{stage['name']} (parts)" if stage.get("of_parts") else stage["name"]
        for stage in stages
        if not stage.get("implicit")
    ]


def _not_done(stats: RunStats) -> str:
    ended = stats.succeeded + stats.failed + stats.cancelled
    stuck = [
        f" Stage {name}: {each.message}." for name, each in stats.stages.items() if each.message
    ]
    return (
        f"Run {stats.id!r} is not done: {ended} of {stats.total} items have ended.{''.join(stuck)}"
    )
