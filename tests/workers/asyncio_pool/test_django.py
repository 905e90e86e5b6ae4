"""Django's connections to a real PostgreSQL, on every pool that runs coroutines."""

import json
import uuid

import psycopg
import pytest

from tests.harness import get_all, latch, wait_until
from tests.harness.postgres import Postgres

pytestmark = pytest.mark.slow

PLACES = ["the ORM's thread", "to_thread", "any thread of asgiref's", "its own threads"]


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def start(make_site, postgres):
    def start(pool, concurrency, *, settings=None, **options):
        site = make_site("in_django")
        site.database = uuid.uuid4().hex
        database = {**postgres.create_database(site.database), **options}
        env = {site.tasks.DATABASE_VARIABLE: json.dumps(database)}
        site.worker = site.start_worker(
            pool=pool, concurrency=concurrency, env=env, settings=settings
        )
        return site

    return start


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "asyncio"])
def test_no_connection_outlasts_its_call_so_none_is_stale(start, postgres, pool):
    site = start(pool, 1 if pool == "prefork" else 8, CONN_MAX_AGE=600)
    for place in PLACES:
        assert get_all([site.tasks.count.delay(place) for _ in range(8)]) == [3] * 8
        wait_until(lambda: not postgres.connections(site.database), message=place)

    paused = site.tasks.count.delay("the ORM's thread", pause=True)
    site.wait_for_spans(1, "paused")
    postgres.drop_connections(site.database)
    latch().open()
    assert get_all([paused]) == [3]
    assert get_all([site.tasks.count.delay(place) for place in PLACES]) == [3] * len(PLACES)
    assert not site.worker.problems()


def test_a_small_pool_of_djangos_serves_many_calls_that_overlap(start):
    site = start("asyncio", 100, OPTIONS={"pool": {"min_size": 1, "max_size": 4, "timeout": 20}})
    reader = site.tasks.read_slowly.delay()
    site.wait_for_spans(1, "read")
    # These end while the reader has a cursor open on the thread that they share with it.
    assert get_all([site.tasks.count.delay(place) for place in PLACES]) == [3] * len(PLACES)
    results = [site.tasks.count.delay(place, pause=True) for place in PLACES * 15]
    site.wait_for_spans(len(results), "paused")
    latch().open()
    assert get_all([reader, *results]) == [["a", "b", "c"], *[3] * len(results)]


def test_a_coroutine_reports_its_progress_to_the_django_db_backend(start, postgres):
    site = start("asyncio", 20, settings={"result_backend": "django-db"})

    def rows():
        address = {"host": "127.0.0.1", "port": postgres.port, "user": "tests"}
        with psycopg.connect(dbname=site.database, **address) as connection:
            query = "SELECT status, result FROM django_celery_results_taskresult"
            return [(status, json.loads(result)) for status, result in connection.execute(query)]

    for _ in range(10):
        site.tasks.report_progress.delay()
    wait_until(lambda: rows() == [("PROGRESS", {"done": 4})] * 10, message=lambda: str(rows()))
    # The tracers' threads, which stored STARTED, have kept no connection meanwhile.
    wait_until(lambda: len(postgres.connections(site.database)) == 1)
    latch().open()
    wait_until(lambda: rows() == [("SUCCESS", "done")] * 10)
    wait_until(lambda: not postgres.connections(site.database))
    assert rows() == [("SUCCESS", "done")] * 10
