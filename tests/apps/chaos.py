"""The chaos driver's tasks. Each writes down which limits it believes that it holds."""

import contextlib
import os
import time
import uuid

from celery import current_task
from celery.exceptions import Reject
from celery.signals import before_task_publish, worker_ready
from kombu.message import Message

from celery_antflow import (
    LeaseLost,
    Pipeline,
    RateLimit,
    Semaphore,
    Snooze,
    Stage,
    StoreUnavailable,
    current_permit,
    limited_task,
    mutex,
)
from tests.chaos import journal
from tests.chaos.checker import BURST, RATE, SIZES
from tests.harness import make_app
from tests.harness.apps import WORKER_VARIABLE

app = make_app()

WORKER = os.environ.get(WORKER_VARIABLE)
LATE = {"app": app, "acks_late": True, "reject_on_worker_lost": True}

tenant = Semaphore("tenant", SIZES["tenant"], key="{key}")
db = Semaphore("db", SIZES["db"])
gpu = Semaphore("gpu", SIZES["gpu"], scope="worker")


@worker_ready.connect
def announce(**_):
    # These workers log only warnings, which leaves out Celery's own line.
    print("chaos worker ready")


@before_task_publish.connect
def note_retry(headers, **_):
    if WORKER and headers["retries"]:
        journal.write("retried", call=headers["id"], retries=headers["retries"])


def note_ack(message, *args, ack=Message.ack, **kwargs):
    """Until a worker acks a message, it is the broker's to keep."""
    if "task" in message.headers:
        journal.write("acked", call=message.headers["id"], retries=message.headers["retries"])
    return ack(message, *args, **kwargs)


if WORKER:
    Message.ack = note_ack


def work(seconds, holds, permit=None, call=None):
    """Hold on for a while, noting each moment up to which the permit was still good."""
    permit = permit or current_permit()
    request = current_task.request
    run = uuid.uuid4().hex
    journal.write(
        "start",
        run=run,
        call=call or request.id,
        attempt=[request.retries, getattr(request, "snoozes", 0)],
        worker=WORKER,
        holds=holds,
        token=permit.token,
    )
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(max(0, min(0.1, deadline - time.monotonic())))
        # The time is read first: a permit that is good afterwards was good then.
        now = time.monotonic()
        if permit.lost:
            journal.write("lost", run=run)
            return
        journal.write("good" if now < deadline else "end", run=run, at=now)
        if now >= deadline:
            return


@limited_task(mutex="{key}", **LATE)
def late_mutex(key, seconds):
    work(seconds, {f"mutex/{key}": 1})


@limited_task(app=app, mutex="{key}")
def early_mutex(key, seconds):
    work(seconds, {f"mutex/{key}": 1})


@app.task(acks_late=True, reject_on_worker_lost=True)
def per_call_mutex(key, seconds):
    work(seconds, {f"mutex/{key}": 1})


@limited_task(concurrency=SIZES["counted"], **LATE)
def counted(key, seconds):
    work(seconds, {"counted": 1})


@limited_task(app=app, semaphore=[tenant, db.cost(lambda key, seconds: 1 + key % 3)])
def weighed(key, seconds):
    work(seconds, {f"tenant/{key}": 1, "db": 1 + key % 3})


@limited_task(semaphore=[gpu, tenant], **LATE)
def heavy(key, seconds):
    work(seconds, {f"gpu/{WORKER}": 1, f"tenant/{key}": 1})


@limited_task(throttle=RateLimit("api", RATE, per=1, burst=BURST), **LATE)
def throttled(key, seconds):
    work(seconds, {"rate": 1})


@limited_task(mutex="long", **LATE)
def long(key, seconds):
    work(seconds, {"mutex/long": 1})


@limited_task(app=app, bind=True, mutex="{key}")
def snoozing(self, key, seconds):
    work(seconds, {f"mutex/{key}": 1})
    if not self.request.snoozes:
        raise Snooze(0.02)


@limited_task(bind=True, mutex="{key}", **LATE)
def retrying(self, key, seconds):
    work(seconds, {f"mutex/{key}": 1})
    while not self.request.retries:
        # Celery gives a call up if it cannot send the retry, which is no fault of the limits.
        with contextlib.suppress(Reject):
            raise self.retry(countdown=0)
        time.sleep(0.2)


@app.task(acks_late=True, reject_on_worker_lost=True)
def block(key, seconds):
    while True:
        try:
            with mutex(str(key)) as permit:
                return work(seconds, {f"mutex/{key}": 1}, permit)
        except (LeaseLost, StoreUnavailable):
            time.sleep(0.2)


def fetch(item):
    work(0.005, {"fetch": 1}, call=f"{item}/fetch")
    return item


def digest(item):
    work(0.01, {"digest": 1}, call=f"{item}/digest")
    return item


pipeline = Pipeline(
    stages=[
        Stage("fetch", workers=SIZES["fetch"], tasks=[fetch]),
        Stage("digest", workers=SIZES["digest"], tasks=[digest], pull=True),
    ]
)
