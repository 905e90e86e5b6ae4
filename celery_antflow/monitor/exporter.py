"""Serves the metrics."""

from __future__ import annotations

from typing import TYPE_CHECKING

from celery import Celery
from celery.app import app_or_default

from celery_antflow.errors import ConfigurationError

if TYPE_CHECKING:
    from wsgiref.simple_server import WSGIServer

PORT = 9814


def metrics(
    *, port: int = PORT, address: str = "127.0.0.1", app: Celery | None = None
) -> WSGIServer:
    """Serve Prometheus metrics from a background thread, until the server's `shutdown()`."""
    try:
        from prometheus_client import CollectorRegistry, start_http_server
    except ImportError as error:
        raise ConfigurationError(
            "Metrics need prometheus-client. Install celery-antflow with its `metrics` extra."
        ) from error
    from celery_antflow.monitor.collector import StoreCollector

    registry = CollectorRegistry()
    registry.register(StoreCollector(app_or_default(app)))
    return start_http_server(port, address, registry)[0]
