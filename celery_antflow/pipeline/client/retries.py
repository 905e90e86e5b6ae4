"""Puts a run's failed items back, each at the start of the stage where it failed."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Sequence
from typing import Any, Protocol

from celery_antflow.apps import store_for
from celery_antflow.errors import AntflowError, StoreUnavailable
from celery_antflow.pipeline.definition.step import Step
from celery_antflow.pipeline.results import stats_of
from celery_antflow.pipeline.step_calls import call_of
from celery_antflow.send import envelope
from celery_antflow.send.capture import Captured, queue_of
from celery_antflow.store import parts, runs
from celery_antflow.store.store import Store

logger = logging.getLogger("celery_antflow")


class Source(Protocol):
    """Makes new calls out of the stored messages that began the failed stages."""

    store: Store
    run_id: str

    def fill(self, entries: Sequence[runs.Entry] = (), **changes: Any) -> runs.Record: ...

    def retry_item(
        self, index: int, stage_number: int, first_message: bytes, given: bytes
    ) -> runs.Entry | None: ...

    def retry_part(self, stage_number: int, first_message: bytes) -> runs.Call: ...

    def callbacks(self) -> dict[str, runs.Call]: ...


def retry_failed(app: Any, run_id: str) -> int:
    """Like `Run.retry_failed`, for a process without the `Pipeline`. Returns how many items.

    The items keep the stages with which they were stored.
    """
    return retry(_StoredStages(app, run_id))


def retry(source: Source) -> int:
    store, run_id = source.store, source.run_id
    if stats_of(runs.require(store, run_id).run).is_cancelling:
        raise AntflowError(f"Run {run_id!r} is being cancelled; retry once it is done.")
    count, callbacks = 0, source.callbacks()
    # The first items may end before the last is back, and the run must not count as done then.
    retrying = store.settings.lease * 1000
    for page in runs.read_pages(store, run_id, "failed", ["resume", "input"]):
        entries = []
        for outcome, (first_message, given) in page.outcomes:
            if entry := _entry(source, outcome, first_message, given):
                entry.after = outcome["number"]
                entries.append(entry)
        if entries:
            source.fill(entries, retrying=retrying, callbacks=callbacks)
            count += len(entries)
    if count:
        source.fill(retrying=0)
    return count


def _entry(
    source: Source, outcome: runs.Record, first_message: bytes, given: bytes
) -> runs.Entry | None:
    store, run_id, index = source.store, source.run_id, outcome["index"]
    if outcome.get("is_stale"):
        return runs.Entry(index)  # The store records it as superseded.
    if "split" not in outcome:
        if not first_message:
            return None
        return source.retry_item(index, outcome["stage"], first_message, given)
    failures = enumerate(parts.failed_parts(store, run_id, outcome["split"]), 1)
    unstored = (
        parts.Part(position, failure["part"], source.retry_part(failure["stage"], message))
        for position, (failure, message) in failures
    )
    owner = {"run": run_id, "index": index, "after": outcome["number"]}
    try:
        is_stored = all(parts.store_parts(store, page, **owner) for page in runs.batches(unstored))
    except StoreUnavailable:
        raise
    except Exception as error:
        # Such as a task that no longer takes the part's value. The other items can still go on.
        logger.warning("Item %d of run %r stays failed: %r", index, run_id, error)
        return None
    return runs.Entry(index) if is_stored else None


class _StoredStages:
    """Sends each stored message again as a new task. Its body, which may be signed, is kept."""

    def __init__(self, app: Any, run_id: str) -> None:
        self._app, self.store, self.run_id = app, store_for(app), run_id
        self._is_amqp = app.connection_for_write().get_transport_cls().driver_type == "amqp"

    def fill(self, entries: Sequence[runs.Entry] = (), **changes: Any) -> runs.Record:
        return runs.fill(self.store, self.run_id, entries, **changes)

    def retry_item(
        self, index: int, stage_number: int, first_message: bytes, given: bytes
    ) -> runs.Entry | None:
        # An eager run stores only the stage's input, and no message.
        if Step.of(envelope.unpack(first_message).headers) is None:
            return None
        call = self.retry_part(stage_number, first_message)
        return runs.Entry(index, call=call.record, message=call.message)

    def retry_part(self, stage_number: int, first_message: bytes) -> runs.Call:
        message, task_id = envelope.unpack(first_message), str(uuid.uuid4())
        # Workers remember a revoked id, and an expiry has probably passed.
        message.headers.update(id=task_id, eta=None, expires=None)
        message.properties.update(correlation_id=task_id, expiration=None)
        queue = queue_of(self._app, message.delivery_info)
        packed = envelope.pack_message(message)
        captured = Captured(packed, message.content_type, queue, self._is_amqp)
        return call_of(self._app, captured, Step.parse(message.headers))

    def callbacks(self) -> dict[str, runs.Call]:
        """The store still has them."""
        return {}
