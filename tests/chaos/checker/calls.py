"""The rules about where calls and items run, how often, and how they end."""

import math

from tests.chaos.checker.history import grouped

#: The default of `antflow_max_deliveries`.
MAX_DELIVERIES = 5
_OF_THE_STORE = ("restart_store", "store_outage", "wipe_store", "cut_link", "stall_link")


def check_endings(history, verdict, lossy_broker):
    events = history.events
    acked = {(record["call"], record["retries"]) for record in events["acked"]}
    retries = {record["call"]: record["retries"] for record in events["retried"]}
    failed = {record["call"] for record in events["failed"]}
    verdict.counts["failed calls sent again"] += len(failed)
    may_vanish = len(events["fault"]) if lossy_broker else 0
    for call, sent in history.sent.items():
        runs, outcomes = history.runs_of[call], history.outcomes_of[call]
        if not sent["by_broker"]:
            verdict.counts["calls sent to the store"] += 1
        if not sent["late"]:
            # A wipe takes the memory of which messages have run.
            if not history.wipes_between(sent["since"], math.inf):
                _check_once(call, runs, verdict)
        elif has_run_again(runs):
            verdict.counts["acks_late calls run again"] += 1
        is_with_broker = sent["by_broker"] and (call, retries.get(call, 0)) not in acked
        if outcomes:
            _check_outcome(sent, outcomes[0], history, verdict)
        elif history.may_be_wiped(call):
            verdict.counts["calls that waited in a wiped store"] += 1
        elif call in failed:
            verdict.violations["a failed call can be sent again"].append(call)
        elif is_with_broker and may_vanish:
            may_vanish -= 1
            verdict.counts["calls that the broker dropped unacked"] += 1
        else:
            verdict.violations["every call ends"].append(call)


def _check_outcome(sent, outcome, history, verdict):
    call, runs = sent["call"], history.runs_of[sent["call"]]
    if sent.get("max_deliveries"):
        _check_poison(sent, outcome, history, verdict)
    elif call.startswith("enduring"):
        _check_enduring(outcome, history, verdict)
    elif outcome["state"] == "SUCCESS":
        if all(run["how"] == "cut" for run in runs):
            verdict.violations["a success has run"].append(call)
    elif outcome["state"] == "REVOKED" and history.is_replaced(call):
        verdict.counts["calls that were replaced"] += 1
    elif outcome["state"] == "REVOKED" and _is_revoked(call, history):
        verdict.counts["calls that were revoked"] += 1
    elif outcome["state"] == "REVOKED" and sent.get("rule") and sent["by_broker"] and not runs:
        verdict.counts["duplicates that came by the broker"] += 1
    elif not sent["late"]:
        _check_failure(outcome, "early-ack calls failed", history, verdict)
    elif (
        "TooManyDeliveries" in outcome["error"] and _faults_met(outcome, history) >= MAX_DELIVERIES
    ):
        verdict.counts["healthy calls that used up their deliveries"] += 1
    else:
        verdict.violations["no acks_late call is lost"].append(f"{call}: {outcome['error']}")


def _is_revoked(call, history):
    return any(send["revoked"] == call for send in history.events["resent"])


def _check_enduring(outcome, history, verdict):
    """A call that has nothing exclusive is not stopped because the store is away or empty."""
    starts = [start for start in history.events["enduring"] if start["call"] == outcome["call"]]
    if outcome["state"] == "SUCCESS":
        verdict.counts["calls that outlasted the store"] += 1
    elif starts and not any(
        fault["kind"] not in _OF_THE_STORE
        for fault in history.faults_near(starts[0]["at"], outcome["at"], starts[0]["worker"])
    ):
        verdict.violations["a shared permit outlasts the store"].append(
            f"{outcome['call']}: {outcome['error']}"
        )


def _check_poison(sent, outcome, history, verdict):
    """A fault can use up a delivery before its body begins, or end one without counting it."""
    verdict.counts["poison calls"] += 1
    runs = len(history.runs_of[sent["call"]])
    is_near_cap = abs(runs - sent["max_deliveries"]) <= _faults_met(outcome, history)
    is_near_cap = is_near_cap or history.wipes_between(sent["since"], outcome["at"])
    if not (is_near_cap and "TooManyDeliveries" in outcome["error"]):
        verdict.violations["a poison call fails at its cap"].append(
            f"{sent['call']} ran {runs} times: {outcome['error']}"
        )


def _faults_met(outcome, history):
    runs = history.runs_of[outcome["call"]]
    start = runs[0]["at"] if runs else history.sent[outcome["call"]]["since"]
    return len(history.faults_near(start, outcome["at"]))


def check_queues(history, verdict):
    """As in Celery, a worker may still run what it received before its consumer was cancelled."""
    queues = {record["worker"]: record["queues"] for record in history.events["worker"]}
    cancellations = grouped(history.events["cancelled"], "worker")
    for call, sent in history.sent.items():
        for run in history.runs_of[call]:
            is_cancelled = any(
                pause["queue"] == sent["queue"]
                and pause["since"] < sent["since"]
                and run["at"] < pause["at"]
                for pause in cancellations[run["worker"]]
            )
            if is_cancelled or sent["queue"] not in queues[run["worker"]]:
                verdict.violations["a call runs only on a consumer of its queue"].append(
                    f"{call} of {sent['queue']} ran on {run['worker']} at {run['at']:.3f}"
                )


def check_items(history, verdict):
    for item in history.events["item"]:
        name, endings = item["call"], history.outcomes_of[item["call"]]
        steps = [history.runs_of[step] for step in item["steps"]]
        for runs in steps:
            _check_once(name, runs, verdict)
        if not endings and history.wipes_between(item["at"], math.inf):
            verdict.counts["items in a wiped store"] += 1
        elif len(endings) != 1:
            verdict.violations["every item ends once"].append(name)
        elif endings[0]["state"] != "SUCCESS":
            _check_failure(endings[0], "items failed", history, verdict)
        elif not all(steps):
            verdict.violations["a success has run"].append(name)
        elif endings[0]["value"] != item["value"]:
            verdict.violations["an item has its own value"].append(f"{name}: {endings[0]['value']}")


def has_run_again(runs):
    return len({tuple(run["attempt"]) for run in runs}) < len(runs)


def _check_once(call, runs, verdict):
    if has_run_again(runs):
        verdict.violations["no early-ack call runs twice"].append(call)


def _check_failure(outcome, counter, history, verdict):
    """No task here raises, so a failure must be that of a process that was lost or ended."""
    verdict.counts[counter] += 1
    first_fault = min((fault["since"] for fault in history.events["fault"]), default=math.inf)
    causes = ("WorkerLostError", "Terminated", "TaskRevokedError", "LeaseLost", "StoreUnavailable")
    if outcome["at"] < first_fault or not any(cause in outcome["error"] for cause in causes):
        verdict.violations["only faults fail calls"].append(
            f"{outcome['call']}: {outcome['error']}"
        )
