"""Finds calls by id, task name, key or arguments."""

from __future__ import annotations

from collections.abc import Iterator

from celery_antflow.monitor.arguments import with_arguments
from celery_antflow.monitor.call_listing import oldest_first
from celery_antflow.monitor.views import State, state_of
from celery_antflow.store import records
from celery_antflow.store.failed import FailedCalls
from celery_antflow.store.overview import Overview, Record
from celery_antflow.store.phrase import Phrase
from celery_antflow.store.store import Store


def find_calls(store: Store, text: str, state: State | None, limit: str | None) -> Iterator[Record]:
    """Yield the calls that have the text, with their arguments. Failed ones come last."""
    overview, phrase = Overview(store), Phrase(text)
    calls = _with_task_id(store, text) or _candidates(store, phrase, state)
    wanted = (
        call
        for call in calls
        if state in (None, state_of(call)) and limit in (None, call.get("limit"), *call["holds"])
    )
    for call in with_arguments(overview, wanted):
        fields = map(call.get, ("task_id", "name", "args", "kwargs"))
        error, fair = call.get("error", {}), call.get("fair", {})
        others = (fair.get("key"), error.get("type"), error.get("message"))
        if phrase.is_in([*fields, *call.get("needs", ()), *others]):
            yield call


def _with_task_id(store: Store, text: str) -> list[Record]:
    """A whole task id needs no scan. A shorter text may be meant as something else too."""
    if len(text) != len("00000000-0000-0000-0000-000000000000"):
        return []
    return [*Overview(store).tagged(records.tag("task", text)), *FailedCalls(store).calls([text])]


def _candidates(store: Store, phrase: Phrase, state: State | None) -> Iterator[Record]:
    overview = Overview(store)
    if state != "failed":
        ids = overview.candidate_ids(phrase)
        if state in ("running", "snoozed"):
            # That spares reading every waiter, when the text is as common as a task's name.
            in_state = overview.owned_ids() if state == "running" else overview.snoozed_ids()
            ids = filter(set(in_state).__contains__, ids)
        yield from oldest_first(overview.calls(ids))
    if state in (None, "failed"):
        failed = FailedCalls(store).calls(overview.candidate_ids(phrase, failed=True))
        yield from sorted(failed, key=lambda call: -call["failed"])
