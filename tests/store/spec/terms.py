"""Calls and needs, as the specification speaks of them. Times are in milliseconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    family: str
    size: int = 1
    cost: int = 1
    #: Which of the family's limits this is.
    member: str = ""
    per: int | None = None
    burst: int | None = None
    per_worker: bool = False
    #: It gives order, and is never lent or taken back.
    key: bool = False
    ordered: bool = False
    #: A place in a pipeline's stage.
    place: bool = False
    #: In a batch, the costs of the calls add up.
    summed: bool = False

    @property
    def id(self):
        return f"{self.family}[{self.member}]" if self.member else self.family

    @property
    def is_mutex(self):
        return self.family.startswith("mutex:")

    def id_on(self, node):
        return f"{self.id}@{node}" if self.per_worker else self.id

    def __str__(self):
        cost = f"*{self.cost}" if self.cost > 1 else ""
        return self.id + cost + ("(ordered)" if self.ordered else "(key)" if self.key else "")


@dataclass(frozen=True)
class Call:
    id: str
    task_id: str
    task: str
    #: In the order in which they are taken.
    needs: tuple[Need, ...]
    #: Counts the sends. A retry has the number of its first attempt.
    number: int
    sent_at: int
    #: None for a hold, which waits in its own process.
    queue: str | None = None
    priority: int = 0
    delay: int = 0
    timeout: int | None = None
    timeout_fate: str | None = None
    acks_late: bool = False
    conflict: str | None = None
    #: Its key and its weight.
    fair: tuple[str, int] | None = None
    #: "finished", "started" or "debounce". The first need is then its key.
    merge: str | None = None
    period: int | None = None
    debounce: int | None = None
    max_wait: int | None = None
    #: It joins no other call, since a canvas waits for its own task id.
    awaited: bool = False
    #: The id of the running call that sends it.
    parent: str | None = None
    retry: bool = False
    #: The size of its batch, and for how long that waits to fill.
    batch: tuple[int, int] | None = None
    #: The place in the stage before, which it keeps until it has its own.
    upstream: Need | None = None
    #: A `with` block in a running task, which waits only for holders that have started.
    urgent: bool = False

    @property
    def mutexes(self):
        return {need.id for need in self.needs if need.is_mutex}

    @property
    def batch_key(self):
        """Calls share a batch only if this is the same."""
        limits = tuple(need.id for need in self.needs)
        return self.batch and (self.task, self.queue, self.priority, self.fair, limits)

    def supersedes(self, other):
        return (
            self.conflict in ("latest", "replace")
            and (self.task, self.conflict) == (other.task, other.conflict)
            and self.number > other.number
            and bool(self.mutexes & other.mutexes)
        )

    def __str__(self):
        unsaid = ("id", "task_id", "needs", "number", "sent_at")
        options = [f"{k}={v}" for k, v in vars(self).items() if v and k not in unsaid]
        return f"{self.id} [{', '.join(map(str, self.needs))}] {' '.join(options)}"
