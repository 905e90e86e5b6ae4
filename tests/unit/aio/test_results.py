"""`adelay` and `aget`. No worker runs: the tests store the results."""

import asyncio
import gc
import subprocess
import sys
import threading
import uuid
import weakref

import pytest
import sqlalchemy
from celery import Celery, chain, exceptions, group
from celery.app.task import Context
from kombu.exceptions import DecodeError

from celery_antflow import ConfigurationError, aget, apps, install, limited_task
from celery_antflow.aio.client import readers, twins, watchers
from tests.harness import wait_until
from tests.workers.example.shop import clean_environment

CALLS = 200


def work(*args):
    pass


@pytest.fixture
def app_on(redis_server, monkeypatch):
    """An app with a task `work`. `app.end` ends a call as a worker would."""
    monkeypatch.setattr(watchers, "_IDLE_SECONDS", 0.05)
    made = []

    def make(backend=redis_server.url):
        app = Celery(broker="memory://", backend=backend, set_as_current=False, fixups=[])
        app.conf.antflow_store_url = redis_server.url
        app.conf.broker_transport_options = {"polling_interval": 0.01}
        install(app)
        made.append(app)
        app.work, app.sent = app.task(name="work", shared=False)(work), {}
        publish = app.amqp.send_task_message

        def note(producer, name, message, **options):
            publish(producer, name, message, **options)
            app.sent[message.headers["id"]] = Context(message.properties)

        def end(result, value, state="SUCCESS"):
            app.backend.store_result(result.id, value, state, request=app.sent.get(result.id))

        app.amqp.send_task_message, app.end = note, end
        return app

    yield make
    wait_until(lambda: "antflow-results" not in [each.name for each in threading.enumerate()])
    # A result that is collected later would unsubscribe, and retry for long on a dead server.
    gc.collect()
    for app in made:
        apps.forget(app)


def run(main):
    return asyncio.run(asyncio.wait_for(main(), 30))


def until(condition):
    return asyncio.to_thread(wait_until, condition)


def new_ids(count):
    return [uuid.uuid4().hex for _ in range(count)]


@pytest.mark.parametrize("sent_by", ["adelay", "delay"])
@pytest.mark.parametrize("kind", ["redis", "rpc", "sql", "cache"])
def test_each_kind_of_backend_gives_values_and_errors(
    app_on, redis_server, tmp_path, kind, sent_by
):
    urls = {"rpc": "rpc://", "sql": f"db+sqlite:///{tmp_path}/db", "cache": "cache+memory://"}
    app = app_on(urls.get(kind, redis_server.url))

    async def main():
        early, good, bad, stopped = [
            await app.work.adelay() if sent_by == "adelay" else app.work.delay() for _ in range(4)
        ]
        app.end(early, 6)
        with pytest.raises(exceptions.TimeoutError):
            await aget(good, timeout=0.05)
        # Two sends of a unique task have one id.
        same = app.AsyncResult(good.id, backend=good.backend)
        waits = asyncio.gather(
            *map(aget, [early, good, same, bad, stopped]), return_exceptions=True
        )
        await asyncio.sleep(0.05)
        app.end(good, None, "STARTED")
        app.end(good, 7)
        app.end(bad, KeyError("k"), "FAILURE")
        app.end(stopped, StopIteration(), "FAILURE")
        return [*await waits, await aget(good, timeout=0)]

    *values, bad, stopped, again = run(main)
    assert (values, type(bad), type(stopped), again) == ([6, 7, 7], KeyError, RuntimeError, 7)


def test_a_group_gives_a_list_and_a_chain_raises_an_earlier_links_error(app_on):
    app = app_on()

    async def main():
        both = await group(app.work.s(), app.work.s()).adelay()
        last = await chain(app.work.s(), app.work.s()).aapply_async()
        app.end(both[1], "b")
        app.end(both[0], "a")
        assert await aget(both) == ["a", "b"]
        app.end(last.parent, exceptions.TaskRevokedError(), "REVOKED")
        with pytest.raises(exceptions.TaskRevokedError):
            await aget(last)
        assert await aget(await app.work.aapply_async(ignore_result=True)) is None

    run(main)


def test_sends_keep_their_order_and_subscribe_to_nothing(app_on, redis_server):
    app = app_on()

    async def main():
        return await asyncio.gather(*(app.work.adelay() for _ in range(100)))

    results = run(main)
    assert [result.id for result in results] == list(app.sent)
    assert not redis_server.client.pubsub_channels()


def test_a_crowd_shares_one_thread_and_redis_is_not_polled(app_on, redis_server, monkeypatch):
    monkeypatch.setattr(readers, "_SECONDS_BETWEEN_FULL_READS", 1000)
    app, client, threads = app_on(), redis_server.client, threading.active_count()
    results = list(map(app.AsyncResult, new_ids(CALLS)))

    async def main():
        waits = asyncio.gather(*map(aget, results))
        await until(lambda: client.info("stats")["keyspace_misses"] == CALLS)
        # One thread watches, and one is this test's. The test has a connection, too.
        assert threading.active_count() <= threads + 2
        assert len(client.client_list()) == 3
        for result in results:
            app.end(result, result.id)
        return await waits

    assert run(main) == [result.id for result in results]
    # Celery too reads each key once, before it stores a result.
    assert client.info("stats")["keyspace_misses"] <= 2 * CALLS


def test_a_wait_that_is_given_up_leaves_nothing_and_spares_the_others(app_on, redis_server):
    app, client = app_on(), redis_server.client
    kept, *results = map(app.AsyncResult, new_ids(CALLS))
    references = list(map(weakref.ref, results))

    async def main():
        staying = asyncio.create_task(aget(kept))
        leaving = asyncio.gather(*(aget(each, 1000) for each in [kept, *results]))
        results.clear()
        await until(lambda: len(client.pubsub_channels()) == CALLS)
        leaving.cancel()
        await asyncio.gather(leaving, return_exceptions=True)
        del leaving
        await until(lambda: len(client.pubsub_channels()) == 1)
        await until(lambda: gc.collect() >= 0 and not any(each() for each in references))
        app.end(kept, 1)
        return await staying

    assert run(main) == 1
    wait_until(lambda: not client.pubsub_channels())


@pytest.mark.parametrize("why", ["silence", "a restart"])
def test_a_result_whose_announcement_was_missed_is_found(app_on, redis_server, monkeypatch, why):
    monkeypatch.setattr(readers, "_SECONDS_BETWEEN_FULL_READS", 0.2 if why == "silence" else 1000)
    app, client = app_on(), redis_server.client
    result = app.AsyncResult("missed")
    key = app.backend.get_key_for_task(result.id)
    meta = app.backend.encode({"status": "SUCCESS", "result": 2, "task_id": result.id})

    async def main():
        wait = asyncio.create_task(aget(result))
        await until(lambda: client.info("stats")["keyspace_misses"])
        client.set(key, meta)
        if why == "a restart":
            client.save()
            redis_server.restart()
        return await wait

    assert run(main) == 2


def test_a_result_that_cannot_be_read_fails_only_its_own_wait(app_on, redis_server):
    app = app_on()
    bad, good = map(app.AsyncResult, new_ids(2))
    redis_server.client.set(app.backend.get_key_for_task(bad.id), "{")
    app.end(good, 1)

    async def main():
        return await asyncio.gather(aget(bad), aget(good), return_exceptions=True)

    error, value = run(main)
    assert (type(error), value) == (DecodeError, 1)


def test_a_backend_that_stays_broken_fails_the_wait(app_on, redis_server, monkeypatch):
    monkeypatch.setattr(watchers, "_SECONDS_WITHOUT_BACKEND", 0.1)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-mget")
    with pytest.raises(Exception, match="no permissions"):
        run(lambda: aget(app_on().AsyncResult("any")))


def test_misuse_is_refused(app_on):
    with pytest.raises(ConfigurationError, match="takes an AsyncResult, not 'id'"):
        run(lambda: aget("id"))
    with pytest.raises(ConfigurationError, match="timeout"):
        run(lambda: aget(app_on().AsyncResult("id"), -1))
    with pytest.raises(ConfigurationError, match="set Celery's result_backend"):
        run(lambda: aget(app_on("disabled").AsyncResult("id")))


def test_eager_tasks_can_send_and_await_each_other(new_app):
    app = new_app()

    @limited_task(app=app, concurrency=10)
    async def factorial(n):
        return n * await aget(await factorial.adelay(n - 1)) if n else 1

    async def main():
        with pytest.raises(TypeError):
            await aget(await factorial.adelay("3"))
        results = await asyncio.gather(*map(factorial.adelay, range(4)))
        return [await aget(result) for result in results]

    assert run(main) == [1, 1, 2, 6]


def test_the_blocking_forms_name_their_twins(app_on, caplog, monkeypatch):
    monkeypatch.setattr(twins, "_warned_of", set())
    app = app_on()
    limited = limited_task(app=app, name="limited", shared=False, concurrency=1)(work)

    async def main():
        for _ in range(2):
            app.end(result := limited.delay(), 1)
            assert result.get() == 1

    run(main)
    assert [text.partition("Await ")[2] for text in caplog.messages if "Await " in text] == [
        "adelay() or aapply_async().",
        "celery_antflow.aget().",
    ]


def test_sqlalchemy_is_asked_about_all_calls_in_one_query(app_on, tmp_path, request):
    app, ids, queries = app_on(f"db+sqlite:///{tmp_path}/db"), new_ids(CALLS), []
    reader = readers.reader_for(app.backend)
    reader.add(dict.fromkeys(ids))
    app.backend.store_result(ids[0], None, "STARTED")
    app.backend.store_result(ids[1], 7, "SUCCESS")
    listener = (sqlalchemy.Engine, "before_cursor_execute", lambda *args: queries.append(args[2]))
    sqlalchemy.event.listen(*listener)
    request.addfinalizer(lambda: sqlalchemy.event.remove(*listener))
    assert {key: meta["result"] for key, meta in reader.read(None)} == {ids[1]: 7}
    assert sum(query.startswith("SELECT") for query in queries) == 2


IN_DJANGO = """
import django
from celery import Celery
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from celery_antflow.aio.client.readers import reader_for

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django_celery_results"])
django.setup()
call_command("migrate", verbosity=0)
app = Celery(backend="django-db", fixups=[])
reader = reader_for(app.backend)
reader.add({f"id{number}": None for number in range(200)})
app.backend.store_result("id0", None, "STARTED")
app.backend.store_result("id1", 7, "SUCCESS")
with CaptureQueriesContext(connection) as queries:
    print({key: meta["result"] for key, meta in reader.read(None)}, len(queries))
"""


def test_so_is_djangos_database():
    command = [sys.executable, "-c", IN_DJANGO]
    assert subprocess.check_output(command, env=clean_environment(), text=True) == "{'id1': 7} 2\n"
