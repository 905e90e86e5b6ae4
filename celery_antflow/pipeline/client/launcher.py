"""Turns a run's items into the calls with which they begin, or begin a failed stage again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from celery_antflow.apps import store_for
from celery_antflow.errors import StoreUnavailable
from celery_antflow.pipeline import payloads
from celery_antflow.pipeline.definition.builder import (
    build_links,
    failure_link,
    serializer_of,
    stage_records,
)
from celery_antflow.pipeline.definition.item_keys import ItemKeys
from celery_antflow.pipeline.definition.signatures import signature_of
from celery_antflow.pipeline.definition.stage import Stage
from celery_antflow.pipeline.definition.step import Link
from celery_antflow.pipeline.step_calls import call_of, capture, route_of
from celery_antflow.store import records, runs


class Launcher:
    """For one run of a pipeline, on workers."""

    #: How many entries may be made before the first of them is stored.
    batch_size = runs.PAGE

    def __init__(
        self,
        app: Any,
        name: str,
        stages: Sequence[Stage],
        run_id: str,
        *,
        keys: ItemKeys,
        on_complete: Any,
        drops_values: bool,
    ) -> None:
        self.app, self.name, self.stages, self.run_id = app, name, stages, run_id
        self.store = store_for(app)
        self._keys, self.drops_values = keys, drops_values
        self._links = build_links(app, name, stages, in_run=True, drops_value=drops_values)
        self._on_complete = None if on_complete is None else signature_of(on_complete)
        self._connection = app.connection_for_write()
        self._tag = records.tag("run", run_id)

    def opening(self, **flags: bool) -> runs.Record:
        """Return the record of the new run. `flags` are `streamed` or `held`."""
        stages = stage_records(self.stages)
        for record, stage in zip(stages, self.stages, strict=False):
            if stage.queue:
                record["routes"] = {route_of(self.app, stage.queue): True}
        seconds = self.app.backend.prepare_expires(None)
        return runs.without_none(
            id=self.run_id,
            pipeline=self.name,
            stages=stages,
            tag=self._tag,
            keep=seconds * 1000 if seconds else None,
            **flags,
        )

    def entry(self, index: int, item: Any, given: bytes) -> runs.Entry:
        """Return a new item's entry. `given` is from `encode`."""
        entry = self.resume(index, 1, item, item)
        entry.given = given
        return entry

    def encode(self, item: Any) -> bytes:
        """Raises kombu's `EncodeError` if the item cannot be stored."""
        return payloads.encode(item, serializer_of(self.app, self._links[0].signature))

    def resume(self, index: int, stage_number: int, value: Any, item: Any) -> runs.Entry:
        """Return the entry that starts the item at this stage, with `value` as its input."""
        (step, first), *rest = self._from(stage_number)
        message = b""
        try:
            captured = capture(self.app, self._connection, first, value, rest)
            message = captured.packed
            call = call_of(self.app, captured, step)
            if keys := self._keys.record(self._keys.plan(item)):
                call.record["item"]["keys"] = keys
        except StoreUnavailable:
            raise
        except Exception as error:
            # Such as arguments that the task does not take, or a key that the item lacks.
            return self.failure(index, stage_number, error, message)
        call.record["tags"].append(self._tag)
        return runs.Entry(index, call=call.record, message=message)

    def retry_item(
        self, index: int, stage_number: int, first_message: bytes, given: bytes
    ) -> runs.Entry:
        value = payloads.stage_input(self.app, first_message)
        return self.resume(index, stage_number, value, payloads.decode(self.app, given))

    def retry_part(self, stage_number: int, first_message: bytes) -> runs.Call:
        (step, first), *rest = self._for_part(stage_number)
        value = payloads.stage_input(self.app, first_message)
        return call_of(self.app, capture(self.app, self._connection, first, value, rest), step)

    def failure(
        self, index: int, stage_number: int, error: BaseException, resume: bytes = b""
    ) -> runs.Entry:
        summary, payload = payloads.encode_error(self.app, error)
        outcome = {"state": "failed", "stage": stage_number, "error": summary}
        return runs.Entry(index, outcome=outcome, message=resume, payload=payload)

    def callbacks(self) -> dict[str, runs.Call]:
        """Return the calls that the store enters when their time comes, by name."""
        app, calls = self.app, {}
        if self._on_complete is not None:
            captured = capture(app, self._connection, self._on_complete, self.run_id)
            calls["complete"] = call_of(app, captured)
        for number, stage in enumerate(self.stages, 1):
            if stage.on_failure:
                step, signature = failure_link(app, stage, self._from(number)[0].step)
                captured = capture(app, self._connection, signature, None)
                calls[f"failure{number}"] = call_of(app, captured, step, after=step)
        return calls

    def fill(self, entries: Sequence[runs.Entry] = (), **changes: Any) -> runs.Record:
        return runs.fill(self.store, self.run_id, entries, **changes)

    def _from(self, stage_number: int) -> list[Link]:
        """Return the links from the first of the user's tasks in this stage on."""
        links = (link for link in self._links if link.step.stage_number >= stage_number)
        return list(itertools.dropwhile(lambda link: link.step.role == "join", links))

    def _for_part(self, stage_number: int) -> list[Link]:
        return list(itertools.takewhile(lambda link: link.step.of_parts, self._from(stage_number)))
