"""The Celery apps under measurement. The runner and its workers build them from one `Config`."""

from __future__ import annotations

import importlib
from typing import Any, Literal, NamedTuple

from celery import Celery

from benchmarks.journal import Journal

CONFIG_VARIABLE = "ANTFLOW_BENCHMARK"
HOLD_SECONDS = 0.02

#: Workers of the "stock" app never import celery_antflow.
Kind = Literal["stock", "antflow", "callers", "coroutines"]


class Config(NamedTuple):
    kind: Kind
    broker_url: str
    store_url: str
    journal_path: str


def make_app(config: Config) -> Any:
    """Return an app with Celery's default settings, so with no result backend."""
    app = Celery("benchmark", broker=config.broker_url, set_as_current=False, fixups=[])
    app.conf.worker_proc_alive_timeout = 60
    journal = Journal(config.journal_path)

    @app.task(name="plain", shared=False)
    def plain() -> None:
        journal.note(-1)

    importlib.import_module(f"{__name__}.{config.kind}").add_tasks(app, config, journal)
    return app
