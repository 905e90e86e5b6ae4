"""Sends calls for coroutines. One thread sends all of a task's calls, so they keep their order."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from celery.backends.redis import RedisBackend
from celery.canvas import Signature

from celery_antflow import running
from celery_antflow.aio.client import pacing
from celery_antflow.aio.client.threads import ClientThreads, Job
from celery_antflow.compat.apps import tasks_so_far
from celery_antflow.compat.results import send_without_subscribing

_R = TypeVar("_R")

_sender = ClientThreads(1, "antflow-sender")
# An ordered call waits for a store that is away, which must not hold up the other sends.
_ordered_sender = ClientThreads(1, "antflow-ordered-sender")


async def adelay(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Like `delay`, without blocking the event loop."""
    await pacing.take_turn()
    return await start(self.app, functools.partial(self.delay, *args, **kwargs), self)


async def aapply_async(self: Any, /, *args: Any, **options: Any) -> Any:
    """Like `apply_async`, without blocking the event loop."""
    await pacing.take_turn()
    return await start(self.app, functools.partial(self.apply_async, *args, **options), self)


def start(app: Any, send: Callable[[], _R], subject: Any = None) -> asyncio.Future[_R]:
    """Queue a send at once. Cancelling the future before its turn keeps it from happening.

    `subject` is the task or the signature that it sends.
    """
    if app.conf.task_always_eager and running.task() is not None:
        # An eager send runs its task, so the sender's thread may be waiting for this very caller.
        job = Job(send)
        threading.Thread(target=job, name="antflow-eager", daemon=True).start()
        return job.outcome
    task = tasks_so_far(app).get(subject.task) if isinstance(subject, Signature) else subject
    declaration = getattr(task, "antflow_declaration", None)
    sender = _ordered_sender if declaration and declaration.is_ordered else _sender
    return sender.run(functools.partial(_send, app, send))


def _send(app: Any, send: Callable[[], _R]) -> _R:
    if not app.conf.task_always_eager:
        backend = app.backend
        if isinstance(backend, RedisBackend) and not backend.thread_safe:
            send_without_subscribing(backend)
    return send()
