"""A worker on the asyncio pool, with a no-op task and the tasks of `pollers`."""

from __future__ import annotations

from typing import Any

from benchmarks.apps import Config, pollers
from benchmarks.journal import Journal
from celery_antflow import install, limited_task


def add_tasks(app: Any, config: Config, journal: Journal) -> None:
    app.conf.antflow_store_url = config.store_url
    app.conf.worker_pool = "celery_antflow:AsyncioPool"
    install(app)
    app.set_current()
    pollers.make_pipeline(1)  # A stage registers its functions as tasks.

    @limited_task(app=app, name="sent", shared=False, concurrency=1000, send_to="store")
    async def sent(number: int) -> None:
        journal.note(number)
