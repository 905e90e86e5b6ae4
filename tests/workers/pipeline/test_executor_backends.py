"""How `AsyncExecutor` learns of results. No worker runs: the tests store the results."""

import asyncio
import subprocess
import sys
import uuid

import pytest
import sqlalchemy
from celery import Celery, Task
from celery.app.task import Context

from celery_antflow import AsyncExecutor, apps, install
from celery_antflow.pipeline.client import backends, sender
from tests.harness import wait_until
from tests.workers.example.shop import clean_environment

CALLS = 200


class Work(Task):
    name = "work"

    def apply_async(self, args, kwargs, **options):
        return super().apply_async(args, kwargs, **{**options, "task_id": args[0]})

    def run(self, task_id):
        pass


class Calls:
    """Sends calls with known ids through an executor, and ends them as a worker would."""

    def __init__(self, app):
        self.app, self._requests = app, {}
        self._task = app.register_task(Work())
        publish = app.amqp.send_task_message

        def note(producer, name, message, **options):
            publish(producer, name, message, **options)
            self._requests[message.headers["id"]] = Context(message.properties)

        app.amqp.send_task_message = note

    async def submit(self, executor, ids):
        calls = [executor.submit(self._task, each) for each in ids]
        await asyncio.to_thread(wait_until, lambda: self._requests.keys() >= set(ids))
        return calls

    def end(self, task_id, result, state="SUCCESS"):
        self.app.backend.store_result(task_id, result, state, request=self._requests[task_id])


@pytest.fixture
def calls_on(redis_server):
    made = []

    def make(backend):
        app = Celery(broker="memory://", backend=backend, set_as_current=False, fixups=[])
        app.conf.antflow_store_url = redis_server.url
        app.conf.broker_transport_options = {"polling_interval": 0.01}
        install(app)
        made.append(app)
        return Calls(app)

    yield make
    for app in made:
        apps.forget(app)


def run(main):
    async def in_block():
        async with AsyncExecutor() as executor:
            return await main(executor)

    return asyncio.run(asyncio.wait_for(in_block(), 30))


def new_ids(count):
    return [uuid.uuid4().hex for _ in range(count)]


@pytest.mark.parametrize("kind", ["redis", "rpc", "sql", "cache"])
def test_each_kind_of_backend_gives_values_and_errors(calls_on, redis_server, tmp_path, kind):
    urls = {"rpc": "rpc://", "sql": f"db+sqlite:///{tmp_path}/db", "cache": "cache+memory://"}
    calls, (twice, bad, stopped) = calls_on(urls.get(kind, redis_server.url)), new_ids(3)

    async def main(executor):
        # Two sends of a unique task have one id.
        awaited = await calls.submit(executor, [twice, twice, bad, stopped])
        calls.end(twice, None, "STARTED")
        calls.end(twice, 7)
        calls.end(bad, KeyError("k"), "FAILURE")
        calls.end(stopped, StopIteration(), "FAILURE")
        return await asyncio.gather(*awaited, return_exceptions=True)

    first, second, *errors = run(main)
    assert (first, second, *map(type, errors)) == (7, 7, KeyError, RuntimeError)


def test_redis_is_not_polled(calls_on, redis_server, monkeypatch):
    monkeypatch.setattr(backends, "_SECONDS_BETWEEN_FULL_READS", 1000)
    calls, ids, client = calls_on(redis_server.url), new_ids(CALLS), redis_server.client

    async def main(executor):
        for task_id, call in zip(ids, await calls.submit(executor, ids), strict=True):
            calls.end(task_id, task_id)
            if task_id in ids[:10]:
                assert await call == task_id

    run(main)
    # The executor reads each key once, and so does Celery before it stores a result.
    assert client.info("stats")["keyspace_misses"] <= 2 * CALLS
    wait_until(lambda: not client.pubsub_channels())


def test_a_result_whose_announcement_was_missed_is_found(calls_on, redis_server, monkeypatch):
    monkeypatch.setattr(backends, "_SECONDS_BETWEEN_FULL_READS", 0.2)
    calls, ids = calls_on(redis_server.url), new_ids(2)
    backend = calls.app.backend

    async def main(executor):
        heard, missed = await calls.submit(executor, ids)
        calls.end(ids[0], 1)
        await heard
        meta = backend.encode({"status": "SUCCESS", "result": 2, "task_id": ids[1]})
        redis_server.client.set(backend.get_key_for_task(ids[1]), meta)
        return await missed

    assert run(main) == 2


def test_a_backend_that_stays_broken_fails_the_calls(calls_on, redis_server, monkeypatch):
    monkeypatch.setattr(sender, "_SECONDS_WITHOUT_BACKEND", 0.1)
    calls = calls_on(redis_server.url)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-mget")

    async def main(executor):
        (call,) = await calls.submit(executor, new_ids(1))
        with pytest.raises(Exception, match="no permissions"):
            await call

    run(main)


def test_sqlalchemy_is_asked_about_all_calls_in_one_query(calls_on, tmp_path, request):
    app, ids, queries = calls_on(f"db+sqlite:///{tmp_path}/db").app, new_ids(CALLS), []
    reader = backends.reader_for(app.backend)
    for task_id in ids:
        reader.add(app.AsyncResult(task_id))
    app.backend.store_result(ids[0], None, "STARTED")
    app.backend.store_result(ids[1], 7, "SUCCESS")
    listener = (sqlalchemy.Engine, "before_cursor_execute", lambda *args: queries.append(args[2]))
    sqlalchemy.event.listen(*listener)
    request.addfinalizer(lambda: sqlalchemy.event.remove(*listener))
    assert {key: meta["result"] for key, meta in reader.read().items()} == {ids[1]: 7}
    assert sum(query.startswith("SELECT") for query in queries) == 2


IN_DJANGO = """
import django
from celery import Celery
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from celery_antflow.pipeline.client.backends import reader_for

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django_celery_results"])
django.setup()
call_command("migrate", verbosity=0)
app = Celery(backend="django-db", fixups=[])
reader = reader_for(app.backend)
for number in range(200):
    reader.add(app.AsyncResult(f"id{number}"))
app.backend.store_result("id0", None, "STARTED")
app.backend.store_result("id1", 7, "SUCCESS")
with CaptureQueriesContext(connection) as queries:
    print({key: meta["result"] for key, meta in reader.read().items()}, len(queries))
"""


def test_so_is_djangos_database():
    command = [sys.executable, "-c", IN_DJANGO]
    assert subprocess.check_output(command, env=clean_environment(), text=True) == "{'id1': 7} 2\n"
