"""Tasks whose calls go straight to the store."""

import os
import signal

from celery_antflow import Debounce, Snooze, Unique, limited_task
from tests.harness import latch, make_app, span

app = make_app()

if app.conf.task_serializer == "auth":
    app.setup_security()


def work(key, value=None, wait=None):
    """Hold at the latch of the name `wait`, if any."""
    with span("work", key=key, value=value):
        if wait:
            latch(wait).wait()
    return value


@app.task
def plain(value):
    return value


@limited_task(app=app, mutex="m-{key}")
def direct(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, mutex="m-{key}", send_to="broker")
def brokered(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, mutex="m-{key}", on_conflict="skip", send_to="store")
def skipping(key, value=None):
    return work(key, value)


@limited_task(app=app, mutex="m-{key}", wait_timeout=0.1, send_to="store")
def impatient(key):
    return work(key)


@limited_task(app=app, concurrency=2, send_to="store")
def pair(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, send_to="store", bind=True)
def describe(self, value):
    request = self.request
    return [value, request.delivery_info["routing_key"], request.headers.get("colour")]


@limited_task(app=app, unique=True)
def by_arguments(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, unique="{key}")
def unique(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, unique=Unique("{key}", until="started"))
def follow_up(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, debounce=Debounce(1, key="{key}"))
def debounced(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, debounce=Debounce(3600, key="{key}"))
def put_off(key, value=None):
    return work(key, value)


@limited_task(app=app, unique="{key}", bind=True)
def ending(self, key, how):
    """Ends in the way that `how` names, once the latch is open."""
    is_first_run = not (self.request.retries or self.request.snoozes)
    work(key, how, "go" if is_first_run else "again")
    if how == "fail":
        raise ValueError(how)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "retry" and is_first_run:
        raise self.retry(countdown=0.3)
    if how == "snooze" and is_first_run:
        raise Snooze(0.3)
    return how


@limited_task(app=app, mutex="o-{key}", ordered=True, unique="{key}/{value}")
def ordered(key, value=None, wait=None):
    return work(key, value, wait)


@limited_task(app=app, mutex="o-{key}", ordered=True, bind=True, acks_late=True, concurrency=2)
def stubborn(self, key, value, attempts=1, wait=None):
    work(key, value, wait)
    if self.request.retries + 1 < attempts:
        raise self.retry(countdown=3600 if attempts > 3 else 0.01)
    return value


@limited_task(app=app, concurrency=5)
def counted(value):
    return value
