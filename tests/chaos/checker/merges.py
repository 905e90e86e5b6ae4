"""The rules about `unique` and `debounce`, under which several sends share one call."""

from itertools import pairwise

from tests.chaos.checker.history import grouped

#: How many calls one key may have at once. The second is the one that waits while the first runs.
MOST_CALLS = {"unique": 1, "unique_until_started": 2, "debounced": 2, "remembered": 1}
#: For how many seconds the key of a "remembered" call lasts.
PERIOD = 2


def check_live_keys(history, verdict):
    """Only the store's answers are judged. When a worker receives a message is not known here."""
    for key, sends in grouped(history.events["asked"], "key").items():
        calls = [history.sent[call] for call in grouped(sends, "call")]
        verdict.counts["sends that joined a call"] += len(sends) - len(calls)
        lives = [life for call in calls if (life := _known_life(call, history))]
        lives = [life for life in lives if not history.is_near_wipe(*life[1:])]
        for new in (call for call in calls if not call["by_broker"]):
            live = [call for call, start, end in lives if start < new["since"] and new["at"] < end]
            if len(live) >= MOST_CALLS[new["rule"]]:
                verdict.violations["no second call for a live key"].append(
                    f"{new['call']} was made at {new['at']:.3f} while {key} had {live}"
                )


def check_periods(history, verdict):
    """A key whose call has succeeded is remembered for its period, and no longer."""
    sends = [send for send in history.events["asked"] if send["rule"] == "remembered"]
    for earlier, send in (pair for row in grouped(sends, "key").values() for pair in pairwise(row)):
        first, outcomes = history.sent[earlier["call"]], history.outcomes_of[earlier["call"]]
        is_by_broker = first["by_broker"] or history.sent[send["call"]]["by_broker"]
        if is_by_broker or not outcomes or outcomes[0]["state"] != "SUCCESS":
            continue
        if send["call"] != first["call"]:
            is_early = send["at"] < first["since"] + PERIOD
            if is_early and not history.wipes_between(first["since"], send["at"]):
                verdict.violations["a key is remembered for its period"].append(send["call"])
        elif outcomes[0]["at"] < send["since"] and first["at"] + PERIOD < send["since"]:
            verdict.violations["a key is free after its period"].append(send["call"])


def check_revoked_keys(history, verdict):
    """A sender that cannot reach the store or the broker may have revoked nothing yet."""
    for send in history.events["resent"]:
        has_joined = send["call"] == send["revoked"]
        if has_joined and not history.faults_near(send["since"], send["at"], "sender"):
            verdict.violations["no send joins a revoked call"].append(send["call"])


def _known_life(sent, history):
    """Return the call, and two times between which it surely was in the store."""
    runs = [run for run in history.runs_of[sent["call"]] if run["until"]]
    if not runs:
        return None
    return sent["call"], runs[0]["at"] if sent["by_broker"] else sent["at"], runs[-1]["until"]


def check_later_runs(history, verdict):
    """Plain `unique` promises no later run, since a send may join a call that has started."""
    runs_by_key = grouped((run for run in history.runs if run["how"] != "cut"), "key")
    for send in history.events["asked"]:
        # A call with no outcome is for "every call ends" to judge.
        if MOST_CALLS[send["rule"]] == 1 or not history.outcomes_of[send["call"]]:
            continue
        # A duplicate from the broker has an outcome, though the call that it joined may be wiped.
        if history.wipes_between(send["since"], history.outcomes_of[send["call"]][0]["at"] + 30):
            continue
        # Under a debounce, the run must also have the arguments of this send or of a later one.
        oldest = send["number"] if send["rule"] == "debounced" else 0
        runs = reversed(runs_by_key[send["key"]])
        if not any(run["at"] > send["since"] and run["number"] >= oldest for run in runs):
            verdict.violations["no send without a later run"].append(
                f"send {send['number']} of {send['key']}, which joined {send['call']}"
            )
