"""Takes in the limited calls that the broker delivers, whether or not a slot is free for them."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celery_antflow.limits.needs import Plan
from celery_antflow.send.calls import record_call
from celery_antflow.send.envelope import pack_request
from celery_antflow.store import protocol
from celery_antflow.store.protocol import CallRecord
from celery_antflow.tasks.plans import plan_for
from celery_antflow.worker import hooks
from celery_antflow.worker.announcer import Announcer
from celery_antflow.worker.dispatch.task_rates import TaskRates
from celery_antflow.worker.execution import endings
from celery_antflow.worker.execution.slots import Slots
from celery_antflow.worker.intake.routes import Routes

logger = logging.getLogger("celery_antflow")


@dataclass
class Arrival:
    """A call on its way into the store."""

    request: Any
    record: CallRecord
    message: bytes
    received_at: float


class Intake:
    """For one connection to the broker, which delivers again whatever is still here at its end."""

    def __init__(
        self,
        routes: Routes,
        rates: TaskRates,
        announcer: Announcer,
        slots: Slots,
        redelivery_window: float,
    ) -> None:
        self._routes, self._rates, self._announcer, self._slots = routes, rates, announcer, slots
        self._redelivery_window = redelivery_window
        #: Requests, each with the time at which it came.
        self._received: deque[tuple[Any, float]] = deque()
        #: False until the store has answered this connection's subscription.
        self.is_open = False

    def __len__(self) -> int:
        return len(self._received)

    def __bool__(self) -> bool:
        """Tell whether there are calls that may enter."""
        return self.is_open and bool(self._received)

    def receive(self, request: Any) -> None:
        self._received.append((request, time.monotonic()))

    def take_batch(self) -> list[Arrival]:
        """Return the calls to enter next, in the order in which they came."""
        arrivals: list[Arrival] = []
        size = 0
        while self and len(arrivals) < protocol.MOST_IN_A_BATCH:
            if arrival := self.prepare(*self._received.popleft()):
                arrivals.append(arrival)
                size += len(arrival.message)
            if size >= protocol.MOST_BYTES_IN_A_BATCH:
                break
        return arrivals

    def put_back(self, arrival: Arrival) -> None:
        self._received.appendleft((arrival.request, arrival.received_at))

    def give_back(self, has_gone: Callable[[Any], bool]) -> int:
        """Forget the requests for which `has_gone` is true, and return how many there were."""
        count = len(self._received)
        # The newest goes first, since each one goes to the front of its queue.
        for _ in range(count):
            request, received_at = self._received.pop()
            if has_gone(request):
                self._slots.forget(request)
            else:
                self._received.appendleft((request, received_at))
        return count - len(self._received)

    def prepare(self, request: Any, received_at: float) -> Arrival | None:
        """Work out a call's limits. Returns None if it has ended here, as when it is too long."""
        try:
            if request.revoked():
                self._announcer.ending(request)
                endings.revoke_rest_of_chain(request)
                return None
            try:
                return self._make_arrival(request, received_at)
            except Exception as error:
                endings.fail(request, error)
                request.acknowledge()
        except Exception:
            logger.exception("Could not end %s[%s]", request.name, request.id)
            request.reject(requeue=False)
        self._slots.forget(request)
        return None

    def _make_arrival(self, request: Any, received_at: float) -> Arrival:
        routes, headers = self._routes, request.request_dict
        try:
            plan = plan_for(request.task, request.args, request.kwargs, headers, routes.group)
        except Exception:
            # Whoever claims the call meets the error again, and the store then keeps it as failed.
            plan = None
        message, route = pack_request(request), routes.of(request.message)
        record = record_call(request, message, route, plan or Plan(), is_amqp=routes.is_amqp)
        if plan is None:
            record["unplanned"] = record["acks_late"] = True
        record["copy_window"] = round(self._redelivery_window * 1000)
        if need := self._rates.need_of(request):
            record.setdefault("per_worker", []).append(need)
        for hook in hooks.before_enter:
            hook(request, record)
        protocol.check_sendable(record)
        return Arrival(request, record, message, received_at)
