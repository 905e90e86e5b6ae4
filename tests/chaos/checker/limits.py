"""The rules about permits."""

import bisect
import collections
import itertools

#: By the part of a limit's name before any `/`.
SIZES = {"mutex": 1, "counted": 3, "tenant": 2, "db": 5, "gpu": 1}
SIZES |= {"fetch": 3, "digest": 2, "split": 2, "read": 3, "bind": 1}
RATE, BURST = 30, 5


def _holders(history):
    """Return, for each counting limit, the runs that were seen to hold it with a good lease.

    A wiped store does not know the calls that run, or are about to, until their workers tell it.
    """
    holders = collections.defaultdict(list)
    for run in history.runs:
        if run["until"] and not history.is_near_wipe(run["at"], run["until"]):
            for limit in run["holds"].keys() - {"rate"}:
                holders[limit].append(run)
    return holders


def check_sizes(history, verdict):
    for limit, holders in _holders(history).items():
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


def check_tokens(history, verdict):
    for limit, holders in _holders(history).items():
        for before, after in itertools.pairwise(holders if limit.startswith("mutex/") else ()):
            if after["token"] <= before["token"]:
                verdict.violations["tokens grow"].append(
                    f"{limit}: {after['call']} came after {before['call']} with no larger token"
                )


def check_rate(history, verdict, slots):
    # A call is charged when it is handed to a slot, and a fault can delay its start from there.
    window = 2
    starts = [run["at"] for run in history.runs if "rate" in run["holds"]]
    for index, start in enumerate(starts):
        count = bisect.bisect_left(starts, start + window) - index
        bursts = 1 + len(history.wipes_between(start, start + window))
        if count > RATE * window + BURST * bursts + slots:
            verdict.violations["no rate passed"].append(f"{count} starts from {start:.3f}")


def check_losses(history, verdict):
    """A permit may be lost, or a run cut short, only by a fault that reached its worker."""
    for run in history.runs:
        if run["how"] == "end" or history.sent.get(run["call"], {}).get("max_deliveries"):
            continue
        if history.is_replaced(run["call"]):
            continue
        verdict.counts["runs that lost their permit" if run["how"] == "lost" else "runs cut"] += 1
        last_seen = run["until"] or run["at"]
        if not history.faults_near(last_seen, last_seen, run["worker"]):
            verdict.violations["a healthy call keeps its permits"].append(
                f"{run['call']} was {run['how']} on {run['worker']} at {last_seen:.3f}"
            )
