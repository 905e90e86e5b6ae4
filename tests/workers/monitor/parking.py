"""Fills a store as a worker's gate would, for tests that need calls but no worker."""

import itertools

from celery_antflow.apps import store_for
from celery_antflow.limits.needs import Need, Plan, in_order
from celery_antflow.store import protocol, records


def mutex(name, family=None):
    return Need("mutex", name, family_name=family)


def semaphore(name, size, key=None, **more):
    return Need("semaphore", name, size, key=key, **more)


class Gate:
    """A worker that consumes the queue `celery`, and starts calls only when `claim` says so."""

    def __init__(self, app, node="w1@test", ttl=600):
        self.store, self.node = store_for(app), node
        self.running = {}
        self._batch = itertools.count(1)
        self.beat(open={"id": node, "ttl": ttl * 1000, "node": node})
        self.exchange(subscription={"routes": [records.route("default", "celery")]})

    def beat(self, **more):
        return "lost" not in self.store.call("beat", {"lease": self.node, "interval": 1e9, **more})

    def exchange(self, *messages, slots=0, **changes):
        batch = protocol.Batch(slots=slots, **changes)
        reply = protocol.exchange(self.store.run, self.node, next(self._batch), batch, messages)
        self.running.update({grant["task_id"]: grant for grant in reply["claims"]})
        return reply

    def enter(self, task_ids, *needs, slots=0, **fields):
        """Enter a call for each letter of a string, or each id of a list."""
        return self.enter_each(dict.fromkeys(task_ids, needs), slots=slots, **fields)

    def enter_each(self, needs_by_id, *, slots=0, queue="celery", name="shop.deploy", **fields):
        calls = [
            {
                "id": f"delivery-{task_id}",
                "task_id": task_id,
                "name": name,
                "route": records.route("default", queue),
                "tags": [records.tag("task", task_id)],
                **records.plan_record(Plan(in_order(needs))),
                **fields,
            }
            for task_id, needs in needs_by_id.items()
        ]
        return self.exchange(*[b"message"] * len(calls), enter=calls, slots=slots)

    def claim(self, slots=100):
        """Return the task ids of the calls that start."""
        return [it["task_id"] for it in self.exchange(slots=slots)["claims"] if "fate" not in it]

    def leave(self, task_id, how="done", **more):
        grant = self.running.pop(task_id)
        self.exchange(leave=[{"id": grant["id"], "token": grant["token"], "how": how, **more}])
