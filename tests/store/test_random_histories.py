"""Seeded histories of all that can happen to a store. ANTFLOW_TEST_SEEDS=1000 runs more of them."""

import itertools
import json
import os
import random
from collections import Counter

import pytest

from celery_antflow.limits.needs import Need, in_order
from celery_antflow.store.records import need_record, tag
from tests.store.model import Model
from tests.store.rig import BEAT, HOUR, LEASE, Worker, call, mutex, rate, semaphore

SEEDS = int(os.environ.get("ANTFLOW_TEST_SEEDS", "10"))
ROUTES = ["a", "b", "c"]
NEEDS = [
    mutex("one"),
    mutex("two"),
    semaphore(2, "tenant", key="x"),
    semaphore(2, "tenant", key="y"),
    Need("task", "f", 2),
    semaphore(3, "db"),
    semaphore(3, "db", cost=2),
    semaphore(2, "gpu", per_worker=True),
    semaphore(2, "gpu", per_worker=True, cost=2),
    rate(2, "calls", burst=1),
    rate(6, "tokens", burst=3),
    rate(6, "tokens", burst=3, cost=2),
]
# Blocks, changes of size and queues without workers let calls overtake, so these leave them out.
ORDERLY = {"enter": 8, "leave": 10, "redeliver": 1, "revoke": 1, "wait": 3, "replace_worker": 0.4}
UNRULY = ORDERLY | {"hold": 4, "release": 4, "take_rate": 1, "steer": 1, "reroute": 1, "crash": 0.3}

FAIR = [{}, *({"fair": {"key": key, "weight": 3**n / 2}} for n, key in enumerate("xyz"))]


class History:
    def __init__(self, rig, seed, steps, shares=({},)):
        self.rig, self.steps, self.random, self.shares = rig, steps, random.Random(seed), shares
        self.is_orderly = steps is ORDERLY
        self.model = Model(rig, checks_order=self.is_orderly)
        needs = self.random.sample(NEEDS, self.random.randint(2, 7))
        self.plans = [
            in_order(self.random.sample(needs, self.random.randint(1, min(3, len(needs)))))
            for _ in range(5)
        ]
        self.ids = (f"c{n}" for n in itertools.count())
        self.unconfirmed = []
        self.undisturbed_from = 0
        for routes in (ROUTES, ROUTES[:2], ROUTES[:1]):
            rig.worker(self.random.randint(1, 3), routes)
        self.processes = [rig.process(node=self.workers[0].name), rig.process()]

    @property
    def workers(self):
        return [process for process in self.rig.processes if isinstance(process, Worker)]

    def play(self, length):
        for step in self.random.choices(list(self.steps), self.steps.values(), k=length):
            getattr(self, step)()
            for process in self.processes:
                process.read_inbox()
            if self.random.random() < 0.4:
                self.rig.settle()
                self.check_nobody_waits_in_vain()
        self.drain()
        assert self.rig.started

    def sends(self):
        return self.random.choice([1, 1, 1, 2])

    def enter(self):
        records = []
        for _ in range(self.random.choice([1, 1, 1, 1, 1, 2, 3, 8])):
            needs = self.random.choice(self.plans)
            extra = self.random.choice(
                [{}] * 8
                + [{"on_conflict": "skip"}, {"on_conflict": "latest"}]
                + [{"timeout": 2 * HOUR, "timeout_fate": "timed_out"}]
            )
            records.append(
                call(
                    next(self.ids),
                    *needs,
                    route=self.random.choice(ROUTES),
                    priority=self.random.choice([0, 0, 0, -1, 1]),
                    acks_late=self.random.random() < 0.6,
                    copy_window=1000 * HOUR,
                    **extra,
                    **self.random.choice(self.shares),
                )
            )
            self.model.accept(records[-1], needs)
        worker = self.random.choice(self.workers)
        assert all(worker.enter(*records, sends=self.sends())["entered"])
        if self.random.random() < 0.2:
            self.unconfirmed += records
        else:
            worker.exchange(confirm=[record["id"] for record in records])

    def redeliver(self):
        if self.unconfirmed:
            record = self.random.choice(self.unconfirmed)
            reply = self.random.choice(self.workers).enter(record, sends=self.sends())
            assert reply["entered"] == [False]

    def leave(self):
        worker = self.random.choice(self.workers)
        how = self.random.choice(["done"] * 6 + ["snooze", "snooze", "requeue", "lost"])
        leaving = [call_id for call_id in worker.running if self.random.random() < 0.7]
        model = self.model
        effect = {"done": model.end, "snooze": model.snooze, "requeue": model.requeue}
        for call_id in leaving:
            effect.get(how, model.orphan)(call_id)
        delay = self.random.choice([0, HOUR])
        worker.finish(*leaving, how=how, delay=delay, sends=self.sends())

    def revoke(self):
        self.rig.settle()
        known = [key for key, accepted in self.model.open.items() if "route" in accepted.record]
        if known:
            call_id = self.random.choice(known)
            self.model.revoke(call_id)
            self.random.choice(self.workers).exchange(revoke=[tag("task", call_id)])

    def wait(self):
        self.rig.advance(self.random.choice([HOUR // 7, HOUR // 2, HOUR, 4 * HOUR]))

    def replace_worker(self):
        self.rig.settle()
        old = self.random.choice(self.workers)
        old.die()
        for call_id in old.running:
            self.model.orphan(call_id)
        self.rig.worker(old.slots, old.routes, node=old.lease["node"])
        if self.random.random() < 0.5:
            self.rig.store.call("close", {"lease": old.name})
        else:
            self.undisturbed_from = self.rig.now + LEASE + BEAT

    def reroute(self):
        routes = self.random.sample(ROUTES, self.random.randint(0, 2))
        self.random.choice(self.workers).exchange(routes=routes, sends=self.sends())

    def hold(self):
        process, hold_id = self.random.choice(self.processes), next(self.ids)
        plan = self.random.choice(self.plans)
        needs = self.random.choice([plan, [self.random.choice(plan)]])
        self.model.accept({"id": hold_id, "hold": True}, needs)
        once = self.random.random() < 0.2
        process.hold(hold_id, *needs, urgent=self.random.random() < 0.8, once=once)
        if once and hold_id not in process.running:
            self.model.open.pop(hold_id, None)

    def release(self):
        process = self.random.choice(self.processes)
        given_up = [hold_id for hold_id in sorted(process.waiting) if self.random.random() < 0.1]
        for hold_id in [*given_up, *process.running]:
            self.model.end(hold_id)
            process.finish(hold_id)

    def take_rate(self):
        need = self.random.choice([need for need in NEEDS if need.per])
        if self.rig.store.run("take_rates", {"needs": [need_record(need)]}):
            self.model.charge(need)

    def crash(self):
        self.rig.settle()
        old = self.processes.pop(0)
        old.die()
        for hold_id in [*old.running, *old.waiting]:
            self.model.end(hold_id)
        self.processes.append(self.rig.process(node=old.lease["node"]))
        self.undisturbed_from = self.rig.now + LEASE + BEAT

    def steer(self):
        self.rig.settle()
        need = self.random.choice(self.random.choice(self.plans))
        if need.per or need.kind == "mutex" or self.random.random() < 0.3:
            self.model.paused ^= {need.family}
            self.rig.override(need.family, paused=need.family in self.model.paused)
        else:
            self.model.overrides[need.family] = size = self.random.randint(1, 5)
            self.rig.override(need.family, size=size)

    def check_nobody_waits_in_vain(self):
        check_books(self.rig)
        if self.rig.now < self.undisturbed_from:
            return  # A wake-up may have gone to the dead.
        timer = self.rig.store.client.zrange(self.rig.store.key("timers"), 0, 0, withscores=True)
        if timer:
            assert min(process.alarm for process in self.rig.processes) <= timer[0][1] + 1
        for worker in self.workers:
            assert not worker.exchange()["claims"], f"{worker.name} was not woken"

    def drain(self):
        self.rig.settle()
        names = {*self.model.paused, *self.model.overrides}
        self.model.paused, sizes = set(), self.model.overrides
        self.model.overrides = {name: max(size, 3) for name, size in sizes.items()}
        for name in sorted(names):
            self.rig.override(name, paused=False)
            self.rig.override(name, reset=True)
        if not self.is_orderly:
            for worker in self.workers:
                worker.exchange(routes=[])
            self.workers[0].exchange(routes=["a"])
            self.run_dry(lambda record: record.get("route", "a") == "a")
        self.workers[0].exchange(routes=ROUTES)
        self.run_dry(lambda record: True)
        self.rig.advance(LEASE + BEAT)
        self.rig.assert_ends_clean()

    def run_dry(self, can_run):
        """Finish calls until none is left that can run."""
        idle_since = self.rig.now
        while left := [key for key, call in self.model.open.items() if can_run(call.record)]:
            self.rig.settle()
            for process in self.rig.processes:
                for call_id in list(process.running):
                    self.model.end(call_id)
                    process.finish(call_id)
                    idle_since = self.rig.now
            if self.rig.now - idle_since > 2 * LEASE:
                # A call that has started, and is snoozing on a queue with no worker, keeps its own.
                assert any(call.permits for call in self.model.open.values()), f"stranded: {left}"
                assert not all(can_run(call.record) for call in self.model.open.values())
                return
            self.rig.advance(HOUR)


def check_books(rig):
    """The counters of each limit must agree with the records of the calls."""
    store = rig.store
    books = {}
    records = [json.loads(stored) for stored in store.client.hvals(store.key("calls"))]
    for record in records:
        for need in record["needs"]:
            held, counts = need.get("held"), books.setdefault(need["id"], Counter())
            counts.update(
                holders=held in ("granted", "active"),
                used=need["cost"] * (held in ("granted", "active")),
                active=need["cost"] * (held == "active"),
                waiting=record.get("line") == need["id"],
                urgent="queued" in need,
                stalled="stalled" in need,
            )
    stored = store.client.mget([store.key(f"limit:{limit}") for limit in books]) if books else []
    for (limit, counts), encoded in zip(books.items(), stored, strict=True):
        record = json.loads(encoded or "{}")
        assert {name: record.get(name, 0) for name in counts} == dict(counts), limit

    ready = Counter(record["route"] for record in records if record["state"] == "ready")
    listed = store.call("describe_queues", {"cursor": "0"})["routes"]
    assert {each["route"]: each["calls"] for each in listed} == ready


@pytest.mark.parametrize("seed", range(SEEDS))
def test_calls_start_in_order_within_their_limits_and_leave_nothing(redis_rig, seed):
    History(redis_rig, seed, ORDERLY).play(200)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_limits_hold_and_nobody_is_stranded_among_blocks_and_operators(redis_rig, seed):
    History(redis_rig, seed, UNRULY).play(300)


@pytest.mark.parametrize("seed", range(SEEDS // 2))
@pytest.mark.parametrize("steps", [ORDERLY, UNRULY], ids=["orderly", "unruly"])
def test_the_same_holds_when_keys_take_turns(redis_rig, steps, seed):
    History(redis_rig, seed, steps, FAIR).play(200)
    assert not redis_rig.store.client.keys("*:turns*")


@pytest.mark.parametrize("steps", [ORDERLY, UNRULY], ids=["orderly", "unruly"])
def test_the_memory_store_keeps_the_same_promises(memory_rig, steps):
    History(memory_rig, 1, steps).play(40)
