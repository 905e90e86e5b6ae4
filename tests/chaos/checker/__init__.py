"""Judges a round from its journal. It imports nothing of the product, and never asks the store.

The journal's events:

    worker    worker, queues: a worker was started on these queues
    cancelled worker, queue, since: it did not consume the queue from `since` until this time
    sent      call, late, queue, since, by_broker: the broker or the store took a call. A poison
              call also has `max_deliveries`, and one that later sends may join has its `rule`
    asked     call, rule, key, number, since: a send that may be merged was given this call's id
    lined     call, rule, key, number: a call was sent under `ordered` or "replace"
    resent    call, revoked, since: a unique call was revoked, and its key was sent again at once
    failed    call: it failed as it was meant to, and is to succeed once it is sent again
    enduring  call, worker: a call began that runs on until a fault of the store is over
    wiped     since: the store lost all its data, by this time
    retried   call, retries: a worker sent the call's next message
    acked     call, retries: a worker took that message over from the broker
    start     run, call, attempt, worker, holds, token: a task's body began. A merged call also has
              the `key` and the `number` of the send whose arguments it got
    good, end run: its permit was still good at this time
    lost      run: it saw that its permit was lost
    fault     kind, worker (none for a fault that reaches all), since: it ended at this time
    outcome   call, state, error: what the result backend or the pipeline said in the end. An item
              also has its `value`
    item      call, steps, value: a pipeline took an item, which should run these and end with this
    left      key: a key that stayed in the idle store
    trouble   what: a worker ended by itself, or would not stop or start
"""

from tests.chaos.checker import calls, keys, limits, merges
from tests.chaos.checker.history import History
from tests.chaos.checker.verdict import Verdict


def check(records, *, lease, slots, lossy_broker=False):
    """`slots` is the size of all pools together.

    A lossy broker may drop one message in each fault, if no worker has acked it. Redis does, when a
    worker dies or is cut off between popping a message and noting it as unacked.
    """
    history, verdict = History(records, lease), Verdict()
    events = history.events
    verdict.faults.update(fault["kind"] for fault in events["fault"])
    verdict.counts.update(calls=len(events["sent"]), items=len(events["item"]))
    verdict.counts.update(runs=len(history.runs))
    limits.check_sizes(history, verdict)
    limits.check_tokens(history, verdict)
    limits.check_rate(history, verdict, slots)
    limits.check_losses(history, verdict)
    calls.check_endings(history, verdict, lossy_broker)
    calls.check_queues(history, verdict)
    calls.check_items(history, verdict)
    merges.check_live_keys(history, verdict)
    merges.check_later_runs(history, verdict)
    merges.check_periods(history, verdict)
    merges.check_revoked_keys(history, verdict)
    keys.check_order(history, verdict)
    for left in events["left"]:
        verdict.violations["no keys left"].append(left["key"])
    for trouble in events["trouble"]:
        verdict.violations["workers stay well"].append(trouble["what"])
    return verdict
