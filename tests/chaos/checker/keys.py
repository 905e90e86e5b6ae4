"""The rule about `ordered` and "replace": under a key, old work never runs after new."""

from tests.chaos.checker.calls import has_run_again
from tests.chaos.checker.history import grouped

IN_ORDER = ("ordered", "replacing")


def check_order(history, verdict):
    for key, sends in grouped(history.events["lined"], "key").items():
        runs = [run for send in sends for run in _judged_runs(send["call"], history)]
        verdict.counts["runs in the order of a key"] += len(runs)
        newest = None
        for run in sorted(runs, key=lambda run: run["at"]):
            if not newest or run["number"] >= newest["number"]:
                newest = run
            elif not history.wipes_between(history.sent[run["call"]]["since"], run["at"]):
                verdict.violations["a key's calls run in order"].append(
                    f"{run['call']} ran at {run['at']:.3f}, after {newest['call']} of {key}"
                )


def _judged_runs(call, history):
    """A run that goes on without its permit can send a retry after its key has moved on."""
    runs = history.runs_of[call]
    return [run for run in runs if run["until"] and not (run["attempt"][0] and has_run_again(runs))]
