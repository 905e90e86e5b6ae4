"""Tasks that are called in every way that Celery has."""

import asyncio
import os

from celery import Task

from celery_antflow import (
    RateLimit,
    Semaphore,
    Snooze,
    concurrency_limit,
    current_permit,
    limited_task,
    mutex,
)
from tests.harness import latch, make_app, mark, span

app = make_app(task_annotations={"theirs": {"antflow": {"concurrency": 1}}})
db = Semaphore("db", 2)

if "BEAT" in os.environ:
    app.conf.beat_schedule = {
        "tick": {
            "task": "plain",
            "schedule": 0.1,
            "args": ["beat"],
            "options": {"mutex": "m", "semaphore": db},
        }
    }


def held():
    permit = current_permit()
    return sorted(permit.slots) if permit else []


@app.task(name="plain")
def plain(*args):
    with span("plain", label=args[-1], held=held()):
        latch().wait()
    return held()


@app.task(name="theirs")
def theirs():
    with span("theirs"):
        latch().wait()


@limited_task(app=app, name="deploy", bind=True, mutex="deploy-{target}-{env}")
def deploy(self, target, env="prod"):
    with span("deploy", held=held()):
        latch().wait()


@limited_task(app=app, mutex=lambda order: order["id"])
def ship(order):
    return held()


@limited_task(app=app, mutex="m")
def nested(depth):
    with mutex("m"), span("nested", depth=depth):
        return [depth, *nested(depth - 1)] if depth else nested_by_apply.apply().result


@limited_task(app=app, mutex="m")
def nested_by_apply():
    return ["apply"]


@app.task
def plain_and_nested():
    return nested(1)


@limited_task(app=app, bind=True, mutex="m", on_conflict="skip")
def retrying(self):
    mark("try", token=current_permit().token, held=held(), headers=self.request.headers)
    if self.request.retries < 2:
        raise self.retry(countdown=0, headers={"try": self.request.retries + 1})


@limited_task(app=app, bind=True, mutex="m", autoretry_for=(KeyError,), default_retry_delay=0)
def autoretrying(self):
    mark("try", token=current_permit().token, held=held())
    if self.request.retries < 2:
        raise KeyError


@app.task(bind=True)
def parent(self):
    plain.apply_async(["child"], headers=self.request.headers)
    raise self.replace(plain.s("replacement"))


@limited_task(app=app, concurrency=1, mutex=lambda name: [name] if name else [])
def one_at_a_time(name, inner):
    with span("one", label=name):
        if inner:
            latch().wait()
            with mutex(inner):
                mark("inner")


@limited_task(app=app, bind=True, mutex="m", autoretry_for=(Exception,), max_retries=0)
def snoozer(self, times, seconds):
    request = self.request
    mark("snoozer", snoozes=request.snoozes, retries=request.retries, token=current_permit().token)
    if request.snoozes < times:
        raise Snooze(seconds)
    return request.snoozes


@app.task(bind=True)
def plain_snoozer(self):
    if self.request.snoozes < 2:
        raise Snooze(0.05)
    return self.request.snoozes


@limited_task(app=app, bind=True, throttle=RateLimit("polls", 4, per=1, burst=1))
def throttled_snoozer(self):
    mark("throttled")
    if self.request.snoozes < 4:
        raise Snooze(0)


@limited_task(app=app, call_concurrency=1)
def holding_block(label):
    with concurrency_limit(), span("block", label=label):
        latch(label).wait()


@limited_task(app=app, mutex="m", time_limit=1)
def overrun():
    latch().wait()


@limited_task(app=app, mutex="m")
def fail():
    raise KeyError


@limited_task(app=app, mutex="m")
async def clean_up(request, error, traceback):
    mark("cleaned", failed=request.id, held=held())


@limited_task(app=app, semaphore=Semaphore("gpu", 1, scope="worker"), wait_timeout=5)
def render(depth):
    return [current_permit().slot, *(render(depth - 1) if depth else [])]


@app.task(name="stray", mutex="m")
def stray():
    pass


class InContext(Task):
    def __call__(self, *args, **kwargs):
        with span("context"):
            return super().__call__(*args, **kwargs)


@limited_task(app=app, base=InContext, bind=True, mutex="m")
def in_context(self):
    return self.request.id, held()


@limited_task(app=app, base=InContext, bind=True, mutex="m")
async def in_context_async(self):
    await asyncio.sleep(0)
    return self.request.id, held()
