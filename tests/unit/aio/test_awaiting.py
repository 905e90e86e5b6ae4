"""A call ends only when all that it was awaiting has stopped."""

import asyncio
import concurrent.futures
import contextlib
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from celery.exceptions import SoftTimeLimitExceeded

from celery_antflow import mutex
from celery_antflow.aio import coroutine_run, event_loop
from celery_antflow.aio.coroutine_run import CoroutineRun
from tests.harness import stays, wait_until


class Slow:
    """Work that, once it has begun, stops only when the test lets it."""

    def __init__(self):
        self.began, self.may_stop = threading.Event(), threading.Event()
        self.has_stopped = False

    def function(self):
        self.began.set()
        self.may_stop.wait(30)
        self.has_stopped = True

    async def until_let(self):
        self.began.set()
        while not self.may_stop.is_set():
            await asyncio.sleep(0.005)
        self.has_stopped = True

    async def slow_finally(self):
        try:
            self.began.set()
            await asyncio.sleep(100)
        finally:
            await self.until_let()


@pytest.fixture
def slow():
    slow = Slow()
    yield slow
    slow.may_stop.set()


def start(function, *args):
    run = CoroutineRun(lambda: function(*args), event_loop.shared_thread().loop)
    run.start()
    return run


def assert_ends_only_after(run, slow):
    stays(lambda: not run.outcome.done(), 0.1)
    slow.may_stop.set()
    run.outcome.exception(30)
    assert slow.has_stopped


async def in_group(child, body=None):
    async with asyncio.TaskGroup() as group:
        group.create_task(child)
        await (body or asyncio.sleep(0))


async def in_wait(child):
    await asyncio.wait([asyncio.create_task(child)])


async def in_own_executor(slow):
    await asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), slow.function)


WAYS = {
    "to_thread": lambda slow: asyncio.to_thread(slow.function),
    "sync_to_async": lambda slow: sync_to_async(slow.function)(),
    "an executor": in_own_executor,
    "a child's thread": lambda slow: asyncio.create_task(asyncio.to_thread(slow.function)),
    "wait_for": lambda slow: asyncio.wait_for(asyncio.to_thread(slow.function), 100),
    "gather": lambda slow: asyncio.gather(asyncio.sleep(100), slow.slow_finally()),
    "wait": lambda slow: in_wait(slow.slow_finally()),
    "shield": lambda slow: asyncio.shield(slow.until_let()),
}
if sys.version_info >= (3, 11):
    WAYS |= {
        "a group's end": lambda slow: in_group(slow.slow_finally()),
        "a group's body": lambda slow: in_group(slow.slow_finally(), asyncio.sleep(100)),
        "a group's thread": lambda slow: in_group(asyncio.to_thread(slow.function)),
        "nested groups": lambda slow: in_group(asyncio.sleep(100), in_group(slow.slow_finally())),
    }


@pytest.mark.parametrize("way", WAYS)
def test_a_stopped_call_waits(slow, way, monkeypatch):
    monkeypatch.setattr(coroutine_run, "SECONDS_TO_CLEAN_UP", 0.02)

    async def body():
        await WAYS[way](slow)

    run = start(body)
    assert slow.began.wait(30)
    run.stop()
    assert_ends_only_after(run, slow)
    assert isinstance(run.outcome.exception(), concurrent.futures.CancelledError)


@pytest.mark.parametrize("way", WAYS)
def test_the_soft_limit_can_be_caught_wherever_it_lands(slow, way):
    async def body():
        try:
            await WAYS[way](slow)
        except SoftTimeLimitExceeded:
            return await asyncio.wait_for(asyncio.to_thread(str, "caught"), 30)

    run = start(body)
    assert slow.began.wait(30)
    run.raise_soft_limit(SoftTimeLimitExceeded(1))
    assert_ends_only_after(run, slow)
    assert run.outcome.result() == "caught"


def test_the_soft_limit_is_celerys_own_error_to_everyone_else(slow, new_app):
    caught = []

    async def swallow():
        with contextlib.suppress(asyncio.CancelledError):
            await slow.until_let()

    async def body():
        try:
            await asyncio.create_task(swallow())
        except SoftTimeLimitExceeded as error:
            caught.append(error)
            raise

    run = start(body)
    assert slow.began.wait(30)
    run.raise_soft_limit(SoftTimeLimitExceeded(1))
    backend = new_app().backend
    errors = [
        run.outcome.exception(30),
        pickle.loads(pickle.dumps(*caught)),
        backend.exception_to_python(backend.prepare_exception(*caught)),
    ]
    assert set(map(type, errors)) == {SoftTimeLimitExceeded}


async def fail_beside(slow):
    async def fail():
        await asyncio.to_thread(slow.began.wait, 30)
        raise KeyError

    await asyncio.gather(fail(), slow.slow_finally())


async def time_out(slow):
    thread = asyncio.create_task(asyncio.to_thread(slow.function))
    await asyncio.to_thread(slow.began.wait, 30)
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(thread, 0.001)


async def cancel_the_loser(slow):
    racers = [slow.slow_finally(), asyncio.to_thread(slow.began.wait, 30)]
    tasks = [asyncio.create_task(racer) for racer in racers]
    _, (loser,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    loser.cancel()


@pytest.mark.parametrize("body", [fail_beside, time_out, cancel_the_loser])
def test_a_call_that_ends_by_itself_waits_for_what_it_gave_up_on(slow, body):
    run = start(body, slow)
    assert slow.began.wait(30)
    assert_ends_only_after(run, slow)


@pytest.mark.parametrize("body", [time_out, cancel_the_loser])
def test_a_block_keeps_its_permit_for_that_too(app, is_free, slow, body):
    left = threading.Event()

    async def in_block():
        async with mutex("m"):
            await body(slow)
        left.set()
        await asyncio.sleep(100)

    run = start(in_block)
    assert left.wait(30)
    stays(lambda: not is_free("m"), 0.1)
    slow.may_stop.set()
    wait_until(lambda: is_free("m"))
    run.stop()


def test_a_clients_background_task_is_neither_awaited_nor_cancelled(slow):
    background = set()

    async def serve():
        await asyncio.gather(slow.until_let(), asyncio.to_thread(slow.function))

    async def first_call():
        background.add(task := asyncio.create_task(serve()))
        task.add_done_callback(background.discard)
        await asyncio.wait([task], timeout=0.01)

    async def later_call(waits):
        waits.set()
        await asyncio.wait(background)

    start(first_call).outcome.result(30)
    later = start(later_call, waits := threading.Event())
    assert waits.wait(30)
    later.stop()
    later.outcome.exception(30)
    (task,) = background
    slow.may_stop.set()
    wait_until(task.done)
    assert not task.cancelled()


IN_A_FORK = """
import asyncio, os
from asgiref.sync import sync_to_async
from celery_antflow.aio import event_loop
from celery_antflow.aio.client.twins import in_thread

async def use_threads():
    await asyncio.wait_for(asyncio.gather(sync_to_async(os.getpid)(), in_thread(os.getpid)), 20)

event_loop.run(use_threads)
if not os.fork():
    event_loop.run(use_threads)
    print("ran in the child", flush=True)
    os._exit(0)
"""


def test_a_forked_process_has_threads_of_its_own():
    assert subprocess.check_output([sys.executable, "-c", IN_A_FORK]) == b"ran in the child\n"
