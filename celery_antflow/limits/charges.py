"""When each rate last charged this thread or asyncio task, so that a refund finds its charge."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from types import MappingProxyType

from celery_antflow.limits.needs import MAX_LIMITS_PER_CALL, Need


class Charges:
    def __init__(self, name: str) -> None:
        self._latest: ContextVar[Mapping[str, float]] = ContextVar(
            name, default=MappingProxyType({})
        )

    def note(self, needs: Iterable[Need], moment: float) -> None:
        # A new mapping each time, since other asyncio tasks may have inherited this one.
        new = {need.id: moment for need in needs if need.per is not None}
        kept = [each for each in self._latest.get().items() if each[0] not in new]
        self._latest.set({**dict(kept[-MAX_LIMITS_PER_CALL:]), **new})

    def latest(self, need: Need) -> float | None:
        return self._latest.get().get(need.id)


#: Times from `time.monotonic()`.
in_process = Charges("antflow_charges_in_process")
#: The tokens of permits.
in_store = Charges("antflow_charges_in_store")
