"""Which calls this worker may claim, and which workers may claim a call that it enters."""

from __future__ import annotations

from typing import Any

from kombu.common import Broadcast

from celery_antflow.compat.prefetch import QUEUE_KEY
from celery_antflow.send.brokers import likely_mark
from celery_antflow.send.calls import ONE_WORKER
from celery_antflow.send.destinations import check_queue
from celery_antflow.store.leases.identity import WorkerIdentity
from celery_antflow.store.protocol import QueueOrder, Subscription
from celery_antflow.store.records import ANY_GROUP, route

# These separate the parts of a route.
_NOT_IN_A_GROUP = str.maketrans("~|", "__")


class Routes:
    """For one connection to the broker."""

    def __init__(self, consumer: Any, worker: WorkerIdentity) -> None:
        self.group = worker.group
        self.is_amqp: bool = consumer.connection.transport.driver_type == "amqp"
        self._consumer, self._node = consumer, worker.node
        #: The marks of the brokers whose calls it runs, its own first. None until they are known.
        self.marks: list[str] | None = None
        self._broker = likely_mark(consumer.app)
        self._order_strategy = consumer.connection.transport_options.get("queue_order_strategy")
        #: A queue stays here after `cancel_consumer`, for the messages that came before it.
        self._by_queue: dict[str, str] = {}
        self.subscription: Subscription = {}
        self.refresh()

    def of(self, message: Any) -> str:
        """Raises `ConfigurationError` if the message's queue cannot have limited calls."""
        queue, app = message.delivery_info[QUEUE_KEY], self._consumer.app
        check_queue(app, queue, app.amqp.queues.get(queue))
        return self._by_queue.get(queue) or route(self.group, queue, self._broker)

    def serve(self, marks: list[str]) -> None:
        self.marks, self._broker = marks, marks[0]
        self.refresh()

    def refresh(self) -> None:
        """Follow the queues that the consumer has now."""
        if not self.marks:
            self.subscription = {"routes": []}
            return
        routes, queues = [], self._consumer.task_consumer.queues
        if self._order_strategy == "sorted":
            queues = sorted(queues, key=lambda queue: queue.name)
        for queue in queues:
            own = [each for mark in self.marks for each in self._routes_of(queue, mark)]
            self._by_queue[queue.name] = own[0]
            routes += own
        whole_brokers = [route("", "", mark) for mark in self.marks]
        self.subscription = {
            "routes": [*routes, *whole_brokers] if routes else [],
            "group": self.group,
            "broker": whole_brokers[0],
            "order": self._queue_order(),
        }

    def _routes_of(self, queue: Any, mark: str) -> list[str]:
        """The first is for calls that this worker enters."""
        # kombu's other transports send a fanout exchange's message to every consumer.
        is_fanout = not self.is_amqp and queue.exchange and queue.exchange.type == "fanout"
        if isinstance(queue, Broadcast) or is_fanout:
            me, name = ONE_WORKER + self._node, queue.alias or queue.name
            return [route(me.translate(_NOT_IN_A_GROUP), name, mark)]
        return [route(group, queue.name, mark) for group in (self.group, ANY_GROUP)]

    def _queue_order(self) -> QueueOrder:
        """RabbitMQ compares priorities only within a queue. Redis looks at them before queues."""
        if self._consumer.connection.transport.driver_type != "redis":
            return {}
        return {"by_priority": True, "as_listed": self._order_strategy in ("priority", "sorted")}
