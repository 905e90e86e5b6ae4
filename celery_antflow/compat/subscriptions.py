"""Changes how many messages RabbitMQ sends from each queue, by subscribing to it again.

RabbitMQ 4, and a quorum queue on any version, gives each subscription a prefetch that is fixed when
it begins. Messages of a subscription that has ended stay with the worker, and do not count against
the next one. So a new subscription makes room, and none at all takes room away.

Nothing here waits for RabbitMQ's answer, since only the consumer may read the connection.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import amqp

_serial = itertools.count(1)


class Subscription:
    """Stands for one of kombu's consumer tags. The tag that RabbitMQ knows changes beneath it."""

    def __init__(
        self, channel: Any, consume: Callable[..., Any], arguments: dict[str, Any], queue: Any
    ) -> None:
        self._channel, self._consume, self._arguments = channel, consume, arguments
        #: None while it is paused.
        self.tag: str | None = arguments["consumer_tag"]
        self.size = 0
        #: Delivery tags that are not acked: those that count against `size`, and all of them.
        self._current: set[int] = set()
        self._unacked: set[int] = set()
        options = queue.queue_arguments or {}
        # RabbitMQ would move the queue to another worker.
        self._is_fixed = bool(options.get("x-single-active-consumer"))
        # RabbitMQ deletes such a queue once it has no consumer.
        self._is_temporary = bool(queue.auto_delete or queue.expires or "x-expires" in options)

    def on_delivery(self, message: Any) -> None:
        if not self._arguments.get("no_ack"):
            self._unacked.add(message.delivery_tag)
            if message.delivery_info["consumer_tag"] == self.tag:
                self._current.add(message.delivery_tag)

    def on_ack(self, delivery_tag: int) -> None:
        self._current.discard(delivery_tag)
        self._unacked.discard(delivery_tag)

    def allow(self, count: int, usual_size: int) -> None:
        """Aim at `count` unacked messages. A new subscription can pass that by its own size.

        It takes no smaller size to be exact, or it would have to be replaced after every message.
        """
        is_open = self.tag is not None and len(self._current) < self.size
        if is_open and len(self._current) >= count:
            self.pause()
        elif not is_open and len(self._unacked) < count and not self._is_fixed:
            self.size = min(count, usual_size)
            self._channel.send_method(amqp.spec.Basic.Qos, "lBb", (0, self.size, False))
            self._subscribe()

    def pause(self) -> None:
        if self.tag and not (self._is_fixed or self._is_temporary):
            tag, self.tag, self._current = self.tag, None, set()
            self._cancel(tag)

    def resume(self) -> None:
        if not self.tag:
            self._subscribe()

    def _subscribe(self) -> None:
        # A quorum queue would count the old messages against a tag that it has seen before.
        old, self.tag = self.tag, f"{self._arguments['consumer_tag']}.{next(_serial)}"
        self._current = set()
        self._consume(**{**self._arguments, "consumer_tag": self.tag, "nowait": True})
        if old:
            self._cancel(old)

    def _cancel(self, tag: str) -> None:
        # It asks for an answer, at which py-amqp forgets the tag.
        self._channel.send_method(amqp.spec.Basic.Cancel, "sb", (tag, False))
