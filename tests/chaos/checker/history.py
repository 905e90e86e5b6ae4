"""The journal's records, arranged for the rules to read."""

import collections
import math

#: These leave every worker alive and in touch, so they excuse nothing.
_HARMLESS = {"flush_scripts", "stop_warm", "cancel_consumer"}


class History:
    def __init__(self, records, lease):
        self._lease = lease
        self.events = grouped(records, "event")
        #: In the order of starting. `until` is when its permit was last seen good, and `how` is
        #: "end", "lost" or "cut".
        self.runs = _runs(self.events)
        self.runs_of = grouped(self.runs, "call")
        self.outcomes_of = grouped(self.events["outcome"], "call")
        self.sent = {sent["call"]: sent for sent in self.events["sent"]}
        self._acks_of = grouped(self.events["acked"], "call")
        self._lined = grouped(self.events["lined"], "key")
        self._key_of = {send["call"]: send["key"] for send in self.events["lined"]}

    def wipes_between(self, start, end):
        return [
            wipe for wipe in self.events["wiped"] if start <= wipe["at"] and wipe["since"] <= end
        ]

    def is_near_wipe(self, start, end):
        """Whether a wipe came in this time, or less than a lease before it."""
        return bool(self.wipes_between(start - self._lease, end))

    def may_be_wiped(self, call):
        """Whether the store may have had the only copy of the call when it lost its data."""
        sent = self.sent[call]
        for wipe in self.wipes_between(sent["since"], math.inf):
            # A worker acks a message only after the store has taken it.
            is_acked = any(ack["at"] < wipe["at"] + self._lease for ack in self._acks_of[call])
            if (is_acked or not sent["by_broker"]) and not self._outlives(call, wipe):
                return True
        return False

    def _outlives(self, call, wipe):
        """Whether a worker was running the call, and no other fault took it from that worker."""
        spans = [(run["at"], run["until"] or 0, run["worker"]) for run in self.runs_of[call]]
        spans += [
            (start["at"], wipe["at"] + 1, start["worker"])
            for start in self.events["enduring"]
            if start["call"] == call
        ]
        return any(
            start < wipe["since"]
            and wipe["at"] < end
            and all(each["kind"] == "wipe_store" for each in self.faults_near(start, end, worker))
            for start, end, worker in spans
        )

    def is_replaced(self, call):
        """Whether a later send had the right to end this call."""
        key = self._key_of.get(call)
        last = key and self._lined[key][-1]
        return bool(last) and last["rule"] == "replacing" and last["call"] != call

    def faults_near(self, start, end, worker=None):
        """Return the faults that can have cut a run short in this time, on this worker or any."""
        return [
            fault
            for fault in self.events["fault"]
            if fault["kind"] not in _HARMLESS
            and (worker is None or fault["worker"] in (None, worker))
            and fault["since"] - self._lease <= end
            and start <= fault["at"] + 2 * self._lease
        ]


def grouped(records, field):
    groups = collections.defaultdict(list)
    for record in records:
        groups[record.get(field)].append(record)
    return groups


def _runs(events):
    runs = {start["run"]: {**start, "until": None, "how": "cut"} for start in events["start"]}
    for record in events["good"] + events["end"]:
        runs[record["run"]]["until"] = record["at"]
    for record in events["end"] + events["lost"]:
        runs[record["run"]]["how"] = record["event"]
    return sorted(runs.values(), key=lambda run: run["at"])
