"""The dispatcher's decisions, one by one and then through every interleaving."""

import itertools
from collections import deque

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from celery_antflow.worker.dispatch.dispatcher import Backlog, Decision, Dispatcher, Exchange


def dispatcher_with(plain="", *, has_ready=False):
    dispatcher = Dispatcher()
    dispatcher.on_reply([], has_more=has_ready, seats=0)
    for task in plain:
        dispatcher.on_plain_task(task)
    return dispatcher


def test_plain_tasks_take_every_slot_and_cost_no_exchange():
    assert dispatcher_with("abc").decide(2, has_changes=False) == Decision(["a", "b"], None)


def test_changes_are_sent_with_no_slot_free():
    assert dispatcher_with("a").decide(0, has_changes=True) == Decision([], 0)


def test_ready_calls_are_asked_for_only_with_a_free_slot():
    dispatcher = dispatcher_with(has_ready=True)
    assert dispatcher.decide(0, has_changes=False).slots is None
    assert dispatcher.decide(3, has_changes=False).slots == 3


def test_slots_are_shared_between_the_broker_and_the_store():
    decision = dispatcher_with("abcd", has_ready=True).decide(4, has_changes=False)
    assert decision == Decision(["a", "b"], 2)


def test_a_single_slot_goes_to_each_in_turn():
    dispatcher, started = dispatcher_with("abc", has_ready=True), []
    for _ in range(6):
        decision = dispatcher.decide(1, has_changes=False)
        if decision.slots:
            dispatcher.on_reply(["claim"], has_more=True, seats=0)
        started += decision.plain or [dispatcher.next_claim(1)]
    assert started == ["a", "claim", "b", "claim", "c", "claim"]


def test_slots_that_were_asked_for_go_to_plain_tasks_once_the_store_fails():
    dispatcher = dispatcher_with(has_ready=True)
    dispatcher.decide(1, has_changes=False)
    dispatcher.on_plain_task("a")
    assert dispatcher.decide(1, has_changes=False) == Decision([], None)
    dispatcher.on_store_failure()
    assert dispatcher.decide(1, has_changes=False) == Decision(["a"], None)

    dispatcher.on_reply(["late"], has_more=False, seats=0)
    assert dispatcher.next_claim(0) is None
    assert dispatcher.next_claim(1) == "late"


def test_a_wake_up_outlasts_a_reply_that_was_on_its_way():
    dispatcher = dispatcher_with()
    dispatcher.decide(1, has_changes=True)
    dispatcher.on_wake()
    dispatcher.on_reply([], has_more=False, seats=0)
    assert dispatcher.backlog is Backlog.WOKEN
    assert dispatcher.decide(0, has_changes=False).slots == 0


def test_a_seat_keeps_its_slot_free():
    dispatcher = dispatcher_with("ab")
    dispatcher.on_reply([], has_more=False, seats=1)
    assert dispatcher.decide(2, has_changes=False).plain == ["a"]


class Worker(RuleBasedStateMachine):
    """A pool, a broker and a store around one dispatcher, which acts after every event.

    The store follows the real one's rules: a batch that is sent again gets the same reply, and a
    worker that was told of no more calls is woken once for the next.
    """

    @initialize(size=st.integers(1, 4))
    def start(self, size):
        self.size, self.dispatcher = size, Dispatcher()
        self.numbers = itertools.count()
        self.is_connected = True
        self.made, self.started, self.running = set(), [], []
        self.in_broker, self.prefetched, self.in_store = deque(), [], deque()
        #: Claims that the worker gives back, and the count of its other changes.
        self.returned, self.changes = [], 0
        self.batch = self.reply = None
        self.is_listening, self.has_wake_up = True, False
        #: Slots that went to one source while the other had work and was known to have.
        self.overtaken = {"plain": 0, "call": 0}

    @property
    def free(self):
        return self.size - len(self.running) if self.is_connected else 0

    @property
    def has_changes(self):
        return bool(self.changes or self.returned)

    def make(self, kind):
        work = (kind, next(self.numbers))
        self.made.add(work)
        return work

    def run(self, work):
        assert work not in self.started, "started twice"
        self.started.append(work)
        self.running.append(work)

    def turn(self):
        dispatcher = self.dispatcher
        while self.is_connected and self.in_broker:
            self.prefetched.append(self.in_broker.popleft())
            dispatcher.on_plain_task(self.prefetched[-1])
        for _ in range(100):
            while claim := dispatcher.next_claim(self.free if self.is_connected else 1):
                self.run(claim) if self.is_connected else self.returned.append(claim)
            if not dispatcher.has_decision(self.free, has_changes=self.has_changes):
                return
            self.carry_out(dispatcher.decide(self.free, has_changes=self.has_changes))
        raise AssertionError("The dispatcher spins.")

    def carry_out(self, decision):
        assert decision.plain or decision.slots is not None
        knows_of_calls = self.in_store and not (self.has_wake_up or self.reply)
        if decision.slots or self.dispatcher.exchange is Exchange.OVERDUE or not knows_of_calls:
            self.overtaken["call"] = 0
        else:
            self.overtaken["call"] += len(decision.plain)
        if decision.plain or not self.prefetched:
            self.overtaken["plain"] = 0
        else:
            self.overtaken["plain"] += decision.slots
        for task in decision.plain:
            assert task == self.prefetched.pop(0), "plain tasks keep their order"
            self.run(task)
        if decision.slots is not None:
            assert self.batch is None, "two batches are on their way"
            self.batch = (decision.slots, self.returned)
            self.changes, self.returned = 0, []

    @rule(count=st.integers(1, 6))
    def plain_tasks_are_sent(self, count):
        self.in_broker.extend(self.make("plain") for _ in range(count))
        self.turn()

    @rule(count=st.integers(1, 6))
    def calls_become_ready(self, count):
        self.in_store.extend(self.make("call") for _ in range(count))
        if self.is_listening:
            self.is_listening, self.has_wake_up = False, True

    @precondition(lambda self: self.has_wake_up)
    @rule()
    def the_wake_up_arrives(self):
        self.has_wake_up = False
        self.dispatcher.on_wake()
        self.turn()

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def a_task_ends(self, data):
        self.end(data.draw(st.sampled_from(self.running)))

    def end(self, work):
        self.running.remove(work)
        self.changes += work[0] == "call"
        self.turn()

    @precondition(lambda self: self.batch and not self.reply)
    @rule()
    def the_store_runs_the_batch(self):
        slots, returned = self.batch
        self.in_store.extendleft(reversed(returned))
        claims = [self.in_store.popleft() for _ in range(min(slots, len(self.in_store)))]
        self.reply = (claims, bool(self.in_store))
        self.is_listening = not self.in_store

    @precondition(lambda self: self.batch)
    @rule()
    def the_batch_or_its_reply_is_lost(self):
        self.dispatcher.on_store_failure()
        self.turn()

    @precondition(lambda self: self.reply)
    @rule()
    def the_reply_arrives(self):
        (claims, has_more), self.batch, self.reply = self.reply, None, None
        self.dispatcher.on_reply(claims, has_more=has_more, seats=0)
        self.turn()

    @rule()
    def the_broker_goes_or_comes_back(self):
        self.is_connected = not self.is_connected
        self.changes += 1  # its subscription
        self.dispatcher.on_broker_loss()
        self.in_broker.extendleft(reversed(self.prefetched))
        self.prefetched = []
        self.turn()

    @invariant()
    def no_slot_is_overfilled(self):
        assert len(self.running) <= self.size

    @invariant()
    def no_slot_is_left_idle(self):
        if self.free and self.dispatcher.exchange is not Exchange.AWAITED:
            assert not self.prefetched
        if self.free and self.dispatcher.exchange is Exchange.ANSWERED and not self.has_wake_up:
            assert not self.in_store

    @invariant()
    def nothing_starves(self):
        assert max(self.overtaken.values()) <= self.size

    def teardown(self):
        """Once the faults end, everything runs."""
        if not hasattr(self, "size"):
            return
        if not self.is_connected:
            self.the_broker_goes_or_comes_back()
        while self.running or self.batch or self.has_wake_up:
            if self.has_wake_up:
                self.the_wake_up_arrives()
            elif self.reply:
                self.the_reply_arrives()
            elif self.batch:
                self.the_store_runs_the_batch()
            else:
                self.end(self.running[0])
        assert set(self.started) == self.made


TestWorker = Worker.TestCase
TestWorker.settings = settings(
    max_examples=60,
    stateful_step_count=60,
    derandomize=True,
    database=None,
    # Shrinking a failure takes minutes here.
    phases=[Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
