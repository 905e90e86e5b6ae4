"""Takes a pipeline's run through the store's scripts, with the rig's stand-ins for workers.

The steps and their places come from the product's own builder. Only Celery is left out.
"""

import collections
import itertools

from celery import Celery

from celery_antflow import Stage
from celery_antflow.pipeline.definition.builder import build_links, failure_link, stage_records
from celery_antflow.pipeline.definition.item_keys import ItemKeys
from celery_antflow.pipeline.results import stats_of
from celery_antflow.pipeline.step_calls import add_step, place_record
from celery_antflow.store import parts, runs
from tests.store import rig as rig_module

MESSAGE = b"message"
_app = Celery("simulation", set_as_current=False)


def stage(name, workers, tasks=1, **options):
    return Stage(name, workers, [_app.signature("task")] * tasks, **options)


class Simulation:
    """`parts_of(index)` says into how many parts an item splits. `fails(item)` fails a step.

    `ends_early(item)` has a step raise `Done`. Other options are the pipeline's, and its item is
    its own index.
    """

    def __init__(
        self,
        rig,
        stages,
        monkeypatch,
        *,
        parts_of,
        fails=lambda _: False,
        ends_early=lambda _: False,
        **options,
    ):
        monkeypatch.setattr(rig_module, "message_of", lambda call_id: MESSAGE)
        self.rig, self.store, self.stages = rig, rig.store, stages
        self.parts_of, self.fails, self.ends_early = parts_of, fails, ends_early
        self.keys = ItemKeys("p", stages, **options)
        self.steps = [link.step for link in build_links(_app, "p", stages, in_run=True)]
        #: How often each (item, part or None, step's number) has succeeded.
        self.successes = collections.Counter()
        #: By item: the values that each of its joins read.
        self.joined = collections.defaultdict(list)
        #: The run and item of each step that was performed; the item of each `on_failure`.
        self.performed, self.notices = [], []
        self._serial = itertools.count()

    def submit(self, count, run_id="r", first=0):
        """The items are the numbers from `first` on."""
        opening = {"id": run_id, "pipeline": "p", "tag": run_id * 20, "keep": 10**9}
        opening["stages"] = stage_records(self.stages)
        notices = {}
        for number, each in enumerate(self.stages, 1):
            if each.on_failure:
                step, _ = failure_link(_app, each, self._first_step(number))
                notices[f"failure{number}"] = runs.Call(self._call(step, step), MESSAGE)
        runs.fill(self.store, run_id, open={**opening, "held": True}, callbacks=notices)
        entries = (self._entry(index, self.steps[0], first + index) for index in range(count))
        for batch in runs.batches(entries):
            runs.fill(self.store, run_id, batch)
        runs.fill(self.store, run_id, seal=True)

    def stats(self):
        return stats_of(runs.require(self.store, "r").run)

    def outcomes(self):
        pages = runs.read_pages(self.store, "r", "input", [])
        return [outcome for page in pages for outcome, _ in page.outcomes]

    def kept_fields(self):
        """Return the kinds of fields that the run still has for its items."""
        fields = self.store.client.hkeys(self.store.key("run-items:r"))
        return {field.decode().partition(":")[0] for field in fields}

    def holders(self, kind, name):
        return self.store.client.zcard(self.store.key(f"holders:{kind}:p/{name}"))

    def perform(self, worker, call_id):
        """Do what the process that runs the call would, short of leaving."""
        item = self.rig.record(call_id)["item"]
        if "staged" in item:
            return
        step = self.steps[item["step"] - 1]
        owner = {"id": call_id, "token": worker.running[call_id]["token"]}
        index, part = self.position_of(item)
        if "failure" in item:
            assert runs.read_item(self.store, call_id).number == index
            self.notices.append(index)
            runs.report_step(self.store, owner, {"succeeded": True}, b"", b"")
            return
        self.performed.append((item.get("part", item)["run"], index))
        if self.fails(item):
            error = {"type": "ValueError", "message": f"{index}/{part}"}
            runs.report_step(self.store, owner, {"error": error}, b"", b"")
            return
        self.successes[index, part, step.number] += 1
        following = self.steps[step.number] if step.number < len(self.steps) else None
        if step.role == "task" and self.ends_early(item):
            following = None
        if step.role == "join":
            self.joined[index].append(self._values(call_id))
        if step.role == "split" and following and following.of_parts:
            self._split(owner, step, self.parts_of(index))
        elif following and following.role != "join":
            runs.report_step(self.store, owner, {"call": self._call(following, step)}, MESSAGE, b"")
        else:
            runs.report_step(
                self.store, owner, {"succeeded": True}, b"", f"{index}/{part}".encode()
            )

    def finish(self, worker, call_id):
        self.perform(worker, call_id)
        worker.finish(call_id)

    def finish_all(self):
        self.rig.settle()
        while busy := [worker for worker in self.rig.processes if worker.running]:
            for worker in busy:
                call_ids = list(worker.running)
                for call_id in call_ids:
                    self.perform(worker, call_id)
                worker.finish(*call_ids)
            self.rig.settle()

    def retry_failed(self):
        for outcome in self.outcomes():
            if outcome["state"] != "failed":
                continue
            index, after = outcome["index"], outcome["number"]
            if "split" in outcome:
                failures = enumerate(parts.failed_parts(self.store, "r", outcome["split"]), 1)
                again = [
                    self._part(position, failure["part"], self._first_step(failure["stage"]), None)
                    for position, (failure, _) in failures
                ]
                assert parts.store_parts(self.store, again, run="r", index=index, after=after)
                entry = runs.Entry(index)
            else:
                entry = self._entry(index, self._first_step(outcome["stage"]))
            entry.after = after
            runs.fill(self.store, "r", [entry])

    @staticmethod
    def position_of(item):
        """Return the index of the call's item, and the number of its part or None."""
        if part := item.get("part"):
            return int(part["split"].partition(".")[2]), part["number"]
        return item["index"], None

    def _split(self, owner, step, count):
        first = self.steps[step.number]
        join = next(later for later in self.steps[step.number :] if later.role == "join")
        unstored = (self._part(n, n, first, step) for n in range(1, count + 1))
        for page in runs.batches(unstored):
            parts.store_parts(self.store, page, count=count, **owner)
        needs = [place_record(need) for need in step.places]
        opening = {"count": count, "join": self._call(join, step), "needs": needs}
        runs.report_step(self.store, owner, {"split": opening}, MESSAGE, b"")

    def _values(self, call_id):
        values = []
        while True:
            page = parts.read_values(self.store, call_id, len(values) + 1)
            values += [payload.decode() for payload in page.payloads]
            if len(values) >= page.total:
                return values

    def _first_step(self, stage_number):
        tasks = (step for step in self.steps if step.role == "task")
        return next(step for step in tasks if step.stage_number == stage_number)

    def _entry(self, index, step, item=None):
        call = self._call(step, None)
        if keys := self.keys.record(self.keys.plan(index if item is None else item)):
            call["item"]["keys"] = keys
        return runs.Entry(index, call=call, message=MESSAGE)

    def _part(self, position, number, step, after):
        return parts.Part(position, number, runs.Call(self._call(step, after), MESSAGE))

    def _call(self, step, after):
        record = rig_module.call(f"c{next(self._serial)}", acks_late=True)
        add_step(record, step, after)
        return record
