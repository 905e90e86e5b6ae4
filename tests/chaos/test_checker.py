"""Each of the checker's rules fires on a journal that breaks it, and only then."""

import pytest

from tests.chaos.checker import check


def call(name, *, late=False, state="SUCCESS", error="", **fields):
    details = {"at": 0.1, "since": 0, "queue": "q", "by_broker": True, **fields}
    records = [
        {"event": "sent", "call": name, "late": late, **details},
        {"event": "acked", "call": name, "retries": 0, "at": details["at"]},
    ]
    return records + (outcome(name, state, error) if state else [])


def outcome(name, state="SUCCESS", error="", value=1):
    details = {"state": state, "error": error, "value": value}
    return [{"event": "outcome", "at": 99, "call": name, **details}]


def asked(name, rule, at, number=0):
    details = {"rule": rule, "key": "k", "number": number, "since": at - 0.1, "at": at}
    return [{"event": "asked", "call": name, **details}]


def merged(name, rule, at, start, by_broker=False):
    """A send at `at` makes this call, which runs for a second from `start`."""
    sent = call(name, rule=rule, since=at - 0.1, at=at, by_broker=by_broker)
    return sent + asked(name, rule, at) + run(name, start, start + 1)


def poison(runs, error="TooManyDeliveries"):
    sent = call("a", late=True, state="FAILURE", error=error, max_deliveries=2)
    return sent + [record for n in range(runs) for record in run("a", n + 1, n + 1.5, how="cut")]


def cancelled(since, until):
    return [{"event": "cancelled", "worker": "w", "queue": "q", "since": since, "at": until}]


def run(name, start, until, *, how="end", token=None, holds="mutex/m", number=0, retries=0):
    key = {"run": f"{name} at {start}"}
    details = {"call": name, "attempt": [retries, 0], "worker": "w", "token": token or start}
    details |= {"key": "k", "number": number}
    return [
        {"event": "start", "at": start, "holds": {holds: 1}, **key, **details},
        {"event": "good", "at": until, **key},
        *([] if how == "cut" else [{"event": how, "at": until, **key}]),
    ]


def fault(kind="freeze", worker="w"):
    return [{"event": "fault", "kind": kind, "worker": worker, "since": 1, "at": 3}]


def wiped(at):
    return [{"event": "wiped", "since": at, "at": at + 0.01}]


def lined(rule, *names):
    sends = [{"call": name, "number": number} for number, name in enumerate(names)]
    return [{"event": "lined", "rule": rule, "key": "k", **send} for send in sends]


def resent(name, revoked):
    return [{"event": "resent", "call": name, "revoked": revoked, "since": 1, "at": 2}]


def enduring(**ending):
    return [*call("enduring", **ending), {"event": "enduring", "call": "enduring", **BEGUN}]


def remembered(at, name):
    """Call "a" is sent at 1 and has ended by 1.5. A send at `at` is then given the id `name`."""
    first = call("a", rule="remembered", since=0.9, at=1, by_broker=False, state=None)
    first += [{**outcome("a")[0], "at": 1.5}, *asked("a", "remembered", 1), *run("a", 1.1, 1.2)]
    is_new = name != "a"
    return first + (merged(name, "remembered", at, 9) if is_new else asked(name, "remembered", at))


BEGUN = {"worker": "w", "at": 0.5}
REVOKED = call("a", late=True, state="REVOKED")
FAILED = [{"event": "failed", "call": "a"}]
SWAPPED = run("b", 1, 2, number=1) + run("a", 3, 4)
TWO = call("a") + call("b")
LOST = {"state": "FAILURE", "error": "WorkerLostError"}
RETRIED = [{"event": "retried", "call": "a", "retries": 1}]
ITEM = [{"event": "item", "at": 1, "call": "i", "steps": ["i/fetch", "i/digest"], "value": 1}]
WORKER = [{"event": "worker", "worker": "w", "queues": ["q"]}]
USED_UP = call("a", late=True, state="FAILURE", error="TooManyDeliveries")
STARTED = "unique_until_started"
ONE_RUNS_ONE_WAITS = merged("a", STARTED, 1, start=5) + merged("b", STARTED, 2, start=7)
STEPS = run("i/fetch", 1, 2, holds="fetch") + run("i/digest", 3, 4, holds="digest")
STAMPEDE = [record for n in range(80) for record in run(f"r{n}", 1, 2, holds="rate")]


@pytest.mark.parametrize(
    ("records", "rule"),
    [
        (TWO + run("a", 1, 2) + run("b", 3, 4), None),
        (TWO + run("a", 1, 4) + run("b", 2, 3), "no limit passed"),
        (TWO + run("a", 1, 2, token=9) + run("b", 3, 4), "tokens grow"),
        (STAMPEDE, "no rate passed"),
        (call("a") + run("a", 1, 2, how="lost") + fault(), None),
        (call("a") + run("a", 1, 2, how="lost") + fault(worker="x"), "a healthy call keeps"),
        (call("a") + run("a", 1, 2, how="lost") + fault("stop_warm"), "a healthy call keeps"),
        (call("a") + run("a", 50, 51, how="lost") + fault(), "a healthy call keeps"),
        (call("a") + run("a", 1, 2) + run("a", 3, 4), "no early-ack call runs twice"),
        (call("a", late=True) + run("a", 1, 2) + run("a", 3, 4), None),
        (call("a", late=True, **LOST) + fault(), "no acks_late call is lost"),
        (call("a", **LOST) + fault(), None),
        (call("a", **LOST), "only faults fail calls"),
        (call("a", state="FAILURE", error="KeyError") + fault(), "only faults fail calls"),
        (call("a", state=None) + fault(), "every call ends"),
        (call("a", state=None)[:1] + fault(), None),
        (call("a", state=None)[:1], "every call ends"),
        (call("a", state=None) + RETRIED + fault(), None),
        (call("a"), "a success has run"),
        (ITEM + STEPS + outcome("i"), None),
        (ITEM + STEPS, "every item ends once"),
        (ITEM + STEPS + outcome("i") * 2, "every item ends once"),
        (ITEM + outcome("i"), "a success has run"),
        (ITEM + STEPS + outcome("i", value=2), "an item has its own value"),
        (call("a", state=None, by_broker=False)[:1] + fault(), "every call ends"),
        (call("a", queue="other") + run("a", 1, 2), "a call runs only on a consumer"),
        (call("a", since=2) + run("a", 3, 4) + cancelled(1, 5), "a call runs only on a consumer"),
        (call("a", since=0) + run("a", 3, 4) + cancelled(1, 5), None),
        (call("a", since=2) + run("a", 6, 7) + cancelled(1, 5), None),
        (poison(2), None),
        (poison(3), "a poison call fails at its cap"),
        (poison(1), "a poison call fails at its cap"),
        (poison(3) + fault(), None),
        (poison(2, error="WorkerLostError"), "a poison call fails at its cap"),
        (USED_UP + fault() * 4, "no acks_late call is lost"),
        (USED_UP + fault() * 5, None),
        (merged("a", "unique", 1, start=2) + merged("b", "unique", 4, start=5), None),
        (merged("a", "unique", 1, start=3) + merged("b", "unique", 2, start=5), "no second call"),
        (merged("a", "unique", 1, start=3) + merged("b", "unique", 2, 5, by_broker=True), None),
        (ONE_RUNS_ONE_WAITS + asked("b", STARTED, 6), None),
        (ONE_RUNS_ONE_WAITS + merged("c", STARTED, 3, start=9), "no second call"),
        (ONE_RUNS_ONE_WAITS + asked("b", STARTED, 7.5), "no send without a later run"),
        (merged("a", "debounced", 1, start=3) + asked("a", "debounced", 2), None),
        (merged("a", "debounced", 1, 3) + asked("a", "debounced", 2, number=1), "no send without"),
        (call("a", late=True, state="REVOKED", rule="debounced"), None),
        (call("a", late=True, state="REVOKED", rule="debounced", by_broker=False), "no acks_late"),
        (remembered(2, "a"), None),
        (remembered(2, "b"), "a key is remembered"),
        (remembered(2, "b") + wiped(1.7), None),
        (remembered(4, "a"), "a key is free"),
        (remembered(4, "b"), None),
        (REVOKED + call("b") + run("b", 3, 4) + resent("b", "a"), None),
        (REVOKED + resent("a", "a"), "no send joins a revoked call"),
        (REVOKED + resent("a", "a") + fault("cut_link", "sender"), None),
        (REVOKED + resent("a", "a") + fault(), "no send joins a revoked call"),
        (TWO + lined("ordered", "a", "b") + run("a", 1, 2) + run("b", 3, 4, number=1), None),
        (TWO + lined("ordered", "a", "b") + SWAPPED + fault(), "a key's calls run in order"),
        (TWO + lined("replacing", "a", "b") + SWAPPED, "a key's calls run in order"),
        (
            TWO
            + lined("ordered", "a", "b")
            + run("a", 1, 2)
            + run("b", 3, 4, number=1)
            + run("a", 5, 6, retries=1),
            "a key's calls run in order",
        ),
        (REVOKED + run("a", 1, 2, how="cut") + lined("replacing", "a", "b"), None),
        (REVOKED + lined("replacing", "b", "a"), "no acks_late call is lost"),
        (REVOKED + lined("ordered", "a", "b"), "no acks_late call is lost"),
        (call("a") + FAILED + run("a", 1, 2), None),
        (call("a", state=None) + FAILED, "a failed call can be sent again"),
        (enduring() + fault("store_outage", None), None),
        (enduring(**LOST) + fault("store_outage", None), "a shared permit outlasts"),
        (enduring(**LOST) + fault("store_outage", None) + fault("kill_worker"), None),
        (enduring(state=None) + wiped(2), "every call ends"),
        (call("a", state=None) + wiped(2), None),
        (call("a", state=None, since=3, at=3) + wiped(2), "every call ends"),
        (call("a", state=None) + run("a", 1, 3) + wiped(2), "every call ends"),
        (call("a", state=None) + run("a", 1, 3) + wiped(2) + fault("kill_worker"), None),
        (TWO + run("a", 1, 4) + run("b", 3, 5) + wiped(2), None),
        (TWO + run("a", 11, 14) + run("b", 13, 15) + wiped(2), "no limit passed"),
        (ITEM + wiped(2), None),
        ([{"event": "left", "key": "k"}], "no keys left"),
        ([{"event": "trouble", "what": "it crashed"}], "workers stay well"),
    ],
)
def test_a_journal_is_judged(records, rule):
    broken = list(check(WORKER + records, lease=5, slots=4, lossy_broker=True).violations)
    assert [name[: len(rule or "")] for name in broken] == ([rule] if rule else [])
