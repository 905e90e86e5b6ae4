"""What a worker finds out about its broker and its store before it takes a limited call."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any

from celery_antflow.apps import store_for
from celery_antflow.errors import ConfigurationError, StoreUnavailable
from celery_antflow.send.brokers import kind_of, marks_to_serve
from celery_antflow.send.destinations import check_queue
from celery_antflow.store.outage import Outage
from celery_antflow.store.redis.safety import check_safety
from celery_antflow.store.redis.scripts import remove_other_libraries
from celery_antflow.store.store import Store
from celery_antflow.tasks.plans import is_limited

logger = logging.getLogger("celery_antflow")

_CONSEQUENCE = "This worker takes no limited call until that changes."

#: A store is judged once, so that the loss of its replica does not stop a worker that runs.
_accepted: weakref.WeakSet[Store] = weakref.WeakSet()


def check_servers(app: Any) -> None:
    """Raise `ConfigurationError` if the worker should not start. It can start with no store."""
    for task in app.tasks.values():
        if is_limited(task, {}) and (queue := _usual_queue(app, task)):
            try:
                check_queue(app, queue.name, queue)
            except ConfigurationError as error:
                raise ConfigurationError(f"{task.name} has limits. {error}") from None
    if kind_of(app) not in ("amqp", "redis", "memory"):
        logger.warning(
            "celery-antflow is tested with Redis and RabbitMQ as the broker, and not with %s.",
            kind_of(app),
        )
    store = store_for(app)
    if store.settings.store_origin == "backend":
        with contextlib.suppress(StoreUnavailable), store.explaining():
            check_safety(store.client, store.settings)


class Introduction:
    """Finds the marks for a new connection to the broker, in a thread, for as long as it takes."""

    def __init__(self, app: Any, on_change: Callable[[], None]) -> None:
        self.marks: list[str] | None = None
        self.has_failed = False
        self._app, self._on_change = app, on_change
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="antflow-introduction", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        # Each logs once a minute, and a refusal must not wait for that behind an outage.
        outage, refusal = Outage(_CONSEQUENCE, 1), Outage(_CONSEQUENCE, 1)
        pause = 0.0
        while not self.marks and not self._closed.wait(pause):
            try:
                _accept(store_for(self._app))
                self.marks = marks_to_serve(self._app)
            except StoreUnavailable as error:
                pause = outage.note(error)
            except ConfigurationError as error:
                pause = refusal.note(StoreUnavailable(str(error), transient=False))
            except Exception:
                logger.exception("Could not look at the broker and the store, and will try again.")
                pause = 5
            self.has_failed = not self.marks
            self._on_change()


def _accept(store: Store) -> None:
    if store in _accepted or store.is_in_memory:
        return
    with store.explaining():
        warnings = check_safety(store.client, store.settings)
        remove_other_libraries(store.client.execute_command)
    _accepted.add(store)
    for warning in warnings:
        logger.warning("%s", warning)


def _usual_queue(app: Any, task: Any) -> Any:
    """Return the queue of a call that names none, if this worker consumes it."""
    # The app's own router would add a missing queue, and the worker would then consume it.
    router = app.amqp.Router(dict(app.amqp.queues.consume_from))
    try:
        options = {"queue": getattr(task, "queue", None)}
        return router.route(options, task.name, task_type=task)["queue"]
    except Exception:  # The route leads elsewhere, needs arguments, or names only an exchange.
        return None
