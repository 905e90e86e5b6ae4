"""The gate between a worker's consumer and its pool. It joins the parts that make the decisions.

A limited call goes to the `Intake`, which enters it in the store. A plain task goes to the
`Dispatcher`, which shares the free slots between those and the calls that it claims from the store.
`Exchanges` carries both to the store, with the ends of calls, in one batch at a time.

Other threads only append to queues and wake the driver. Everything else happens in `turn`.
"""

from __future__ import annotations

import math
import time
from typing import Any

from celery_antflow.compat import pools
from celery_antflow.settings import Settings
from celery_antflow.store.leases.identity import WorkerIdentity
from celery_antflow.store.leases.worker_lease import WorkerLease
from celery_antflow.store.store import Store
from celery_antflow.worker.dispatch.dispatcher import Backlog, Dispatcher, Exchange
from celery_antflow.worker.dispatch.exchanges import Exchanges
from celery_antflow.worker.driver import Driver
from celery_antflow.worker.execution.claim import Claim
from celery_antflow.worker.execution.execution import Execution
from celery_antflow.worker.execution.slots import Slots
from celery_antflow.worker.hooks import needs_store
from celery_antflow.worker.session import Session


class Gate:
    def __init__(
        self, consumer: Any, store: Store, settings: Settings, worker: WorkerIdentity
    ) -> None:
        self.driver = Driver(self.turn)
        self.slots = Slots(consumer, settings.max_concurrent_executions, self.driver.wake_for_task)
        self.lease = WorkerLease(store, worker.node, self.slots.fence, self.slots.replace)
        self.exchanges = Exchanges(self.lease, self.slots, self.driver.wake)
        self.outbox = self.exchanges.outbox
        #: None while there is no broker. Then calls leave, but none is entered or claimed.
        self.session: Session | None = None
        self._consumer, self._worker = consumer, worker
        self._dispatcher: Dispatcher[Any, Claim] = Dispatcher()
        self._last_session: Session | None = None
        self._was_woken = False
        #: The last turn left nothing to do but to run plain tasks.
        self._is_quiet = False

    @property
    def is_flushed(self) -> bool:
        has_work = self._dispatcher.claims or self.slots.needs_another_look
        return self.exchanges.is_flushed and not has_work

    def start(self) -> None:
        self.driver.start()
        self.exchanges.client.start(self._on_wake)

    def open(self) -> None:
        with self.driver.lock:
            self.session = self._last_session = Session(
                self._consumer, self._worker, self.slots, self.exchanges.client, self.driver.wake
            )

    def close(self) -> None:
        with self.driver.lock:
            session, self.session = self.session, None
            self._dispatcher.on_broker_loss()
            if session:
                session.close()
            if self._consumer.hub:
                self.slots.withdraw_unsent()
            self.driver.detach()

    def submit(self, request: Any) -> None:
        """Take a request from the consumer, or from the timer when its ETA has come."""
        session = self.session
        if not session:
            return
        session.window.on_message()
        if needs_store(request):
            session.intake.receive(request)
            self.driver.has_news = True
        else:
            self._dispatcher.on_plain_task(request)
        if self._consumer.hub:
            self.driver.wake_for_task()
        else:
            # The consumer is about to block on the broker, and the ack must come before that.
            self.driver.turn_now()

    def turn(self) -> None:
        """Take in what has happened, tell the store, and fill the free slots."""
        for execution in self.slots.collect():
            self._on_end(execution)
        if self._is_quiet and not (self.driver.has_news or self.slots.needs_another_look):
            # Plain tasks should not pay for looking at all that concerns the store.
            for request in self._dispatcher.take_plain(self.slots.free):
                self.slots.run(request)
            self._write_jobs()
            return
        self._is_quiet = self.driver.has_news = False
        self._take_events()
        if self._should_gather():
            return
        decision = self._dispatcher.decide(self._free_slots(), has_changes=self._has_changes())
        if decision.slots is not None:
            self.exchanges.send(self.session, decision.slots)
            self._take_reply()
        if self._consumer.pool.limit == 1:
            # The solo pool runs a task here and now, and the acks must not wait for its end.
            self._settle_with_broker()
        for request in decision.plain:
            self.slots.run(request)
        while claim := self._dispatcher.next_claim(self.slots.free if self.session else 1):
            self._run(claim)
        self._write_jobs()
        self._settle_with_broker()
        self._plan_next_turn()

    def _write_jobs(self) -> None:
        if self.driver.is_on_hub:
            pools.write_jobs_now(self._consumer.pool, self._consumer.hub)

    def _on_wake(self) -> None:
        """The store has news. It is called from the thread that reads the lease's inbox."""
        self._was_woken = True
        self.driver.wake()
        if self._consumer.pool.limit == 1 and self.slots:
            # The solo pool blocks the gate while a task runs, so the lease passes the news on.
            self.lease.beat_in(0.05)

    def _take_events(self) -> None:
        if self.exchanges.client.is_failing:
            self._dispatcher.on_store_failure()
        self._take_reply()
        has_token = self.session and self.session.rates.refill()
        if self._was_woken or has_token:
            self._was_woken = False
            self._dispatcher.on_wake()

    def _on_end(self, execution: Execution) -> None:
        if execution.claim or execution.doomed_pid or execution.snooze is not None:
            self._is_quiet = False
        if execution.doomed_pid:
            self.outbox.dead_children.append(self._worker.child(execution.doomed_pid))
        if claim := execution.claim:
            self.outbox.give_back(claim, execution.leave(claim))
            is_awaited = "awaited" in claim.grant and self._dispatcher.backlog is Backlog.EMPTY
            self.exchanges.pacing.after_call(execution.runtime, is_awaited=is_awaited)
        elif execution.snooze is not None:
            self._snooze_plain(execution.request, execution.snooze)

    def _snooze_plain(self, request: Any, seconds: float) -> None:
        if arrival := self._last_session and self._last_session.intake.prepare(request, -math.inf):
            arrival.record["delay"], arrival.record["snoozes"] = seconds * 1000, 1
            self.outbox.snoozers.append(arrival)

    def _should_gather(self) -> bool:
        """In a burst of brief calls, put off the next batch for a moment so that it is larger."""
        session, dispatcher, pacing = self.session, self._dispatcher, self.exchanges.pacing
        seconds = pacing.seconds_left
        if seconds <= 0 or not session or not self.driver.is_on_hub:
            return False
        is_woken = dispatcher.backlog is Backlog.WOKEN
        if is_woken or dispatcher.has_tasks_in_hand or self.slots.needs_another_look:
            return False
        # Send at once if no more calls are coming, or if waiting would leave every slot idle.
        has_ready = dispatcher.backlog is Backlog.READY
        is_more_coming = has_ready or session.intake or pacing.is_broker_busy
        if self.outbox.has_changes and not is_more_coming:
            return False
        has_enough = has_ready or len(session.intake) >= dispatcher.spare_slots(self.slots.free)
        if has_enough and self.slots.latest_start < pacing.last_exchange:
            return False
        self.driver.turn_within(seconds)
        return True

    def _free_slots(self) -> int:
        return self.slots.free if self.session else 0

    def _has_changes(self) -> bool:
        return self.exchanges.has_changes(self.session)

    def _take_reply(self) -> None:
        if not (answer := self.exchanges.take_reply(self.session)):
            return
        reply, claims = answer
        to_start = [claim for claim in claims if "fate" not in claim.grant]
        has_more = reply.get("more", False)
        self._dispatcher.on_reply(to_start, has_more=has_more, seats=reply.get("seats", 0))
        if stop := reply.get("stop"):
            self._replace(stop)
        # A call that will never run needs no slot.
        for claim in claims:
            if "fate" in claim.grant:
                self._run(claim)
        if session := self.session:
            ready, claimed = reply.get("ready", 0), sum(len(each.calls) for each in to_start)
            session.window.on_reply(became_ready=ready, claimed=claimed, has_more=has_more)
            for news in reply["news"]:
                session.announcer.waiting(news)

    def _replace(self, call_ids: list[str]) -> None:
        self.slots.replace(call_ids)
        for claim in self._dispatcher.claims:
            claim.permit.taken_back |= claim.grant["id"] in call_ids

    def _run(self, claim: Claim) -> None:
        leaves = self.session.claims.run(claim) if self.session else claim.requeue()
        for call, leave in leaves.items():
            self.outbox.give_back(call, leave)

    def _settle_with_broker(self) -> None:
        if session := self.session:
            is_stuck = self._dispatcher.exchange is Exchange.OVERDUE or self.outbox.next_offer
            on_their_way = self.exchanges.arrivals_on_their_way
            session.settle(is_stuck=bool(is_stuck), on_their_way=on_their_way)
            self.exchanges.client.broker = session.routes.subscription.get("broker")

    def _plan_next_turn(self) -> None:
        has_changes = self._has_changes()
        if self._dispatcher.has_decision(self._free_slots(), has_changes=has_changes):
            self.driver.wake()
        if self.slots.needs_another_look:
            self.driver.wake_in(0.01)
        deadlines = [None if self.outbox.may_enter else self.outbox.next_offer]
        if session := self.session:
            deadlines += (*session.deadlines, session.rates.next_token)
        for deadline in filter(None, deadlines):
            self.driver.wake_in(deadline - time.monotonic())
        is_waiting = has_changes or any(deadlines) or not session or len(session.intake)
        self._is_quiet = self._dispatcher.has_only_plain_tasks and not is_waiting
