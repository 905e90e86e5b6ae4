"""Which servers may hold the only copy of a call, and what a worker tidies up on them."""

import contextlib

import pytest
from celery import Celery

from celery_antflow.errors import ConfigurationError
from celery_antflow.settings import Settings
from celery_antflow.store.redis import lua
from celery_antflow.store.redis.safety import check_safety
from celery_antflow.store.redis.scripts import remove_other_libraries
from celery_antflow.store.store import Store
from tests.harness import wait_until
from tests.harness.redis_server import skip_on_redis_6

# It is never opened.
AMQP = "amqp://broker.invalid//"
CACHE = {"appendonly": "yes", "maxmemory": "100mb", "maxmemory_policy": "allkeys-lru"}


@pytest.fixture
def judge(closing):
    def judge(**conf):
        app = Celery(set_as_current=False, fixups=[])
        app.conf.update({"broker_url": AMQP, **conf})
        store = closing(contextlib.closing(Store(Settings.from_app(app))))
        return check_safety(store.client, store.settings)

    return judge


@pytest.mark.parametrize(("config", "cure"), [({}, "appendonly yes"), (CACHE, "noeviction")])
def test_a_backend_that_can_lose_calls_is_refused_until_it_is_named(
    judge, make_redis, config, cure
):
    url = make_redis(**config).url
    with pytest.raises(ConfigurationError, match=f"{cure}.*antflow_store_url"):
        judge(result_backend=url)
    [warning] = judge(result_backend=url, antflow_store_url=url)
    assert cure in warning


def test_an_append_only_file_or_a_replica_is_enough(judge, make_redis):
    assert judge(result_backend=make_redis(appendonly="yes").url) == []
    primary = make_redis()
    make_redis(replicaof=f"127.0.0.1 {primary.port}")
    wait_until(lambda: primary.client.info()["connected_slaves"])
    assert judge(result_backend=primary.url) == []


def test_a_broker_is_no_less_safe_as_the_store(judge, make_redis):
    assert judge(broker_url=make_redis().url) == []


def test_only_other_releases_libraries_are_removed_and_a_user_of_one_loads_it_again(
    make_redis, closing
):
    skip_on_redis_6("has no functions")
    client = (server := make_redis()).client
    for name in ("antflow_0123456789ab", "antflow_of_someone_else"):
        client.function_load(
            f"#!lua name={name}\nredis.register_function('{name}', function() end)"
        )
    store = closing(contextlib.closing(Store(Settings(server.url))))

    def libraries():
        store.call("close", {"lease": "none"})
        return {library[1] for library in client.function_list()}

    assert len(libraries()) == 3
    remove_other_libraries(store.client.execute_command)
    assert len(client.function_list()) == 2
    client.function_delete(lua.library().name)
    assert libraries() == {lua.library().name, "antflow_of_someone_else"}
