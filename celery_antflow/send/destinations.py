"""Works out where a broker would put a message, for a sender that skips the broker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kombu.transport.virtual.exchange import DirectExchange, TopicExchange

_EXCHANGE_TYPES = {"direct": DirectExchange(None), "topic": TopicExchange(None)}


def sole_queue(app: Any, exchange: str, routing_key: str, declared: Iterable[Any]) -> str | None:
    """Return the queue that gets the message, unless the app knows of none or of several."""
    if not exchange:
        return routing_key
    table, kind = [], None
    for queue in (*declared, *app.amqp.queues.values()):
        for binding in getattr(queue, "bindings", None) or [queue]:
            if getattr(getattr(binding, "exchange", None), "name", None) != exchange:
                continue
            if not (kind := _EXCHANGE_TYPES.get(binding.exchange.type)):
                return None
            table.append(kind.prepare_bind(queue.name, exchange, binding.routing_key, None))
    queues = kind.lookup(table, exchange, routing_key, None) if kind else ()
    return next(iter(queues)) if len(queues) == 1 else None
