"""What the store has promised, checked from the grants that processes see and nothing else."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.store.rig import HOUR


@dataclass
class Accepted:
    needs: tuple
    record: dict
    #: Limit id -> (cost, slot), for what it has started with and not given back.
    permits: dict = field(default_factory=dict)
    has_started: bool = False
    is_running: bool = False
    may_start: bool = True
    fates: set = field(default_factory=set)


class Model:
    def __init__(self, rig, *, checks_order):
        self.rig, self.checks_order = rig, checks_order
        #: Calls and holds that have not ended, in order of arrival.
        self.open = {}
        self.overrides, self.paused = {}, set()
        self._buckets = defaultdict(lambda: (0, 0))
        self._tokens = defaultdict(int)
        rig.observer = self._granted

    def accept(self, record, needs):
        fates = {"too_costly"} if any(need.cost > 1 for need in needs) else set()
        fates |= {"skip": {"skipped"}, "latest": {"superseded"}}.get(record.get("conflict"), set())
        fates |= {"timed_out"} if "timeout" in record else set()
        self.open[record["id"]] = Accepted(needs, record, fates=fates)

    def end(self, call_id):
        del self.open[call_id]

    def snooze(self, call_id):
        call = self.open[call_id]
        call.permits = {limit: held for limit, held in call.permits.items() if "@" not in limit}
        self._stop(call)

    def requeue(self, call_id):
        self.open[call_id].permits = {}
        self._stop(self.open[call_id])

    def orphan(self, call_id):
        call = self.open[call_id]
        self.requeue(call_id)
        if not call.record.get("acks_late"):
            call.may_start = False
            call.fates.add("lost")

    def revoke(self, call_id):
        call = self.open[call_id]
        call.fates.add("revoked")
        call.may_start = False
        if not call.is_running:
            call.permits = {}

    def _stop(self, call):
        call.is_running = False
        if "revoked" in call.fates:
            call.permits = {}

    def _granted(self, process, grant):
        call = self.open.get(grant["id"])
        assert call, f"{grant['id']} came back after it had ended"
        if "fate" in grant:
            assert grant["fate"] in call.fates, f"{grant['id']} ended as {grant['fate']}"
            return self.end(grant["id"])
        assert call.may_start and not call.is_running, f"{grant['id']} must not start"
        if self.checks_order and not call.has_started:
            self._check_order(call)
        call.has_started = call.is_running = True
        for need in call.needs:
            if need.per:
                self.charge(need)
            else:
                self._take(call, need, process, grant)
        if "hold" in call.record and not call.permits:
            self.end(grant["id"])
        return None

    def _take(self, call, need, process, grant):
        limit = f"{need.id}@{process.lease['node']}" if need.per_worker else need.id
        slot = grant["slots"][limit]
        if limit in call.permits:
            assert call.permits[limit][1] == slot, "a snooze keeps its slot"
            return
        others = [other.permits[limit] for other in self.open.values() if limit in other.permits]
        use = need.cost + sum(cost for cost, _ in others)
        size = self.overrides.get(need.family, need.size)
        assert use <= size and need.family not in self.paused, f"{limit} is at {use} of {size}"
        assert slot not in [taken for _, taken in others], f"slot {slot} of {limit} is taken"
        if need.kind == "mutex":
            assert int(grant["token"]) > self._tokens[limit]
            self._tokens[limit] = int(grant["token"])
        call.permits[limit] = need.cost, slot

    def charge(self, need):
        level, then = self._buckets[need.id]
        level = max(0, level - (self.rig.now - then) * need.size / HOUR) + need.cost
        assert level <= need.capacity + 0.05, f"{need.id} is at {level} of {need.capacity}"
        assert need.family not in self.paused
        self._buckets[need.id] = level, self.rig.now

    def _check_order(self, call):
        for earlier in self.open.values():
            if earlier is call:
                return
            is_alike = earlier.needs == call.needs and all(
                earlier.record.get(field) == call.record.get(field) for field in ("route", "fair")
            )
            is_waiting = not earlier.has_started and not earlier.fates
            is_ahead = earlier.record["priority"] <= call.record["priority"]
            assert not (is_alike and is_waiting and is_ahead), (
                f"{call.record['id']} overtook {earlier.record['id']}"
            )
