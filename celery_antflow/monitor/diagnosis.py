"""`doctor`: checks the settings, the store, the workers and what is waiting."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from celery import Celery
from celery.app import app_or_default
from kombu.exceptions import OperationalError

from celery_antflow.apps import is_installed, store_for
from celery_antflow.errors import AntflowError
from celery_antflow.monitor import formatting
from celery_antflow.monitor.broker import connected
from celery_antflow.monitor.names import is_built_in
from celery_antflow.monitor.views import LimitStatus
from celery_antflow.store.health import Health, examine
from celery_antflow.store.overview import Overview
from celery_antflow.store.queues import backlogs
from celery_antflow.store.records import ANY_GROUP, group_of, queue_of
from celery_antflow.store.store import Store

_OLDEST_REDIS = (6, 2)
_NEARLY_FULL = 0.9
_ADD_INSTALL = "Add celery_antflow.install(app) where the Celery app is created"


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    message: str


def doctor(*, timeout: float = 2, app: Celery | None = None) -> list[Finding]:
    """Return what is well and what is not. `timeout` is how long to wait for workers' replies."""
    app = app_or_default(app)
    findings = list(_check_app(app))
    try:
        store = store_for(app)
        if store.is_in_memory:
            unshared = "The store is memory://, so each process counts limits by itself."
            return [*findings, Finding("warning", f"{unshared} It is meant for tests.")]
        findings += _check_store(store, examine(store))
        findings += _check_workers(app, store, timeout)
        findings += _check_lines(store)
    except AntflowError as error:
        findings.append(Finding("problem", str(error)))
    return findings


def _check_app(app: Celery) -> Iterator[Finding]:
    app.loader.import_default_modules()
    has_project_code = not all(map(is_built_in, app.tasks))
    if has_project_code and not is_installed(app):
        yield Finding("problem", f"This app cannot send or run limited calls. {_ADD_INSTALL}.")


def _check_store(store: Store, health: Health) -> Iterator[Finding]:
    settings = store.settings
    yield Finding(
        "ok", f"The store at {settings.safe_url} runs scripts in namespace {settings.namespace}."
    )
    if health.version and health.version < _OLDEST_REDIS:
        version = ".".join(map(str, health.version))
        yield Finding("problem", f"The store is Redis {version}. Upgrade it to 6.2 or later.")
    if health.refusal:
        yield Finding("problem", f"Workers will not start. {health.refusal}")
    if health.eviction_warning:
        yield Finding("warning", health.eviction_warning)
    if health.is_append_only is False:
        yield Finding(
            "warning",
            "The store has no append-only file, so a crash of Redis can lose waiting calls. "
            "Set `appendonly yes`.",
        )
    if health.fullness and health.fullness > _NEARLY_FULL:
        yield Finding(
            "problem" if health.fullness >= 1 else "warning",
            f"The store uses {health.fullness:.0%} of its maxmemory, and takes no calls once it "
            "is full. Raise maxmemory, or purge a line.",
        )
    if health.brokers > 1:
        yield Finding(
            "warning",
            f"Workers of {health.brokers} broker databases, key prefixes or virtual hosts use the "
            f"namespace {settings.namespace}. Each runs only its own calls, but they share every "
            "limit. To keep the limits apart, give each deployment its own antflow_namespace.",
        )
    if health.lapsed_leases:
        yield Finding(
            "warning",
            f"Leases of dead processes that still hold their permits: {health.lapsed_leases}. "
            "Any running worker takes those back.",
        )


def _check_workers(app: Celery, store: Store, timeout: float) -> Iterator[Finding]:
    try:
        with connected(app) as connection:
            # Every worker knows `stats`. One without the package would log an unknown command.
            replies = app.control.inspect(timeout=timeout, connection=connection).stats() or {}
    except OperationalError as error:
        yield Finding("problem", f"Cannot reach the broker: {error}")
        return
    if not replies:
        yield Finding(
            "problem", f"No worker answered in {timeout:g} s. Start one, or raise --timeout."
        )
    lease_ids = examine(store).lease_ids
    for name, stats in sorted(replies.items()):
        yield _check_worker(name, stats.get("antflow"), store, lease_ids)


def _check_worker(
    name: str, gate: Mapping[str, Any] | None, store: Store, lease_ids: frozenset[str]
) -> Finding:
    if gate is None:
        return Finding(
            "problem", f"Worker {name} ignores the limits on calls. {_ADD_INSTALL}, and restart it."
        )
    if gate["namespace"] != store.settings.namespace:
        return Finding(
            "warning",
            f"Worker {name} is in namespace {gate['namespace']}, and shares no limits with this "
            f"one. To see its own: antflow --namespace {gate['namespace']} ...",
        )
    if not gate["is_lease_good"]:
        return Finding(
            "problem",
            f"Worker {name} cannot renew its lease at {gate['store']}, so it starts no limited "
            "calls. Its log says why.",
        )
    # One server can go by several URLs, so the test is whether the lease is here.
    if gate["lease_id"] not in lease_ids:
        return Finding(
            "problem",
            f"Worker {name} keeps its limits in another store, {gate['store']}. "
            "Give every process the same antflow_store_url.",
        )
    return Finding(
        "ok",
        f"Worker {name} of group {gate['worker_group']} runs {gate['running']:,} of at most "
        f"{gate['max_concurrent_executions']:,} tasks.",
    )


def _check_lines(store: Store) -> Iterator[Finding]:
    for route in sorted({backlog.route for backlog in backlogs(store) if not backlog.is_staffed}):
        group, queue = group_of(route), queue_of(route)
        of_group = "" if group == ANY_GROUP else f" of group {group}"
        yield Finding(
            "problem", f"Calls wait for queue {queue}, and no worker{of_group} consumes it."
        )
    for limit in map(LimitStatus.from_record, Overview(store).overridden()):
        yield Finding("warning", f"{limit.id}: {formatting.notes(limit)}.")
