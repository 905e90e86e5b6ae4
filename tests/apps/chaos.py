"""The chaos driver's tasks. Each writes down which limits it believes that it holds."""

import asyncio
import contextlib
import os
import signal
import time

from celery.exceptions import Reject
from celery.signals import before_task_publish, worker_ready
from kombu.message import Message

from celery_antflow import (
    Debounce,
    Fair,
    LeaseLost,
    Pipeline,
    RateLimit,
    Semaphore,
    Snooze,
    Stage,
    StoreUnavailable,
    Unique,
    limited_task,
    mutex,
)
from tests.chaos import journal
from tests.chaos.checker.limits import BURST, RATE, SIZES
from tests.chaos.checker.merges import PERIOD
from tests.chaos.work import WORKER, work, work_async
from tests.harness import make_app, wait_until

app = make_app()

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
    retry_once(self)


def retry_once(task):
    while not task.request.retries:
        # Celery gives a call up if it cannot send the retry, which is no fault of the limits.
        with contextlib.suppress(Reject):
            raise task.retry(countdown=0)
        time.sleep(0.2)


@app.task(acks_late=True, reject_on_worker_lost=True)
def block(key, seconds):
    while True:
        try:
            with mutex(str(key)) as permit:
                return work(seconds, {f"mutex/{key}": 1}, permit)
        except (LeaseLost, StoreUnavailable):
            time.sleep(0.2)


@limited_task(semaphore=db, **LATE)
def large(key, seconds, padding):
    assert padding == str(key % 10) * len(padding)
    work(seconds, {"db": 1})


@limited_task(bind=True, mutex="{key}", **LATE)
async def async_mutex(self, key, seconds):
    await work_async(self.request, seconds, {f"mutex/{key}": 1})


@limited_task(app=app, bind=True, semaphore=tenant)
async def async_snoozing(self, key, seconds):
    await work_async(self.request, seconds, {f"tenant/{key}": 1})
    if not self.request.snoozes:
        raise Snooze(0.02)


@limited_task(bind=True, **LATE)
async def async_block(self, key, seconds):
    while True:
        try:
            async with mutex(str(key)) as permit:
                return await work_async(self.request, seconds, {f"mutex/{key}": 1}, permit)
        except (LeaseLost, StoreUnavailable):
            await asyncio.sleep(0.2)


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


@limited_task(mutex="{key}", max_deliveries=3, **LATE)
def poison(key, seconds):
    work(seconds, {f"mutex/{key}": 1})
    os.kill(os.getpid(), signal.SIGKILL)


@limited_task(mutex="worker killer", max_deliveries=2, **LATE)
def worker_killer(key, seconds):
    work(seconds, {"mutex/worker killer": 1})
    # The harness gives each worker a process group of its own.
    os.killpg(0, signal.SIGKILL)


@limited_task(mutex="{key}", send_to="broker", **LATE)
def late_by_broker(key, seconds, padding=""):
    assert padding == str(key % 10) * len(padding)
    work(seconds, {f"mutex/{key}": 1})


@limited_task(app=app, semaphore=tenant, send_to="store")
def early_to_store(key, seconds):
    work(seconds, {f"tenant/{key}": 1})


def work_keyed(key, seconds, number):
    work(seconds, {f"mutex/{key}": 1}, key=key, number=number)


@limited_task(app=app, unique="{key}")
def unique(key, seconds, number):
    work_keyed(key, seconds, number)


@limited_task(unique=Unique("{key}", until="started"), **LATE)
def unique_until_started(key, seconds, number):
    work_keyed(key, seconds, number)


@limited_task(debounce=Debounce(0.2, key="{key}", max_wait=1), **LATE)
def debounced(key, seconds, number):
    work_keyed(key, seconds, number)


@limited_task(unique=Unique("{key}", period=PERIOD), **LATE)
def remembered(key, seconds, number):
    work_keyed(key, seconds, number)


@limited_task(unique="{key}", **LATE)
def resent(key, seconds):
    work(seconds, {})


@limited_task(bind=True, mutex="{key}", ordered=True, **LATE)
def ordered(self, key, seconds, number):
    work_keyed(key, seconds, number)
    if number % 3 == 0:
        retry_once(self)


@limited_task(mutex="{key}", on_conflict="replace", **LATE)
def replacing(key, seconds, number):
    work_keyed(key, seconds, number)


@limited_task(bind=True, semaphore=tenant, **LATE)
def failing(self, key, seconds):
    work(seconds, {f"tenant/{key}": 1})
    if not journal.mark(f"{self.request.id} is mended").exists():
        raise ValueError("It is not mended yet.")


@limited_task(app=app, bind=True, concurrency=10, send_to="store")
def enduring(self):
    """It has one permit of ten, and runs on whether that is lost or not."""
    journal.write("enduring", call=self.request.id, worker=WORKER)
    journal.mark(f"{self.request.id} has begun").touch()
    wait_until(journal.mark(f"{self.request.id} may end").exists, timeout=300, interval=0.1)


by_key = Fair("{key}", weight=lambda key, seconds: 1 + key % 3)


@limited_task(app=app, fair=by_key)
def fair_alone(key, seconds):
    work(seconds, {})


@limited_task(fair=by_key, semaphore=db, **LATE)
def fair_at_db(key, seconds):
    work(seconds, {"db": 1})


def pages_of(document):
    name, count = document
    work(0.005, {"split": 1}, call=f"{name}/split")
    return [f"{name}/{n}" for n in range(count)]


def read(page):
    work(0.005, {"read": 1}, call=page)
    return page.upper()


def bind(pages):
    # With no pages, nothing here says which document this is.
    if pages:
        work(0.005, {"bind": 1}, call=f"{pages[0].lower().partition('/')[0]}/bind")
    return pages


documents = Pipeline(
    name="documents",
    stages=[
        Stage("split", workers=SIZES["split"], tasks=[pages_of], fan_out=True),
        Stage("read", workers=SIZES["read"], tasks=[read], pull=True),
        Stage("bind", workers=SIZES["bind"], tasks=[bind], join=True),
    ],
)
