"""Judges a round from its journal. It imports nothing of the product, and never asks the store.

The journal's events:

    sent      call, late: the broker took a call
    retried   call, retries: a worker sent the call's next message
    acked     call, retries: a worker took that message over from the broker
    start     run, call, attempt, worker, holds, token: a task's body began
    good, end run: its permit was still good at this time
    lost      run: it saw that its permit was lost
    fault     kind, worker (none for a fault that reaches all), since: it ended at this time
    outcome   call, state, error: what the result backend or the pipeline said in the end
    item      call: a pipeline took an item; its steps run as `<call>/<stage>`
    left      key: a key that stayed in the idle store
    trouble   what: a worker ended by itself, or would not stop or start
"""

import bisect
import collections
import itertools
import math
from dataclasses import dataclass, field

#: By the part of a limit's name before any `/`.
SIZES = {"mutex": 1, "counted": 3, "tenant": 2, "db": 5, "gpu": 1, "fetch": 3, "digest": 2}
RATE, BURST = 30, 5
STAGES = ("fetch", "digest")

#: These leave every worker alive and in touch, so they excuse nothing.
_HARMLESS = {"flush_scripts", "stop_warm"}


@dataclass
class Verdict:
    #: Sentences, by the rule that was broken.
    violations: dict = field(default_factory=lambda: collections.defaultdict(list))
    #: The most that was held at once, for each kind of limit.
    peaks: dict = field(default_factory=dict)
    counts: collections.Counter = field(default_factory=collections.Counter)
    faults: collections.Counter = field(default_factory=collections.Counter)

    def __str__(self):
        lines = [
            f"{title}: {', '.join(f'{name} {number:,}' for name, number in sorted(part.items()))}"
            for title, part in (
                ("Counts", self.counts),
                (f"Faults ({self.faults.total()})", self.faults),
                ("Peaks", self.peaks),
            )
        ]
        for rule, cases in self.violations.items():
            lines += [f"VIOLATED, {len(cases)} times: {rule}", *(f"  {c}" for c in cases[:8])]
        return "\n".join(lines if self.violations else [*lines, "No violations."])


def check(records, *, lease, slots, lossy_broker=False):
    """`slots` is the size of all pools together.

    A lossy broker may drop one message in each fault, if no worker has acked it. Redis does, when a
    worker dies or is cut off between popping a message and noting it as unacked.
    """
    events = collections.defaultdict(list)
    for record in records:
        events[record["event"]].append(record)
    runs = _runs(events)
    verdict = Verdict(faults=collections.Counter(fault["kind"] for fault in events["fault"]))
    verdict.counts.update(calls=len(events["sent"]), items=len(events["item"]), runs=len(runs))
    _check_limits(runs, verdict)
    _check_tokens(runs, verdict)
    _check_rate(runs, slots, verdict)
    _check_losses(runs, events["fault"], lease, verdict)
    _check_calls(runs, events, lossy_broker, verdict)
    _check_items(runs, events, verdict)
    for left in events["left"]:
        verdict.violations["no keys left"].append(left["key"])
    for trouble in events["trouble"]:
        verdict.violations["workers stay well"].append(trouble["what"])
    return verdict


def _runs(events):
    runs = {start["run"]: {**start, "until": None, "how": "cut"} for start in events["start"]}
    for record in events["good"] + events["end"]:
        runs[record["run"]]["until"] = record["at"]
    for record in events["end"] + events["lost"]:
        runs[record["run"]]["how"] = record["event"]
    return sorted(runs.values(), key=lambda run: run["at"])


def _holders(runs):
    """Return, for each counting limit, the runs that were seen to hold it with a good lease."""
    holders = collections.defaultdict(list)
    for run in runs:
        for limit in run["holds"].keys() - {"rate"} if run["until"] else ():
            holders[limit].append(run)
    return holders


def _check_limits(runs, verdict):
    for limit, holders in _holders(runs).items():
        kind = limit.partition("/")[0]
        steps = [(run["at"], run["holds"][limit], run["call"]) for run in holders]
        steps += [(run["until"], -run["holds"][limit], run["call"]) for run in holders]
        held = 0
        for at, units, call in sorted(steps):
            held += units
            verdict.peaks[kind] = max(verdict.peaks.get(kind, 0), held)
            if units > 0 and held > SIZES[kind]:
                verdict.violations["no limit passed"].append(
                    f"{limit} stood at {held} when {call} started at {at:.3f}"
                )


def _check_tokens(runs, verdict):
    for limit, holders in _holders(runs).items():
        for before, after in itertools.pairwise(holders if limit.startswith("mutex/") else ()):
            if after["token"] <= before["token"]:
                verdict.violations["tokens grow"].append(
                    f"{limit}: {after['call']} came after {before['call']} with no larger token"
                )


def _check_rate(runs, slots, verdict):
    # A call is charged when it is handed to a slot, and a fault can delay its start from there.
    window = 2
    starts = [run["at"] for run in runs if "rate" in run["holds"]]
    for index, start in enumerate(starts):
        count = bisect.bisect_left(starts, start + window) - index
        if count > RATE * window + BURST + slots:
            verdict.violations["no rate passed"].append(f"{count} starts from {start:.3f}")


def _check_losses(runs, faults, lease, verdict):
    """A permit may be lost, or a run cut short, only by a fault that reached its worker."""
    for run in (run for run in runs if run["how"] != "end"):
        verdict.counts["runs that lost their permit" if run["how"] == "lost" else "runs cut"] += 1
        last_seen = run["until"] or run["at"]
        if not any(
            fault["kind"] not in _HARMLESS
            and fault["worker"] in (None, run["worker"])
            and fault["since"] - lease <= last_seen <= fault["at"] + 2 * lease
            for fault in faults
        ):
            verdict.violations["a healthy call keeps its permits"].append(
                f"{run['call']} was {run['how']} on {run['worker']} at {last_seen:.3f}"
            )


def _by_call(runs):
    by_call = collections.defaultdict(list)
    for run in runs:
        by_call[run["call"]].append(run)
    return by_call


def _check_once(call, runs, verdict):
    if len({tuple(run["attempt"]) for run in runs}) < len(runs):
        verdict.violations["no early-ack call runs twice"].append(call)


def _check_calls(runs, events, lossy_broker, verdict):
    by_call = _by_call(runs)
    outcomes = {outcome["call"]: outcome for outcome in events["outcome"]}
    acked = {(record["call"], record["retries"]) for record in events["acked"]}
    retries = {record["call"]: record["retries"] for record in events["retried"]}
    may_vanish = len(events["fault"]) if lossy_broker else 0
    for sent in events["sent"]:
        call, outcome = sent["call"], outcomes.get(sent["call"])
        if not sent["late"]:
            _check_once(call, by_call[call], verdict)
        elif len({tuple(run["attempt"]) for run in by_call[call]}) < len(by_call[call]):
            verdict.counts["acks_late calls run again"] += 1
        if outcome is None and (call, retries.get(call, 0)) not in acked and may_vanish:
            may_vanish -= 1
            verdict.counts["calls that the broker dropped unacked"] += 1
        elif outcome is None:
            verdict.violations["every call ends"].append(call)
        elif outcome["state"] == "SUCCESS":
            if all(run["how"] == "cut" for run in by_call[call]):
                verdict.violations["a success has run"].append(call)
        elif sent["late"]:
            verdict.violations["no acks_late call is lost"].append(f"{call}: {outcome['error']}")
        else:
            _check_failure(outcome, "early-ack calls failed", events["fault"], verdict)


def _check_items(runs, events, verdict):
    by_call = _by_call(runs)
    endings = collections.defaultdict(list)
    for outcome in events["outcome"]:
        endings[outcome["call"]].append(outcome)
    for item in (record["call"] for record in events["item"]):
        steps = [by_call[f"{item}/{stage}"] for stage in STAGES]
        for step in steps:
            _check_once(item, step, verdict)
        if len(endings[item]) != 1:
            verdict.violations["every item ends once"].append(item)
        elif endings[item][0]["state"] != "SUCCESS":
            _check_failure(endings[item][0], "items failed", events["fault"], verdict)
        elif not all(steps):
            verdict.violations["a success has run"].append(item)


def _check_failure(outcome, counter, faults, verdict):
    """No task here raises, so a failure must be that of a process that was lost or ended."""
    verdict.counts[counter] += 1
    first_fault = min((fault["since"] for fault in faults), default=math.inf)
    causes = ("WorkerLostError", "Terminated", "TaskRevokedError", "LeaseLost", "StoreUnavailable")
    if outcome["at"] < first_fault or not any(cause in outcome["error"] for cause in causes):
        verdict.violations["only faults fail calls"].append(
            f"{outcome['call']}: {outcome['error']}"
        )
