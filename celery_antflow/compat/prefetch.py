"""Lowers or raises a consumer's prefetch beneath Celery, whose own count stays as it is.

Celery's count will not do. It cannot go below 1, `worker_eta_task_limit` caps it, and a change
takes effect only after the acks that it was meant to precede.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import amqp
from celery.worker import state
from kombu.transport import redis, virtual

from celery_antflow.compat import pools
from celery_antflow.compat.full_broker import go_on_when_full
from celery_antflow.compat.subscriptions import Subscription

#: The key in a message's `delivery_info` that names the queue it came from.
QUEUE_KEY = "antflow_queue"
_LARGEST_AMQP_PREFETCH = 0xFFFF


def prefetch_of(consumer: Any) -> Prefetch:
    """Call it once for each connection to the broker, before the consumer begins to consume."""
    channel = consumer.task_consumer.channel
    kinds = (
        (redis.Channel, RedisPrefetch),
        (virtual.Channel, VirtualPrefetch),
        (amqp.Channel, AmqpPrefetch),
    )
    return next((kind for base, kind in kinds if isinstance(channel, base)), Prefetch)(consumer)


class Prefetch:
    """It also notes each message's queue, which neither Redis nor AMQP puts in a delivery."""

    #: Whether Celery itself counts every running call against the prefetch.
    counts_running_calls = False

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._channel = channel = consumer.task_consumer.channel
        self._withheld = 0
        #: What Celery last asked for. 0 is no limit.
        self._limit, self._is_global = 0, False
        self._basic_qos, self._basic_consume = channel.basic_qos, channel.basic_consume
        channel.basic_qos, channel.basic_consume = self._set_limit, self._consume

    def withhold(self, count: int) -> None:
        """Take this many messages fewer than Celery asks for, or more if it is negative."""
        if count != self._withheld:
            self._withheld = count
            self._apply()

    def give_back(self, message: Any) -> bool:
        """Return a message to the front of its queue, if that is safe. Tell whether it was."""
        return False

    def _apply(self) -> None:
        """A channel of an unknown kind keeps Celery's prefetch."""

    def _set_limit(self, size: int = 0, count: int = 0, is_global: bool = False) -> None:
        self._limit, self._is_global = count, is_global
        self._basic_qos(size, count, is_global)
        self._apply()

    def _consume(self, *, queue: str, callback: Callable[[Any], Any], **options: Any) -> Any:
        def receive(message: Any) -> Any:
            message.delivery_info[QUEUE_KEY] = queue
            return None if self._has_no_room() and self.give_back(message) else callback(message)

        return self._start_consuming(queue=queue, callback=receive, **options)

    def _start_consuming(self, **arguments: Any) -> Any:
        return self._basic_consume(**arguments)

    def _has_no_room(self) -> bool:
        return False


class VirtualPrefetch(Prefetch):
    """For the transports whose prefetch kombu counts by itself, such as SQS."""

    def _apply(self) -> None:
        if self._limit:
            # For kombu, 0 is no limit.
            self._channel.qos.prefetch_count = (self._limit - self._withheld) or -1


class RedisPrefetch(VirtualPrefetch):
    """kombu asks for a message ahead of time, so one can come after claims have filled the worker.

    It would then stay unread in the socket, where no other worker can get it and a crash loses it.
    So it is read, and put back at the front of its queue.
    """

    def __init__(self, consumer: Any) -> None:
        super().__init__(consumer)
        # Celery 5.6 and later count reserved requests here, under `worker_disable_prefetch`.
        self.counts_running_calls = "can_consume" in vars(self._channel.qos)
        self._is_full = False
        self._channel.qos.can_consume = self._can_consume
        if isinstance(self._channel.qos, redis.QoS):
            go_on_when_full(self._channel)
        if consumer.pool.is_green:
            self._next_read = 0.0
            self._drain_events = consumer.connection.drain_events
            consumer.connection.drain_events = self._drain_events_or_pause

    def _can_consume(self) -> bool:
        self._is_full = not virtual.QoS.can_consume(self._channel.qos) or (
            self.counts_running_calls
            and len(state.reserved_requests) + self._withheld >= pools.pool_size(self._consumer)
        )
        return not self._is_full or bool(self._channel._in_poll)

    def _has_no_room(self) -> bool:
        return self._is_full

    def give_back(self, message: Any) -> bool:
        channel, info = self._channel, message.delivery_info
        queue = info[QUEUE_KEY]
        if not isinstance(channel.qos, redis.QoS):
            return False
        # kombu restores a message by routing it again, which must not make copies in other queues.
        is_fanout = queue in channel.active_fanout_queues
        if is_fanout or list(channel._lookup(info["exchange"], info["routing_key"])) != [queue]:
            return False
        channel.qos.restore_by_tag(message.delivery_tag)
        virtual.QoS.ack(channel.qos, message.delivery_tag)
        return True

    def _drain_events_or_pause(self, timeout: float | None = None) -> None:
        """Without an event loop, a full consumer would sleep for 2 s, however soon it has room."""
        if self._can_consume():
            self._drain_events(timeout=timeout)
        elif time.monotonic() < self._next_read:
            time.sleep(0.01)
        else:
            try:
                # Other channels share this connection.
                self._drain_events(timeout=0.01)
            except TimeoutError:
                self._next_read = time.monotonic() + 1


class AmqpPrefetch(Prefetch):
    """AMQP has no prefetch of 0, so a worker with no room stops consuming until it has some.

    Celery asks for one prefetch for the whole channel where it can, which may change at any time.
    Otherwise each queue has its own, which takes a new `Subscription` to change.
    """

    def __init__(self, consumer: Any) -> None:
        super().__init__(consumer)
        self._sent_limit = 0
        #: By the consumer tag that kombu knows.
        self._subscriptions: dict[str, Subscription] = {}
        channel = self._channel
        self._basic_cancel, channel.basic_cancel = channel.basic_cancel, self._cancel
        channel.basic_ack = self._noting(channel.basic_ack)
        channel.basic_reject = self._noting(channel.basic_reject)

    def withhold(self, count: int) -> None:
        # A subscription may have filled up, though the count is the same.
        self._withheld = count
        self._apply()

    def give_back(self, message: Any) -> bool:
        # A quorum queue counts each return, and drops the message after a few.
        if "x-delivery-count" in message.headers:
            return False
        message.requeue()
        return True

    def _set_limit(self, size: int = 0, count: int = 0, is_global: bool = False) -> None:
        self._limit, self._is_global = count, is_global
        self._sent_limit = self._limit_to_send()
        self._basic_qos(size, self._sent_limit, is_global)
        self._apply()

    def _start_consuming(self, **arguments: Any) -> Any:
        callback = arguments["callback"]

        def receive(message: Any) -> Any:
            subscription.on_delivery(message)
            return callback(message)

        arguments["callback"] = receive
        queues = {queue.name: queue for queue in self._consumer.task_consumer.queues}
        subscription = Subscription(
            self._channel, self._basic_consume, arguments, queues[arguments["queue"]]
        )
        subscription.size = self._consumer.initial_prefetch_count
        if self._limit and not self._is_global:
            self._basic_qos(0, subscription.size, False)
        answer = self._basic_consume(**arguments)
        self._subscriptions[arguments["consumer_tag"]] = subscription
        return answer

    def _cancel(self, tag: str, **options: Any) -> None:
        subscription = self._subscriptions.pop(tag, None)
        if present_tag := subscription.tag if subscription else tag:
            self._basic_cancel(present_tag, **options)

    def _noting(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_answer(delivery_tag: int, *args: Any, **kwargs: Any) -> Any:
            for subscription in self._subscriptions.values():
                subscription.on_ack(delivery_tag)
            # First, since RabbitMQ sends the next message as soon as it has the ack.
            self._apply()
            return answer(delivery_tag, *args, **kwargs)

        return note_and_answer

    def _limit_to_send(self) -> int:
        if not (self._limit and self._is_global):
            return self._limit
        return min(max(self._limit - self._withheld, 1), _LARGEST_AMQP_PREFETCH)

    def _apply(self) -> None:
        if not self._limit:
            return
        if self._sent_limit != self._limit_to_send():
            self._sent_limit = self._limit_to_send()
            self._channel.send_method(amqp.spec.Basic.Qos, "lBb", (0, self._sent_limit, True))
        allowed = self._limit - self._withheld
        for subscription in list(self._subscriptions.values()):
            if allowed <= 0:
                subscription.pause()
            elif self._is_global:
                subscription.resume()
            else:
                subscription.allow(allowed, self._consumer.initial_prefetch_count)
