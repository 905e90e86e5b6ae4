"""A store's own connections, and that it connects wherever the broker does."""

import threading

import pytest
from celery import Celery

from celery_antflow.errors import StoreUnavailable
from celery_antflow.settings import Settings
from celery_antflow.store.store import Store
from tests.harness import Proxy, SentinelRedis, TLSRedis, wait_until

LOOK = ("describe_limits", {"ids": []})


def store_beside_broker(**conf):
    """Return the store of an app whose broker is known to connect."""
    app = Celery(set_as_current=False, fixups=[])
    app.conf.update(conf)
    with app.connection_for_write() as broker:
        assert broker.default_channel.client.ping()
    return Store(Settings.from_app(app))


def test_a_blocking_read_does_not_take_a_connection_from_the_pool(redis_server):
    store = Store(Settings(redis_server.url), max_connections=1)
    with store.connection(30) as connection:
        reader = threading.Thread(target=connection.execute, args=("BLPOP", "key", 20))
        reader.start()
        wait_until(lambda: redis_server.client.info("clients")["blocked_clients"])
        assert store.call(*LOOK)["now"]
        store.client.rpush("key", 1)
        reader.join()


def test_only_a_fixed_timeout_beats_the_one_in_the_options(redis_server):
    store = Store(Settings(redis_server.url, {"socket_timeout": 20}))
    assert store.connection(0.05).execute("BLPOP", "key", 0.3) is None
    with pytest.raises(StoreUnavailable, match="did not answer in time"):
        store.connection(0.05, is_timeout_fixed=True).execute("BLPOP", "key", 10)


def test_a_connection_outlives_a_restart(redis_server):
    with Store(Settings(redis_server.url)).connection(10) as connection:
        connection.call(*LOOK)
        redis_server.restart()
        assert connection.call(*LOOK)["now"]


def test_a_quick_try_gives_up_and_the_next_one_gets_its_own_reply(redis_server, closing):
    proxy = closing(Proxy(redis_server))
    with Store(Settings(proxy.url)).connection(10) as connection:
        connection.call(*LOOK)
        proxy.drop_replies(1, b"lost-one", hang_up=True)
        assert connection.try_quickly("describe_limits", {"ids": ["lost-one"]}) is None
        assert connection.execute("ECHO", "mine") == b"mine"
        assert connection.try_quickly(*LOOK)


def test_a_failover_that_one_connection_meets_moves_the_others(closing):
    servers = closing(SentinelRedis())
    store = Store(Settings(servers.url, servers.options))
    with store.connection(10) as connection:
        connection.execute("PING")
        # The old primary stays up, so nothing but the shared knowledge can move the connection.
        servers.sentinel.client.execute_command("SENTINEL", "FAILOVER", servers.master_name)
        servers.sentinel.process.wait_for_log("+switch-master")
        store.client.ping()
        assert connection.execute("CONFIG", "GET", "port")[1] == b"%d" % servers.replica.port


def test_the_brokers_user_password_and_port_may_be_settings_of_their_own(make_redis):
    server = make_redis(user="shop on >hush ~* &* +@all", requirepass="other")
    store = store_beside_broker(
        broker_url="redis://127.0.0.1",
        broker_user="shop",
        broker_password="hush",
        broker_port=server.port,
    )
    assert store.call(*LOOK)["now"]


def test_the_error_says_that_only_the_broker_skips_verification(closing):
    server = closing(TLSRedis(tls_auth_clients="no"))
    with pytest.raises(StoreUnavailable, match=r"Celery does not.*ssl_cert_reqs='none'"):
        store_beside_broker(broker_url=server.url).call(*LOOK)
    options = {"ssl_cert_reqs": "none"}
    assert store_beside_broker(broker_url=server.url, antflow_store_options=options).call(*LOOK)
