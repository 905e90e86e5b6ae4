"""What a worker and the script `exchange` say to each other: a batch, a reply, and their records.

All of it travels as JSON, and all times are in milliseconds. A field that does not apply is left
out, never None: Lua reads JSON's null as true.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, cast

from celery_antflow.store.redis import lua

#: The most changes of each kind in one batch. It keeps every script short.
MOST_IN_A_BATCH = 64
#: A batch takes no further call once its messages are this long. The same goes for a reply.
MOST_BYTES_IN_A_BATCH = 1024 * 1024

#: Writes a script's input. Lua's JSON cannot read NaN or Infinity, so they raise `ValueError`.
encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

#: Why a call will never run.
Fate = Literal[
    "timed_out",  # its wait_timeout has passed
    "expired",  # Celery's `expires` has passed
    "skipped",  # on_conflict="skip"
    "superseded",  # on_conflict="latest"
    "duplicate",  # under `unique` or `debounce`, another call stands for it
    "revoked",
    "purged",
    "too_costly",  # its cost no longer fits a limit
    "lost",  # it was acked early, and its worker died
    "too_many_deliveries",
    "damaged",  # the store could not read its record
]

How = Literal[
    "done",  # it has ended, or its fate has been reported
    "snooze",  # it keeps its permits, and runs again after `delay`
    "requeue",  # it never started, and goes back to the front
    "plan",  # it never started, and now takes the limits in `plan`
    "drop",  # it must not start, for the reason in `fate`
    "reject",  # the task raised Reject(requeue=True), and goes to the back of its lines
    "stopped",  # the worker cut it short: back to the front if `acks_late`, or else "lost"
    "lost",  # the same, but the call may be to blame, so a delivery is counted
    "redeliver",  # Celery would have the broker deliver it again; a delivery is counted
]


class _NeedRecord(TypedDict):
    id: str
    size: float


class NeedRecord(_NeedRecord, total=False):
    """What a call asks of one limit. See `limits.needs.Need`."""

    cost: float
    family: str
    per: float
    #: Makes a rate a leaky bucket. Without it, no span of `per` seconds admits more than `size`.
    burst: float
    min_rate: float
    per_call: bool
    #: The default group's `concurrency=`. On a route for any group, the store swaps in the need of
    #: the group that gets the call.
    per_group: bool
    #: In a batch, the costs of the calls add up. Otherwise the batch pays one call's cost.
    summed: bool
    #: It gives order, so its permit is never lent: the key of `unique` or `debounce`, or a mutex
    #: under `ordered`, "latest" or "replace".
    key: bool
    #: For a key: its line goes by arrival alone, and a retry keeps the key while it waits.
    ordered: bool
    #: A place in a pipeline's stage, which the item keeps from the moment that it is granted.
    place: bool
    #: The place is taken over from the item's previous call.
    carry: bool
    #: The place is given up when this other one is granted.
    until_held: str
    #: It stands for Celery's own `rate_limit`. The worker keeps the count; see `Batch.paced`.
    paced: bool
    #: The worker added it, so it does not give `Permit.slot` its value.
    unnumbered: bool


class FairRecord(TypedDict):
    key: str
    weight: float


class _MergeRecord(TypedDict):
    #: The calls that a send may join have this tag.
    tag: str
    #: "debounce", or the `until` of `Unique`.
    rule: Literal["finished", "started", "debounce"]


class MergeRecord(_MergeRecord, total=False):
    """How a send joins the call that stands for its key. See `lua/policies/merge.lua`."""

    #: It joins no other call, and waits for no debounce. The same goes for `CallRecord.retry`.
    awaited: bool
    #: For how long after this send a repeat gets its task id, unless the call fails.
    period: float
    #: The id of the running call that sends it, which it must not join.
    parent: str
    #: Nobody wants its result. A send that does want one cannot join such a call once it runs.
    ignores_result: bool
    #: The times of `Debounce`.
    wait: float
    max_wait: float
    #: When a debounced call was sent, and by which process.
    sent: str
    sender: str


class BatchRecord(TypedDict):
    """How a call gathers with others. See `lua/policies/batch.lua`."""

    #: Calls share a batch only if this is the same. It must stand for the task, its batch key,
    #: queue, priority, `fair` key, and the ids of its limits.
    tag: str
    size: int
    max_wait: float


class PlanRecord(TypedDict, total=False):
    """The part of a call's record that its task's options decide."""

    #: In the order in which they are taken.
    needs: list[NeedRecord]
    #: Taken last, together with a slot on the worker that claims the call.
    per_worker: list[NeedRecord]
    conflict: Literal["skip", "latest", "replace"]
    batch: BatchRecord
    fair: FairRecord
    #: For how long it may wait, and its fate after that.
    timeout: float
    timeout_fate: Fate
    #: Its task has `acks_late`.
    acks_late: bool
    #: Which workers may run it. See `records.route`.
    route: str


class CallRecord(PlanRecord, total=False):
    """A call as it enters the store."""

    #: The same for every delivery of one message. A retry or a replacement has another.
    id: str
    name: str
    task_id: str
    #: Labels by which it can be found and revoked. See `records.tag`.
    tags: list[str]
    #: The lowest goes first.
    priority: int
    #: It sleeps for this long before it asks for any permit.
    delay: float
    snoozes: int
    #: It is Celery's retry of a call. It has its `ordered` keys at once, ahead of their lines, and
    #: under "latest" or "replace" any newer call supersedes it.
    retry: bool
    #: It failed and is sent again. Under "latest" or "replace", any call since then supersedes it.
    resent: bool
    #: For how long a copy of it may still arrive, unless its id comes in `Batch.confirm`.
    copy_window: float
    #: Its sender has tried both the store and the broker, so no confirmation rules out a copy.
    copied: bool
    merge: MergeRecord
    #: For `Batch.reclaim`: the token with which it has run so far, and which it keeps.
    token: str
    #: A broadcast is forgotten once its worker has been gone for this long.
    abandon: float
    #: When it was sent and by which process, for "latest" and "replace". A retry has the stamp of
    #: its first attempt.
    sent: str
    sender: str
    #: The id of the call that sent it as its successor, for `conflict="skip"`.
    after: str
    #: It lacks its task's own limits, which the first worker to claim it adds.
    unplanned: bool
    #: Where it stands in a pipeline. See `lua/pipeline/item.lua`.
    item: dict[str, Any]


class _Leave(TypedDict):
    id: str
    #: From the call's `Grant`. A leave with an outdated token changes nothing.
    token: str
    how: How


class Leave(_Leave, total=False):
    """A worker gives back a call that it was granted."""

    #: For "done": the call's failure as JSON, with `type` and `message`. It frees a remembered key.
    error: str
    #: With `error`: for how long the store keeps the call among the failed ones.
    keep_for: float
    #: For "done": the tags to remove, where the store's record may have lost them.
    tags: list[str]
    delay: float
    plan: PlanRecord
    fate: Fate
    #: For "requeue": more needs, which the call takes wherever it is claimed next.
    per_worker: list[NeedRecord]


class QueueOrder(TypedDict, total=False):
    """How the broker chooses between queues. With neither field, they take turns."""

    by_priority: bool
    as_listed: bool


class Subscription(TypedDict, total=False):
    """Which calls a worker takes. With no routes, it takes none."""

    routes: list[str]
    group: str
    #: The route that stands for all workers of its broker.
    broker: str
    order: QueueOrder


class Batch(TypedDict, total=False):
    """Everything that a worker has to say, in the order in which the store acts on it."""

    subscription: Subscription
    #: Ids of calls that the broker will not deliver again.
    confirm: list[str]
    leave: list[Leave]
    #: The token of each call that the worker has, by id, after the store may have lost writes.
    audit: dict[str, str]
    #: Pool processes that have died, whose leases are to end.
    bury: list[str]
    enter: list[CallRecord]
    #: Calls that the worker still runs, though the store has lost them or taken them back. They
    #: are counted again, even past a limit's size. Their messages follow those of `enter`.
    reclaim: list[CallRecord]
    #: Tags of calls to revoke.
    revoke: list[str]
    #: How many calls the worker can start now.
    slots: int
    #: Ids of `paced` needs whose calls it cannot start now.
    paced: list[str]
    #: The worker sends no task events now, so it wants no news of calls that wait for no limit.
    no_events: bool


class Unplanned(TypedDict, total=False):
    acks_late: bool
    route: str


class _Grant(TypedDict):
    id: str
    name: str
    task_id: str
    route: str
    #: A fencing token, as text because Lua's JSON keeps only 14 digits of a number.
    token: str
    #: The call's slot number in each limit that it holds.
    slots: dict[str, int]
    waited: float


class Grant(_Grant, total=False):
    """A call for the worker to run, or else to report to Celery if it has a `fate`."""

    #: Left out for a call that the same batch entered, since the worker still has it.
    message: bytes
    slot: int
    #: The limit at which it waited longest.
    waited_for: str
    snoozes: int
    #: It has been started before.
    again: bool
    #: How many times in a row it was cut short and came back.
    deliveries: int
    #: Other calls wait for its permits.
    awaited: bool
    #: It holds a mutex, a key, or all of a limit.
    exclusive: bool
    #: A send has joined it that expires later, so the `expires` on its message no longer counts.
    expiry_waived: bool
    #: A send has joined it that wants a result, whatever its message says.
    wants_result: bool
    #: Set for a batch, which has the permits and no message. Each member is a running call with a
    #: token and a leave of its own. Any leave of the batch gives its permits back.
    members: list[Grant]
    unplanned: Unplanned
    fate: Fate
    #: With a fate: the limit that it waited for, that limit's size, and any error in its record.
    limit: str
    size: float
    problem: str
    #: For a "duplicate": the task id of the call that stands.
    standing: str


class _News(TypedDict):
    id: str
    name: str
    task_id: str
    route: str
    state: Literal["waiting", "ready", "snoozed"]
    #: Whether this is the call's first reason to wait.
    first: bool


class News(_News, total=False):
    """A call has a new reason to wait, which the worker announces."""

    limit: str
    size: float
    paused: bool
    #: For a call that no worker has received: the first line of its message, cut if it is long.
    head: str


class _Reply(TypedDict):
    #: For each call of `Batch.enter`: False if it was a copy of one that the store has or had.
    entered: list[bool]
    claims: list[Grant]
    news: list[News]


class Reply(_Reply, total=False):
    #: The store no longer has the lease, and did nothing.
    lost: bool
    #: Whether to ask again at the next free slot. If not, the store wakes the worker for new work.
    more: bool
    #: How many of the calls that entered had all their permits at once.
    ready: int
    #: Slots to keep free, for calls that the store will hand over the moment that they may start.
    seats: int
    #: When the worker should run the store's timers.
    due: float
    #: Redis's complaint when it is full. No call was entered.
    refusal: str
    #: After an audit: ids of calls that are not the worker's any more.
    disowned: list[str]
    #: The token of each call in `Batch.reclaim`, by id, unless another worker has it by now.
    reclaimed: dict[str, str]
    #: Ids of running calls to terminate, since a newer call replaces them.
    stop: list[str]
    #: After a subscription: other brokers whose workers share the namespace.
    other_brokers: list[str]


#: `Store.run`, or one of its relatives that returns None after a failure.
Run = Callable[..., Any]


def exchange(
    run: Run, lease_id: str, number: int, batch: Batch, messages: Sequence[bytes] = ()
) -> Reply | None:
    """Send a batch, with the `messages` of the calls that it enters. None if `run` gave up.

    `number` grows with each batch of a lease. A batch that is sent again gets the same reply.
    """
    answer = run("exchange", {**batch, "lease": lease_id, "batch": number}, *messages)
    if not answer:
        return None
    # An error message from Lua can quote half of a character.
    fields = json.loads(answer[0].decode(errors="replace")) or {}
    for name in ("entered", "claims", "news"):
        # An empty list is left out, or written as `{}`.
        fields[name] = fields.get(name) or []
    attached = iter(answer[1:])
    for claim in fields["claims"]:
        for grant in claim.get("members") or [claim]:
            if grant.pop("attached", False):
                grant["message"] = next(attached)
            if "problem" in grant:
                grant["problem"] = lua.locate(grant["problem"])
    return cast("Reply", fields)


def check_sendable(record: PlanRecord) -> None:
    """Raise `ValueError` or `TypeError` for a record that would make its whole batch fail."""
    encode(record).encode()
