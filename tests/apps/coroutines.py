"""`async def` tasks."""

import asyncio

from celery import Task, current_task, signals
from celery.exceptions import SoftTimeLimitExceeded

from celery_antflow import Snooze, concurrency_limit, current_permit, limited_task, mutex
from tests.harness import latch, make_app, mark, span

app = make_app()
connections = {}


@limited_task(app=app)
async def echo(port, text):
    """Keeps a connection between calls, as an async client does."""
    if port not in connections:
        connections[port] = await asyncio.open_connection("127.0.0.1", port)
    reader, writer = connections[port]
    writer.write(f"{text}\n".encode())
    return (await reader.readline()).decode().strip()


@limited_task(app=app, bind=True, mutex="own-{n}")
async def whoami(self, n):
    def ids():
        return [self.request.id, current_task.request.id, *current_permit().slots]

    async def in_child():
        return ids()

    with span("whoami"):
        await latch().wait_async()
    async with mutex(f"own-{n}", timeout=0):
        return [ids(), await asyncio.create_task(in_child()), await asyncio.to_thread(ids)]


@limited_task(app=app, bind=True, mutex="m", autoretry_for=(KeyError,), default_retry_delay=0)
async def eventful(self):
    await asyncio.sleep(0)
    request = self.request
    mark("eventful", step=[request.retries, request.snoozes])
    if request.retries == 0:
        raise self.retry(countdown=0)
    if request.retries == 1:
        raise KeyError
    if request.snoozes == 0:
        raise Snooze(0.01)
    return "done"


@limited_task(app=app)
async def fail(how):
    async def leave():
        raise SystemExit

    if how == "cancelled":
        asyncio.current_task().cancel()
    if how == "a stray exit":
        await asyncio.wait([asyncio.create_task(leave())])
    await asyncio.sleep(0)
    raise KeyError(how)


@limited_task(app=app, soft_time_limit=1, mutex="slow")
async def overrun(catch):
    async def inner():
        async with mutex("inner"):
            with span("inner"):
                await asyncio.sleep(100)

    try:
        await asyncio.wait_for(inner(), 100)
    except SoftTimeLimitExceeded:
        if not catch:
            raise
        await asyncio.sleep(0.01)
        return "cleaned up"


@limited_task(app=app, call_concurrency=5)
async def poll():
    with span("alive"):
        await latch("poll").wait_async()
        for _ in range(2):
            async with concurrency_limit():
                with span("request"):
                    await latch("answer").wait_async()
                    await asyncio.sleep(0.002)


@limited_task(app=app, mutex="thread")
async def in_thread():
    def work():
        with span("thread"):
            latch().wait()

    try:
        await asyncio.to_thread(work)
    finally:
        mark("left")


async def note(name):
    await asyncio.sleep(0)
    mark(name)


class Base(Task):
    async def on_failure(self, *_):
        await note("on_failure of the base")


class Handled(Base):
    async def before_start(self, *_):
        await note("before_start")

    async def on_success(self, *_):
        await note("on_success")

    async def on_retry(self, *_):
        await note("on_retry")

    async def on_failure(self, *args):
        await super().on_failure(*args)
        await note("on_failure")

    async def after_return(self, *_):
        await note("after_return")


@limited_task(app=app, base=Handled, autoretry_for=[KeyError], max_retries=1, default_retry_delay=0)
async def handled():
    raise KeyError


@app.task(base=Handled)
def handled_function():
    pass


@signals.task_postrun.connect
async def after_run(task, **_):
    if isinstance(task, Handled):
        await note("task_postrun")
