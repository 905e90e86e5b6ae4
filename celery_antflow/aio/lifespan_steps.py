"""Opens the lifespans before a worker takes its first message, and closes them after its pool."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
import time
import traceback
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from billiard.process import current_process
from celery import bootsteps, signals

from celery_antflow.aio import event_loop, lifespan, lifespans
from celery_antflow.compat.coroutines import ended_child_pids, stop_if_asked
from celery_antflow.compat.pools import kind_of

logger = logging.getLogger("celery_antflow")

# Names the folder where a prefork pool's first processes say how their lifespans opened. Processes
# that are spawned inherit nothing else.
_REPORTS_VARIABLE = "ANTFLOW_LIFESPAN_REPORTS"
_SECONDS_BETWEEN_LOOKS = 0.02


def install_lifespans(app: Any) -> None:
    app.steps["worker"].add(LifespanStep)
    signals.worker_process_init.connect(_open_in_child)
    signals.worker_process_shutdown.connect(_close_in_child)


def open_here() -> None:
    """Raise the error of a lifespan that fails. Celery logs that, and ends the worker."""
    if lifespans.are_declared():
        opening = lifespan.start_opening()
        while not wait([opening], _SECONDS_BETWEEN_LOOKS).done:
            stop_if_asked()
        if opening.exception():
            lifespan.close()
        opening.result()


class LifespanStep(bootsteps.StartStopStep):
    """It starts between the pool and the consumer."""

    label = "antflow lifespan"
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        self._around_pool = _AroundPool(worker)
        worker.steps.insert(0, self._around_pool)

    def start(self, worker: Any) -> None:
        if reports := self._around_pool.reports:
            try:
                _wait_for_children(worker.pool, reports)
            except BaseException:
                worker.pool.terminate()  # Celery stops no step of a worker that has not started.
                raise
            finally:
                del os.environ[_REPORTS_VARIABLE]
                shutil.rmtree(reports, ignore_errors=True)
        elif not event_loop.obstacle:
            open_here()

    def include_if(self, worker: Any) -> bool:
        return lifespans.are_declared()


class _AroundPool(bootsteps.StartStopStep):
    """It starts before the pool does, and so stops after it."""

    label = "antflow lifespan's end"
    reports: Path | None = None

    def start(self, worker: Any) -> None:
        if kind_of(worker.pool_cls) == "prefork" and not event_loop.obstacle:
            self.reports = Path(tempfile.mkdtemp(prefix="antflow-lifespan-"))
            os.environ[_REPORTS_VARIABLE] = str(self.reports)

    def stop(self, worker: Any) -> None:
        lifespan.close()

    terminate = stop


def _wait_for_children(pool: Any, reports: Path) -> None:
    while True:
        errors = [path.read_text() for path in reports.glob("*.done")]
        if error := next(filter(None, errors), None):
            raise SystemExit(f"celery-antflow: a lifespan failed in a pool process.\n{error}")
        if len(errors) >= pool.num_processes:
            return
        if pids := ended_child_pids(pool):
            raise SystemExit(f"celery-antflow: pool process {pids[0]} died in a lifespan.")
        stop_if_asked()
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _open_in_child(**_: object) -> None:
    """It must not wait, since Celery kills a process that takes four seconds to start."""
    # The solo pool sends this signal in the worker's own process.
    is_child = current_process().name != "MainProcess"
    if is_child and lifespans.are_declared() and not event_loop.obstacle:
        opening = lifespan.start_opening()
        opening.add_done_callback(_report)

        def wait_for_opening(**_: object) -> None:
            opening.exception()

        signals.task_prerun.connect(wait_for_opening, weak=False)


def _report(opening: Future[None]) -> None:
    error = opening.exception()
    if reports := os.environ.get(_REPORTS_VARIABLE):
        with contextlib.suppress(FileNotFoundError):  # The worker has given up already.
            draft = Path(reports, str(os.getpid()))
            draft.write_text("".join(traceback.format_exception(error)) if error else "")
            draft.rename(draft.with_suffix(".done"))
    elif error:
        logger.error("A lifespan failed. The next `async def` call tries again.", exc_info=error)


def _close_in_child(**_: object) -> None:
    lifespan.close()
