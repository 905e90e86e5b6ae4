"""Tasks for the tests of faults and of set-ups. Each logs a span named `work`."""

import os
import time

from celery.exceptions import Ignore, Reject

from celery_antflow import (
    Pipeline,
    Semaphore,
    Snooze,
    Stage,
    current_permit,
    limited_task,
    mutex,
)
from tests.harness import latch, make_app, mark, span, wait_until

app = make_app()

if app.conf.task_serializer == "auth":
    app.setup_security()

tenant = Semaphore("tenant", 1, key="{key}")


def work(n, wait=None, **fields):
    """Hold at the latch of the name `wait`, or for that many seconds."""
    permit = current_permit()
    with span("work", n=n, token=permit and permit.token, **fields) as ending:
        if isinstance(wait, str):
            latch(wait).wait()
        else:
            time.sleep(wait or 0)
        # A call that is ended from outside never gets here.
        ending.update(completed=True, lost=permit and permit.lost)
    return n


@app.task
def plain(n, wait=None):
    with span("plain", n=n):
        if wait:
            latch(wait).wait()
    return n


@limited_task(app=app, mutex="m")
def early(n, wait=None):
    return work(n, wait)


@limited_task(app=app, mutex="m", acks_late=True)
def late(n, wait=None):
    return work(n, wait)


@limited_task(app=app, concurrency=2)
def pair(n, wait=None):
    return work(n, wait)


@limited_task(app=app, concurrency=100)
def wide(n, wait=None):
    return work(n, wait)


@limited_task(app=app, mutex="{key}")
def named(n, key, wait=None):
    return work(n, wait, key=key)


@limited_task(app=app, semaphore=tenant)
def keyed(n, key, wait=None):
    return work(n, wait, key=key)


@limited_task(app=app, mutex="m")
def snoozer(n):
    work(n)
    if not snoozer.request.snoozes:
        raise Snooze(0.1)
    return n


@app.task
def block(n, wait=None):
    with mutex("m"), span("work", n=n):
        if wait:
            latch(wait).wait()
    return n


@limited_task(app=app, mutex="m", bind=True)
def describe(self, *fields):
    return {field: getattr(self.request, field, None) for field in fields}


@limited_task(app=app, mutex="m")
def echo(value):
    return repr(value)


@limited_task(app=app, mutex="m")
def fail():
    raise KeyError("on purpose")


@limited_task(app=app, concurrency=100, bind=True, acks_late=True)
def ending(self, how):
    work(how)
    if how == "retry" and not self.request.retries:
        raise self.retry(countdown=0)
    errors = {"raise": KeyError(), "reject": Reject(), "ignore": Ignore(), "snooze": Snooze(100)}
    if how in errors:
        raise errors[how]


@limited_task(app=app, mutex="m", send_to="store")
def stored(n):
    return work(n)


@limited_task(app=app, concurrency=100, keep_failed=0)
def forgettable():
    raise KeyError("on purpose")


@limited_task(app=app, mutex="m", wait_timeout=0.1)
def impatient():
    pass


@limited_task(app=app, mutex="m", unique=True)
def once(n):
    return n


@limited_task(app=app, mutex="m", on_conflict="replace", acks_late=True)
def replacing(n, wait=None):
    try:
        return work(n, wait)
    finally:
        with span("clean-up"):
            latch("clean-up").wait()


@limited_task(app=app, mutex="m", on_conflict="replace")
def yielding(n):
    with span("work", n=n):
        wait_until(lambda: n or current_permit().lost)
    return n


@limited_task(app=app, mutex="spared", on_lease_lost="continue")
def spared(n, wait=None):
    return work(n, wait)


@limited_task(app=app, concurrency=100, on_lease_lost="stop", acks_late=True)
def cautious(n, wait=None):
    return work(n, wait)


@limited_task(app=app, concurrency=100, bind=True)
def polling(self, n, wait=None):
    work(n, wait)
    if not self.request.snoozes:
        raise Snooze(0)
    return n


@app.task
def collect(values):
    mark("collect")
    return values


@app.task
def errback(request, error, traceback):
    mark("errback", failed=request.id, error=type(error).__name__)


@limited_task(app=app, mutex="m", rate_limit="30/m")
def paced(n):
    return work(n)


if not os.environ.get("OLD_DEPLOY"):

    @limited_task(app=app, mutex="m")
    def added(n):
        return work(n)


def rolling(n, wait=None):
    return work(n, wait)


# What each deploy declares: a number, or nothing once the limit has been removed.
if size := os.environ.get("ROLLING_LIMIT"):
    rolling = limited_task(app=app, concurrency=int(size))(rolling)
else:
    rolling = app.task(rolling)


def first(n):
    with span("first", n=n):
        time.sleep(0.05)
    return n + 100


def second(n):
    with span("second", n=n):
        time.sleep(0.1)
    return n * 2


pipeline = Pipeline(
    stages=[
        Stage("first", workers=1, tasks=[first]),
        Stage("second", workers=2, tasks=[second], pull=True),
    ]
)
