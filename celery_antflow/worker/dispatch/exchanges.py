"""Makes each batch for the store, and settles what became of the calls that it entered."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

from celery_antflow.compat.requests import divert_acks
from celery_antflow.store.exchange import NO_SUBSCRIPTION, Answer, ExchangeClient, LeaseLoss
from celery_antflow.store.leases.worker_lease import WorkerLease
from celery_antflow.store.protocol import MOST_IN_A_BATCH, Batch, Reply, Subscription
from celery_antflow.worker.dispatch.custody import Custody
from celery_antflow.worker.dispatch.outbox import Outbox
from celery_antflow.worker.dispatch.pacing import Pacing
from celery_antflow.worker.execution.claim import Claim
from celery_antflow.worker.execution.slots import Slots
from celery_antflow.worker.intake.arrivals import Arrival
from celery_antflow.worker.session import Session

logger = logging.getLogger("celery_antflow")


@dataclass
class _Sent:
    """The batch that is on its way. Its `arrivals` came over the connection of `session`."""

    batch: Batch
    arrivals: list[Arrival]
    reclaims: list[Claim]
    session: Session | None


class Exchanges:
    """Every `session` argument is the present connection to the broker, or None if it is down."""

    def __init__(self, lease: WorkerLease, slots: Slots, on_change: Callable[[], None]) -> None:
        self.client = ExchangeClient(lease, on_change)
        self.outbox = Outbox()
        self.pacing = Pacing()
        self._lease, self._slots = lease, slots
        self._custody = Custody()
        self._sent: _Sent | None = None
        self._last_session: Session | None = None
        self._has_warned_of_neighbours = False

    @property
    def is_flushed(self) -> bool:
        return not (self._sent or self.outbox.has_changes or self.outbox.snoozers)

    @property
    def has_untold_leaves(self) -> bool:
        return bool(self.outbox.leaves or (self._sent and "leave" in self._sent.batch))

    @property
    def arrivals_on_their_way(self) -> int:
        return len(self._sent.arrivals) if self._sent else 0

    def has_changes(self, session: Session | None) -> bool:
        """Tell whether there is anything to say to the store, besides asking for calls."""
        if self.outbox.has_changes or self._custody.must_reclaim:
            return True
        if not self.client.has_subscribed(self._subscription(session)):
            return True
        has_arrivals = session and session.intake and self.outbox.may_enter
        return bool(has_arrivals or (session and session.receipts.must_confirm))

    def send(self, session: Session | None, slots: int) -> None:
        """Say all there is to say, and ask for `slots` calls."""
        self._last_session = session or self._last_session
        batch = self.outbox.take_batch()
        batch["slots"] = slots
        arrivals = self.outbox.take_snoozers() if self.outbox.may_enter else []
        if session and self.outbox.may_enter:
            arrivals += session.intake.take_batch()
        if arrivals:
            batch["enter"] = [arrival.record for arrival in arrivals]
        if session and (confirmed := session.receipts.take_confirmed(4 * MOST_IN_A_BATCH)):
            batch["confirm"] = confirmed
        if session and (paced := session.rates.exhausted_needs):
            batch["paced"] = paced
        if not (session and session.announcer.has_events):
            batch["no_events"] = True
        if self.client.needs_audit:
            self.client.needs_audit = False
            leaving = {leave["id"] for leave in batch.get("leave", ())}
            tokens = self._custody.tokens.items()
            batch["audit"] = {call_id: token for call_id, token in tokens if call_id not in leaving}
            # Until the answer, a call that still runs here may be among the store's ready ones.
            batch["slots"] = 0
        reclaims = self._custody.next_to_reclaim()
        messages = [arrival.message for arrival in arrivals] + self._add_reclaims(batch, reclaims)
        self._sent = _Sent(batch, arrivals, reclaims, session)
        self.pacing.before_exchange(enters=len(arrivals), leaves=len(batch.get("leave", ())))
        self.client.send(batch, messages, self._subscription(session))
        self.pacing.after_exchange()

    def take_reply(self, session: Session | None) -> tuple[Reply, list[Claim]] | None:
        """Return the reply to the last batch and the calls that it grants, if it has come."""
        answer = self.client.take_answer()
        if not answer or not self._sent:
            return None
        sent, self._sent, reply = self._sent, None, answer.reply
        if "refusal" in reply:
            self._put_back(sent, reply["refusal"])
        elif sent.arrivals:
            self._let_go(sent, reply["entered"], session)
        if "other_brokers" in reply:
            self._warn_of_neighbours()
        self._settle_custody(sent, answer)
        messages = {arrival.record["id"]: arrival.message for arrival in sent.arrivals}
        permit_for = functools.partial(self._lease.permit, epoch=answer.epoch)
        return reply, [self._custody.take(grant, permit_for, messages) for grant in reply["claims"]]

    def _subscription(self, session: Session | None) -> Subscription:
        """While the worker has calls to reclaim it takes none, since it might get those."""
        if session and not self._custody.must_reclaim:
            return session.routes.subscription
        return NO_SUBSCRIPTION

    def _add_reclaims(self, batch: Batch, claims: list[Claim]) -> list[bytes]:
        """Return the messages of the calls that it adds."""
        messages = []
        for claim in claims:
            assert self._last_session, "a worker is granted calls only while it has a broker"
            try:
                record = self._last_session.claims.record_to_reclaim(claim)
            except Exception:
                grant = claim.grant
                logger.exception("Could not reclaim %s[%s]", grant["name"], grant["task_id"])
            else:
                batch.setdefault("reclaim", []).append(record)
                messages.append(claim.message)
        return messages

    def _settle_custody(self, sent: _Sent, answer: Answer) -> None:
        custody, reply = self._custody, answer.reply
        if answer.lease_loss is LeaseLoss.WIPED:
            custody.on_data_loss(custody.tokens)
        elif answer.lease_loss is LeaseLoss.REAPED:
            custody.on_lease_reaped(self._slots.claims_that_run_on)
        custody.on_reclaims_answered(sent.reclaims, reply.get("reclaimed", ()))
        self.outbox.leaves.extend(custody.on_leaves_answered(sent.batch.get("leave", ())))
        if "disowned" in reply and not answer.lease_loss:
            custody.on_data_loss(reply["disowned"])
            self._slots.fence()

    def _let_go(self, sent: _Sent, are_new: list[bool], session: Session | None) -> None:
        """The store has these calls now, so neither Celery nor the broker need keep them."""
        self.outbox.on_entered()
        if sent.session is not session:
            # A message can be acked only on the connection that delivered it.
            session = None
        for arrival, is_new in zip(sent.arrivals, are_new, strict=True):
            self._slots.forget(arrival.request)
            divert_acks(arrival.request)
            # A plain task that snoozes may have been acked by Celery.
            if session and not arrival.request.acknowledged:
                session.receipts.on_entered(arrival, is_copy=not is_new)
            if session and is_new and not arrival.request.time_start:
                session.claims.keep(arrival)

    def _put_back(self, sent: _Sent, complaint: str) -> None:
        self.outbox.on_refusal(complaint)
        for arrival in reversed(sent.arrivals):
            if "snoozes" in arrival.record:
                self.outbox.snoozers.appendleft(arrival)
            elif sent.session:
                sent.session.intake.put_back(arrival)

    def _warn_of_neighbours(self) -> None:
        if not self._has_warned_of_neighbours:
            self._has_warned_of_neighbours = True
            logger.warning(
                "Workers of another broker, database, key prefix or virtual host use the namespace "
                "%r in this store. They run only their own calls, but share every limit with this "
                "worker. To keep the limits apart, give each deployment its own antflow_namespace.",
                self._lease.settings.namespace,
            )
