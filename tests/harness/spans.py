"""Tasks log when they run, so that a test can prove a limit without asking the store.

Times come from `time.monotonic()`, which all processes of a machine share.
"""

import contextlib
import itertools
import json
import math
import os
import time
import uuid
from types import SimpleNamespace

from celery import current_task

from tests.harness.apps import WORKER_VARIABLE, current_directory


@contextlib.contextmanager
def span(name, /, **fields):
    """Log the start and the end of a block, in a task (`async def` too) or in the test.

    It yields a dict; what the block puts there is logged with the end.
    """
    path = current_directory() / "spans"
    span_id = uuid.uuid4().hex
    origin = {
        "name": name,
        "pid": os.getpid(),
        "worker": os.environ.get(WORKER_VARIABLE),
        "task_id": current_task.request.id if current_task else None,
    }
    _append(path, span_id, {**origin, **fields, "start": time.monotonic()})
    late_fields = {}
    try:
        yield late_fields
    finally:
        _append(path, span_id, {**late_fields, "end": time.monotonic()})


def mark(name, /, **fields):
    """Log that something happened, as a span of no length."""
    with span(name, **fields):
        pass


def _append(path, span_id, record):
    # One unbuffered write to a file in append mode cannot interleave with another.
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps([span_id, record], default=str).encode() + b"\n")


def read_spans(directory):
    records = {}
    with contextlib.suppress(FileNotFoundError):
        *whole_lines, _ = (directory / "spans").read_bytes().split(b"\n")
        for span_id, record in map(json.loads, whole_lines):
            records.setdefault(span_id, {"end": None}).update(record)
    return Spans(sorted((Span(**record) for record in records.values()), key=lambda s: s.start))


class Span(SimpleNamespace):
    """Has `name`, `start`, `end`, `pid`, `worker`, `task_id` and the fields that were logged.

    `end` is None while the block runs, and for ever if its process was killed.
    """


class Spans(list):
    """Spans in the order of their starts."""

    def where(self, **fields):
        return Spans(
            span
            for span in self
            if all(getattr(span, field, None) == value for field, value in fields.items())
        )

    def running(self):
        return self.where(end=None)

    def finished(self):
        return Spans(span for span in self if span.end is not None)

    def by(self, field):
        """Return a dict of `Spans`, one for each value of the field."""
        return {value: self.where(**{field: value}) for value in dict.fromkeys(self.order(field))}

    def order(self, field="name"):
        """Return the field's values in the order in which the spans started."""
        return [getattr(span, field) for span in self]

    def peak(self, weight=None):
        """Return the most spans open at once, or the highest sum of their `weight` field.

        A span with no end stays open, so after a kill look at `finished()`.
        """
        steps = []
        for span in self:
            units = getattr(span, weight) if weight else 1
            steps += [(span.start, units), (math.inf if span.end is None else span.end, -units)]
        return max(itertools.accumulate(units for _, units in sorted(steps)), default=0)

    def most_starts_within(self, seconds):
        """Return the most spans that started in any window of this length."""
        starts = self.order("start")
        return max((sum(t <= u < t + seconds for u in starts) for t in starts), default=0)
