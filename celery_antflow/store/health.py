"""What `doctor` asks of the server."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from redis import ResponseError

from celery_antflow.errors import ConfigurationError
from celery_antflow.store.overview import Overview
from celery_antflow.store.redis.failures import eviction_warning
from celery_antflow.store.redis.safety import check_safety
from celery_antflow.store.store import Store


@dataclass(frozen=True)
class Health:
    #: This and `is_append_only` are None where an ACL forbids INFO.
    version: tuple[int, ...] | None
    is_append_only: bool | None
    #: The share of `maxmemory` in use, if there is such a bound.
    fullness: float | None
    eviction_warning: str | None
    #: Why a worker would not trust this server with its calls.
    refusal: str | None
    lease_ids: frozenset[str]
    #: Leases past their end, which no process has reaped.
    lapsed_leases: int
    #: How many different brokers the workers of the namespace have.
    brokers: int


def examine(store: Store) -> Health:
    """Raises `StoreUnavailable` unless the server runs our scripts and lets them write."""
    now = Overview(store).now()
    store.call("close", {"lease": "doctor"})
    with store.explaining():
        leases: Any = store.client.zrange(store.key("leases"), 0, -1, withscores=True)
        try:
            info: Any = store.client.info()
        except ResponseError:
            info = {}
        warning = eviction_warning(store.client)
        refusal = _refusal(store)
        brokers = _brokers_of_workers(store)
    version = info.get("redis_version")
    return Health(
        version=tuple(map(int, str(version).split("."))) if version else None,
        is_append_only=bool(info["aof_enabled"]) if "aof_enabled" in info else None,
        fullness=info["used_memory"] / info["maxmemory"] if info.get("maxmemory") else None,
        eviction_warning=warning,
        refusal=refusal,
        lease_ids=frozenset(lease_id.decode() for lease_id, _ in leases),
        lapsed_leases=sum(ends < now for _, ends in leases),
        brokers=len(brokers),
    )


def _refusal(store: Store) -> str | None:
    try:
        check_safety(store.client, store.settings)
    except ConfigurationError as error:
        return str(error)
    return None


def _brokers_of_workers(store: Store) -> set[str]:
    worker_ids: Any = store.client.smembers(store.key("workers:"))
    stored: list[Any] = [store.client.get(store.key(f"lease:{it.decode()}")) for it in worker_ids]
    leases = [json.loads(lease) for lease in stored if lease]
    return {lease["broker"] for lease in leases if "broker" in lease}
