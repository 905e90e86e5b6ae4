"""No send is lost by merging, none is worse off for it, and none makes a second call needlessly."""

from dataclasses import dataclass

from tests.store.spec.oracle.ledger import NEVER, require


@dataclass
class Memory:
    """A key that `period` keeps."""

    task_id: str
    until: float


class Merging:
    def __init__(self, ledger):
        self.ledger = ledger
        self._memories = {}

    def joined(self, call, task_id):
        """Return the call that the send has joined, or None if that has ended and is remembered."""
        now = self.ledger.now
        standing = [other for other in self._joinable(call) if other.call.task_id == task_id]
        memory = self._memories.get(call.needs[0].id)
        is_remembered = memory and memory.task_id == task_id and now <= memory.until
        is_allowed = (standing or is_remembered) and not (call.retry or call.awaited)
        require(is_allowed, "lost by merging", f"{call.id} joined {task_id}, which will not run")
        return standing[-1] if standing else None

    def stood_alone(self, call, has_seats):
        key, now = call.needs[0].id, self.ledger.now
        if call.retry or call.awaited:
            return
        for other in self._joinable(call):
            may_be_over = other.fates or other.call.conflict or other.deadline <= now
            # A call with a seat starts before its worker hears of it.
            may_have_run = call.merge != "finished" and (has_seats or other.call.retry)
            is_open = not (may_be_over or may_have_run or other.is_vague or other.call.awaited)
            require(not is_open, "one call for a key", f"{call.id} did not join {other.id}")
        memory = self._memories.get(key)
        if memory and now < memory.until and not call.parent:
            is_over = all(a.call.task_id != memory.task_id for a in self.ledger.open.values())
            require(not is_over, "period", f"{call.id} did not join {memory.task_id}")
        if call.period:
            self._memories[key] = Memory(call.task_id, now + call.period)

    def forget(self, call):
        """The call has failed, or will never run."""
        memory = call.merge and self._memories.get(call.needs[0].id)
        if memory and memory.task_id == call.task_id:
            del self._memories[call.needs[0].id]

    def wipe(self):
        self._memories.clear()

    def _joinable(self, call):
        return [
            other
            for other in self.ledger.open.values()
            if other.call.merge
            and other.call.needs[0] == call.needs[0]
            and other.id not in (call.id, call.parent)
            and other.doomed_at > self.ledger.now
            and (call.merge == "finished" or not other.starts)
        ]


def improve(standing, joiner):
    """Give a unique call the better of its own terms and those of a send that has joined it."""
    if standing.starts:
        return
    if joiner.priority < standing.priority:
        standing.priority, standing.is_vague = joiner.priority, True
    if joiner.due < standing.due:
        # A retry keeps its back-off or not; either is no loss to the sender.
        standing.due, standing.arrives_from = joiner.due, joiner.arrives_from
        if not standing.call.retry:
            standing.arrives_by = max(joiner.arrives_by, (joiner.due + 1, NEVER))
    if standing.call.timeout_fate == "expired":
        standing.deadline = max(standing.deadline, joiner.deadline)
    elif standing.call.timeout:
        standing.is_vague = True
