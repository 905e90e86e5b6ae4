"""The limited tasks that the last release can run too, so that the two can be compared."""

from __future__ import annotations

from typing import Any

from benchmarks.apps import Config
from benchmarks.journal import Journal
from celery_antflow import install, limited_task


def add_tasks(app: Any, config: Config, journal: Journal) -> None:
    app.conf.antflow_store_url = config.store_url
    install(app)

    @limited_task(app=app, name="in_line", shared=False, mutex="line", send_to="broker")
    def in_line() -> None:
        journal.note(0)

    @limited_task(app=app, name="roomy", shared=False, concurrency=1000)
    def roomy() -> None:
        journal.note(0)
