"""Tasks from which the tests build pipelines. Workers need not know the pipelines themselves."""

import asyncio
import os
import signal
import time

from celery import chain, group
from celery.exceptions import Ignore, Reject

from celery_antflow import (
    Batch,
    Done,
    Fair,
    Pipeline,
    Snooze,
    Stage,
    concurrency_limit,
    limited_task,
    rate_limit,
)
from tests.harness import latch, make_app, mark, span
from tests.harness.apps import WORKER_VARIABLE, current_directory

app = make_app()


def count(key):
    """Return how often this key has been counted in this test, this time included."""
    with (current_directory() / f"count-{key}").open("ab", buffering=0) as file:
        file.write(b".")
        return file.tell()


@app.task
def step(n, name="step", seconds=0, wait_for=None):
    with span(name, n=n):
        time.sleep(seconds)
        if wait_for:
            latch(wait_for).wait()
    return n


@app.task
def upload(n):
    with span("upload", n=n):
        time.sleep(0.03)
    return n


@app.task(bind=True, acks_late=True)
def watch(self, n, until="go"):
    if not self.request.snoozes:
        mark("watching", n=n)
    if not latch(until).is_open:
        raise Snooze(0.3)
    mark("watched", n=n)
    return n


@app.task
def add(n, amount=1):
    return n + amount


@app.task(ignore_result=True)
def repeat(text, times):
    return text * times


@app.task
def count_to(n):
    return list(range(n))


@app.task
def total(numbers):
    return sum(numbers)


@app.task
def slower_for_earlier(n):
    time.sleep(max(0, 2 - n) * 0.05)
    return n


@app.task
def constant():
    return "constant"


@app.task(ignore_result=True)
def unserializable(n):
    return object()


class Refused(Exception):
    pass


@app.task
def flaky(n, times, only=None):
    mark("flaky", n=n)
    if only in (None, n) and count(f"flaky-{n}") <= times:
        raise Refused("no", n)
    return n


@app.task(bind=True, max_retries=2)
def retrying(self, n, times, countdown=0.05):
    mark("retrying", n=n, retries=self.request.retries)
    if count(f"retrying-{n}") <= times:
        raise self.retry(exc=Refused("again"), countdown=countdown)
    return n


@limited_task(app=app, bind=True)
async def retrying_async(self, n):
    await asyncio.sleep(0)
    mark("retrying", n=n)
    if not self.request.retries:
        raise self.retry(countdown=0.05)
    return n


@app.task(bind=True)
def misbehave(self, how, times=1000):
    mark("misbehave", how=how)
    if count(f"misbehave-{how}") > times:
        return how
    if how == "raise":
        raise Refused(how)
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        latch("never").wait()
    if how == "ignore":
        raise Ignore
    if how == "reject":
        raise Reject("no", requeue=False)
    if how == "stop":
        self.request.chain = None
    return how


@app.task(bind=True, retry_on_worker_lost=True, max_retries=2, default_retry_delay=0.2)
def dying(self, times):
    mark("dying", n=times, retries=self.request.retries)
    if self.request.retries < times:
        os.kill(os.getpid(), signal.SIGKILL)
    return times


@app.task(acks_late=True, reject_on_worker_lost=True, max_deliveries=2)
def poisoned(n, victim="process"):
    mark("poisoned", n=n)
    if n == 1 and not latch("antidote").is_open:
        if victim == "worker":
            os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    return n


@app.task(bind=True)
def replacing(self, n, by):
    replacements = {
        "task": add.s(n, 100),
        "chain": chain(step.s(n, name="part"), add.s(100), add.s(1000)),
        "group": group(add.s(n), add.s(n)),
    }
    return self.replace(replacements[by])


@app.task(bind=True)
def reporting(self, n, then):
    if self.request.snoozes:
        return n
    mark("reporting", then=then)
    self.update_state(state="PROGRESS")
    if then == "snooze":
        raise Snooze(0.01)
    return self.replace(add.s(n, 0)) if then == "replace" else n


@app.task(bind=True)
def parent(self, n):
    step.apply_async((n,), {"name": "child"}, headers=self.request.headers)
    return n


@app.task
def calling(n):
    with concurrency_limit(), span("call", n=n):
        latch().wait()
    return n


@app.task
def paying(n):
    with rate_limit():
        mark("paid", n=n)
    return n


@limited_task(app=app, mutex="one", on_conflict="skip")
def skipping(n):
    return n


@limited_task(app=app, concurrency=1)
def alone(n):
    with span("alone", n=n):
        time.sleep(0.03)
    return n


if WORKER_VARIABLE in os.environ:

    @limited_task(app=app, name="only.on.workers", mutex="remote")
    def remote(n):
        with span("remote", n=n):
            time.sleep(0.03)
        return n


@app.task(rate_limit="5/s")
def rationed(n):
    mark("rationed", n=n)
    return n


@limited_task(app=app, concurrency=1)
def one_for_each_group(n):
    with span("grouped", n=n):
        latch().wait()
    return n


@limited_task(app=app, mutex="busy", wait_timeout=0.3)
def impatient(n):
    return n


@app.task
def nested(n):
    return Pipeline([Stage("inner", workers=1, tasks=[add])]).run([n])[0].value


def _key(n):
    if not latch("keys").is_open and n == 1:
        raise KeyError(n)
    return f"key-{n}"


@limited_task(app=app, mutex=_key)
def keyed(n):
    return n


@app.task
def note(value):
    mark("note", value=value)


def double(n):
    return n * 2


async def negate(n):
    await asyncio.sleep(0)
    return -n


functions = Stage("functions", workers=3, tasks=[double, negate])


@app.task(autoretry_for=(Exception,))
def done_if_odd(n):
    if (sum(n) if isinstance(n, list) else n) % 2:
        raise Done("odd")
    return n


@app.task(bind=True)
def cutting(self, n):
    if self.request.chain and n % 2:
        self.request.chain = None
    return n


@app.task
def subtract(a, b=0):
    return a - b


@app.task
def flaky_pair(a, b):
    if count(f"pair-{a}") == 1:
        raise Refused(a, b)
    return [a, b]


@app.task(bind=True)
def kinds(self, values):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return [
        [type(each).__name__, *each.args] if isinstance(each, Exception) else each
        for each in values
    ]


@app.task
def parts_of(item):
    mark("split", id=item["id"], version=item.get("version"))
    return [{**item, "part": n} for n in range(item["parts"])]


@app.task
def work_on(item, name="work"):
    with span(name, **item):
        if "wait_for" in item:
            latch(item["wait_for"]).wait()
        if "fails" in item and not latch(item["fails"]).is_open:
            raise Refused(item["id"])
    return item


@limited_task(app=app, fair=Fair("{item[tenant]}"))
def fairly(item):
    return work_on(item)


@limited_task(app=app, batch=Batch(3, max_wait=0.2))
def in_batches(numbers):
    mark("batch", numbers=numbers)
    return [{1: Done("odd"), 2: Refused(2)}.get(n, n + 10) for n in numbers]


@limited_task(app=app, mutex="doc-{item[id]}")
def locking(item):
    return work_on(item)


def is_odd(n):
    return n % 2


def succeeded(item_id, value, fields):
    mark("callback", kind="success", id=item_id, value=value, fields=fields)


async def failed(item_id, error, fields):
    mark("callback", kind="failure", id=item_id, value=type(error).__name__, fields=fields)


def skipped(item_id, value, fields):
    mark("callback", kind="skip", id=item_id, value=value, fields=fields)
    raise Refused("An error in a callback is only logged.")


# Workers know a stage's functions once they have seen them in a stage.
callbacks = {"on_success": succeeded, "on_failure": failed, "on_skip": skipped}
Stage("known", 1, [add], skip_if=is_odd, **callbacks)
with_lambda = Pipeline([Stage("lambda", 1, [add], skip_if=lambda n: n > 0)])
