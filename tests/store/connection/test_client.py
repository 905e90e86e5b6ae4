"""One server: URLs, time-outs, the pool, and `memory://`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest
import redis

from celery_antflow.errors import ConfigurationError
from celery_antflow.store.redis.connection import forget_memory
from tests.harness import Proxy, SocketRedis, TLSRedis
from tests.harness.pages import REPOSITORY


class Credentials(redis.CredentialProvider):
    def get_credentials(self):
        return ("from-provider",)


def connections_received(server):
    return server.client.info("stats")["total_connections_received"]


def test_it_connects_at_first_use_and_replies_in_bytes(redis_server, open_client):
    before = connections_received(redis_server)
    client = open_client(redis_server.url, decode_responses=True, protocol=3)
    assert connections_received(redis_server) == before
    assert client.eval("return {'a', 1, false}", 0) == [b"a", 1, None]


@pytest.mark.parametrize(
    ("tail", "db"),
    [("", 0), ("/", 0), ("/3", 3), ("?db=4", 4), ("?virtual_host=5", 5), ("/6?heartbeat=9", 6)],
)
def test_the_url_chooses_the_database(redis_server, open_client, tail, db):
    open_client(redis_server.url.removesuffix("/0") + tail).set("key", 1)
    assert list(redis_server.client.info("keyspace")) == [f"db{db}"]


def test_unix_socket(closing, open_client):
    server = closing(SocketRedis())
    open_client(f"{server.url}?virtual_host=2", socket_keepalive=True).set("key", 1)
    assert list(server.client.info("keyspace")) == ["db2"]


def test_a_password_with_awkward_characters(make_redis, open_client):
    password = "a/b@c;d?e%f"
    server = make_redis(requirepass=password)
    assert open_client(server.url.replace("//", f"//:{quote(password, safe='')}@")).ping()
    assert open_client(server.url, password=password).ping()


def test_a_credential_provider_by_name(make_redis, open_client):
    server = make_redis(requirepass="from-provider")
    assert open_client(server.url, credential_provider=f"{__name__}:Credentials").ping()


def test_tls_options_come_from_the_url_or_the_options(closing, open_client):
    server = closing(TLSRedis())
    query = urlencode({**server.ssl_options, "ssl_cert_reqs": "CERT_REQUIRED"})
    assert open_client(f"{server.url}?{query}").ping()
    assert open_client(server.url, **server.ssl_options).ping()
    assert open_client(server.url.replace("rediss", "redis"), **server.ssl_options).ping()


def test_tls_is_verified_unless_that_is_turned_off(closing, open_client, failure_of):
    server = closing(TLSRedis(tls_auth_clients="no"))
    failure = failure_of(server.url)
    assert "ssl_ca_certs" in str(failure) and not failure.transient
    assert open_client(f"{server.url}?ssl_cert_reqs=none").ping()


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("redis://host.invalid:port", {}, "must be numbers"),
        ("redis://host.invalid/first", {}, "must be numbers"),
        ("redis://me:hush/hush@host.invalid", {}, "percent-encoded"),
        ("redis://a.invalid;redis://b.invalid", {}, "several servers"),
        ("redis://host.invalid", {"sockt_timeout": 1}, "sockt_timeout"),
        ("redis://host.invalid", {"socket_timeout": "1"}, "socket_timeout"),
        ("redis://host.invalid", {"credential_provider": "no.such:Thing"}, "cannot be imported"),
        ("rediss://host.invalid?ssl_cert_reqs=always", {}, "ssl_cert_reqs"),
        ("redis+socket://redis.sock", {}, "three slashes"),
        ("sentinel://host.invalid", {}, "master_name"),
        ("redis+cluster://host.invalid/1", {}, "only database 0"),
    ],
)
def test_a_bad_address_is_refused_at_once(open_client, url, options, message):
    with pytest.raises(ConfigurationError, match=message) as refusal:
        open_client(url, **options)
    assert "hush" not in str(refusal.value)


def test_a_timeout_in_the_options_beats_ours(redis_server, open_client):
    with pytest.raises(redis.TimeoutError):
        open_client(f"{redis_server.url}?socket_timeout=60", timeout=0.1).blpop("key", 20)
    assert open_client(redis_server.url, timeout=0.1, socket_timeout=20).blpop("key", 0.3) is None


@pytest.mark.parametrize("hang_up", [True, False])
def test_a_command_whose_reply_is_lost_is_not_sent_again(
    redis_server, closing, open_client, hang_up
):
    proxy = closing(Proxy(redis_server))
    client = open_client(proxy.url, timeout=1, retry_on_timeout=True)
    proxy.drop_replies(1, b"INCR", hang_up=hang_up)
    with pytest.raises((redis.ConnectionError, redis.TimeoutError)):
        client.incr("key")
    assert client.get("key") == b"1"


def test_a_connection_that_went_stale_is_replaced(redis_server, open_client):
    client = open_client(redis_server.url)
    client.ping()
    redis_server.restart()
    assert client.ping()


def test_callers_wait_for_a_free_connection(redis_server, open_client):
    client = open_client(redis_server.url, max_connections=2)
    before = connections_received(redis_server)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda _: client.blpop("key", 0.1), range(6))) == [None] * 6
    assert connections_received(redis_server) == before + 2


def test_greenlets_share_the_connections(redis_server):
    script = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from celery_antflow.settings import Settings
from celery_antflow.store.redis.connection import connect
client = connect(Settings(sys.argv[1]), timeout=10, max_connections=3)
gevent.joinall([gevent.spawn(client.incr, "key") for _ in range(500)], raise_error=True)
"""
    before = connections_received(redis_server)
    subprocess.run([sys.executable, "-c", script, redis_server.url], cwd=REPOSITORY, check=True)
    assert redis_server.client.get("key") == "500"
    assert connections_received(redis_server) == before + 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_connections_of_its_own(redis_server, open_client):
    client = open_client(redis_server.url, max_connections=1)
    parent = client.client_id()
    if (child := os.fork()) == 0:
        try:
            client.set("child", client.client_id())
            client.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert int(client.get("child")) != parent
    assert client.client_id() == parent


def test_each_memory_url_is_one_server_until_it_is_forgotten(open_client):
    open_client("memory://one").eval("redis.call('SET', KEYS[1], cjson.encode({1}))", 1, "key")
    assert open_client("memory://one").get("key") == b"[1]"
    assert open_client("memory://two").get("key") is None
    forget_memory("memory://one")
    assert open_client("memory://one").get("key") is None


@pytest.mark.parametrize("module", ["fakeredis", "lupa"])
def test_memory_without_its_extra_says_what_to_install(open_client, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigurationError, match=r"fakeredis\[lua\]"):
        open_client("memory://")
