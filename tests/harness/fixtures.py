"""Apps that run their tasks in the test's own process."""

import contextlib
import functools
import threading
import uuid
from concurrent.futures import Future, wait

import pytest
from celery import Celery, _state

import celery_antflow
from celery_antflow import apps
from celery_antflow.store import clock
from celery_antflow.store.redis.memory import forget_memory
from tests.harness import RedisServer
from tests.harness.waiting import TIMEOUT


@pytest.fixture
def new_app(monkeypatch):
    """`new_app(**settings)` makes the current app: eager, on a fresh `memory://` store."""
    shared_before = set(_state._on_app_finalizers)
    with contextlib.ExitStack() as stack:

        def make(*, install=True, **settings):
            url = f"memory://{uuid.uuid4().hex}"
            stack.callback(_state._set_current_app, _state._tls.current_app)
            app = Celery("shop", broker="memory://", backend="cache+memory://", fixups=[])
            app.conf.update({"task_always_eager": True, "antflow_store_url": url, **settings})
            monkeypatch.setattr(_state, "default_app", app)
            if install:
                celery_antflow.install(app)
            stack.callback(forget_memory, url)
            stack.callback(clock.skipping_sleeps.discard, url)
            stack.callback(apps.forget, app)
            return app

        yield make
    _state._on_app_finalizers.intersection_update(shared_before)


@pytest.fixture(scope="module")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def app(new_app, shared_redis):
    """An eager app whose store is a real server."""
    return new_app(antflow_store_url=shared_redis.url, antflow_namespace=uuid.uuid4().hex)


@pytest.fixture
def elsewhere():
    """`elsewhere(function)` starts it in another thread, and returns its future."""
    futures = []

    def run(future, function):
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    def start(function, /, *args, **kwargs):
        futures.append(future := Future())
        call = functools.partial(function, *args, **kwargs)
        # A daemon, so that one that a failed test left waiting cannot hang the whole run.
        threading.Thread(target=run, args=(future, call), daemon=True).start()
        return future

    yield start
    assert not wait(futures, TIMEOUT).not_done, "A thread of this test is still waiting."


@pytest.fixture
def is_free(elsewhere):
    """`is_free(limit)` says whether someone else could take a mutex's name or a semaphore now."""

    def attempt(limit):
        block = celery_antflow.mutex if isinstance(limit, str) else celery_antflow.concurrency_limit
        with contextlib.suppress(celery_antflow.WaitTimeout), block(limit, timeout=0):
            return True
        return False

    return lambda limit: elsewhere(attempt, limit).result(30)
