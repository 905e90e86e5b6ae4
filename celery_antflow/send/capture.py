"""Lets Celery build a task's message as for the broker, and keeps it for the store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kombu import serialization
from kombu.message import Message

from celery_antflow.send import envelope

_PUBLISHING_OPTIONS = {
    "declare",
    "retry",
    "retry_policy",
    "compression",
    "timeout",
    "confirm_timeout",
}


@dataclass(frozen=True)
class Captured:
    packed: bytes
    content_type: str
    queue: str
    #: Brokers differ in which way priorities count.
    is_amqp: bool

    def open(self) -> Any:
        """Return a kombu message. This process made it, so its content type needs no check."""
        return envelope.unpack(self.packed, {self.content_type})


class Catcher:
    """Stands in for kombu's producer during one `apply_async`."""

    def __init__(self, app: Any, connection: Any) -> None:
        self._app = app
        #: Celery asks it only what kind it is, so it is never opened.
        self.connection = connection
        self._caught: list[Captured] = []

    @property
    def captured(self) -> Captured:
        return self._caught[0]

    def publish(self, body: Any, **options: Any) -> None:
        if self._caught:  # a `task-sent` event, though nothing was sent
            return
        message = build_message(body, **options)
        is_amqp = self.connection.get_transport_cls().driver_type == "amqp"
        queue = queue_of(self._app, message.delivery_info, options["declare"] or ())
        packed = envelope.pack_message(message)
        self._caught.append(Captured(packed, message.content_type, queue, is_amqp))


def build_message(
    body: Any,
    *,
    exchange: Any,
    routing_key: str | None,
    headers: dict[str, Any],
    serializer: str,
    **options: Any,
) -> Any:
    """Return the kombu message that a worker would get, given the arguments of `publish`."""
    content_type, encoding, data = serialization.dumps(body, serializer)
    return Message(
        data,
        content_type=content_type,
        content_encoding=encoding,
        headers=headers,
        properties={
            name: value
            for name, value in options.items()
            if value is not None and name not in _PUBLISHING_OPTIONS
        },
        delivery_info={"exchange": getattr(exchange, "name", exchange), "routing_key": routing_key},
        # This process made it, so its content type needs no check.
        accept={content_type},
    )


def queue_of(app: Any, delivery: Mapping[str, Any], declared: Iterable[Any] = ()) -> str:
    """Return the name of the queue that a message's exchange and routing key lead to."""
    exchange, key = delivery["exchange"], delivery["routing_key"]
    if not exchange:
        return str(key)
    known = [*declared, *app.amqp.queues.values()]
    on_exchange = [each for each in known if getattr(each.exchange, "name", None) == exchange]
    exact = [each for each in on_exchange if each.routing_key == key]
    return str(next((each.name for each in (*exact, *on_exchange, *known)), key))
