import os
import time

from celery.concurrency.asynpool import AsynPool
from celery.exceptions import Ignore, Reject

from celery_antflow import Semaphore, Snooze, current_permit, limited_task
from tests.harness import latch, make_app, mark, span

app = make_app()

# Without its periodic look at its processes, the pool hears of a death at once or never.
AsynPool.timers = {}

tenant = Semaphore("tenant", 1, key="{who}")
heavy = Semaphore("heavy", 1, scope="worker")
gpu = Semaphore("gpu", 2, scope="worker")
memory = Semaphore("memory", 5)
by_plan = Semaphore("plan", lambda who, **_: 3 if who == "paid" else 1, key="{who}")


def work(name, n=None, wait=None, seconds=0, **fields):
    permit = current_permit()
    with span(name, n=n, token=permit and permit.token, **fields) as late:
        if wait:
            latch(wait).wait()
        time.sleep(seconds)
        late["lost"] = permit and permit.lost
    return n


@app.task
def plain(n=None, **options):
    return work("plain", n, **options)


@app.task
def collect(values):
    mark("collect", values=values)
    return values


@app.task
def note_error(request, error, traceback):
    mark("errback", error=type(error).__name__)


@limited_task(app=app, mutex="{name}", max_retries=0)
def locked(n=None, name="m", **options):
    return work("locked", n, **options)


@limited_task(app=app, mutex="m", acks_late=True)
def locked_late(n=None, **options):
    return work("late", n, **options)


@limited_task(app=app, mutex="m", wait_timeout=0.3)
def impatient():
    return work("impatient")


@limited_task(app=app, mutex="m", on_conflict="skip")
def skipping(n=None, **options):
    return work("skipping", n, **options)


@limited_task(app=app, mutex="m", on_conflict="latest")
def latest(n=None, **options):
    return work("latest", n, **options)


@limited_task(app=app, concurrency=2)
def pair(n=None, **options):
    return work("pair", n, **options)


@limited_task(app=app, semaphore=tenant)
def for_tenant(who, n=None, **options):
    return work("tenant", n, who=who, **options)


@limited_task(app=app, semaphore=by_plan)
def for_plan(who, **options):
    return work("plan", who=who, **options)


@limited_task(app=app, semaphore=memory.cost(lambda cost, **_: cost))
def weighted(cost, **options):
    return work("weighted", cost=cost, **options)


@limited_task(app=app, mutex=["a", "b"], concurrency=2)
def a_then_b(n):
    return work("both", n, seconds=0.005)


@limited_task(app=app, mutex=["b", "a"], concurrency=2)
def b_then_a(n):
    return work("both", n, seconds=0.005)


@limited_task(app=app, semaphore=heavy)
def render(**options):
    return work("heavy", **options)


@limited_task(app=app, semaphore=heavy)
def train(**options):
    return work("heavy", **options)


@limited_task(app=app, semaphore=gpu)
def on_gpu(**options):
    return work("gpu", slot=current_permit().slot, **options)


@limited_task(app=app, mutex=lambda order: f"order-{order['id']}")
def for_order(order):
    return work("order")


@limited_task(app=app, mutex="m")
def spin(seconds):
    with span("spin") as late:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pass
        late["lost"] = current_permit().lost


@limited_task(app=app, mutex="m", acks_late=True, bind=True)
def end_by(self, how):
    is_first = not (self.request.retries or self.request.delivery_info["redelivered"])
    mark("end_by", is_first=is_first)
    if how == "replace":
        return self.replace(locked.s("replaced"))
    if how == "exit":
        os._exit(1)
    if how == "retry" and is_first:
        raise self.retry(countdown=0)
    if how == "requeue" and is_first:
        raise Reject(requeue=True)
    if error := {"error": ValueError, "ignore": Ignore, "reject": Reject}.get(how):
        raise error(how)
    return how


@app.task(bind=True)
def plain_snoozer(self):
    mark("snoozer", snoozes=self.request.snoozes)
    if self.request.snoozes < 2:
        raise Snooze(0.05)
    return "awake"
