"""Tasks that each have several policies at once. Every run logs a span named `work`."""

import asyncio
import os
import signal

from celery_antflow import (
    Batch,
    Fair,
    Pipeline,
    Stage,
    Unique,
    limited_task,
)
from tests.harness import latch, make_app, mark, span

app = make_app()

PAIRS = Batch(2, max_wait=0.2)


def define(name, **options):
    """A task that waits at `wait_for`, retries until its attempt `attempts`, and needs `mended`."""

    @limited_task(app=app, name=name, bind=True, max_retries=None, **options)
    def work(self, key, value=0, attempts=1, wait_for=None, mended=None, pause=0):
        with span("work", key=key, value=value, attempt=self.request.retries + 1) as ending:
            if wait_for:
                latch(wait_for).wait()
            ending["completed"] = True
        if self.request.retries + 1 < attempts:
            raise self.retry(countdown=pause)
        if mended and not latch(mended).is_open:
            raise KeyError(value)
        return value

    return work


ordered = define("ordered", mutex="o-{key}", ordered=True, concurrency=8, acks_late=True)
ordered_narrowly = define("ordered_narrowly", mutex="n-{key}", ordered=True, concurrency=2)
ordered_once = define(
    "ordered_once", mutex="oo-{key}", ordered=True, unique=Unique("{key}-{value}", period=100)
)
unique = define("unique", unique=Unique("{key}"))
remembered = define("remembered", unique=Unique("{key}", period=100))
latest = define("latest", mutex="l-{key}", on_conflict="latest")
replacing = define("replacing", mutex="r-{key}", on_conflict="replace")
replacing_late = define(
    "replacing_late",
    mutex="rl-{key}",
    on_conflict="replace",
    acks_late=True,
    reject_on_worker_lost=True,
)


@limited_task(app=app, batch=PAIRS)
def double(n, mended=None):
    mark("batch", ns=n)
    broken = [name and not latch(name).is_open for name in mended]
    return [KeyError(each) if bad else 2 * each for each, bad in zip(n, broken, strict=True)]


@limited_task(app=app, batch=PAIRS, bind=True)
async def retrying(self, n):
    await asyncio.sleep(0)
    if not self.request.retries:
        raise self.retry(countdown=0)
    return n


@limited_task(app=app, batch=Batch(4, max_wait=0.2), fair=Fair("{tenant}"), concurrency=1)
def shared(tenant, wait_for=None):
    with span("batch", tenants=tenant):
        if wait_for[0]:
            latch(wait_for[0]).wait()
    return tenant


@app.task
def total(values):
    return sum(values)


@app.task
def split(document):
    return [{**document, "part": n} for n in range(document["parts"])]


@limited_task(app=app, batch=Batch(4, max_wait=0.2))
def embed(part):
    with span("batch", parts=part):
        for name in {each.get("wait_for") for each in part} - {None}:
            latch(name).wait()
    return [KeyError("bad") if each.get("bad") == each["part"] else each for each in part]


@app.task
def save(parts):
    good = [part for part in parts if not isinstance(part, Exception)]
    mark("save", id=good[0]["id"], version=good[0]["version"])
    return [repr(part) if isinstance(part, Exception) else part["part"] for part in parts]


def ingestion(on_conflict):
    stages = [
        Stage("split", 2, [split], fan_out=True),
        Stage("embed", 8, [embed]),
        Stage("save", 2, [save], join=True, allow_failed_parts=True),
    ]
    return Pipeline(
        stages, fair=Fair("{item[tenant]}"), mutex="doc-{item[id]}", on_conflict=on_conflict
    )


@limited_task(app=app, mutex="step-{item[key]}", ordered=True, bind=True)
def ordered_step(self, item):
    mark("work", value=item["value"])
    if item.get("retries") and not self.request.retries:
        raise self.retry(countdown=0.5)
    if item.get("fails") and not latch("failed").is_open:
        latch("failed").open()
        raise KeyError
    return item["value"]


@limited_task(app=app, batch=PAIRS, soft_time_limit=0.5)
async def slow_async(n):
    await asyncio.sleep(100)


@limited_task(app=app, batch=Batch(4, max_wait=1), acks_late=True)
def poisonous(n):
    if 0 in n:
        os.kill(os.getpid(), signal.SIGKILL)
    return n


@limited_task(app=app, mutex="slow-{key}", on_conflict="latest", bind=True)
def slow_to_end(self, key, retries=False):
    """Celery stores RETRY only after `end` opens, long after it has sent the retry."""
    mark("work", key=key)
    if retries:
        latch("retry").wait()
        try:
            raise self.retry(countdown=0)
        finally:
            mark("sent")
            latch("end").wait()
