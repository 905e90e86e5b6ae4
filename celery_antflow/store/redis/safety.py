"""Decides whether a server may be trusted with the only copy of a waiting call."""

from __future__ import annotations

from typing import Any

import redis

from celery_antflow.errors import ConfigurationError
from celery_antflow.settings import Settings
from celery_antflow.store.redis.failures import eviction_warning

_FORGETFUL = (
    "The store has neither an append-only file nor a replica, so a crash of Redis loses the calls "
    "that wait there. Set `appendonly yes` in redis.conf."
)


def check_safety(client: redis.Redis, settings: Settings) -> list[str]:
    """Return a warning for each way in which the server can lose calls.

    A server that nobody chose as the store raises `ConfigurationError` instead.
    """
    risks = list(filter(None, [eviction_warning(client)]))
    # A broker's calls are no less safe in the store. Sentinel has no replica just after a failover.
    if settings.store_origin != "broker" and settings.scheme != "sentinel" and _forgets(client):
        risks.append(_FORGETFUL)
    if risks and settings.store_origin == "backend":
        raise ConfigurationError(
            f"The result backend at {settings.safe_url} would be the store, which has the only "
            f"copy of each waiting call. {' '.join(risks)} Or name a server in antflow_store_url: "
            "a safer one, or this one to accept the risk."
        )
    return risks


def _forgets(client: redis.Redis) -> bool:
    try:
        info: Any = client.info()
    except redis.ResponseError:
        # An ACL may forbid INFO, and limits work without it.
        return False
    is_primary = info.get("role") == "master"
    return is_primary and info.get("aof_enabled") == 0 and not info.get("connected_slaves")
