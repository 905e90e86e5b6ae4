"""Judges a history by the store's promises. Each fault is raised as a `Violation`.

It is told what processes say to the store and what they hear back. It imports nothing from the
package, and reads no key.
"""

from dataclasses import dataclass

from tests.store.spec.oracle import batches, limits, order, progress
from tests.store.spec.oracle.ledger import NEVER, Account, Ledger, Violation, require
from tests.store.spec.oracle.merging import Merging, improve

__all__ = ["Oracle", "Violation", "WorkerView", "require"]

#: A sleep may end this much later, so that one script wakes several calls.
GRID = 25


@dataclass(frozen=True)
class WorkerView:
    name: str
    node: str
    queues: tuple
    free_slots: int
    seats: int = 0
    #: The queues for which another worker has a free slot.
    idle_elsewhere: frozenset = frozenset()

    @property
    def had_seats(self):
        return self.seats > 0


class Oracle:
    def __init__(self, clock):
        self.ledger = Ledger(clock)
        self.open = self.ledger.open
        self._merging = Merging(self.ledger)
        self._tokens = {}
        #: Calls under "latest" or "replace" that have started.
        self._newest = []

    # What senders and operators do

    def sent(self, call):
        ledger = self.ledger
        account = Account(call, call.priority)
        self._sleep(account, call.debounce or call.delay or None)
        if call.timeout:
            begins = account.due if call.timeout_fate == "timed_out" else ledger.now + call.delay
            account.deadline = begins + call.timeout
        for other in self.open.values():
            self._note_conflict(account, other)
            self._note_conflict(other, account)
        if call.conflict == "skip" and any(need.family in ledger.paused for need in call.needs):
            account.fates.add("skipped")
        self._doom_at_mutex(account)
        if call.timeout:
            ledger.thinned.add(call.batch_key)
        ledger.sent.append(call)
        self.open[call.id] = account

    def joined(self, call, task_id):
        joiner = self.open.pop(call.id)
        standing = self._merging.joined(call, task_id)
        if standing and call.debounce:
            last_moment = standing.call.sent_at + (call.max_wait or NEVER)
            self._sleep(standing, max(0, min(call.debounce, last_moment - self.ledger.now)))
            standing.is_vague, standing.deadline = True, 0
            standing.fates |= joiner.fates | {call.timeout_fate}
            standing.overtakers.clear()
        elif standing:
            improve(standing, joiner)

    def stood_alone(self, call, has_seats):
        if call.merge:
            self._merging.stood_alone(call, has_seats)

    def revoked(self, task_id):
        for account in self.open.values():
            if account.call.task_id == task_id:
                self._doom(account, "revoked")
                self._merging.forget(account.call)

    def purged(self, limit):
        for account in self.ledger.waiting():
            if any(need.id == limit for need in account.call.needs):
                account.fates.add("purged")
                if account.due <= self.ledger.now:
                    self._may_be_dropped(account, "purged")
                self.ledger.thinned.add(account.call.batch_key)

    def paused(self, family, is_paused):
        (self.ledger.paused.add if is_paused else self.ledger.paused.discard)(family)
        for account in self.open.values():
            if account.call.conflict == "skip":
                account.fates.add("skipped")

    def resized(self, family, size, lasts=NEVER):
        self.ledger.resized.add(family)
        self.ledger.sizes[family] = size, self.ledger.now + lasts if size else 0

    # What workers and holds hear

    def started(self, process, grant, worker=None):
        """`worker` is the view from before the exchange, and None for a hold."""
        ledger, token = self.ledger, int(grant["token"])
        grants = grant.get("members") or [grant]
        accounts = [self._account(each) for each in grants]
        for account, its_grant in zip(accounts, grants, strict=True):
            self._check_may_start(account, its_grant, worker)
            account.runner, account.has_company = process, len(accounts) > 1
        holder = accounts[0]
        if holder.call.batch:
            holder = self.open[grant["id"]] = batches.holder_for(ledger, grant["id"], accounts)
            holder.runner = process
        for mutex in holder.call.mutexes:
            require(token > self._tokens.get(mutex, 0), "token", f"that of {holder.id} is not new")
            self._tokens[mutex] = token
        for account in accounts:
            order.note_start(ledger, account, worker, token)
        limits.take_permits(ledger, holder, worker.node if worker else process, grant)
        for account in accounts:
            account.deadline, account.is_back, account.may_hold = NEVER, False, False
            account.starts += 1
            account.fates &= {"superseded"}
        if holder.call.conflict in ("latest", "replace"):
            self._newest.append(holder.call)
        if not worker and not holder.permits:
            del self.open[holder.id]

    def reclaimed(self, worker, call_id, is_granted):
        """A worker still runs the call, which the store has lost or taken back."""
        account = self.open[call_id]
        is_free = account.runner in (None, worker.name)
        require(is_granted == is_free, "reclaim", f"{call_id} is run by {account.runner}")
        if is_granted:
            counted = [need for need in account.call.needs if not need.per]
            account.permits = {need.id_on(worker.node): (need.cost, None) for need in counted}
            account.runner, account.deliveries, account.lapses_at = worker.name, None, NEVER
            account.due, account.is_back, account.is_vague = 0, False, True
            account.overtakers.clear()

    def wiped(self):
        self.ledger.wipe()
        self._merging.wipe()
        self._newest.clear()
        for account in list(self.open.values()):
            if account.call.queue is None:
                del self.open[account.id]
            account.fates.clear()
            account.doomed_at, account.is_told_to_stop = NEVER, False

    def dropped(self, grant):
        account, fate = self._account(grant), grant["fate"]
        call = account.call
        if fate == "duplicate" and call.merge:
            return self.joined(call, grant["standing"])
        is_timely = account.deadline <= self.ledger.now or account.is_vague
        is_allowed = (
            fate in account.fates
            or (fate == call.timeout_fate and is_timely and not account.starts)
            or (fate == "superseded" and any(new.supersedes(call) for new in self.ledger.sent))
        )
        rule = "wrongly " + fate.replace("_", " ")
        require(is_allowed and not account.runner, rule, f"{call.id} {grant.get('problem', '')}")
        self._merging.forget(call)
        del self.open[call.id]
        return None

    def told_to_stop(self, call_id):
        if account := self.open.get(call_id):
            is_replaced = any(newer.supersedes(account.call) for newer in self.ledger.sent)
            is_replaced = is_replaced and account.call.conflict == "replace"
            require(is_replaced, "replace", f"{call_id} was stopped, and nothing replaces it")
            account.is_told_to_stop = True

    # What workers and holds do

    def subscribed(self, queues):
        self.ledger.ever_staffed.update(queues)

    def left(self, call_id, how="done", delay=None, has_failed=False):
        account = self.open[call_id]
        account.runner, account.is_told_to_stop = None, False
        self.ledger.thinned.add(None if how == "done" else account.call.batch_key)
        if how == "done":
            if has_failed:
                self._merging.forget(account.call)
            del self.open[call_id]
            return
        needs = account.call.needs
        kept = [
            need.id for need in needs if need.place or (how == "snooze" and not need.per_worker)
        ]
        kept = [] if account.call.batch else kept
        account.permits = {limit: held for limit, held in account.permits.items() if limit in kept}
        if account.doomed_at < NEVER:
            account.permits = {}
        elif account.call.conflict == "replace" and self._is_replaced(account):
            self._may_be_dropped(account, "superseded")
        if how == "reject" and account.call.conflict == "skip":
            account.fates.add("skipped")
        if how in ("snooze", "reject"):
            account.deliveries = 0 if how == "snooze" else account.deliveries
            self._sleep(account, delay)
            return
        if how in ("lost", "redeliver"):
            account.count_delivery()
        account.is_back, account.arrives_by = True, self.ledger.moment()
        if how in ("lost", "stopped") and not account.call.acks_late:
            self._doom(account, "lost")

    def process_ended(self, process, holds, worker=None, lapses_at=None, reaped_by=None):
        """Its lease was closed, or else lapses. `holds` are those that it was waiting for."""
        ledger = self.ledger
        for hold_id in holds:
            self.open[hold_id].runner = process
        for account in list(self.open.values()):
            if account.runner != process:
                if worker and worker.seats and account.call.queue in worker.queues:
                    account.is_vague = True
            elif lapses_at is None:
                self.left(account.id, "stopped" if account.call.queue else "done")
            else:
                self._lapse(account, lapses_at, reaped_by)
        if lapses_at is not None:
            ledger.calm_at = reaped_by
            for account in ledger.waiting():
                if account.arrives_by > ledger.moment():
                    account.arrives_by = max(account.arrives_by, (reaped_by, NEVER))
                if account.deadline < reaped_by:
                    account.is_vague = True

    def complaints(self, workers):
        for account in self.ledger.waiting():
            if account.lapses_at <= self.ledger.now:
                account.permits, account.lapses_at = {}, NEVER
            if account.call.queue is None and account.doomed_at <= self.ledger.now:
                del self.open[account.id]
        return progress.complaints(self.ledger, workers)

    def _check_may_start(self, account, grant, worker):
        call, now = account.call, self.ledger.now
        require(not account.runner, "runs twice", f"{call.id} is running on {account.runner}")
        require(account.doomed_at > now, "dropped call ran", f"{call.id} was {account.fates}")
        require(account.due <= now, "too early", f"{call.id} is due in {account.due - now} ms")
        is_late = account.deadline + 1 < now and now >= self.ledger.calm_at and not account.is_vague
        require(not is_late, "dropped call ran", f"{call.id} started after its deadline")
        is_at_home = worker is None or call.queue in worker.queues or worker.had_seats
        require(is_at_home, "wrong queue", f"{call.id} started away from {call.queue}")
        counted = grant.get("deliveries", 0)
        evidence = f"{call.id} has {counted} crashes to its name, not {account.deliveries}"
        require(account.deliveries in (counted, None), "deliveries", evidence)
        for newer in self._newest:
            evidence = f"{call.id} started after {newer.id}"
            require(not newer.supersedes(call), "old work after new", evidence)
        if account.lapses_at <= now:
            account.permits, account.lapses_at = {}, NEVER

    def _account(self, grant):
        require(grant["id"] in self.open, "runs twice", f"{grant['id']} came back after its end")
        return self.open[grant["id"]]

    def _sleep(self, account, delay):
        """With no delay at all, the call joins its line in the same script."""
        ledger = self.ledger
        account.due = ledger.now + (delay or 0)
        account.arrives_from = (account.due, 0) if delay else ledger.moment()
        woken_by = max(account.due + GRID, ledger.calm_at), NEVER
        account.arrives_by = account.arrives_from if delay is None else woken_by

    def _lapse(self, account, lapses_at, reaped_by):
        account.runner, account.is_back, account.is_told_to_stop = None, True, False
        account.due, account.arrives_by = lapses_at, (reaped_by, NEVER)
        account.lapses_at = lapses_at
        account.count_delivery()
        if not account.call.acks_late:
            account.fates.add("lost")
            account.due, account.doomed_at = NEVER, min(account.doomed_at, reaped_by)

    def _doom(self, account, fate):
        account.fates.add(fate)
        self.ledger.thinned.add(account.call.batch_key)
        account.doomed_at = min(account.doomed_at, self.ledger.now)
        if not account.runner:
            account.permits = {}

    def _is_replaced(self, account):
        return any(other.supersedes(account.call) for other in self.ledger.sent)

    def _note_conflict(self, account, other):
        if account.call.conflict == "skip" and account.call.mutexes & other.call.mutexes:
            account.fates.add("skipped")
        if account.call.conflict == "replace" and other.call.supersedes(account.call):
            self._may_be_dropped(account, "superseded")

    def _may_be_dropped(self, account, fate):
        account.fates.add(fate)
        if account.permits and not account.runner:
            account.permits, account.may_hold, account.is_vague = {}, True, True

    def _doom_at_mutex(self, account):
        """A call that finds its mutex in use is skipped, or takes the place of an older waiter."""
        call, ledger = account.call, self.ledger
        if not call.conflict or call.delay or call.retry or not call.needs[0].is_mutex:
            return
        holders = [each for each in ledger.holders(call.needs[0].id) if each.lapses_at == NEVER]
        if holders and call.conflict == "skip":
            self._doom(account, "skipped")
        # A holder that has a key has borrowed from nobody, so all other calls are in the line.
        is_alike = holders and holders[0].call.task == call.task and holders[0].call.queue
        if is_alike and not self._is_replaced(account):
            for other in ledger.waiting():
                is_in_line = other.arrives_by < ledger.moment() and not other.starts
                if is_in_line and call.supersedes(other.call):
                    self._doom(other, "superseded")
