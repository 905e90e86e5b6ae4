"""Plays a world's steps on a store, and then lets all its calls end."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace

from celery_antflow.store.records import tag
from tests.store.rig import BEAT, HOUR, LEASE
from tests.store.spec.fleet import MEMORY, Fleet
from tests.store.spec.oracle import Violation, require
from tests.store.spec.terms import Call, Need
from tests.store.spec.worlds import LIMITS, SECOND_STAGE

SHARES = [("big", 1), ("big", 1), ("small", 1), ("paid", 3)]


class History:
    def __init__(self, rig, world):
        self.rig, self.world, self.fleet = rig, world, Fleet(rig)
        self.oracle, self.draw = self.fleet.oracle, random.Random()
        #: Pairs of features that one call had, or two open calls with a limit in common.
        self.pairs_met = set()
        self._features = defaultdict(set)
        self._numbers = itertools.count(1)
        self._unconfirmed, self._reclaimed = [], set()
        #: The same for all sends of one burst.
        self._burst = 0
        self.fleet.observer = self._note_pairs

    def play(self):
        for slots, queues in self.world.workers:
            self.fleet.add_worker(slots, queues)
        self.fleet.add_holder()
        for name, seed in self.world.steps:
            self.draw.seed(seed)
            self._burst = seed // 1000
            getattr(self, name)()
        self.drain()

    def report(self, error, lines=120):
        trace = self.fleet.trace
        cut = [f"({len(trace) - lines} earlier lines)"] if len(trace) > lines else []
        seed = self.world.seed
        hint = f"For a short history, run: python -m tests.store.spec {seed}"
        return "\n".join([*cut, *trace[-lines:], f"Seed {seed} breaks the rule {error}", hint])

    # Senders

    def send(self):
        draw, tasks = self.draw, self.world.tasks
        task = tasks[self._burst % len(tasks)]
        call = self._new_call(task)
        receivers = [worker for worker in self.fleet.workers if call.queue in worker.routes]
        if call.merge and not call.awaited and draw.random() < 0.2:
            running = [other for other in self._running() if other.needs[:1] == call.needs[:1]]
            call = replace(call, parent=running[0].id if running else None)
        if not receivers or call.parent or draw.random() < (0.85 if call.merge else 0.4):
            self.fleet.send(call, 1 if call.merge else self._sends())
            return
        calls = [call]
        if call.conflict in ("latest", "replace") and not call.merge and draw.random() < 0.3:
            # Two workers take neighbouring messages in either order.
            calls.insert(0, replace(self._new_call(task), queue=call.queue))
        if call.merge:
            self.rig.settle()
        worker = draw.choice(receivers)
        for each in calls:
            worker.receive(each, sends=self._sends())
        if "copy" in self.world.features and not call.merge and draw.random() < 0.5:
            self._unconfirmed.append(call)
        else:
            worker.exchange(confirm=[each.id for each in calls])

    def copy(self):
        recent = [call for call in self._unconfirmed if self.rig.now < call.sent_at + MEMORY]
        if recent:
            call = self.draw.choice(recent[-3:])
            self._mark("copy", [call])
            self.draw.choice(self.fleet.workers).receive_copy(call)

    # Workers

    def finish(self):
        for worker, call in self._some_running():
            has_failed = self.draw.random() < 0.15
            is_in_first_stage = call.needs[:1] == (LIMITS["place"],) and not call.conflict
            # The item of a reclaimed call is lost or has failed, so no step follows.
            if is_in_first_stage and not has_failed and call.id not in self._reclaimed:
                self._pass_on(worker, call)
            else:
                worker.leave(call.id, has_failed=has_failed, sends=self._sends())

    def snooze(self):
        for worker, call in self._some_running("snooze"):
            delay = self.draw.choice([0, 500, HOUR // 9, HOUR])
            worker.leave(call.id, how="snooze", delay=delay, sends=self._sends())

    def retry(self):
        for worker, call in self._some_running("retry"):
            # A pipeline tries its steps again by itself, and Celery does not retry a revoked task.
            is_revoked = "revoked" in self.oracle.open[call.id].fates
            if is_revoked or call.conflict == "skip" or any(need.place for need in call.needs):
                continue
            again = replace(call, id=f"{call.id}r", retry=True, debounce=None, max_wait=None)
            again = replace(again, delay=self.draw.choice([0, 0, HOUR // 2]), parent=None)
            self._features[again.id] |= self._features[call.id]
            self.fleet.send(again)
            worker.leave(call.id)

    def cut_short(self):
        for worker, call in self._some_running("cut_short"):
            how = self.draw.choice(["requeue", "lost", "stopped", "redeliver", "reject"])
            worker.leave(call.id, how=how, sends=self._sends())

    def reroute(self):
        self.rig.settle()
        worker = self.draw.choice(self.fleet.workers[:2])
        queues = [queue for queue in self.world.queues[:3] if self.draw.random() < 0.5]
        self._subscribe(worker, queues)

    def crash(self):
        self.rig.settle()
        busy = [process for process in self.rig.processes if process.running]
        process = self.draw.choice([*busy, *busy, *self.rig.processes])
        self._mark("crash", [self.oracle.open[call_id].call for call_id in process.running])
        self._replace(process, is_closed=self.draw.random() < 0.6)
        if self.rig.now < self.oracle.ledger.calm_at and self.draw.random() < 0.7:
            self._advance(self.oracle.ledger.calm_at - self.rig.now)

    def reclaim(self):
        """The store is wiped, or takes the calls of a worker that is cut off and then returns."""
        self.rig.settle()
        self._mark("reclaim", self._running())
        self._reclaimed.update(call.id for call in self._running())
        if self.draw.random() < 0.4:
            self._unconfirmed.clear()
            # Fencing tokens follow the clock, which never stands still outside a test.
            self._advance(1000)
            self.fleet.wipe()
            return
        worker = self.draw.choice(self.fleet.workers)
        grants = worker.grants_of_calls()
        self.fleet.end(worker, is_closed=False)
        self._advance(self.oracle.ledger.calm_at - self.rig.now)
        returned = self.fleet.add_worker(worker.slots, [])
        accounts = [self.oracle.open.get(call_id) for call_id in grants]
        # Whether the store has dropped a call shows only once that is reported.
        known = [each.id for each in accounts if each and not (each.fates or each.call.conflict)]
        returned.routes = worker.routes
        returned.reclaim({call_id: grants[call_id] for call_id in known})

    # Blocks

    def block(self):
        draw = self.draw
        needs = [
            replace(need, key=False, ordered=False, summed=False)
            for need in draw.choice(self.world.tasks).needs(draw, self.world.keys)
            if not (need.place or need.per_worker or need.family.endswith("/key"))
        ]
        if needs:
            number = next(self._numbers)
            needs = draw.choice([needs, [draw.choice(needs)]])
            hold = Call(f"h{number}", "", "", tuple(needs), number, self.rig.now)
            self._mark("block", [hold])
            hold = replace(hold, urgent=draw.random() < 0.8)
            self.fleet.holders[0].ask(hold, once=draw.random() < 0.2)

    def release(self):
        holder = self.fleet.holders[0]
        given_up = [hold for hold in sorted(holder.waiting) if self.draw.random() < 0.1]
        for hold_id in [*given_up, *holder.running]:
            if hold_id in self.oracle.open:
                holder.release(hold_id)

    # Operators, and Redis itself

    def revoke(self):
        self.rig.settle()
        if calls := [each.call for each in self.oracle.open.values() if each.call.queue]:
            call = self.draw.choice(calls)
            self._mark("revoke", [call])
            self.fleet.log(f"revoke {call.task_id}")
            self.oracle.revoked(call.task_id)
            if self.draw.random() < 0.5:
                self.fleet.operate("drop", tag=tag("task", call.task_id))
            else:
                self.draw.choice(self.fleet.workers).exchange(revoke=[tag("task", call.task_id)])

    def purge(self):
        if need := self._need_in_use("purge", lambda need: not need.per_worker):
            self.oracle.purged(need.id)
            self.fleet.operate("drop", line=need.id)

    def pause(self):
        if paused := sorted(self.oracle.ledger.paused):
            self.rig.settle()
            self._set_paused(paused[0], False)
        elif need := self._need_in_use("pause", lambda need: True):
            self._set_paused(need.family, True)

    def resize(self):
        def is_semaphore(need):
            return need.size > 1 and not (need.per or need.place)

        if need := self._need_in_use("resize", is_semaphore):
            change = {"size": self.draw.choice([1, 1, 2, 5])}
            if self.draw.random() < 0.4:
                change["lasts"] = HOUR + 7
            self.oracle.resized(need.family, **change)
            self.fleet.operate("override", name=need.family, **change)

    def evict(self):
        """Do what `maxmemory-policy volatile-lru` may do."""
        self.fleet.log("Redis evicts every key that has a time to live")
        self._mark("evict", [account.call for account in self.oracle.open.values()])
        client = self.rig.store.client
        for key in self.fleet.stored_keys():
            if client.pttl(key) > 0:
                client.delete(key)

    # Time

    def wait(self):
        self._advance(self.draw.choice([150, HOUR // 7, HOUR // 2, HOUR, 3 * HOUR]))

    def rest(self):
        """Let the store do all that it will. What is still undone a little later is a fault."""
        self.rig.settle()
        complaints = self.fleet.complaints()
        for _ in range(2):
            if complaints:
                # Each waiter may keep a reservation for 100 ms before it has to lend it.
                self._advance(1000 + 50 * len(self.oracle.open))
                lasting = self.fleet.complaints()
                complaints = {key: lasting[key] for key in complaints if key in lasting}
        for rule, evidence in complaints.values():
            raise Violation(rule, evidence)

    # Crowds

    def crowd_of_keys(self):
        """One call runs and one is blocked at each of many keys, and then others come."""
        kinds = [Need("semaphore:card", per_worker=True)] * 140 + [Need("mutex:doc")] * 60
        needs = [replace(kind, member=f"k{n}") for n, kind in enumerate(kinds)]
        self._flood([(need, "a") for need in [*needs, *needs, None]])

    def crowd_of_queues(self):
        shared = Need("semaphore:db", 3)
        self._flood([(self.draw.choice([None, shared]), queue) for queue in self.world.queues])

    def crowd_of_slots(self):
        """A worker closes its lease with more calls than one script can put back."""
        self._flood([(Need("semaphore:wide", 200), "wide")] * 150)
        self._replace(self.fleet.workers[-1], is_closed=True)
        self.rest()

    # The end

    def drain(self):
        self.rig.settle()
        ledger = self.oracle.ledger
        for family in sorted(ledger.paused):
            self._set_paused(family, False)
        self._run_dry(patience=2 * HOUR)
        for family in sorted(ledger.sizes):
            self.oracle.resized(family, 5)
            self.fleet.operate("override", name=family, size=5)
        self._subscribe(self.fleet.workers[0], self.world.queues)
        self._run_dry(patience=LEASE + 2 * BEAT)
        require(not self.oracle.open, "stranded", f"{', '.join(self.oracle.open)} never ended")
        for family in sorted(ledger.sizes):
            self.fleet.operate("override", name=family, reset=True)
        self._advance(MEMORY + LEASE)
        for process in list(self.rig.processes):
            process.close()
        left = self.rig.lasting_keys()
        require(not left, "left behind", f"the keys {left}")

    def _run_dry(self, patience):
        last_end = self.rig.now
        while self.oracle.open and self.rig.now < last_end + patience:
            self.rest()
            if not any(process.running for process in self.rig.processes):
                self._advance(max(HOUR // 2, self.rig.now - last_end))
                self.rest()
            for holder in self.fleet.holders:
                for hold_id in list(holder.running):
                    holder.release(hold_id)
                    last_end = self.rig.now
            for worker in self.fleet.workers:
                if worker.running:
                    worker.leave(*worker.grants_of_calls())
                    last_end = self.rig.now

    def _new_call(self, task):
        draw, has, number = self.draw, task.features.__contains__, next(self._numbers)
        options = {"queue": draw.choice(task.queues), "acks_late": task.acks_late}
        options["conflict"] = next(filter(has, ("skip", "latest", "replace")), None)
        if has("priority"):
            options["priority"] = draw.choice([0, 0, 0, -1, 5])
        if has("fair"):
            # The sends of a burst are mostly one tenant's.
            options["fair"] = SHARES[self._burst // 7 % len(SHARES)]
        if has("countdown") and not has("debounce"):
            options["delay"] = draw.choice([0, 0, HOUR // 3, 2 * HOUR])
        if has("timeout") and draw.random() < 0.6:
            fate = "expired" if task.acks_late else "timed_out"
            options |= {"timeout": draw.choice([HOUR // 2, 4 * HOUR]) + 3, "timeout_fate": fate}
        if has("batch"):
            options["batch"] = 3, HOUR // 5
        needs = task.needs(draw, self.world.keys)
        if has("debounce"):
            # A send that joins a debounced call replaces it, so both are to ask for the same.
            key = needs[0].member
            needs, options["queue"] = task.needs(random.Random(key), [key]), task.queues[0]
            options |= {"merge": "debounce", "debounce": HOUR // 4}
            options["max_wait"] = HOUR if task.acks_late else None
        elif has("unique") or has("period"):
            options |= {"merge": task.until, "awaited": has("unique") and draw.random() < 0.1}
            options["period"] = 2 * HOUR + 11 if has("period") else None
        call = Call(f"c{number}", f"c{number}", task.name, needs, number, self.rig.now, **options)
        self._features[call.id] |= task.features
        return call

    def _pass_on(self, worker, call):
        number = next(self._numbers)
        name, needs = f"c{number}", (SECOND_STAGE, *call.needs[1:])
        successor = replace(call, id=name, task_id=name, number=number, needs=needs, delay=0)
        self._features[name] |= self._features[call.id]
        worker.pass_on(call.id, replace(successor, upstream=call.needs[0]))

    def _flood(self, needs_and_queues):
        calls = []
        for need, queue in needs_and_queues:
            number = next(self._numbers)
            name, needs = f"c{number}", (need,) if need else ()
            calls.append(
                Call(name, name, "many", needs, number, self.rig.now, queue, acks_late=True)
            )
        for start in range(0, len(calls), 64):
            self.fleet.workers[-1].receive(*calls[start : start + 64])
        self.rest()

    def _sends(self):
        """How often a script is sent. All replies but the last are lost."""
        return 2 if "copy" in self.world.features and self.draw.random() < 0.3 else 1

    def _advance(self, duration):
        self.fleet.log(f"{duration / 1000:g} s pass")
        self.rig.advance(duration)

    def _running(self):
        return [each.call for each in self.oracle.open.values() if each.runner and each.call.queue]

    def _some_running(self, feature=None):
        running = [
            (worker, key) for worker in self.fleet.workers for key in worker.grants_of_calls()
        ]
        count = min(len(running), self.draw.choice([1, 1, 2]))
        for worker, call_id in self.draw.sample(running, count):
            call = self.oracle.open[call_id].call
            if feature:
                self._mark(feature, [call])
            yield worker, call

    def _need_in_use(self, feature, is_suitable):
        self.rig.settle()
        calls = [account.call for account in self.oracle.open.values()]
        needs = [need for call in calls for need in call.needs if is_suitable(need)]
        need = self.draw.choice(needs) if needs else None
        self._mark(feature, [call for call in calls if need in call.needs])
        return need

    def _set_paused(self, family, is_paused):
        self.oracle.paused(family, is_paused)
        self.fleet.operate("override", name=family, paused=is_paused)

    def _subscribe(self, worker, queues):
        self.fleet.log(f"{worker.name} now consumes {' '.join(queues[:4]) or 'nothing'}")
        worker.exchange(routes=queues)

    def _replace(self, process, *, is_closed):
        is_worker = process in self.fleet.workers
        self.fleet.end(process, is_closed=is_closed)
        self.fleet.add_worker(
            process.slots, process.routes
        ) if is_worker else self.fleet.add_holder()

    def _mark(self, feature, calls):
        for call in calls:
            self._features[call.id].add(feature)
            self._note_pairs(call.id)

    def _note_pairs(self, call_id):
        own, account = self._features[call_id], self.oracle.open.get(call_id)
        if own and account:
            limits = {need.id for need in account.call.needs}
            near = own.union(
                *(
                    self._features[other.id]
                    for other in self.oracle.open.values()
                    if any(need.id in limits for need in other.call.needs)
                )
            )
            self.pairs_met.update(map(frozenset, itertools.product(own, near)))
