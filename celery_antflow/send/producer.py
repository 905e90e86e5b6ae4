"""Takes the messages that Celery would publish, and enters their calls in the store.

Celery builds each message as for the broker, with all its routing, signals and events. It then
publishes through a `StoreProducer`, which tries the store and falls back on the real producer.
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from celery import states

from celery_antflow.errors import ConfigurationError
from celery_antflow.send.brokers import broker_mark
from celery_antflow.send.calls import record_for_store
from celery_antflow.send.capture import build_message
from celery_antflow.send.destinations import sole_queue
from celery_antflow.send.headers import COPY_HEADER, STAGE_HEADER
from celery_antflow.store import protocol
from celery_antflow.store.sender import Entry, Sender
from celery_antflow.tasks.plans import is_ordered, merge_key_of

logger = logging.getLogger("celery_antflow")

#: For how many seconds an ordered call is sent again before `delay()` gives up. A web request that
#: sends it then still fails by itself, before the 30 s after which Gunicorn kills its process.
ORDERED_PATIENCE = 20.0

# With quorum queues, Celery sends a call that has a countdown to this exchange.
_DELAYING_EXCHANGE = "celery_delayed_27"

#: Senders that join one call share one result object. Before Celery 5.7, a result that is collected
#: stops its backend from listening for that id, even while another result waits for it.
_shared_results: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()


def refuse_broker(task: Any, reason: str) -> None:
    """Raise if the task's calls must not fall back on the broker."""
    if is_ordered(task):
        raise ConfigurationError(
            f"{task.name} has ordered=True, so this call must go straight to the store. {reason}"
        )


@dataclass
class _Send:
    """One `send_task`."""

    options: dict[str, Any]
    #: What it has published, and is held back: the call's message, then any `task-sent` event.
    held: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)
    is_settled: bool = False
    has_joined: bool = False


class StoreProducer:
    """Stands in for kombu's producer. If it `gathers`, calls wait in it until `flush`."""

    def __init__(
        self, app: Any, task: Any, sender: Sender, given: Any, *, gathers: bool = False
    ) -> None:
        self._app, self._task, self._sender = app, task, sender
        self._given = given
        self._acquired: Any = None
        #: Celery only asks it which errors are the broker's, so it is never opened.
        self.connection = given.connection if given else app.producer_pool.connections.connection
        self._may_join = merge_key_of(task) is not None
        self._gathers = gathers
        # A send that finds its unique call just ended is sent again, behind those sent with it.
        is_alone = not gathers or (self._may_join and is_ordered(task))
        self._most_gathered = 1 if is_alone else protocol.MOST_IN_A_BATCH
        self._current = _Send({})
        self._gathered: list[tuple[_Send, Entry]] = []
        self._gathered_bytes = 0
        #: For each send that made no call of its own: the task id of the call that it joined.
        self._joined: dict[str, str] = {}

    def send(self, send_task: Callable[..., Any], options: dict[str, Any]) -> Any:
        self._current = _Send(options)
        ours: dict[str, Any] = {"producer": self, "connection": None}
        if self._may_join:
            ours["add_to_parent"] = False
        result = send_task(**{**options, **ours})
        return result if self._gathers else self.result_for(result)

    def publish(self, body: Any, **options: Any) -> None:
        send = self._current
        if send.is_settled:
            self._publish_unless_joined(send, body, options)
        elif send.held:
            send.held.append((body, options))
        elif made := self._entry(body, options):
            entry, copy_of_body = made
            # The caller may change its arguments before a gathered call is sent.
            send.held.append((copy_of_body if self._gathers else body, options))
            self._gather(send, entry)
        else:
            self.flush()
            send.is_settled = True
            self._real_producer().publish(body, **options)

    def flush(self) -> None:
        gathered, self._gathered, self._gathered_bytes = self._gathered, [], 0
        if not gathered:
            return
        entries = [entry for _, entry in gathered]
        task_ids = self._sender.send(entries, self._outcome, self._patience())
        for (send, entry), task_id in zip(gathered, task_ids, strict=True):
            send.is_settled = True
            if task_id is None:
                send.held[0][1]["headers"][COPY_HEADER] = True
            else:
                del send.held[0]
                if task_id != entry.call["task_id"]:
                    send.has_joined, self._joined[entry.call["task_id"]] = True, task_id
            for body, options in send.held:
                self._publish_unless_joined(send, body, options)

    def result_for(self, own: Any) -> Any:
        """Return the result of the call that a send has made or joined, given Celery's own."""
        if not self._may_join:
            return own
        result, options = own, self._current.options
        if task_id := self._joined.get(own.id):
            result = _shared_results.get((id(own.backend), task_id))
            if result is None:
                result = (options.get("result_cls") or self._app.AsyncResult)(task_id)
                result.ignored = own.ignored
            # The call stores a result if any of its senders wants one.
            result.ignored = result.ignored and own.ignored
        _shared_results[id(result.backend), result.id] = result
        if options.get("add_to_parent", True) and (parent := self._app.current_worker_task):
            parent.add_trail(result)
        return result

    def close(self) -> None:
        if self._acquired:
            self._acquired.release()

    def __getattr__(self, name: str) -> Any:
        # The rpc backend declares its reply queue on the producer's channel.
        return getattr(self._real_producer(), name)

    def _real_producer(self) -> Any:
        if not (self._given or self._acquired):
            self._acquired = self._app.producer_pool.acquire(block=True)
        return self._given or self._acquired

    def _publish_unless_joined(self, send: _Send, body: Any, options: dict[str, Any]) -> None:
        # A monitor would show the id of a send that made no call as pending for ever.
        if not send.has_joined:
            self._real_producer().publish(body, **options)

    def _gather(self, send: _Send, entry: Entry) -> None:
        self._gathered.append((send, entry))
        self._gathered_bytes += len(entry.message)
        is_large = self._gathered_bytes >= protocol.MOST_BYTES_IN_A_BATCH
        if is_large or len(self._gathered) >= self._most_gathered:
            self.flush()

    def _patience(self) -> float | None:
        if not is_ordered(self._task):
            return None
        # Celery rejects a call whose retry cannot be sent, and the next call would pass it.
        is_retry = self._current.options.get("retries") and self._app.current_worker_task
        return math.inf if is_retry else ORDERED_PATIENCE

    def _entry(self, body: Any, options: dict[str, Any]) -> tuple[Entry, Any] | None:
        """Return the call for the store and its decoded body, or None if it needs the broker."""
        task, headers = self._task, options["headers"]
        if STAGE_HEADER in headers:  # The gate completes a pipeline's calls.
            return None
        if "task" not in headers:
            refuse_broker(task, "That needs task_protocol = 2.")
            return None
        options = self._without_delaying(options)
        message = build_message(body, **options)
        destination = message.delivery_info["exchange"], message.delivery_info["routing_key"]
        if not (queue := sole_queue(self._app, *destination, options["declare"] or ())):
            refuse_broker(task, "Route it to exactly one queue that this app knows.")
            return None
        timeout = self._sender.store.settings.send_timeout
        # A process's first send asks the store for the mark.
        if not self._sender.attempt(lambda: broker_mark(self._app, timeout), self._patience()):
            return None
        try:
            return Entry(*record_for_store(self._app, task, message, queue)), message.payload
        except Exception as error:
            if is_ordered(task):
                raise
            # A worker will most likely meet the same error, and fail the call as Celery expects.
            logger.warning(
                "%s[%s] goes through the broker, since its limits cannot be worked out here: %r",
                *(task.name, headers["id"], error),
            )
            return None

    def _without_delaying(self, options: dict[str, Any]) -> dict[str, Any]:
        """The store waits out a countdown itself, so it needs the route behind RabbitMQ's delay."""
        if getattr(options["exchange"], "name", options["exchange"]) != _DELAYING_EXCHANGE:
            return options
        given, task = self._current.options, self._task
        route = (given.get("router") or self._app.amqp.router).route(
            {name: given.get(name) for name in ("queue", "exchange", "routing_key")},
            *(given.get("route_name") or task.name, given.get("args"), given.get("kwargs"), task),
        )
        queue = route.get("queue")
        return {
            **options,
            "exchange": route.get("exchange") or queue.exchange,
            "routing_key": route.get("routing_key") or queue.routing_key,
            "declare": [queue] if queue else [],
        }

    def _outcome(self, task_id: str) -> bool | None:
        backend = self._task.backend
        if self._current.options.get("ignore_result") or not backend.persistent:
            return None
        try:
            state = backend.get_state(task_id)
        except Exception:  # There is no backend, or it is away. A send needs neither.
            return None
        return state == states.SUCCESS if state in states.READY_STATES else None
