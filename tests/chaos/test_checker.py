"""Each of the checker's rules fires on a journal that breaks it, and only then."""

import pytest

from tests.chaos.checker import check


def call(name, *, late=False, state="SUCCESS", error=""):
    records = [
        {"event": "sent", "call": name, "late": late},
        {"event": "acked", "call": name, "retries": 0},
    ]
    return records + (outcome(name, state, error) if state else [])


def outcome(name, state="SUCCESS", error=""):
    return [{"event": "outcome", "at": 99, "call": name, "state": state, "error": error}]


def run(name, start, until, *, how="end", token=None, holds="mutex/m"):
    key = {"run": f"{name} at {start}"}
    details = {"call": name, "attempt": [0, 0], "worker": "w", "token": token or start}
    return [
        {"event": "start", "at": start, "holds": {holds: 1}, **key, **details},
        {"event": "good", "at": until, **key},
        *([] if how == "cut" else [{"event": how, "at": until, **key}]),
    ]


def fault(kind="freeze", worker="w"):
    return [{"event": "fault", "kind": kind, "worker": worker, "since": 1, "at": 3}]


TWO = call("a") + call("b")
LOST = {"state": "FAILURE", "error": "WorkerLostError"}
RETRIED = [{"event": "retried", "call": "a", "retries": 1}]
ITEM = [{"event": "item", "call": "i"}]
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
        ([{"event": "left", "key": "k"}], "no keys left"),
        ([{"event": "trouble", "what": "it crashed"}], "workers stay well"),
    ],
)
def test_a_journal_is_judged(records, rule):
    broken = list(check(records, lease=5, slots=4, lossy_broker=True).violations)
    assert [name[: len(rule or "")] for name in broken] == ([rule] if rule else [])
