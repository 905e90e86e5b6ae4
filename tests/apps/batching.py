"""Tasks with `batch=`. Each run of a function logs a span named `batch`."""

import asyncio
import os
import signal

from celery import Task

from celery_antflow import Batch, Pipeline, RateLimit, Snooze, Stage, limited_task
from tests.harness import latch, make_app, mark, span

app = make_app()

SIZE = 4
# Only a full batch starts within a test's time.
FULL = Batch(SIZE, max_wait=100)


class Handled(Task):
    def on_success(self, value, task_id, args, kwargs):
        mark("handler", of=task_id, value=value)

    def on_failure(self, error, task_id, args, kwargs, einfo):
        mark("handler", of=task_id, value=repr(error))


def doubled(numbers):
    return [KeyError(n) if n < 0 else 2 * n for n in numbers]


@limited_task(app=app, batch=FULL, concurrency=1, base=Handled, track_started=True)
def double(n, wait=None):
    with span("batch", ns=n) as ending:
        if wait[0]:
            latch(wait[0]).wait()
        ending["completed"] = True
    return doubled(n)


if not os.environ.get("NO_COROUTINES"):

    @limited_task(app=app, batch=FULL, bind=True, base=Handled)
    async def double_async(self, n):
        with span("batch", ns=n):
            await asyncio.sleep(0)
        return doubled(n)


@limited_task(app=app, batch=Batch(SIZE, max_wait=0.5), autoretry_for=[KeyError], bind=True)
def flaky(self, n, how):
    with span("batch", ns=n):
        if self.request.retries or self.request.snoozes:
            return n
    if how[0] == "retry":
        raise self.retry(countdown=0)
    if how[0] == "snooze":
        raise Snooze(0)
    if how[0] == "raise":
        raise KeyError
    return [KeyError() if each == 0 else each for each in n]


flaky.default_retry_delay = 0


@limited_task(app=app, batch=FULL, acks_late=True, reject_on_worker_lost=True, max_deliveries=5)
def poisonous(n):
    if 0 in n:
        os.kill(os.getpid(), signal.SIGKILL)
    return n


class Stuck(Task):
    def on_success(self, value, task_id, args, kwargs):
        if value == 1:
            latch("never").wait()


@limited_task(app=app, batch=FULL, base=Stuck, time_limit=2)
def stuck_in_a_handler(n):
    return n


@limited_task(app=app, concurrency=1)
def single():
    pass


@app.task
def total(values):
    return sum(values)


@app.task
def negate(value):
    return -value


pipeline = Pipeline(stages=[Stage("double", SIZE, [double]), Stage("negate", 2, [negate])])

REQUESTS, TOKENS = (int(os.environ.get(name, "10")) for name in ("REQUESTS", "TOKENS"))


def tokens_in(text):
    return len(text) // 4


@limited_task(
    app=app,
    batch=Batch(64, max_wait=2),
    throttle=[
        RateLimit("requests", REQUESTS, per=1),
        RateLimit("tokens", TOKENS, per=1).cost(tokens_in),
    ],
    ignore_result=True,
)
def embed(text):
    mark("batch", texts=text, tokens=sum(map(tokens_in, text)))
