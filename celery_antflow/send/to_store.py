"""Decides which calls their sender enters in the store, in place of publishing them."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from celery import Task
from celery.app.routes import MapRoute
from celery.canvas import Signature

from celery_antflow import apps
from celery_antflow.compat.apps import app_of
from celery_antflow.errors import ConfigurationError
from celery_antflow.send.brokers import is_own_broker
from celery_antflow.send.capture import Catcher
from celery_antflow.send.producer import StoreProducer, refuse_broker
from celery_antflow.store.sender import Sender
from celery_antflow.tasks.limits_header import LIMITS_HEADER, needs_in_header
from celery_antflow.tasks.plans import is_limited, is_superseding, merge_key_of
from celery_antflow.tasks.strategies import has_own_strategy

logger = logging.getLogger("celery_antflow")


def goes_to_store(task: Any, options: Mapping[str, Any]) -> bool:
    """Tell whether a call with these options of `send_task` is meant for the store."""
    if isinstance(options.get("producer"), StoreProducer):
        return True
    declaration = getattr(task, "antflow_declaration", None)
    if declaration and options.get("retries") and (declaration.merge_key or is_superseding(task)):
        # In the broker, a retry could neither keep its key nor be superseded.
        return True
    if chosen := _chosen_way(task):
        return chosen == "store" and is_limited(task, options["headers"])
    # Two workers take neighbouring messages in either order, and a mutex's calls would swap.
    return _has_mutex(task, options) and not has_own_strategy(type(task))


def send_to_store(app: Any, task: Any, send: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Call `send`, which is Celery's `send_task`, so that the store gets the call if it can."""
    given = options.get("producer") or options.get("publisher")
    if isinstance(given, StoreProducer):
        return given.send(send, options)
    if isinstance(given, Catcher):
        return send(**options)
    if connection := options.get("connection"):
        given = app.amqp.Producer(connection, auto_declare=False)
    if given and not is_own_broker(app, given.connection):
        refuse_broker(task, "It was given a connection to another broker.")
        return send(**options)
    if not (sender := _sender_for(app, task)):
        return send(**options)
    with contextlib.closing(StoreProducer(app, task, sender, given)) as producer:
        return producer.send(send, options)


def send_many(task: Any, calls: Iterable[Sequence[Any]]) -> list[Any]:
    app = app_of(task)
    if app.conf.task_always_eager:
        return [task.apply_async(args) for args in calls]
    may_use_store = apps.is_installed(app) and is_limited(task, {})
    if not (may_use_store and _chosen_way(task) != "broker" and (sender := _sender_for(app, task))):
        with app.producer_or_acquire() as producer:
            return [task.apply_async(args, producer=producer) for args in calls]
    with _gathering(app, task, sender) as producer:
        results = [task.apply_async(args, producer=producer) for args in calls]
    return [producer.result_for(result) for result in results]


def send_group(members: Any, send: Callable[..., Any]) -> Any:
    """Call `send`, which is a group's `apply_async`, so that it takes few round trips if it can."""
    task = _sole_task(members)
    if task is not None and _may_gather(task) and (sender := _sender_for(app_of(task), task)):
        with _gathering(app_of(task), task, sender) as producer:
            return send(producer=producer)
    return send()


def reachable_sender(app: Any) -> Sender:
    """Return the app's sender, or raise `ConfigurationError` if no worker would see its calls."""
    sender = apps.sender_for(app)
    is_private = sender.store.is_in_memory and not (apps.stand_in or apps.current_worker())
    if is_private and app.connection_for_write().transport_cls != "memory":
        raise _PrivateStore("A memory:// store is this process's own, and no worker can see it.")
    return sender


class _PrivateStore(ConfigurationError):
    """It needs no warning, since that is what `memory://` is chosen for."""


@contextlib.contextmanager
def _gathering(app: Any, task: Any, sender: Sender) -> Iterator[StoreProducer]:
    with contextlib.closing(StoreProducer(app, task, sender, None, gathers=True)) as producer:
        try:
            yield producer
        finally:
            # As in a loop of `delay`, the calls before a bad one are sent.
            producer.flush()


def _sole_task(members: Any) -> Any:
    """Return the task that all of a group's members call, if there is one."""
    # A generator may be slow, and the calls that it has made must not wait for its next ones.
    if type(members) not in (list, tuple):
        return None
    if any(type(it) is not Signature or "connection" in it.options for it in members):
        return None
    tasks = {it.app.tasks.get(it.task) for it in members}
    return tasks.pop() if len(tasks) == 1 else None


def _may_gather(task: Any) -> bool:
    app = app_of(task)
    if not apps.is_installed(app) or app.conf.task_always_eager:
        return False
    # A task's own `apply_async` may count on the call having been sent when Celery's returns.
    is_usual = type(task).apply_async is Task.apply_async and not merge_key_of(task)
    return is_usual and goes_to_store(task, {"headers": {}})


def _chosen_way(task: Any) -> str | None:
    declaration = getattr(task, "antflow_declaration", None)
    way: str | None = (declaration and declaration.send_to) or task.app.conf.get("antflow_send_to")
    return way


def _has_mutex(task: Any, options: Mapping[str, Any]) -> bool:
    declaration = getattr(task, "antflow_declaration", None)
    if declaration and declaration.has_mutex:
        return True
    if any(need.kind == "mutex" for need in needs_in_header(options["headers"].get(LIMITS_HEADER))):
        return True
    # Celery has not routed the call yet. A router that is a function must not be asked twice.
    tables = (route for route in task.app.amqp.routes if isinstance(route, MapRoute))
    return any((table(task.name) or {}).get("mutex") for table in tables)


def _sender_for(app: Any, task: Any) -> Sender | None:
    try:
        return reachable_sender(app)
    except ConfigurationError as error:
        refuse_broker(task, str(error))
        if not isinstance(error, _PrivateStore):
            _warn_once(f"{error} Calls go through the broker.")
        return None


@functools.lru_cache(maxsize=16)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
