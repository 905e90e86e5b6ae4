"""A call's arguments as its sender wrote them for monitors, from the head of its stored message."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from celery_antflow.send import envelope
from celery_antflow.store.overview import Overview, Record, in_batches


def with_arguments(overview: Overview, calls: Iterable[Record]) -> Iterator[Record]:
    """Add `args` and `kwargs` to each call whose message has them. Its body is never read."""
    for batch in in_batches(calls):
        for call, head in zip(batch, overview.heads(batch), strict=True):
            yield {**call, **_arguments(head)}


def _arguments(head: bytes) -> dict[str, str]:
    try:
        headers = envelope.unpack(head).headers
    except (ValueError, TypeError, KeyError):  # A `with` block has no message.
        return {}
    written = {name: headers.get(f"{name}repr") for name in ("args", "kwargs")}
    return {name: str(text) for name, text in written.items() if text is not None}
