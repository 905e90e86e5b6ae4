"""What the oracle knows: each call, each limit's use, and the workers."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.store.spec.terms import Call

NEVER = math.inf


class Violation(AssertionError):
    def __init__(self, rule, evidence):
        super().__init__(f"{rule}: {evidence}")
        self.rule = rule


def require(condition, rule, evidence):
    if not condition:
        raise Violation(rule, evidence)


@dataclass(eq=False)
class Account:
    """One call, from its sending to its end."""

    call: Call
    priority: int
    #: The moments, as `Ledger.moment` gives them, between which it joins its first line.
    arrives_from: tuple = (0, 0)
    arrives_by: tuple = (0, 0)
    #: It must not start before this time.
    due: float = 0
    deadline: float = NEVER
    #: The fates that it may have, and from when on it must have one of them.
    fates: set = field(default_factory=set)
    doomed_at: float = NEVER
    #: The process that runs it.
    runner: str | None = None
    #: Limit id -> (cost, slot), for all that it has started with and not given back.
    permits: dict = field(default_factory=dict)
    #: Its process is dead, and the permits are its own only until this time.
    lapses_at: float = NEVER
    #: It may have been replaced or purged, so it may have its permits or not.
    may_hold: bool = False
    starts: int = 0
    #: None once the store has had reason to lose count.
    deliveries: int | None = 0
    #: It last ran in a batch of several, so a crash is not counted against it.
    has_company: bool = False
    #: It was cut short, and goes back to the front.
    is_back: bool = False
    #: Something has happened that leaves its turn and its deadline open.
    is_vague: bool = False
    is_told_to_stop: bool = False
    #: (token, rule, evidence) for each call that has started though this one was before it. That is
    #: a fault only if this one starts later, since it may have been dropped without a word so far.
    overtakers: list = field(default_factory=list)
    #: Starts of other calls during its wait, by the share or the queue that they count for.
    passed_by: Counter = field(default_factory=Counter)

    @property
    def id(self):
        return self.call.id

    def count_delivery(self):
        if self.deliveries is not None and not self.has_company:
            self.deliveries += 1


class Ledger:
    def __init__(self, clock):
        self._clock, self._events = clock, 0
        #: Calls and holds that have not ended.
        self.open = {}
        self.sent = []
        self.paused, self.resized = set(), set()
        #: Family -> an operator's size, and when that runs out.
        self.sizes = {}
        #: Until then a dead process may have permits, wake-ups, or the care of the timers.
        self.calm_at = 0
        #: The keys of batches that a call has left, or may have left, before they started.
        self.thinned = set()
        #: The queues that have, or once had, a worker.
        self.ever_staffed = set()
        self._charges = defaultdict(list)

    @property
    def now(self):
        return self._clock()

    def moment(self):
        """Return a value that sorts after all earlier ones, even while the clock stands still."""
        self._events += 1
        return self.now, self._events

    def waiting(self):
        return [account for account in self.open.values() if not account.runner]

    def holders(self, limit):
        return [
            account
            for account in self.open.values()
            if limit in account.permits and account.lapses_at > self.now
        ]

    def size(self, need):
        size, until = self.sizes.get(need.family, (None, 0))
        return size if self.now < until else need.burst or need.size

    def use(self, need, node=None, *, lag=0):
        """Return the units in use. For a rate, `lag` gives the store that long to notice room."""
        if not need.per:
            limit = need.id_on(node)
            return sum(account.permits[limit][0] for account in self.holders(limit))
        charges, now = self._charges[need.id], self.now - lag
        if not need.burst:
            return sum(cost for then, cost in charges if then > now - need.per)
        level = before = 0
        for then, cost in [*charges, (now, 0)]:
            level = max(0, level - max(0, then - before) * need.size / need.per) + cost
            before = then
        return level

    def wipe(self):
        """Forget all that only the store knew."""
        for account in self.waiting():
            del self.open[account.id]
        for memory in (self.paused, self.sizes, self._charges):
            memory.clear()
        self.calm_at = 0

    def charge(self, need):
        self._charges[need.id].append((self.now, need.cost))
