"""Stand-ins for workers and other processes, which drive the scripts on a clock of the test's own.

They act only on what the store tells them, so a wake-up that it fails to send shows as a call
that never starts.
"""

import itertools
import json
import math
import re

from celery_antflow.limits.needs import Need, Plan, in_order
from celery_antflow.settings import Settings
from celery_antflow.store import clock, protocol
from celery_antflow.store.records import need_record, plan_record, tag
from celery_antflow.store.store import Store

# In ms.
HOUR = 3_600_000
BEAT = 5 * HOUR
LEASE = 30 * HOUR
#: The keys that an idle namespace may have until the upkeep deletes them.
KEPT_FOR_A_TIME = re.compile(
    r":meta$|^(memory|tombstones|failed|buckets|shares|limit:rate:|idle-runs|run[:-])"
)


def mutex(name="m"):
    return Need("mutex", name)


def semaphore(size, name="s", **options):
    return Need("semaphore", name, size, **options)


def rate(each_hour, name="r", **options):
    return Need("rate", name, each_hour, per=HOUR / 1000, **options)


def call(call_id, *needs, route="q", on_conflict="wait", **fields):
    """Return the record of a call, as a gate enters it."""
    return {
        "id": call_id,
        "task_id": call_id,
        "name": "task",
        "route": route,
        "tags": [tag("task", call_id)],
        **plan_record(Plan(in_order(needs), on_conflict)),
        **fields,
    }


def calls(count, *needs, prefix="c", **fields):
    return [call(f"{prefix}{n}", *needs, **fields) for n in range(count)]


def message_of(call_id):
    return b"[]\n\x00\xff" + call_id.encode()


class Rig:
    def __init__(self, url, namespace, monkeypatch):
        self.store = Store(Settings(url, namespace=namespace), timeout=60)
        self.now = 1_800_000_000_000
        self.store.is_in_memory = True  # makes it send the time
        monkeypatch.setattr(clock, "now_ms", lambda url: repr(self.now))
        self.processes = []
        #: Every grant that a process got, in order. `observer` is told of each, too.
        self.grants = []
        self.observer = lambda process, grant: None
        self._serial = itertools.count()

    def worker(self, slots=4, routes=("q",), **lease):
        return Worker(self, f"worker{next(self._serial)}", slots, routes, **lease)

    def process(self, **lease):
        return Process(self, f"process{next(self._serial)}", **lease)

    @property
    def started(self):
        return [grant["id"] for grant in self.grants if "fate" not in grant]

    @property
    def fates(self):
        return {grant["id"]: grant["fate"] for grant in self.grants if "fate" in grant}

    def override(self, name, **change):
        self.store.call("override", {"name": name, **change})

    def settle(self):
        """Let every process act on its news and its alarm, until none has anything to do."""
        for _ in range(5000):
            acted = [process.react() for process in list(self.processes)]
            if not any(acted):
                return
        raise AssertionError("The store keeps its processes busy without end.")

    def advance(self, duration):
        end = self.now + duration
        self.settle()
        while self.now < end:
            self.now = min([end, *(min(p.alarm, p.next_beat) for p in self.processes)])
            self.settle()

    def finish_all(self):
        """End whatever runs, until nothing more starts."""
        self.settle()
        while busy := [process for process in self.processes if process.running]:
            for process in busy:
                process.finish(*process.running)
            self.settle()

    def record(self, call_id):
        stored = self.store.client.hget(self.store.key("calls"), call_id)
        return stored and json.loads(stored)

    def lasting_keys(self):
        client = self.store.client
        return sorted(
            key.decode().removeprefix(self.store.key(""))
            for key in client.keys(f"antflow:{{{self.store.settings.namespace}}}:*")
            if client.pttl(key) == -1
        )

    def assert_ends_clean(self):
        self.finish_all()
        for process in list(self.processes):
            process.close()
        self.tidy()
        assert [key for key in self.lasting_keys() if not KEPT_FOR_A_TIME.search(key)] == []

    def tidy(self):
        while self.store.call("tidy", {"timers": True}).get("more"):
            pass

    def assert_forgets_all(self):
        """Once all that is kept for a time has had its time, the upkeep leaves nothing."""
        self.now += 10_000 * HOUR
        self.tidy()
        assert self.lasting_keys() == []


class Process:
    """Has a lease, and takes permits as `with` blocks do."""

    def __init__(self, rig, name, **lease):
        self.rig, self.name = rig, name
        self.lease = {"id": name, "ttl": LEASE, "node": name, **lease}
        #: Grants, by call id.
        self.running = {}
        self.waiting = set()
        self.alarm = math.inf
        self.is_woken = self.is_lost = False
        self._holds = itertools.count(1)
        rig.processes.append(self)
        self.beat(open=self.lease)

    def beat(self, **fields):
        self.next_beat, self.alarm = self.rig.now + BEAT, math.inf
        return self._call("beat", interval=BEAT, **fields)

    def hold(self, hold_id, *needs, urgent=True, once=False, sends=1, **fields):
        record = {"id": hold_id, "hold": next(self._holds), **fields}
        record["needs"] = [self._bind(need) for need in in_order(needs)]
        if urgent:
            record["urgent"] = True
        for _ in range(sends):
            reply = self._call("hold", call=record, once=once)
        if "grant" in reply:
            self._take(reply["grant"])
        elif not once:
            self.waiting.add(hold_id)
        return reply

    def finish(self, *hold_ids):
        for hold_id in hold_ids:
            self.running.pop(hold_id, None)
            self.waiting.discard(hold_id)
            self._call("release", id=hold_id)

    def die(self):
        self.rig.processes.remove(self)

    def close(self):
        self.die()
        self._call("close")

    def read_inbox(self):
        inbox = self.rig.store.client.lpop(self.rig.store.key(f"inbox:{self.name}"), 10_000) or []
        for news in map(json.loads, inbox):
            if "grant" in news and news["grant"]["id"] in self.waiting:
                self.waiting.remove(news["grant"]["id"])
                self._take(news["grant"])
            self.is_woken = self.is_woken or "wake" in news
            if "tick" in news:
                self.alarm = self.rig.now
        return bool(inbox)

    def react(self):
        has_news = self.read_inbox()
        is_due = min(self.alarm, self.next_beat) <= self.rig.now
        if is_due:
            self.beat()
        return has_news or is_due

    def _bind(self, need):
        on_this_node = {"id": f"{need.id}@{self.lease['node']}", "family": need.family}
        return need_record(need) | (on_this_node if need.per_worker else {})

    def _take(self, grant):
        self.rig.grants.append(grant)
        self.rig.observer(self, grant)
        if grant["slots"] and "fate" not in grant:
            self.running[grant["id"]] = grant

    def _call(self, script, **arguments):
        return self._note(self.rig.store.call(script, {"lease": self.name, **arguments}) or {})

    def _note(self, reply):
        if "due" in reply:
            self.alarm = min(self.alarm, self.rig.now + math.ceil(reply["due"]))
        self.is_lost = "lost" in reply
        return reply


class Worker(Process):
    """A gate with `slots` pool slots. It reports dropped calls as soon as it reacts."""

    def __init__(self, rig, name, slots, routes, subscription=None, **lease):
        super().__init__(rig, name, **lease)
        self.subscription = subscription or {}
        self.slots, self.routes = slots, list(routes)
        self.batch = self.seats = 0
        self.has_more = False
        self._leaves = []
        self.exchange(routes=self.routes)

    @property
    def free_slots(self):
        return max(0, self.slots - len(self.running) - self.seats)

    def enter(self, *records, **fields):
        return self.exchange(enter=list(records), **fields)

    def finish(self, *call_ids, how="done", sends=1, **fields):
        for call_id in call_ids:
            token = self.running.pop(call_id)["token"]
            self._leaves.append({"id": call_id, "token": token, "how": how, **fields})
        return self.exchange(sends=sends)

    def exchange(self, sends=1, routes=None, **fields):
        """With `sends` above 1, all replies but the last are lost."""
        self.batch += 1
        batch = protocol.Batch(**{"slots": self.free_slots, "leave": self._leaves, **fields})
        if routes is not None:
            self.routes = routes
            batch["subscription"] = protocol.Subscription(routes=routes, **self.subscription)
        records = [*batch.get("enter", ()), *batch.get("reclaim", ())]
        messages = [message_of(record["id"]) for record in records]
        for _ in range(sends):
            reply = protocol.exchange(self.rig.store.run, self.name, self.batch, batch, messages)
        self._note(reply)
        self._leaves, self.is_woken = [], False
        self.has_more, self.seats = reply.get("more"), reply.get("seats", 0)
        for claim in reply["claims"]:
            assert claim.get("message", message_of(claim["id"])) == message_of(claim["id"])
            self._take(claim)
        return reply

    def react(self):
        has_acted = super().react()
        if self.is_woken or self._leaves or (self.has_more and self.free_slots):
            self.exchange()
            return True
        return has_acted

    def _take(self, grant):
        self.rig.grants.append(grant)
        self.rig.observer(self, grant)
        if "fate" in grant:
            self._leaves.append({"id": grant["id"], "token": grant["token"], "how": "done"})
        else:
            self.running[grant["id"]] = grant
