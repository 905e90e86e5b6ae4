"""`send_to="store"`: the sender enters its call in the store, in place of publishing it.

Celery builds the message as for the broker, with all its routing, signals and events. It then
publishes through a `StoreProducer`, which tries the store and falls back on the real producer.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from celery import states
from celery.worker.request import Request

from celery_antflow import apps
from celery_antflow.errors import ConfigurationError
from celery_antflow.send.brokers import broker_mark, is_own_broker
from celery_antflow.send.calls import note_eta, record_call
from celery_antflow.send.capture import Catcher, build_message
from celery_antflow.send.destinations import sole_queue
from celery_antflow.send.envelope import pack_message
from celery_antflow.send.headers import COPY_HEADER, STAGE_HEADER
from celery_antflow.store import records
from celery_antflow.store.protocol import CallRecord
from celery_antflow.store.sender import Sender
from celery_antflow.tasks.plans import is_limited, merge_key_of, plan_for

logger = logging.getLogger("celery_antflow")

#: Senders that join one call share one result object. Before Celery 5.7, a result that is collected
#: stops its backend from listening for that id, even while another result waits for it.
_shared_results: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()


def goes_to_store(task: Any, options: Mapping[str, Any]) -> bool:
    """Tell whether a call with these options of `send_task` is meant for the store."""
    declaration = getattr(task, "antflow_declaration", None)
    if declaration and declaration.merge_key and options.get("retries"):
        # In the broker, a retry could not keep its key.
        return True
    if declaration and declaration.send_to:
        return bool(declaration.send_to == "store")
    return is_limited(task, options["headers"]) and task.app.conf.get("antflow_send_to") == "store"


def send_to_store(app: Any, task: Any, send: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Call `send`, which is Celery's `send_task`, so that the store gets the call if it can."""
    given = options.get("producer") or options.get("publisher")
    if connection := options.get("connection"):
        given = app.amqp.Producer(connection, auto_declare=False)
    if given and (isinstance(given, Catcher) or not is_own_broker(app, given.connection)):
        return send(**options)
    sender = _sender_of(app)
    if sender is None or not sender.is_available:
        return send(**options)
    with contextlib.closing(StoreProducer(app, task, sender, given)) as producer:
        if merge_key_of(task):
            result_class = options.get("result_cls") or app.AsyncResult
            options["result_cls"] = functools.partial(producer.result, result_class)
        return send(**{**options, "producer": producer, "connection": None})


def _sender_of(app: Any) -> Sender | None:
    try:
        sender = apps.sender_for(app)
    except ConfigurationError as error:
        _warn_once(f"{error} Calls go through the broker.")
        return None
    # A `memory://` store is this process's own, and a worker elsewhere would never see the call.
    if sender.store.is_in_memory and not (apps.stand_in or apps.current_worker()):
        return sender if app.connection_for_write().transport_cls == "memory" else None
    return sender


@functools.lru_cache(maxsize=16)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


class StoreProducer:
    """Stands in for kombu's producer during one `send_task`."""

    def __init__(self, app: Any, task: Any, sender: Sender, given: Any) -> None:
        self._app, self._task, self._sender = app, task, sender
        self._given = given
        self._acquired: Any = None
        #: Celery only asks it which errors are the broker's, so it is never opened.
        self.connection = given.connection if given else app.producer_pool.connections.connection
        #: The id of the call that this send has joined, if it made none of its own.
        self._joined: str | None = None
        self._has_tried_store = False

    def publish(self, body: Any, **options: Any) -> Any:
        """Take the call's message, and after it the `task-sent` event if Celery sends one."""
        if not self._has_tried_store:
            self._has_tried_store = True
            if self._enter(body, options):
                return None
        # A monitor would show the id of a send that made no call as pending for ever.
        return None if self._joined else self._real_producer().publish(body, **options)

    def result(self, result_class: Any, task_id: str) -> Any:
        """Return the result of the call that this send has made or joined."""
        # The backend listens for the send's own id by now, until this result is collected.
        result = result_class(task_id)
        if self._joined:
            shared = _shared_results.get((id(result.backend), self._joined))
            result = shared or result_class(self._joined)
        _shared_results[id(result.backend), result.id] = result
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

    def _enter(self, body: Any, options: dict[str, Any]) -> bool:
        """Return whether the store has taken the call."""
        headers = options["headers"]
        message = build_message(body, **options)
        destination = message.delivery_info["exchange"], message.delivery_info["routing_key"]
        queue = sole_queue(self._app, *destination, options["declare"] or ())
        # A message of task protocol 1 has no "task", and the gate completes a pipeline's calls.
        if not queue or "task" not in headers or STAGE_HEADER in headers:
            return False
        try:
            record, packed = self._record(message, queue)
        except Exception as error:
            # A worker will most likely meet the same error, and fail the call as Celery expects.
            logger.warning(
                "%s[%s] goes through the broker, since its limits cannot be worked out here: %r",
                *(self._task.name, headers["id"], error),
            )
            return False
        task_id = self._sender.send(record, packed, self._has_result)
        if task_id is None:
            headers[COPY_HEADER] = True
        elif task_id != record["task_id"]:
            self._joined = task_id
        return task_id is not None

    def _record(self, message: Any, queue: str) -> tuple[CallRecord, bytes]:
        # The request has the arguments as a worker would decode them, so keys come out the same.
        request = Request(message, app=self._app, task=self._task)
        plan = plan_for(self._task, request.args, request.kwargs, request.request_dict, "default")
        route = records.route(records.ANY_GROUP, queue, broker_mark(self._app))
        is_amqp = self.connection.transport.driver_type == "amqp"
        packed = pack_message(message)
        record = record_call(request, packed, route, plan, is_amqp=is_amqp)
        note_eta(request, record)
        if any(need.kind == "task" for need in plan.needs):
            record["any_group"] = True
        return record, packed

    def _has_result(self, task_id: str) -> bool:
        backend = self._task.backend
        if self._task.ignore_result or not backend.persistent:
            return False
        try:
            return backend.get_state(task_id) in states.READY_STATES
        except Exception:  # There is no backend, or it is away. A send needs neither.
            return False
