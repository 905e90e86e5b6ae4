"""Each way in which a real server refuses is named, with its fix."""

import contextlib
import threading

import pytest
import redis

from celery_antflow.settings import Settings
from celery_antflow.store.redis.failures import eviction_warning, explain
from tests.harness import wait_until
from tests.harness.redis_server import skip_on_redis_6


@pytest.mark.parametrize(
    ("config", "words", "transient"),
    [
        ({"maxmemory": 1}, "is full", True),
        ({"requirepass": "hush"}, "refused the user name or password", False),
        ({"user": "default on nopass ~* +@all -@scripting"}, "run Lua scripts", False),
        ({"user": "default on nopass ~* +@all -set"}, "forbids a command or key", False),
        ({"user": "default on nopass ~other:* +@all"}, "forbids a command or key", False),
        ({"rename_command": 'EVAL ""'}, "run Lua scripts", False),
    ],
)
def test_a_server_that_refuses(make_redis, failure_of, config, words, transient):
    failure = failure_of(make_redis(**config).url)
    assert words in str(failure)
    assert failure.transient is transient


def test_a_primary_that_has_lost_its_replicas(make_redis, failure_of):
    skip_on_redis_6("lets scripts write whatever min-replicas-to-write says")
    failure = failure_of(make_redis(min_replicas_to_write=1).url)
    assert "too few replicas" in str(failure) and failure.transient


def test_dragonflys_refusal_of_our_keys_names_its_flag():
    # The text is the one in Dragonfly's manual, under "Scripting with Lua".
    refusal = redis.ResponseError("script tried accessing undeclared key")
    failure = explain(refusal, Settings("redis://store.invalid"))
    assert "allow-undeclared-keys" in str(failure) and not failure.transient


def test_a_wrong_password_is_not_shown(make_redis, failure_of):
    for config in ({"requirepass": "other"}, {"rename_command": 'AUTH ""'}):
        failure = failure_of(make_redis(**config).url.replace("//", "//:hush@"))
        assert "hush" not in str(failure)
        assert not failure.transient


@pytest.mark.parametrize(
    ("fault", "words"), [("kill", "cannot be reached"), ("freeze", "did not answer in time")]
)
def test_a_server_that_is_away(redis_server, failure_of, fault, words):
    getattr(redis_server, fault)()
    failure = failure_of(redis_server.url, timeout=0.2)
    assert f"{redis_server.url} {words}" in str(failure)
    assert failure.transient


def test_a_replica(make_redis, failure_of):
    failure = failure_of(make_redis(replicaof=f"127.0.0.1 {make_redis().port}").url)
    assert "read-only replica" in str(failure) and failure.transient


def test_a_server_that_cannot_save(make_redis, failure_of):
    server = make_redis(save="3600 1")
    (server.directory / "dump.rdb").mkdir()
    server.client.bgsave()
    wait_until(lambda: server.client.info("persistence")["rdb_last_bgsave_status"] == "err")
    failure = failure_of(server.url)
    assert "cannot save to disk" in str(failure) and failure.transient


def test_a_server_that_is_loading(make_redis, failure_of):
    skip_on_redis_6("has no setting enable-debug-command")
    server = make_redis(
        enable_debug_command="yes", key_load_delay=1000, loading_process_events_interval_bytes=1024
    )
    server.client.mset({f"key-{n}": n for n in range(20_000)})
    with busy(server, "DEBUG", "RELOAD"):
        failure = failure_of(server.url)
    assert "still loading" in str(failure) and failure.transient


def test_a_server_in_a_long_script(make_redis, failure_of):
    server = make_redis(lua_time_limit=10)
    with busy(server, "EVAL", "while true do end", 0):
        failure = failure_of(server.url)
    assert "FUNCTION KILL or SCRIPT KILL" in str(failure) and failure.transient


@contextlib.contextmanager
def busy(server, *command):
    """Keep the server in a command that makes it refuse all others, then kill it."""

    def run():
        with contextlib.suppress(redis.ConnectionError), redis.Redis.from_url(server.url) as client:
            client.execute_command(*command)

    def refuses():
        try:
            server.client.get("key")
        except redis.RedisError:
            return True

    thread = threading.Thread(target=run)
    thread.start()
    wait_until(refuses)
    yield
    server.process.kill()
    thread.join()


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("redis://127.0.0.1:{}/99", {}, "no such database"),
        ("redis+cluster://127.0.0.1:{}", {}, "is not a Cluster"),
        ("sentinel://127.0.0.1:{}", {"master_name": "store"}, "is not a Sentinel"),
    ],
)
def test_a_url_that_does_not_suit_the_server(redis_server, failure_of, url, options, words):
    failure = failure_of(url.format(redis_server.port), **options)
    assert words in str(failure) and not failure.transient


def test_a_policy_that_can_drop_any_key_gets_a_warning(make_redis, open_client):
    server = make_redis(maxmemory="100mb", maxmemory_policy="allkeys-lru")
    warning = eviction_warning(open_client(server.url))
    assert "allkeys-lru" in warning and "noeviction" in warning


@pytest.mark.parametrize(
    "config",
    [
        {"maxmemory": "100mb"},
        {"maxmemory": "100mb", "maxmemory_policy": "volatile-ttl"},
        {"maxmemory_policy": "allkeys-lru"},
        {"user": "default on nopass ~* +@all -info"},
    ],
)
def test_no_warning_without_a_known_risk(make_redis, open_client, config):
    assert eviction_warning(open_client(make_redis(**config).url)) is None
