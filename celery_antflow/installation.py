"""Adds limits to a Celery app."""

from __future__ import annotations

from typing import Any

from celery import signals

from celery_antflow.aio.lifespan_steps import install_lifespans
from celery_antflow.apps import is_installed, mark_installed
from celery_antflow.compat.apps import has_chosen_default_app
from celery_antflow.compat.check import IN_EVERY_PROCESS, check
from celery_antflow.compat.tracebacks import skip_tracebacks_of
from celery_antflow.pipeline.setup import install_pipeline_support
from celery_antflow.store.leases import process_lease
from celery_antflow.tasks.coroutines import prepare_for_coroutines
from celery_antflow.tasks.setup import install_task_support
from celery_antflow.tasks.snooze import Snooze
from celery_antflow.tracing import install_tracing
from celery_antflow.worker.bootstep import FLAGS, GateStep
from celery_antflow.worker.celery_batches import BatchesStep
from celery_antflow.worker.remote import register_commands
from celery_antflow.worker.spawning import SpawningStep, prepare_spawned_process

_FIXUP = "celery_antflow.installation:install_in_copy"


def install(app: Any) -> None:
    """Enforce limits on this app's workers, and let its clients send per-call limits.

    It reads no setting and opens no connection, so it may come before the app is configured.
    """
    if is_installed(app):
        return
    check(IN_EVERY_PROCESS)
    mark_installed(app)
    _serve_other_threads(app)
    install_task_support(app)
    prepare_for_coroutines()
    install_pipeline_support(app)
    install_tracing()
    install_lifespans(app)
    _prepare_pool_processes(app)
    app.steps["consumer"].update((GateStep, BatchesStep, SpawningStep))
    app.user_options["worker"].update(FLAGS)
    register_commands()


def install_in_copy(app: Any) -> None:
    """Celery calls this on the copy of an installed app that a spawned pool process unpickles."""
    install(app)
    prepare_spawned_process()


def _prepare_pool_processes(app: Any) -> None:
    # Of what we can add to an app, only its list of fix-ups is pickled with it.
    if _FIXUP not in app.fixups:
        app.fixups = [*app.fixups, _FIXUP]
    skip_tracebacks_of(Snooze)
    signals.worker_process_shutdown.connect(_close_leases)


def _close_leases(**_: object) -> None:
    # A pool process exits without running `atexit`.
    process_lease.close_all()


def _serve_other_threads(app: Any) -> None:
    """An app is current only in the thread that made it, and a web server has many others.

    There Celery makes up an app called "default", whose store and namespace are not the user's.
    """
    if app.set_as_current and not has_chosen_default_app():
        app.set_default()
