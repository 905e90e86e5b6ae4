"""Tasks for the asyncio pool. Most are declared with Celery's own decorators."""

import asyncio
import functools
import sys
import time

import pydantic
import redis.asyncio
from celery import Task, current_task, signals

from celery_antflow import Pipeline, Stage, aget, current_permit, limited_task, mutex
from celery_antflow.context import concurrency_limit
from tests.harness import latch, make_app, mark, span

app = make_app()


@signals.task_prerun.connect
@signals.task_postrun.connect
def note_signal(task, task_id, signal, **_):
    if task.name == sleeper.name:
        mark(signal.name, told=task_id)


@app.task(bind=True, acks_late=True)
async def sleeper(self, n):
    with span("sleeper", n=n):
        await latch().wait_async()
    return [n, self.request.id, current_task.request.id]


@app.task(bind=True, autoretry_for=(KeyError,), default_retry_delay=0)
async def flaky(self):
    await asyncio.sleep(0)
    if self.request.retries == 0:
        raise KeyError
    if self.request.retries == 1:
        raise self.retry(countdown=0)
    return self.request.retries


@app.task
async def add(x, y):
    await asyncio.sleep(0)
    return x + y


@app.task
async def total(numbers):
    return await add(sum(numbers), 0)


@app.task(bind=True)
async def ask_others(self, n):
    result = await parent_id.adelay()
    return [await aget(result), await asyncio.to_thread(add.delay(n, 1).get, 30)]


@app.task(bind=True)
async def parent_id(self):
    return self.request.parent_id


@app.task
async def fail(how):
    await asyncio.sleep(0)
    if how == "exit":
        sys.exit(3)
    raise KeyError(how)


@app.task
async def errback(request, error, traceback):
    await asyncio.sleep(0)
    mark("errback", error=type(error).__name__)


class Order(pydantic.BaseModel):
    count: int


@app.task(pydantic=True)
async def double(order: Order) -> Order:
    await asyncio.sleep(0)
    return Order(count=order.count * 2)


class Greeter(Task):
    name = "greet"

    async def run(self, name):
        await asyncio.sleep(0)
        return f"hello {name}"


greet = app.register_task(Greeter())


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@app.task
@passing_on
async def decorated():
    with span("decorated"):
        await latch().wait_async()
    return "done"


class UnderMutex(Task):
    def __call__(self, *args):
        with mutex("base"):
            return super().__call__(*args)


@app.task(base=UnderMutex)
async def wrapped():
    with span("wrapped"):
        await asyncio.sleep(0.01)


@app.task
def function(n=0):
    with span("function", n=n):
        latch().wait()
    return n


@limited_task(app=app, mutex="door")
def locked_function():
    with span("door"):
        latch().wait()


async def stay():
    with span("door"):
        try:
            await latch().wait_async()
        except asyncio.CancelledError:
            await asyncio.sleep(0.2)
            mark("cleaned up")
            raise
    return "done"


@limited_task(app=app, mutex="door", autoretry_for=(Exception,))
async def locked():
    return await stay()


@limited_task(app=app, mutex="door", acks_late=True)
async def locked_late():
    return await stay()


@app.task(acks_late=True)
async def unlimited_late():
    with span("unlimited"):
        await latch().wait_async()
    return "done"


@limited_task(
    app=app,
    bind=True,
    mutex="line-{how}",
    ordered=True,
    autoretry_for=[KeyError],
    default_retry_delay=0,
    on_lease_lost="continue",
)
async def retry_in_order(self, how):
    if self.request.retries:
        return "retried"
    with span("first try"):
        await latch("retry").wait_async()
    raise self.retry() if how == "retry" else KeyError


@limited_task(app=app, mutex="door")
async def stubborn():
    with span("door"):
        while True:
            try:
                await asyncio.sleep(100)
            except asyncio.CancelledError:
                mark("ignored it")


@limited_task(app=app, mutex="door")
async def blocker(seconds):
    async def child():
        time.sleep(seconds)

    await asyncio.create_task(child())
    return current_permit().lost


client = redis.asyncio.from_url(app.conf.broker_url, single_connection_client=True)


@app.task
async def use_client():
    return await client.client_id()


@app.task
async def upload(n):
    return n


@app.task
async def watch(n):
    with span("watching"):
        await latch("poll").wait_async()
        async with concurrency_limit():
            with span("request"):
                await latch().wait_async()
    return n


pipeline = Pipeline(
    [Stage("upload", 2, [upload]), Stage("watch", 100, [watch], call_concurrency=5)]
)
