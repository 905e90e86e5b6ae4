"""What `status` and `control` return."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal, get_args

from celery_antflow.limits import reasons
from celery_antflow.store.overview import Record
from celery_antflow.store.records import queue_of

State = Literal["pending", "running", "snoozed", "failed"]

#: For each reason to sleep, what a call says, given when it wakes.
_ASLEEP = {
    "snooze": "Snoozed until {}",
    "debounce": "Debounced until {}, unless another send moves that",
    "delay": "Delayed until {} by its countdown or eta",
    "retry": "Waiting until {} to be retried",
    "batch": "Gathering a batch until {} at the latest",
}


@dataclass(frozen=True)
class CallStatus:
    """A call that the store holds."""

    state: State
    message: str
    #: Its place in the line that it waits in, from 1.
    position: int | None
    #: When it came into this state, by the store's clock.
    since: datetime
    #: Seconds since then.
    elapsed: float
    #: None for a `with` block outside any task.
    task_id: str | None
    name: str
    #: The limit that it waits for.
    limit: str | None
    #: The limits that it has permits of.
    holds: tuple[str, ...]
    #: None for a `with` block or a direct call, which waits in its caller's process.
    queue: str | None
    #: The worker, or other process, that has it.
    worker: str | None
    #: It has all its permits, and no worker consumes its queue.
    unstaffed: bool
    #: Its key and its weight, if its task has `fair`.
    fair_key: str | None = None
    fair_weight: float | None = None
    #: Set where the holder of a stage's place is no call, but an item in this many parts.
    parts: int | None = None
    #: Set for a batch of this many calls, which holds their permits and has no task id.
    members: int | None = None
    #: Whether its code has begun. A call can also sleep before that, as when it is debounced.
    has_started: bool = False
    #: When a call that sleeps will wake.
    wakes: datetime | None = None
    #: What it asks of `limit`, and whether that is more than the size that an operator has set.
    cost: float | None = None
    oversize: bool = False
    #: Why it will never run, such as "revoked", until a worker has reported that to Celery.
    fate: str | None = None
    #: When the lease of its `worker` lapsed, until another worker takes the call back.
    lost_since: datetime | None = None
    #: As the sender's `argsrepr` and `kwargsrepr` show them. `status` leaves them out.
    args: str | None = None
    kwargs: str | None = None
    #: For a failed call: its error's type and message, and until when the store keeps it.
    error: str | None = None
    kept_until: datetime | None = None

    @classmethod
    def from_record(cls, call: Record) -> CallStatus:
        return cls(
            state=state_of(call),
            message=_message(call),
            position=call["ahead"] + 1 if "ahead" in call else None,
            since=_moment(call["since"]),
            elapsed=_seconds_since(call["since"], call),
            task_id=call.get("task_id"),
            name=call.get("name", ""),
            limit=call.get("limit"),
            holds=tuple(call["holds"]),
            queue=queue_of(call["route"]) if "route" in call else None,
            worker=call.get("node"),
            unstaffed=call.get("staffed") is False,
            fair_key=call.get("fair", {}).get("key"),
            fair_weight=call.get("fair", {}).get("weight"),
            parts=call.get("parts"),
            members=call.get("members"),
            has_started=call["state"] in ("running", "failed")
            or bool(call.get("hold") or call.get("snoozes")),
            wakes=_moment_of(call, "wakes"),
            cost=call.get("cost"),
            oversize=call.get("oversize", False),
            fate=call.get("fate"),
            lost_since=_moment_of(call, "lapsed"),
            args=call.get("args"),
            kwargs=call.get("kwargs"),
            error=error_text(call["error"]) if "error" in call else None,
            kept_until=_moment_of(call, "expires"),
        )


@dataclass(frozen=True)
class LimitStatus:
    """A limit that is in use, or that an operator has changed."""

    id: str
    #: The id without its key; for a mutex, its template.
    family: str
    #: The size that applies now. None if the limit is paused and no call uses it.
    size: float | None
    #: The size in the code. None while no call uses the limit.
    declared: float | None
    #: For a rate, the seconds in which `size` units pass.
    per: float | None
    #: Units granted; for a rate, those in its bucket.
    used: float
    holders: int
    waiting: int
    #: Seconds for which the first call in its line has waited.
    longest_wait: float | None
    paused: bool
    #: The size that an operator has set, and when that expires.
    override: float | None
    override_until: datetime | None
    #: When a rate's `backoff` ends.
    backoff_until: datetime | None
    #: For an adaptive rate, the units that it admits in `per` seconds now. `size` is its ceiling.
    current_rate: float | None = None
    #: For an adaptive rate, its floor.
    min_rate: float | None = None
    #: For a rate with a line: the seconds until it has room for another unit.
    room_in: float | None = None

    @classmethod
    def from_record(cls, limit: Record) -> LimitStatus:
        return cls(
            id=limit["id"],
            family=limit.get("family") or limit["id"],
            size=limit.get("size"),
            declared=limit.get("declared"),
            per=limit.get("per"),
            used=round(limit.get("used", 0), 3),
            holders=limit.get("holders", 0),
            waiting=limit.get("waiting", 0),
            longest_wait=_seconds_since(limit["since"], limit) if "since" in limit else None,
            paused=limit.get("paused", False),
            override=limit.get("override"),
            override_until=_moment_of(limit, "expires"),
            backoff_until=_moment_of(limit, "resume_at"),
            current_rate=round(limit["rate"], 3) if "rate" in limit else None,
            min_rate=limit.get("min_rate"),
            room_in=limit["room_in"] / 1000 if "room_in" in limit else None,
        )


def state_of(call: Record) -> State:
    state: State = call["state"] if call["state"] in get_args(State) else "pending"
    return state


def error_text(error: Record) -> str:
    # The message can be the error's repr, which names its type already.
    kind, message = error["type"], str(error["message"])
    return message if message.startswith(f"{kind}(") else f"{kind}: {message}"


def _message(call: Record) -> str:
    if "error" in call:
        return f"Failed with {error_text(call['error'])}"
    if "fate" in call:
        return f"Dropped ({call['fate'].replace('_', ' ')}); a worker has yet to report it"
    if "lapsed" in call:
        return (
            f"Lost: the lease of {call.get('node', 'its worker')} lapsed at "
            f"{_written(call['lapsed'])}; a worker has yet to take it back"
        )
    if "limit" in call:
        waiting = reasons.waiting_for_limit(call["limit"], call["size"], paused="paused" in call)
        if call.get("oversize"):
            return f"{waiting}; its cost of {call['cost']:g} is above the size that an operator set"
        return waiting
    if call["state"] == "split":
        return f"Split into {call['parts']} parts, of which {call['unended']} have not ended"
    if call["state"] == "running":
        return f"Running on {call.get('node', 'a worker that is gone')}"
    if "wakes" in call:
        return _ASLEEP[call["sleeps_for"]].format(_written(call["wakes"]))
    return reasons.waiting_for_worker(queue_of(call["route"]))


def _moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, timezone.utc)


def _moment_of(record: Record, field: str) -> datetime | None:
    return _moment(record[field]) if field in record else None


def _written(milliseconds: float) -> str:
    return f"{_moment(milliseconds):%Y-%m-%d %H:%M:%S} UTC"


def _seconds_since(milliseconds: float, record: Record) -> float:
    return float(max(0, record["now"] - milliseconds) / 1000)
