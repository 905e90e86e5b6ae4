"""Sends a seeded mix of calls and pipeline items, and writes down how each one ended."""

import contextlib
import itertools
import time

import pytest
from celery import states
from kombu import Producer
from kombu.exceptions import OperationalError

from celery_antflow import StoreUnavailable, control
from tests.chaos import journal
from tests.chaos.checker.keys import IN_ORDER
from tests.chaos.checker.merges import MOST_CALLS
from tests.chaos.machines import DEFAULT_QUEUE, PREFORK_QUEUE

ITEMS_IN_A_RUN = 20
PAGES_OF_DOCUMENTS = (0, 1, 2, 3, 5, 20)
SENDS_FOR_EACH_RUN = 400
LARGE_BYTES = 2_000_000

#: How often each task is called, relative to the others.
_WEIGHTS = {
    "late_mutex": 16,
    "early_mutex": 16,
    "per_call_mutex": 8,
    "counted": 14,
    "weighed": 14,
    "heavy": 5,
    "throttled": 5,
    "snoozing": 4,
    "retrying": 3,
    "block": 2,
    "async_mutex": 5,
    "async_snoozing": 3,
    "async_block": 2,
    "poison": 0.3,
    "late_by_broker": 6,
    "early_to_store": 6,
    "unique": 6,
    "unique_until_started": 6,
    "debounced": 6,
    "remembered": 3,
    "resent": 1,
    "ordered": 8,
    "replacing": 4,
    "failing": 1,
    "fair_alone": 4,
    "fair_at_db": 4,
}
TASKS = (*_WEIGHTS, "long", "large", "documents")


class Load:
    def __init__(self, site, random, lease, without=()):
        self._site, self._random, self._lease = site, random, lease
        self._without = without
        self._runs = []
        self._known_calls = set()
        #: Ids of the calls that have no final state yet.
        self.open_calls = {}
        #: The same, for those that were open when the store was wiped, and so may never end.
        self.doubtful_calls = {}
        self._failed_calls = set()
        self.sends = 0
        # The results are read in bulk, so the backend need not subscribe to each.
        site.app.backend.on_task_call = lambda producer, task_id: None
        self._patch = pytest.MonkeyPatch()
        self._published = _note_publishing(self._patch)

    def close(self):
        self._patch.undo()

    def send(self):
        """Make the next send, and now and then submit the pipelines' runs."""
        if self.sends % SENDS_FOR_EACH_RUN == 0:
            self._submit_runs()
        name, key, seconds, kwargs = self._next_call()
        if name in MOST_CALLS:
            self._send_merged(name, f"{name}-{key % 4}", seconds)
        elif name in IN_ORDER:
            self._send_in_order(name, f"{name}-{key % 3}", seconds)
        elif name == "resent":
            self._revoke_and_send(f"{name}-{self.sends}", seconds)
        else:
            options = {"mutex": str(key)} if name == "per_call_mutex" else {}
            call = f"{name}-{self.sends}"
            self.send_call(name, (key, seconds), kwargs, self._queue(name), task_id=call, **options)
        self.sends += 1

    def _next_call(self):
        random = self._random
        names = [name for name in _WEIGHTS if name not in self._without]
        name = random.choices(names, [_WEIGHTS[name] for name in names])[0]
        key, seconds = random.randrange(12), random.choice([0, 0, 0.002, 0.01, 0.03])
        # A fault seldom meets a short call while it runs.
        if random.random() < 0.02:
            seconds = 0.6
        # Only a call that outlasts a lease depends on renewal.
        if self.sends % 4000 in (0, 1) and "long" not in self._without:
            return "long", key, 1.6 * self._lease, {}
        # Large messages come in a burst, so that several meet in one exchange with the store.
        if 1000 <= self.sends % 4000 < 1012 and "large" not in self._without:
            name = (
                "late_by_broker" if self.sends % 3 == 0 and "late_by_broker" in names else "large"
            )
            return name, key, 0, {"padding": str(key % 10) * LARGE_BYTES}
        # Short calls overlap only by chance, so a burst of slow ones fills each counting limit.
        if 500 <= self.sends % 2000 < 524:
            filler = "counted" if self.sends % 2 else "weighed"
            if filler in names:
                # Keys 0, 3, 6 and 9 cost one unit of `db`, so that they can fill it exactly.
                return filler, self.sends // 2 % 4 * 3, 0.6, {}
        return name, key, seconds, {}

    def _queue(self, name):
        # On any other pool than prefork, a call that killed its process would kill the worker.
        return PREFORK_QUEUE if name == "poison" or self._random.random() < 0.2 else DEFAULT_QUEUE

    def _send_merged(self, rule, key, seconds):
        since = time.monotonic()
        call = self.send_call(rule, (key, seconds, self.sends), {}, DEFAULT_QUEUE)
        journal.write("asked", call=call, rule=rule, key=key, number=self.sends, since=since)

    def _send_in_order(self, rule, key, seconds):
        options = {"task_id": f"{rule}-{self.sends}", "priority": self._random.choice([0, 3, 9])}
        # An ordered call is refused while the store is away, and nothing is promised of it then.
        with contextlib.suppress(StoreUnavailable):
            arguments = key, seconds, self.sends
            call = self.send_call(rule, arguments, {}, self._queue(rule), **options)
            journal.write("lined", call=call, rule=rule, key=key, number=self.sends)

    def _revoke_and_send(self, key, seconds):
        since, arguments = time.monotonic(), ("resent", (key, seconds), {}, DEFAULT_QUEUE)
        revoked = self.send_call(*arguments, countdown=self._lease)
        with contextlib.suppress(OperationalError, *self._site.app.connection().connection_errors):
            self._site.app.AsyncResult(revoked).revoke()
        journal.write("resent", call=self.send_call(*arguments), revoked=revoked, since=since)

    def send_call(self, name, args, kwargs, queue, **options):
        """Return the id of the call, which may be that of an earlier one. Any thread may send."""
        task, since = getattr(self._site.tasks, name), time.monotonic()
        call = task.apply_async(args, kwargs, queue=queue, **options).id
        if call not in self._known_calls:
            self._known_calls.add(call)
            journal.write(
                "sent",
                call=call,
                late=task.acks_late,
                queue=queue,
                since=since,
                by_broker=call in self._published,
                max_deliveries=task.max_deliveries if name in ("poison", "worker_killer") else None,
                rule=name if name in (*MOST_CALLS, *IN_ORDER, "resent") else None,
            )
            self.open_calls[call] = None
        return call

    def _submit_runs(self):
        run_id = f"run-{len(self._runs)}"
        items = [f"{run_id}.{n}" for n in range(ITEMS_IN_A_RUN)]
        self._submit(self._site.tasks.pipeline, items, run_id)
        for item in items:
            journal.write("item", call=item, steps=[f"{item}/fetch", f"{item}/digest"], value=item)
        if "documents" in self._without:
            return
        run_id = f"run-{len(self._runs)}"
        documents = [[f"{run_id}.{n}", count] for n, count in enumerate(PAGES_OF_DOCUMENTS)]
        self._submit(self._site.tasks.documents, documents, run_id)
        for name, count in documents:
            pages = [f"{name}/{n}" for n in range(count)]
            steps = [f"{name}/split", *pages, *([f"{name}/bind"] if pages else [])]
            journal.write("item", call=name, steps=steps, value=[page.upper() for page in pages])

    def _submit(self, pipeline, items, run_id):
        self._runs.append(_patiently(lambda: pipeline.submit(items, run_id=run_id)))

    def collect(self):
        """Note the calls that have ended. One that was meant to fail is mended and sent again."""
        backend = self._site.app.backend
        calls = list(itertools.islice(self.open_calls | self.doubtful_calls, 5000))
        stored = backend.mget([backend.get_key_for_task(call) for call in calls]) if calls else []
        failed = []
        for call, encoded in zip(calls, stored, strict=True):
            meta = backend.decode(encoded) if encoded else {"status": states.PENDING}
            if meta["status"] == states.FAILURE and "not mended" in str(meta["result"]):
                failed.append(call)
            elif meta["status"] in states.READY_STATES:
                journal.write("outcome", call=call, state=meta["status"], error=str(meta["result"]))
                self.open_calls.pop(call, None)
                self.doubtful_calls.pop(call, None)
        with contextlib.suppress(StoreUnavailable, OperationalError):
            for call in failed:
                self._send_again(call)

    def _send_again(self, call):
        if call not in self._failed_calls:
            self._failed_calls.add(call)
            journal.write("failed", call=call)
            journal.mark(f"{call} is mended").touch()
        # The result comes a moment before the store has the failure, so this may find nothing yet.
        control.retry_failed(call, app=self._site.app)

    def expect_losses(self):
        """The store is about to be wiped, with all that waits in it."""
        self.open_runs()
        self._runs = [None] * len(self._runs)
        self.doubtful_calls |= self.open_calls
        self.open_calls.clear()

    def expect_again(self, is_safe):
        for call in list(filter(is_safe, self.doubtful_calls)):
            self.open_calls[call] = self.doubtful_calls.pop(call)

    def open_runs(self):
        """Note the items of the runs that have ended, and return how many runs have not."""
        for index, run in enumerate(self._runs):
            if run and _patiently(run.stats).is_done:
                for result in _patiently(lambda run=run: run.results(timeout=60)):
                    journal.write(
                        "outcome",
                        call=f"{run.id}.{result.index}",
                        state=states.SUCCESS if result.is_success else states.FAILURE,
                        error=repr(result.error),
                        value=result.value,
                    )
                self._runs[index] = None
        return sum(run is not None for run in self._runs)


def _note_publishing(patch):
    """Return a set that collects the ids of the calls that this process gives to the broker.

    Celery's publish signals cannot tell, since they fire for a send to the store too.
    """
    published, publish = set(), Producer._publish

    def note(producer, body, priority, content_type, encoding, headers, *args, **kwargs):
        published.add(headers.get("id"))
        return publish(producer, body, priority, content_type, encoding, headers, *args, **kwargs)

    patch.setattr(Producer, "_publish", note)
    return published


def _patiently(action):
    for _ in range(300):
        try:
            return action()
        except StoreUnavailable:
            time.sleep(0.2)
    return action()
