"""The journal's records, arranged for the rules to read."""

import collections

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
