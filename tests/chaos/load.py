"""Sends a seeded mix of calls and pipeline items, and writes down how each one ended."""

import itertools
import time

from celery import states

from celery_antflow import StoreUnavailable
from tests.chaos import journal

ITEMS_IN_A_RUN = 20
CALLS_FOR_EACH_RUN = 400

#: How often each task is called, relative to the others.
_WEIGHTS = {
    "late_mutex": 20,
    "early_mutex": 20,
    "per_call_mutex": 8,
    "counted": 16,
    "weighed": 16,
    "heavy": 5,
    "throttled": 5,
    "snoozing": 4,
    "retrying": 3,
    "block": 3,
}


class Load:
    def __init__(self, site, random, lease):
        self._site, self._random, self._lease = site, random, lease
        self._runs = []
        #: Ids of the calls that have no final state yet.
        self.open_calls = {}
        self.sent = 0
        # The results are read in bulk, so the backend need not subscribe to each.
        site.app.backend.on_task_call = lambda producer, task_id: None

    def send(self):
        """Send the next call, and now and then a pipeline's run."""
        random = self._random
        name = random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]
        key, seconds = random.randrange(12), random.choice([0, 0, 0.002, 0.01, 0.03])
        # A fault seldom meets a short call while it runs.
        if random.random() < 0.02:
            seconds = 0.6
        # Only a call that outlasts a lease depends on renewal.
        if self.sent % 4000 in (0, 1):
            name, seconds = "long", 1.6 * self._lease
        task = getattr(self._site.tasks, name)
        call = f"{name}-{self.sent}"
        options = {"mutex": str(key)} if name == "per_call_mutex" else {}
        task.apply_async((key, seconds), task_id=call, **options)
        journal.write("sent", call=call, late=task.acks_late)
        self.open_calls[call] = None
        self.sent += 1

    def submit_run(self):
        run_id = f"run-{len(self._runs)}"
        items = [f"{run_id}.{n}" for n in range(ITEMS_IN_A_RUN)]
        pipeline = self._site.tasks.pipeline
        self._runs.append(_patiently(lambda: pipeline.submit(items, run_id=run_id)))
        for item in items:
            journal.write("item", call=item)

    def collect(self):
        """Note the calls that have ended."""
        backend = self._site.app.backend
        calls = list(itertools.islice(self.open_calls, 5000))
        stored = backend.mget([backend.get_key_for_task(call) for call in calls]) if calls else []
        for call, encoded in zip(calls, stored, strict=True):
            meta = backend.decode(encoded) if encoded else {"status": states.PENDING}
            if meta["status"] in states.READY_STATES:
                journal.write("outcome", call=call, state=meta["status"], error=str(meta["result"]))
                del self.open_calls[call]

    def open_runs(self):
        """Note the items of the runs that have ended, and return how many runs have not."""
        for index, run in enumerate(self._runs):
            if run and _patiently(run.stats).is_done:
                for result in run.results(timeout=60):
                    state = states.SUCCESS if result.is_success else states.FAILURE
                    journal.write(
                        "outcome", call=result.item, state=state, error=repr(result.error)
                    )
                self._runs[index] = None
        return sum(run is not None for run in self._runs)


def _patiently(action):
    for _ in range(300):
        try:
            return action()
        except StoreUnavailable:
            time.sleep(0.2)
    return action()
