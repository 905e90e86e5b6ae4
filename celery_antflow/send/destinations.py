"""Works out where a broker would put a message, for a sender that skips the broker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kombu.transport.virtual.exchange import TopicExchange

from celery_antflow.errors import ConfigurationError
from celery_antflow.send.brokers import kind_of

_KOMBU_TOPICS = TopicExchange(None)


def sole_queue(app: Any, exchange: str, routing_key: str, declared: Iterable[Any]) -> str | None:
    """Return the queue that gets the message, unless the app knows of none or of several.

    Raises `ConfigurationError` if that queue cannot have limited calls.
    """
    known = (*declared, *app.amqp.queues.values())
    names = _bound_queues(app, exchange, routing_key, known) if exchange else {routing_key}
    if len(names) != 1:
        return None
    [name] = names
    check_queue(app, name, next((queue for queue in known if queue.name == name), None))
    return name


def check_queue(app: Any, name: str, queue: Any) -> None:
    """Refuse a queue whose promise would be broken, since the store starts limited calls."""
    if name.endswith(".fifo") and kind_of(app) == "sqs":
        raise ConfigurationError(
            f"A limited call cannot use the FIFO queue {name!r}: it leaves the queue before it "
            "runs, so calls of one message group would overlap. Route it to a standard queue, and "
            "give its task mutex=<the group> and ordered=True."
        )
    arguments = getattr(queue, "queue_arguments", None) or {}
    if arguments.get("x-single-active-consumer") and kind_of(app) == "amqp":
        raise ConfigurationError(
            f"A limited call cannot use the queue {name!r}, which has a single active consumer: "
            "the standby workers would start it too. Route it to an ordinary queue, and give its "
            "task concurrency=1, or a mutex with ordered=True."
        )


def _bound_queues(app: Any, exchange: str, routing_key: str, queues: Iterable[Any]) -> set[str]:
    """Return none for an exchange that is neither direct nor topic."""
    found = set()
    for queue in queues:
        for binding in getattr(queue, "bindings", None) or [queue]:
            if getattr(getattr(binding, "exchange", None), "name", None) != exchange:
                continue
            if binding.exchange.type not in ("direct", "topic"):
                return set()
            if _matches(app, binding, routing_key):
                found.add(queue.name)
    return found


def _matches(app: Any, binding: Any, routing_key: str) -> bool:
    pattern = binding.routing_key or ""
    if binding.exchange.type == "direct":
        return pattern == routing_key
    if kind_of(app) == "amqp":
        return _matches_words(_words(pattern), _words(routing_key))
    # kombu routes for the other brokers, by rules of its own: its `#` needs a word at least.
    table = [_KOMBU_TOPICS.prepare_bind("queue", binding.exchange.name, pattern, None)]
    return bool(_KOMBU_TOPICS.lookup(table, binding.exchange.name, routing_key, None))


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _matches_words(pattern: list[str], words: list[str]) -> bool:
    """AMQP's rule: `*` stands for one word, and `#` for any number of them, or none."""
    if not pattern:
        return not words
    first, *rest = pattern
    if first == "#":
        return any(_matches_words(rest, words[n:]) for n in range(len(words) + 1))
    return bool(words) and first in ("*", words[0]) and _matches_words(rest, words[1:])
