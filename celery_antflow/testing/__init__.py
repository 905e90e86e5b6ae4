"""The pytest fixture `antflow`.

pytest loads this module in every project that has the package installed, whether or not its tests
use the fixture. So Celery and Redis are imported only inside the functions.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from celery_antflow.limits.shared import RateLimit, Semaphore
    from celery_antflow.permit import Permit
    from celery_antflow.store.store import Store

__all__ = ["Antflow", "Held", "antflow"]


class Held:
    """What `hold` took. It is given back by `release()`, after a `with`, or when the test ends."""

    def __init__(self, store: Store, permit: Permit) -> None:
        self._store, self._permit = store, permit

    def release(self) -> None:
        from celery_antflow.store.leases import permits

        permits.release(self._store, self._permit)

    def __enter__(self) -> Held:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Antflow:
    """What the fixture gives a test."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def advance(self, seconds: float) -> None:
        """Move the store's clock on: rates refill, and time-outs and overrides run out.

        In eager mode, each debounced call or batch that falls due on the way runs in this thread.
        """
        from celery_antflow.limits import checks
        from celery_antflow.send.eager_sends import eager_calls

        eager_calls(self._store).advance(checks.not_negative(seconds, "seconds"))

    def hold(self, limit: str | Semaphore | RateLimit) -> Held:
        """Take a mutex by its name, or a semaphore or a rate at its cost, as someone else.

        Raises `WaitTimeout` at once if the limit has no room.
        """
        from celery_antflow.errors import ConfigurationError
        from celery_antflow.limits.needs import Plan, in_order
        from celery_antflow.limits.shared import Limit, mutex_need
        from celery_antflow.store.leases import permits

        if isinstance(limit, Limit) and limit.scope == "process":
            raise ConfigurationError(
                f"{limit} has scope='process', so nobody else can take it. Use up its budget "
                "with limit.adjust(amount)."
            )
        need = limit.fixed_need() if isinstance(limit, Limit) else mutex_need(limit)
        plan = Plan(in_order([need]), wait_timeout=0)
        return Held(
            self._store, permits.acquire(self._store, plan, label="antflow.hold", urgent=True)
        )


@pytest.fixture
def antflow(monkeypatch: pytest.MonkeyPatch) -> Iterator[Antflow]:
    """Give every app a fresh `memory://` store, with `advance(seconds)` and `hold(limit)`."""
    from celery_antflow import apps
    from celery_antflow.limits import process_rates
    from celery_antflow.settings import Settings
    from celery_antflow.store import clock
    from celery_antflow.store.leases import process_lease
    from celery_antflow.store.redis.memory import forget_memory
    from celery_antflow.store.store import Store

    url = f"memory://{uuid.uuid4().hex}"
    store = Store(Settings(url))
    monkeypatch.setattr(apps, "stand_in", store)
    monkeypatch.setattr(clock, "skipping_sleeps", {url})
    monkeypatch.setattr(clock, "test_thread", threading.current_thread())
    monkeypatch.setattr(process_rates, "_rates", process_rates._Rates())
    yield Antflow(store)
    process_lease.close(store)
    store.close()
    forget_memory(url)
