"""Limited tasks, and the steps of pipelines."""

from __future__ import annotations

import time
from typing import Any

from benchmarks.apps import HOLD_SECONDS, Config
from benchmarks.journal import Journal
from celery_antflow import Batch, Semaphore, Snooze, concurrency_limit, install, limited_task

JOB_SECONDS = 6
POLL_SECONDS = 3
API_SECONDS = 0.001


def add_tasks(app: Any, config: Config, journal: Journal) -> None:
    app.conf.antflow_store_url = config.store_url
    install(app)

    @limited_task(app=app, name="in_line", shared=False, mutex="line", send_to="broker")
    def in_line() -> None:
        journal.note(0)

    @limited_task(app=app, name="roomy", shared=False, concurrency=1000)
    def roomy() -> None:
        journal.note(0)

    @limited_task(app=app, name="mutex", shared=False, mutex="work")
    def work(number: int) -> None:
        journal.note(number, HOLD_SECONDS)

    @limited_task(
        app=app, name="keyed", shared=False, semaphore=Semaphore("tenant", 1, key="{key}")
    )
    def keyed(key: int) -> None:
        journal.note(key)

    @limited_task(app=app, name="sent", shared=False, concurrency=1000, send_to="store")
    def sent(number: int) -> None:
        journal.note(number)

    # Each call is noted as it ends, since most of its cost comes after the function.
    @limited_task(
        app=app,
        name="batched",
        shared=False,
        concurrency=1000,
        batch=Batch(100, max_wait=0.1),
        on_success=lambda *_: journal.note(0),
    )
    def batched(number: list[int]) -> None:
        pass

    @app.task(name="echo", shared=False)
    def echo(item: object) -> object:
        return item

    @app.task(name="count_to", shared=False)
    def count_to(count: int) -> list[int]:
        return list(range(count))

    @app.task(name="submit", shared=False)
    def submit(item: int) -> float:
        call_api()
        return time.monotonic() + JOB_SECONDS

    @app.task(name="poll", shared=False)
    def poll(done_at: float) -> None:
        call_api()
        if time.monotonic() < done_at:
            raise Snooze(POLL_SECONDS)


def call_api() -> None:
    with concurrency_limit():
        time.sleep(API_SECONDS)
