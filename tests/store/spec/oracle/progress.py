"""Nobody waits in vain: a call that has a free worker and room in every limit has started.

The oracle cannot see reservations. So it works out all that other waiters may rightly have set
aside, beginning from the limits that are really full. Waiters cannot excuse each other in a circle.
"""

import functools
from collections import defaultdict

from tests.store.spec.oracle import batches

#: How long the store may take to notice that a bucket has room.
LAG = 500
#: A strict rate keeps a record of bounded size, so it may count a start for a little too long.
STRICT_LAG = 0.06


def complaints(ledger, workers):
    """Return {call id: (rule, evidence)} for all that the store should have done by now."""
    if ledger.now < ledger.calm_at:
        return {}
    found = {}
    scene = Scene(ledger, workers)
    for account in ledger.waiting():
        is_overdue = account.deadline < ledger.now and not account.is_vague
        if (account.doomed_at <= ledger.now or is_overdue) and scene.is_staffed(account):
            found[account.id] = "fate not reported", f"{account.id} is over, and nobody was told"
    for account in ledger.open.values():
        if account.runner and account.call.conflict == "replace" and not account.is_told_to_stop:
            for newer in scene.awake:
                if newer.call.supersedes(account.call) and scene.is_at_its_mutex(newer):
                    found[account.id] = "replace", f"{account.id} runs on, though {newer.id} came"
    for account in scene.idle():
        evidence = f"{account.id} has a free worker and room in its limits, and has not started"
        found.setdefault(account.id, ("waits in vain", evidence))
    return found


class Scene:
    def __init__(self, ledger, workers):
        self.ledger, self.workers = ledger, workers
        self.waiting = ledger.waiting()
        self.awake = [each for each in self.waiting if self._is_awake(each)]
        self.asked = functools.cache(self._asked)
        self.spare = functools.cache(self._spare)
        self.has_worker = functools.cache(self._has_worker)
        #: Limit id -> {waiter: cost}: what may be set aside for good, and what must be lent.
        self._kept, self._lendable = defaultdict(dict), defaultdict(dict)
        #: Limit id -> the waiters that may stand in its line, and hold up those behind them.
        self._lines = defaultdict(set)

    def is_staffed(self, account):
        queue = account.call.queue
        return queue is None or any(queue in worker.queues for worker in self.workers)

    def is_at_its_mutex(self, account):
        return account.call.needs[0].is_mutex and self.is_staffed(account)

    def idle(self):
        suspects = [each for each in self.awake if self._has_room(each) and self.has_worker(each)]
        if not suspects:
            return []
        due = [each for each in self.waiting if each.due <= self.ledger.now]
        for account in self.waiting:
            self._note_standing_claims(account)
        stuck = set()
        while found := {
            (account, need)
            for account in due
            for need in self._needs(account)
            if (account, need) not in stuck and self._note_if_stuck(account, need)
        }:
            stuck |= found
        excused = {account for account, _ in stuck}
        return [account for account in suspects if account not in excused]

    def _is_awake(self, account):
        if account.call.batch:
            return batches.is_gathered(self.ledger, account)
        return account.arrives_by[0] < self.ledger.now

    def _asked(self, account):
        call = account.call
        return batches.heaviest_needs(self.ledger, account) if call.batch else call.needs

    def _needs(self, account):
        """Return what it must still get from the limits that all workers share."""
        needs = self.asked(account)
        return [need for need in needs if not need.per_worker and need.id not in account.permits]

    def _spare(self, need, node=None):
        if need.family in self.ledger.paused:
            return 0
        lag = LAG if need.burst or not need.per else need.per * STRICT_LAG
        return self.ledger.size(need) - self.ledger.use(need, node, lag=lag)

    def _has_room(self, account):
        return not any(need.family in self.ledger.paused for need in account.call.needs) and all(
            need.cost <= self.spare(need) for need in self._needs(account)
        )

    def _has_worker(self, account):
        if account.call.queue is None:
            return True
        return any(
            account.call.queue in worker.queues
            and worker.free_slots
            and all(self._fits_on(worker, need) for need in self.asked(account) if need.per_worker)
            for worker in self.workers
        )

    def _fits_on(self, worker, need):
        spare = self.spare(need, worker.node)
        # A heavier call may be before it, which light ones must not starve.
        return need.cost <= spare and not any(
            theirs.id == need.id and spare < theirs.cost <= self.ledger.size(need)
            for other in self.waiting
            if other.call.queue in worker.queues
            for theirs in self.asked(other)
        )

    def _note_standing_claims(self, account):
        call = account.call
        if call.upstream:
            self._kept[call.upstream.id][account] = 1
        is_asleep = account.due > self.ledger.now
        is_held_back = not self.has_worker(account) or (
            account.permits and any(need.family in self.ledger.paused for need in call.needs)
        )
        for need in self._needs(account):
            if (account.may_hold and not need.per) or (
                need.ordered and (call.retry or (need.is_mutex and is_asleep))
            ):
                self._kept[need.id][account] = need.cost
            elif is_held_back and not is_asleep:
                claims = self._kept if need.key or need.place else self._lendable
                claims[need.id][account] = need.cost

    def _note_if_stuck(self, account, need):
        """Whether the call may be waiting for this need. If so, note what it may keep meanwhile."""
        spare = self.spare(need) - need.cost
        spare -= sum(
            cost
            for other, cost in self._kept[need.id].items()
            if other is not account
            and (other.may_hold or not (account.call.urgent or self._gives_way(other, account)))
        )
        if spare < 0 or any(self._may_lead(other, account, need) for other in self._lines[need.id]):
            if need.cost <= self.ledger.size(need):
                self._lines[need.id].add(account)
        elif self.has_worker(account) or spare >= self._not_lent_to(account, need):
            return False
        self._keep_earlier_needs(account, need)
        return True

    def _not_lent_to(self, account, need):
        """Only a call with a free worker can borrow. With no worker on either side, that would keep
        the waiter's earlier permits idle for ever, so it is no excuse."""
        return sum(
            cost
            for other, cost in self._lendable[need.id].items()
            if other is not account and (self.is_staffed(other) or self.is_staffed(account))
        )

    def _keep_earlier_needs(self, account, need):
        needs = self._needs(account)
        may_have_seat = self._may_have_seat(account)
        for earlier in needs if may_have_seat else needs[: needs.index(need)]:
            if not account.call.urgent:
                self._kept[earlier.id][account] = earlier.cost
            if may_have_seat and earlier.per:
                self._lines[earlier.id].add(account)

    def _may_have_seat(self, account):
        queue = account.call.queue
        return queue is None or any(each.seats and queue in each.queues for each in self.workers)

    def _may_lead(self, other, account, need):
        if other is account:
            return False
        if self._may_have_seat(other):
            return True
        goes_by_priority = not (need.ordered or other.starts or other.is_vague)
        is_behind = goes_by_priority and other.priority > account.priority
        return not (account.call.urgent or is_behind or self._gives_way(other, account))

    def _gives_way(self, other, account):
        """An older call keeps its key if its queue had a worker when the newer one came."""
        is_stranded = other.call.queue not in self.ledger.ever_staffed
        return is_stranded and account.call.supersedes(other.call)
